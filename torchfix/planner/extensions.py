"""Incompatibilities from compiled extensions: the lanes that have one prebuilt, and those in which it would compile."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from packaging.requirements import Requirement
from packaging.version import Version

from torchfix.backends.conda.builds import extension_builds
from torchfix.backends.pip.direct import DirectLine, direct_lines, installed_from
from torchfix.backends.pip.extensions import Extensions, name_in, release_at
from torchfix.backends.protocol import LockRequest
from torchfix.backends.tools.builder import minutes_to_compile
from torchfix.catalog.extensions import BuiltFor
from torchfix.catalog.pages import host_of
from torchfix.catalog.wheels import best_wheel, release_in
from torchfix.lockfiles.conda_lock import PackageRecord
from torchfix.model.build import Artifact, Build
from torchfix.model.finding import Code, Finding, Replace, of_kind
from torchfix.model.machine import gpus_of
from torchfix.model.plan import LockedPackage, Plan
from torchfix.model.recipes import Extension, Recipes, allows
from torchfix.model.redaction import redact
from torchfix.model.request import Request, name_of
from torchfix.model.specs import applying, bounds, on, parsed, version_of, within
from torchfix.model.text import counted, join_words
from torchfix.planner import relaxing
from torchfix.planner.facts import NO_LANE, Cause, Draft, Incompatibility, Lane, Lanes, Versions
from torchfix.planner.goal import Goal, Setting
from torchfix.planner.lanes import LaneGroup
from torchfix.planner.relaxing import Relaxation
from torchfix.planner.resolver import lock_request
from torchfix.rules.fit import capability
from torchfix.system.process import map_concurrently

_FURTHEST_SERIES = 12
"""No compilation is saved by going further than this many series of torch, which is two or three years."""
_SERIES_IN_TORCH_1 = 14
_DEFAULT_BRANCHES = (None, "main", "master", "stable")


def is_near(one: Build, other: Build) -> bool:
    """Say whether one torch may stand in for another, so that nothing has to be compiled."""
    first, second = (each.version.major * _SERIES_IN_TORCH_1 + each.version.minor for each in (one, other))
    return abs(first - second) <= _FURTHEST_SERIES


def compiled_in(plan: Plan, recipes: Recipes) -> list[LockedPackage]:
    """Return the known extensions that a plan compiles, and that a prebuilt file could stand for."""
    packages = [package for package in plan.incoming if package.against_torch and recipes.extension_row(package.name)]
    return [package for package in packages if package.artifact and package.artifact.kind in ("sdist", "vcs")]


def effort(plan: Plan, recipes: Recipes) -> int:
    """Return about how many minutes one core takes to compile a plan's known extensions."""
    rows = (recipes.extension_row(package.name) for package in compiled_in(plan, recipes))
    return sum(row.core_minutes for row in rows if row)


@dataclass(frozen=True)
class ExtensionSupply:
    """What the lanes of one search have to offer for the extensions of a goal."""

    setting: Setting
    goal: Goal
    group: LaneGroup
    _records: dict[Requirement, list[PackageRecord]] = field(default_factory=dict)
    _listed: set[Requirement] = field(default_factory=set)

    @cached_property
    def needs(self) -> list[Requirement]:
        """The extensions that are asked for by name and have yet to be installed, the hardest to compile first."""
        if not self.group.lanes or self.setting.from_recipes:
            return []
        job = self._job(self.group.lanes[0])
        replaced = [each.name for each in of_kind(self.goal.constraints, Replace)]
        needs = applying((*job.request.specs, *job.added, *replaced), self.setting.platform, self.group.python.version)
        names = {name for name in map(name_of, map(str, needs)) if not self._is_direct(name)}
        merged = [self._files.narrowed(name, needs, job) for name in sorted(names) if self._files.row(name)]
        found = [need for need in merged if self._is_due(need, replaced) and self._files.is_compiled(need, job)]
        return sorted(found, key=lambda need: -self._row(need.name).core_minutes)

    def facts(self, draft: Draft) -> Iterator[Incompatibility]:
        """Say where each extension can be had at all, and then where it is prebuilt."""
        for line in self._lines:
            yield from self._direct_limits(line)
        needs = [*self.needs, *self._dependencies(draft)]
        for need in needs:
            if self._files.row(need.name):
                yield from self._limits(need)
        installed = self.setting.base and self.setting.base.torch
        if not (installed and installed.version == draft.lane.torch.version):
            for need in needs:
                yield from self._preference(need)

    def is_prebuilt(self, need: Requirement, lane: Lane) -> bool:
        """Say whether a lane has a build of an extension that is not yet known to be unfit."""
        return bool(self._conda_builds(need, lane) or self._files.offers(need, self._job(lane)))

    def has_prebuilt(self, name: str, lane: Lane) -> bool:
        """Say the same of a package by its name. One that a line takes from a folder or a repository has none."""
        return not self._is_direct(name) and self.is_prebuilt(self._need(name), lane)

    def has_any(self, names: Sequence[str], near: Build | None) -> bool:
        """Say whether one of these extensions is prebuilt in some lane, for a torch that is near the given one."""
        needs = [self._need(name) for name in names if not self._is_direct(name)]
        lanes = [lane for need in needs for lane in self._prebuilt_lanes(need)]
        return any(near is None or is_near(lane.torch, near) for lane in lanes)

    def nearest_prebuilt(self) -> dict[str, Version | None]:
        """For each pinned extension that no lane has prebuilt, return the nearest release that one has."""
        nearest = {}
        for need in self.needs:
            if need.specifier and not self._prebuilt_lanes(need):
                jobs = [replace(self._job(lane), request=Request()) for lane in self.group.lanes]
                offers = [offer for job in jobs for offer in self._files.offers(parsed(need.name), job)]
                pinned = max(bounds(need.specifier))
                releases = [offer.release for offer in offers if offer.release.major == pinned.major]
                nearest[need.name] = pinned if pinned in releases else relaxing.nearest_version(pinned, releases)
        return nearest

    def is_cause_of(self, obstacle: Finding) -> bool:
        """Say whether a dead end is one of this source's own."""
        name = obstacle.package or ""
        return obstacle.code != "no-plan" and bool(on(name, self.needs) or self._is_direct(name))

    def way_past(self, obstacle: Finding, solve: Callable[[Request], Versions | None]) -> Relaxation | None:
        """Return the nearest request that has a plan, where an extension has left none."""
        name = str(obstacle.package)
        request = self.goal.request
        best = self.group.lanes[0].candidate
        for other, moves in (*self._by_name(name), relaxing.repinned(request, self.nearest_prebuilt())):
            if moves and solve(other):
                return Relaxation(other, best, tuple(moves))
        pins = [spec for spec in request.specs if name_of(spec) in self.setting.recipes.family]
        specs = tuple(dict.fromkeys(name_of(spec) if spec in pins else spec for spec in request.specs))
        if self.goal.keeps_torch or not (self.setting.base or specs != request.specs):
            return None
        versions = solve(replace(request, specs=(*specs, f"torch!={best.torch.version}")))
        if not versions:
            return None
        pin = f"torch=={versions['torch']}"
        return Relaxation(replace(request, specs=(*specs, pin)), best, (f"{best.torch} to {pin}",))

    def _by_name(self, name: str) -> Iterator[tuple[Request, list[str]]]:
        """Yield the request with a release, and then with any release, in the place of a wheel's address."""
        for line in self._lines if self._files.row(name) else ():
            if (file := _wheel_of(line)) and name_in(line, self.setting.recipes) == name:
                release = release_in(file)
                for spec in (f"{name}{line.extras}=={release.public if release else 0}", name + line.extras):
                    yield _replacing(self.goal.request, {line: spec}), [f"{file} to {spec}"]

    def reasons(self, draft: Draft) -> Iterator[str]:
        """Say where each prebuilt extension comes from, and which files were passed over."""
        assert draft.plan
        for package in draft.plan.incoming:
            if package.is_prebuilt and package.artifact:
                place = host_of(package.artifact.url) or "this machine"
                yield f"{package.name} is prebuilt for this torch: {package.artifact.filename}, from {place}."
            elif package.against_torch and not self._files.row(package.name):
                yield f"{package.name} must be compiled, which takes a few minutes if it is of the usual size."
        yield from (f"Not {problem}." for problem in self._files.problems(draft.lane.torch))

    def warnings(self, draft: Draft) -> Iterator[Finding]:
        """Say how long each known extension will take to compile, and how to avoid that."""
        assert draft.plan
        archs = {gpu.arch for gpu in gpus_of(self.setting.machines) if gpu.arch} or draft.lane.torch.archs or ()
        for package in compiled_in(draft.plan, self.setting.recipes):
            minutes, jobs = minutes_to_compile(package, len(archs), self.setting.recipes)
            summary = f"{package.name} must be compiled, which takes roughly {_duration(minutes)}"
            evidence = (
                f"No prebuilt file was taken for {draft.lane.torch} and Python {self.group.python.minor}.",
                f"That is with {counted(jobs, 'job')} on this machine. The wheel is kept, so it is compiled only once.",
            )
            remedy = self._ways_to_prebuilt(package.name, draft.lane.torch)
            yield Finding("extension-compiled", summary, evidence, remedy, "warning", package=package.name)

    @property
    def _files(self) -> Extensions:
        return self.setting.backends.pip.locker.extensions

    @cached_property
    def _lines(self) -> list[DirectLine]:
        lines = direct_lines((*self.goal.request.specs, *self.goal.request.direct))
        return [line for line in lines if line.applies(self.setting.platform, self.group.python.version)]

    def _is_direct(self, name: str) -> bool:
        return any(name_in(line, self.setting.recipes) == name for line in self._lines)

    def _need(self, name: str) -> Requirement:
        return next(iter(on(name, self.needs)), parsed(name))

    def _row(self, name: str) -> Extension:
        row = self._files.row(name)
        assert row
        return row

    def _job(self, lane: Lane) -> LockRequest:
        return lock_request(self.setting, self.goal, lane.candidate)

    def _is_due(self, need: Requirement, replaced: Sequence[str]) -> bool:
        dist = self.setting.base and self.setting.base.dist(need.name)
        if not dist or not need.specifier.contains(dist.version, prereleases=True):
            return True
        return need.name in replaced and not dist.conda_owner and (not dist.origin or dist.origin.kind == "archive")

    def _dependencies(self, draft: Draft) -> list[Requirement]:
        """List the other source packages of a plan that may be prebuilt somewhere."""
        sources = [each for each in (draft.plan.incoming if draft.plan else ()) if each.is_source]
        names = [each.name for each in sources if each.against_torch or self.setting.backends.sources.extension_indexes]
        return [parsed(name) for name in names if not (on(name, self.needs) or self._is_direct(name))]

    def _conda_builds(self, need: Requirement, lane: Lane) -> bool:
        dist = self.setting.base and self.setting.base.dist(need.name)
        is_pips = need.name in self.goal.request.wheels or (dist and not dist.conda_owner)
        if lane.torch.is_wheel or is_pips:
            return False
        if need not in self._records:
            spec = self.setting.recipes.conda_name(need.name)
            found = self.setting.backends.conda.engine.search([spec])[spec]
            self._records[need] = [each for each in found if allows(str(need.specifier), each["version"])]
        return bool(extension_builds(self._records[need], self._job(lane), self.setting.recipes))

    def _prebuilt_lanes(self, need: Requirement) -> list[Lane]:
        """Pages are read side by side, after the first, which may serve them all. Conda is asked from this thread."""
        if need not in self._listed:
            self._listed.add(need)
            first, *others = map(self._job, self.group.lanes)
            self._files.offers(need, first)
            map_concurrently(partial(self._files.offers, need), others)
        return [lane for lane in self.group.lanes if self.is_prebuilt(need, lane)]

    def _lanes(self, need: Requirement, label: str, prebuilt: Sequence[Lane], torch: str = "<0") -> Lanes:
        """Return these lanes and those of some versions of torch, less any whose files turn out to be unfit."""
        keys = frozenset(lane.key for lane in prebuilt)

        def has(lane: Lane) -> bool:
            return within(lane.torch.version, torch) or (lane.key in keys and self.is_prebuilt(need, lane))

        return Lanes((label, need.name, keys), has)

    def _preference(self, need: Requirement) -> Iterator[Incompatibility]:
        """Another extension that is published for one torch, such as xformers, goes back to a release that agrees."""
        best = self.group.lanes[0].torch
        if near := [lane for lane in self._prebuilt_lanes(need) if is_near(lane.torch, best)]:
            clause = f"{need.name} would have to be compiled"
            cause = Cause(Finding("no-plan", clause, severity="note", package=need.name), clause)
            rows = filter(None, map(self._files.row, self.goal.request.names))
            followers = [name for row in rows if row.uses_cuda for name in row.names if not on(name, self.needs)]
            for name in ("", *followers):
                yield Incompatibility(name, "", self._lanes(need, "prebuilt", near), cause, is_firm=False)

    def _limits(self, need: Requirement) -> Iterator[Incompatibility]:
        name = need.name
        if on(name, self.needs):
            yield from self._gpu_limit(name, need)
        prebuilt = self._prebuilt_lanes(need)
        limit = self._torch_to_compile(need)
        if limit is None:
            summary = f"No prebuilt {need} fits, and the indexes have no source of it"
            evidence = [f"Not {problem}." for problem in self._files.problems()]
            if (repository := self._row(name).repository) and not self._files.pages.may_ask(repository):
                evidence.append(f"Its makers' hosts are turned off. To compile it, ask for git+{repository}.")
            cause = _cause("extension-mismatch", name, summary, evidence, self._ways_to_prebuilt(name))
            yield Incompatibility("", "", self._lanes(need, "no source", prebuilt), cause)
        elif limit:
            cause = self._too_new(name, limit)
            yield Incompatibility("", "", self._lanes(need, "compiles", prebuilt, limit), cause)

    def _torch_to_compile(self, need: Requirement) -> str | None:
        """Return the versions of torch that the source compiles with, or None if there is no source."""
        job = self._job(self.group.lanes[0])
        source = self._files.source(str(need), job.candidate, job.machine, ())
        if source is None:
            return None
        release = version_of(source.package.version)
        return "" if release == Version("0") else self._row(need.name).torch_to_compile(release)

    def _too_new(self, name: str, limit: str) -> Cause:
        torch = self.group.lanes[0].torch
        summary = f"{name} is not prebuilt for {torch}, and compiles only with torch{limit}"
        evidence = ["Its build forces an older C++ standard than the headers of a later torch allow."]
        remedy = f"Ask for 'torch{limit}'. {self._ways_to_prebuilt(name, torch)}".strip()
        cause = _cause("extension-mismatch", name, summary, evidence, remedy)
        return replace(cause, clause=f"{name} is not prebuilt for it, and compiles only with torch{limit}")

    def _gpu_limit(self, name: str, need: Requirement) -> Iterator[Incompatibility]:
        """`need` already leaves out the releases that have dropped a GPU, unless that takes a whole major version."""
        if self._row(name).needs_cuda and self.goal.request.cpu:
            summary = f"{name} runs only on a GPU, and --cpu is set"
            yield Incompatibility(
                "", "", NO_LANE, _cause("arch-unsupported", name, summary, (), "Leave one of them out.")
            )
        for start, arch in self._row(name).oldest_arch.items():
            gpus = [gpu for gpu in gpus_of(self.setting.machines) if () < capability(gpu.arch or "") < capability(arch)]
            allowed = [*bounds(need.specifier), version_of("9999")]
            if gpus and any(each >= version_of(start) and each in need.specifier for each in allowed):
                summary = f"{name} does not run on the {join_words(gpu.name for gpu in gpus)}"
                evidence = [f"From version {start} it needs {arch} or later; the {gpus[0].name} is {gpus[0].arch}."]
                remedy = f"Leave it out, or ask for '{name}<{start}' if your code works with that."
                yield Incompatibility("", "", NO_LANE, _cause("arch-unsupported", name, summary, evidence, remedy))

    def _direct_limits(self, line: DirectLine) -> Iterator[Incompatibility]:
        """A wheel's address says which torch and Python it is for, and a tag says which release is compiled."""
        recipes = self.setting.recipes
        name = name_in(line, recipes)
        built_for = BuiltFor.read(line.address, recipes)
        row = self._files.row(name)
        if (file := _wheel_of(line)) and name not in recipes.family and (row or built_for.torch):

            def fits(lane: Lane) -> bool:
                is_installable = best_wheel([file], self.setting.machine, lane.candidate.python.abi) is not None
                return is_installable and built_for.fits(lane.torch, self.setting.platform, recipes)

            clause = f"{file} is for {built_for or 'another Python'}"
            lane = self.group.lanes[0]
            summary = f"{file} is not for any torch and Python that fit here"
            evidence = [f"{clause}; the best is {lane.torch} on Python {lane.candidate.python.minor}."]
            cause = _cause("extension-mismatch", name, summary, evidence, f"Ask for {name} by its name.")
            yield Incompatibility("", "", Lanes(file, fits), replace(cause, clause=clause))
        elif row and line.is_repository:
            release = release_at(line)
            yield from self._gpu_limit(name, parsed(f"{name}=={release}" if release else name))
            if limit := release and row.torch_to_compile(release):
                yield Incompatibility("", "", self._lanes(parsed(name), "tag", (), limit), self._too_new(name, limit))

    def _ways_to_prebuilt(self, name: str, torch: Build | None = None) -> str:
        named = self.setting.backends.sources.extension_indexes
        rows = [row for row in self.setting.recipes.extension_index if name in row.packages and row.name not in named]
        rows = [row for row in rows if self.setting.platform in row.platforms]
        if torch and not any(lane.torch.version != torch.version for lane in self.group.lanes):
            rows = [row for row in rows if within(torch.version, row.torch)]
        ways = []
        if self._is_direct(name):
            ways.append(f"Ask for {name} by its name, to get a release that may be prebuilt.")
        elif lanes := self._prebuilt_lanes(self._need(name)):
            ways.append(f"It is listed as prebuilt for {lanes[0].torch}.")
        if rows:
            flags = join_words((f"`--extension-index {row.name}`" for row in rows), "or")
            ways.append(f"A third party publishes wheels of it. If you trust them, add {flags}.")
        return " ".join(ways)


def windows_builds(recipes: Recipes) -> dict[str, str]:
    """Map each package that has no wheels for Windows to the one that has them."""
    return dict(entry.split() for entry in recipes.lists["windows_builds"])


def with_windows_builds(setting: Setting, goal: Goal) -> Goal:
    """Ask for a package under the name that its builds for Windows have. They add a post-release to its versions."""
    if not setting.platform.startswith("windows"):
        return goal
    names = windows_builds(setting.recipes)
    moves = {}
    for need in applying(goal.request.specs, setting.platform, "3.99"):
        if need.name in names and not need.url:
            moves[str(need)] = names[need.name] + re.sub(r"==(\d+\.\d+)[\w.]*(?=,|$)", r"==\1.*", str(need.specifier))
    if not moves:
        return goal
    kept = [spec for spec in goal.request.specs if name_of(spec) not in map(name_of, moves)]
    goal = replace(goal, request=replace(goal.request, specs=(*kept, *moves.values())))
    return goal.with_note(f"On Windows, {join_words(f'{old} is {new}' for old, new in moves.items())}.")


def as_releases(
    setting: Setting, request: Request, only: Collection[str] = (), *, relax: bool
) -> tuple[Request, dict[str, str]]:
    """Ask by name for each extension that a line takes from its makers' repository. Return the changes by name too.

    A release's tag is that release. A branch is other code, so it gives way only with `relax`.
    """
    specs = {}
    for line in direct_lines((*request.specs, *request.direct)):
        name = name_in(line, setting.recipes)
        row = setting.recipes.extension_row(name)
        is_makers = row and (not only or name in only) and line.location.lower() == f"git+{row.repository}#".lower()
        if not is_makers or line.editable or (setting.base and installed_from(line, setting.base)):
            continue
        if release := release_at(line):
            specs[line] = f"{name}{line.extras}=={release}"
        elif relax and line.revision in _DEFAULT_BRANCHES:
            specs[line] = name + line.extras
    return _replacing(request, specs), {name_of(spec): f"{redact(line.url)} to {spec}" for line, spec in specs.items()}


def _replacing(request: Request, specs: dict[DirectLine, str]) -> Request:
    """Put ordinary requirements in the place of direct ones."""
    new = [f"{spec}; {line.marker}" if line.marker else spec for line, spec in specs.items()]
    kept = [text for text in request.specs if DirectLine.parse(text) not in specs]
    direct = [text for text in request.direct if DirectLine.parse(text) not in specs]
    return replace(request, specs=(*kept, *new), direct=tuple(direct))


def _wheel_of(line: DirectLine) -> str | None:
    filename = Artifact(line.address).filename
    return filename if filename.endswith(".whl") else None


def _cause(code: Code, name: str, summary: str, evidence: Sequence[str], remedy: str) -> Cause:
    return Cause(Finding(code, summary, tuple(evidence), remedy, package=name), summary, by=name)


def _duration(minutes: int) -> str:
    if minutes >= 90:
        return f"{round(minutes / 60)} hours"
    return f"{max(5, round(minutes / 5) * 5)} minutes"
