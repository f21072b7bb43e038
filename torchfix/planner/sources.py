"""Where incompatibilities come from. Each source looks at a draft, and yields what would not work in it.

A source is called first with only the requested releases, and again when the draft has a plan. A fact may cover only
releases that were read, or that a recipe names. To add a source, write a function and list it in SOURCES.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from torchfix.backends.conda.builds import fits, torch_needs
from torchfix.backends.pip.solving.releases import Release
from torchfix.backends.protocol import LockRequest
from torchfix.lockfiles.conda_lock import PackageRecord
from torchfix.model.finding import Add, AsOf, Finding, Pin, of_kind
from torchfix.model.machine import Machine, Python
from torchfix.model.plan import Plan
from torchfix.model.recipes import LimitRow
from torchfix.model.request import DEFAULT_SPECS, name_of
from torchfix.model.specs import applying, bounds, conda_name_of, conda_range, on, parsed, version_of, within
from torchfix.model.text import join_words
from torchfix.model.variant import version_tuple
from torchfix.planner import tools
from torchfix.planner.extensions import ExtensionSupply, windows_builds
from torchfix.planner.facts import NO_LANE, Cause, Draft, Incompatibility, Lane, Lanes
from torchfix.planner.goal import Goal, Setting
from torchfix.planner.gpu_code import GpuStack
from torchfix.planner.lanes import LaneGroup
from torchfix.planner.names import NameCheck, system_libraries
from torchfix.rules.limits import mismatches, rows_for, spans_of
from torchfix.system.process import map_concurrently

_READ_AT_ONCE = 8


@dataclass(frozen=True)
class Requested:
    """A package that the request names, and whose release the planner chooses."""

    name: str
    extras: frozenset[str]
    releases: Mapping[Version, Release]
    """On the wheels' indexes: those that the request allows, the newest first."""
    records: Mapping[Version, Sequence[PackageRecord]]
    """The same for a package that conda supplies."""

    @property
    def versions(self) -> list[Version]:
        """The versions that the request allows, the most wanted first."""
        return list(self.releases or self.records)


@dataclass(frozen=True)
class Scene:
    """All that the sources may look at in one search."""

    setting: Setting
    goal: Goal
    group: LaneGroup
    is_trial: bool = False
    """The search only asks whether there is any plan, so only firm facts count."""

    @cached_property
    def requested(self) -> dict[str, Requested]:
        """The requested packages that could have a say in the choice of torch, in the order of the request."""
        if not self.setting.has_other_packages(self.goal.request):
            return {}
        needs = [need for need in self.needs if self._is_open(need)]
        names = dict.fromkeys(canonicalize_name(need.name) for need in needs)
        if self.group.route == "pip":
            found = map_concurrently(lambda name: self._from_index(name, on(name, needs)), names)
        else:
            found = [self._on_conda(name, on(name, needs)) for name in names]
        # A project prefers its date to the newest releases, so the resolver chooses wherever there is a choice.
        most = 1 if self.goal.request.project else sys.maxsize
        return {package.name: package for package in found if 0 < len(package.versions) <= most}

    @cached_property
    def needs(self) -> list[Requirement]:
        """What the request asks for on this Python, conda's specs included."""
        request = self.goal.request
        names = {text: self.setting.recipes.python_name(conda_name_of(text)) for text in request.conda_specs}
        from_conda = [name + (conda_range(text) or "") for text, name in names.items() if name[:1].isalnum()]
        return self._applying((*request.specs, *from_conda))

    @cached_property
    def extensions(self) -> ExtensionSupply:
        """What the lanes offer for the compiled extensions."""
        return ExtensionSupply(self.setting, self.goal, self.group)

    def inspect(self, draft: Draft) -> list[Incompatibility]:
        """Ask every source about a draft."""
        if draft.plan and not draft.plan.complete:
            return []
        facts = [fact for source in SOURCES for fact in source(self, draft) if fact.is_firm or not self.is_trial]
        self.group.list_companions(fact.other for fact in facts if fact.other)
        return facts

    def changed(self, draft: Draft) -> set[str]:
        """Return the packages that a draft answers for: those that it brings or moves, or is asked to add."""
        base = self.setting.base
        if base is None:
            return {"torch", *draft.versions, *draft.lane.companions}
        before = {dist.name: dist.version.partition("+")[0] for dist in reversed(base.dists)}
        moved = {name for name, version in draft.versions.items() if before.get(name) != str(version)}
        if base.torch is None or str(base.torch) != str(draft.lane.torch):
            moved.add("torch")
        return moved | self.added

    @cached_property
    def added(self) -> set[str]:
        """The packages that a diagnosis or a failed attempt asks for."""
        return {name_of(addition.requirement) for addition in of_kind(self.goal.constraints, Add)}

    def _applying(self, lines: Iterable[str]) -> list[Requirement]:
        return applying(lines, self.setting.platform, self.group.python.version)

    def _is_open(self, need: Requirement) -> bool:
        """An installed package that meets the request stays. NumPy and Triton follow torch, and an override is firm."""
        setting = self.setting
        name = canonicalize_name(need.name)
        decided = {*setting.recipes.family, *DEFAULT_SPECS, *map(name_of, self.goal.request.overrides)}
        decided.update(windows_builds(setting.recipes).values())
        if name in decided or any(other.url for other in on(name, self.needs)) or setting.is_torchs_own(need):
            return False
        version = setting.base and setting.base.version_of(name)
        return not (version and self._allowed(name).contains(version, prereleases=True))

    def _allowed(self, name: str) -> SpecifierSet:
        learned = [pin.requirement for pin in of_kind(self.goal.constraints, Pin)]
        needs = on(name, [*self.needs, *self._applying([*self.goal.limited.constraints, *learned])])
        return SpecifierSet(",".join(str(need.specifier) for need in needs))

    def _from_index(self, name: str, needs: Sequence[Requirement]) -> Requested:
        job = LockRequest(self.group.lanes[0].candidate, self.goal.request, self.setting.machine)
        # An extension that is compiled here accepts any torch, and the backend chooses its file.
        is_compiled = self.setting.backends.pip.locker.is_compiled(str(needs[0]), job)
        releases = [] if is_compiled else self.setting.releases.allowed_by(name, self._allowed(name))
        extras = frozenset(extra for need in needs for extra in need.extras)
        return Requested(name, extras, {release.version: release for release in releases}, {})

    def _on_conda(self, name: str, needs: Sequence[Requirement]) -> Requested:
        """Of conda's packages only those that are built on PyTorch count. The solver chooses the others."""
        if name in self.goal.request.wheels or on(name, self.extensions.needs):
            return self._from_index(name, needs)
        records: dict[Version, list[PackageRecord]] = {}
        is_metapackage = self.setting.recipes.is_listed("conda_distributions", name)
        if not (is_metapackage or self.setting.from_recipes or self.group.lanes[0].torch.is_wheel):
            spec = self.setting.recipes.conda_name(name)
            for record in self.setting.backends.conda.engine.search([spec])[spec]:
                if (version := _version(record["version"])) and version in self._allowed(name):
                    records.setdefault(version, []).append(record)
        newest_first = dict(sorted(records.items(), reverse=True))
        is_on_torch = any(torch_needs(record) is not None for record in next(iter(newest_first.values()), ()))
        return Requested(name, frozenset(), {}, newest_first if is_on_torch else {})


def _version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def _note(clause: str, **details: str | None) -> Cause:
    return Cause(Finding("no-plan", clause, severity="note"), clause, **details)  # type: ignore[arg-type]


def requested_releases(scene: Scene, draft: Draft) -> Iterator[Incompatibility]:
    """Read the requested releases: whether they have a file for this Python, and which torch they require."""
    if draft.plan:
        return
    packages = [package for package in scene.requested.values() if package.releases and package.name in draft.versions]
    for facts in map_concurrently(lambda package: _until_one_fits(scene, package, draft), packages):
        yield from facts


def _until_one_fits(scene: Scene, package: Requested, draft: Draft) -> list[Incompatibility]:
    """Go on from the draft's release to older ones, several at a time, so that the search need not stop at each."""
    releases = list(package.releases.values())[package.versions.index(draft.versions[package.name]) :]
    lanes = scene.group.lanes
    facts: list[Incompatibility] = []
    while batch := releases[: _READ_AT_ONCE if facts else 1]:
        releases = releases[len(batch) :]
        found = map_concurrently(partial(_read_release, scene, package), batch)
        facts += [fact for own in found for fact in own]
        if any(not any(fact.rules_out(lane) for fact in own) for own in found for lane in lanes):
            break
    return facts


def _read_release(scene: Scene, package: Requested, release: Release) -> list[Incompatibility]:
    setting = scene.setting
    python = scene.group.python
    about = partial(Incompatibility, release.name, f"=={release.version}")
    if cause := _no_wheel(setting, release, python):
        return [about(NO_LANE, cause, is_firm=not (release.source and release.supports(python)))]
    newer = [other for other in package.releases.values() if other.version > release.version]
    if extras := _later_extras(setting, package, [*newer, release]):
        # Installers only warn of that, and so the release would seem to fit by leaving out what was asked for.
        return [about(NO_LANE, _note(f"{release} has no extra {join_words(sorted(extras), 'or')}"))]
    wheel = release.wheel_for(setting.machine, python)
    if wheel is None:
        if any(_family_needs(scene, package, other) for other in newer[:1]):
            # The search came this far back because the newer releases are for another torch. So is this one.
            return [about(NO_LANE, _note(f"{release} is only a source package, for an older torch"))]
        return []
    facts = [about(need, _note(f"{release} requires {need}")) for need in _family_needs(scene, package, release)]
    sources = [
        other for other in newer if other.source and other.supports(python) and _no_wheel(setting, other, python)
    ]
    if (
        sources
        and len(sources) == len([other for other in newer if other.supports(python)])
        and release.is_years_older_than(sources[0])
    ):
        facts.append(about(NO_LANE, _note(f"{release} is years older than {sources[0]}"), is_firm=False))
    return facts


def _later_extras(setting: Setting, package: Requested, releases: Sequence[Release]) -> set[str]:
    """Return the requested extras that the first of these releases with a wheel has, and the last one lacks."""
    if not package.extras:
        return set()
    wheels = [wheel for each in releases if (wheel := each.wheel_on(setting.platform))]
    newest, oldest = map(setting.releases.extras, (wheels[0], wheels[-1])) if wheels else (None, None)
    if newest is None or oldest is None:
        return set()
    return (newest - oldest).intersection(map(canonicalize_name, package.extras))


def _family_needs(scene: Scene, package: Requested, release: Release) -> list[Requirement]:
    setting = scene.setting
    wheel = release.wheel_for(setting.machine, scene.group.python)
    needs = setting.releases.requirements(wheel, setting.platform, scene.group.python, package.extras) if wheel else []
    overridden = set(map(name_of, scene.goal.request.overrides))
    family = [need for need in needs if need.name.lower() in setting.recipes.family and need.name not in overridden]
    return [parsed(f"{need.name.lower()}{need.specifier}") for need in family]


def _no_wheel(setting: Setting, release: Release, python: Python) -> Cause | None:
    """Say why a release that is published as wheels, or for some Pythons, has nothing for this one and the target."""
    if not release.supports(python):
        floor = max(bounds(release.python_floor))
        clause = f"{release} requires Python {release.python_floor}"
        return _note(clause, by=f"Python {python.minor}", python=f"{floor.major}.{floor.minor}")
    if not release.wheels or release.wheel_for(setting.machine, python):
        return None
    pythons = {abi for abi in release.pythons_on(setting.platform) if not abi.endswith("t")}
    if pythons and python.abi not in pythons:
        nearest = min(pythons, key=lambda minor: abs(version_tuple(minor)[1] - version_tuple(python.minor)[1]))
        return _note(f"{release} has no wheel for Python {python.abi}", by=f"Python {python.abi}", python=nearest)
    system = _system(setting.machine) if pythons else setting.platform
    return _note(f"{release} has no wheel for {system}", by=system)


def _system(machine: Machine) -> str:
    if machine.glibc:
        return f"glibc {machine.glibc}"
    return f"macOS {machine.macos}"


def conda_releases(scene: Scene, draft: Draft) -> Iterator[Incompatibility]:
    """Say which lanes the channels' builds of each requested release are made for."""
    for package in () if draft.plan else scene.requested.values():
        for version, records in package.records.items():
            needs = join_words((f"pytorch{torch_needs(record) or ''}" for record in records), "or", limit=3)
            clause = f"{package.name} {version} is built for {needs} ({records[0]['build']})"
            lanes = Lanes(clause, partial(_has_record, scene, records))
            yield Incompatibility(package.name, f"=={version}", lanes, _note(clause))


def _has_record(scene: Scene, records: Sequence[PackageRecord], lane: Lane) -> bool:
    return any(fits(record, lane.candidate, scene.setting.recipes) for record in records)


def known_limits(scene: Scene, draft: Draft) -> Iterator[Incompatibility]:
    """Check a draft against the recipes' known version conflicts. One conflict brings all the rows of its pair."""
    setting = scene.setting
    builds = {build.name: build.full_version for build in draft.lane.candidate.builds}
    versions = {name: str(version) for name, version in draft.versions.items()} | builds
    rebuilt = _rebuilt(scene, draft)
    changed = scene.changed(draft)
    for pair in mismatches(versions, setting.platform, setting.recipes, rebuilt=rebuilt):
        # What was wrong before, and is not touched now, is for verification to judge. It can run the packages.
        if changed.isdisjoint((pair.package, pair.other)):
            continue
        may_block = pair.package in changed or pair.package in scene.goal.request.names
        for row in rows_for(setting.platform, setting.recipes, rebuilt):
            if (row.package, row.needs) == (pair.package, pair.other):
                yield from _limits_in(row, is_firm=may_block and row.kind != "advice")


def _limits_in(row: LimitRow, *, is_firm: bool) -> Iterator[Incompatibility]:
    for span in reversed(spans_of(row)):
        if span.needs:
            releases = ",".join(filter(None, (span.start, span.end)))
            verb = {"advice": "is made for"}.get(row.kind, "needs")
            clause = f"{row.package}{releases} {verb} {row.needs}{span.needs}: {row.why}"
            finding = Finding("stack-mismatch", "", (f"{clause}.",), package=row.package)
            cause = Cause(finding if is_firm else replace(finding, severity="warning"), clause)
            yield Incompatibility(row.package, releases, parsed(row.needs + span.needs), cause, is_firm)


def _rebuilt(scene: Scene, draft: Draft) -> set[str]:
    """Name the packages that are not their project's own wheels."""
    if draft.plan is None:
        return {name for name, package in scene.requested.items() if package.records}
    wheels = {package.name for package in draft.plan.packages if package.is_wheel and not package.is_source}
    return draft.versions.keys() - wheels


def gpu_code(scene: Scene, draft: Draft) -> Iterator[Incompatibility]:
    """Check the GPU code in a plan's wheels against the driver, the GPUs and torch's CUDA."""
    if draft.plan:
        stack = GpuStack(scene.setting, scene.goal.request, draft.plan, scene.added, scene.is_trial)
        yield from stack.facts(scene.changed(draft))


def release_dates(scene: Scene, draft: Draft) -> Iterator[Incompatibility]:
    """Take a dependency back to the day on which a package that broke was released, if nothing else objects."""
    limits = [limit for limit in of_kind(scene.goal.constraints, AsOf) if limit.name in draft.versions]
    for limit in limits if draft.plan else ():
        if version := _version_as_of(scene, limit, draft.versions[limit.name]):
            cause = _note(f"{limit.package} {limit.version} failed with the newest versions of its dependencies")
            yield Incompatibility(limit.name, f">{version}", NO_LANE, cause, is_firm=False)


def _version_as_of(scene: Scene, limit: AsOf, locked: Version) -> Version | None:
    setting = scene.setting
    releases = [each for each in setting.releases.of(limit.name) if each.wheel_for(setting.machine, scene.group.python)]
    releases = [release for release in releases if not release.version.is_prerelease]
    culprit = setting.releases.find(limit.package, limit.version)
    if culprit and culprit.uploaded:
        # Where no release of that day has a wheel for this Python, the oldest that has one is the nearest.
        nearest = [release for release in releases if (release.uploaded or 0) <= culprit.uploaded] or releases[-1:]
    else:
        # With no dates, only the dependency that the traceback named goes back. That is the first for its package.
        first = next(other for other in of_kind(scene.goal.constraints, AsOf) if other.package == limit.package)
        nearest = releases[1:] if first == limit else []
    return next((release.version for release in nearest[:1] if release.version < locked), None)


def extensions(scene: Scene, draft: Draft) -> Iterator[Incompatibility]:
    """Say which lanes have each extension prebuilt, and in which it could be compiled."""
    return scene.extensions.facts(draft)


def names(scene: Scene, draft: Draft) -> Iterator[Incompatibility]:
    """Check that the releases have the modules, names and keywords that code uses."""
    if not (scene.setting.from_recipes or scene.is_trial):
        yield from NameCheck(scene.setting, scene.goal, scene.group, draft).facts()


def libraries(scene: Scene, draft: Draft) -> Iterator[Incompatibility]:
    """Report releases that load a library which the machine lacks."""
    return system_libraries(scene.setting, scene.goal, draft)


def undeclared(scene: Scene, draft: Draft) -> Iterator[Incompatibility]:
    """Bring what a wheel imports without requiring it."""
    for row in scene.setting.recipes.undeclared:
        for package in draft.plan.incoming if draft.plan else ():
            if package.name == row.package and package.is_wheel and within(version_of(package.version), row.versions):
                cause = _note(f"{package.name} {package.version} imports it without saying so")
                yield Incompatibility(row.package, row.versions, NO_LANE, cause, is_firm=False, adds=(row.imports,))


def compilers(scene: Scene, draft: Draft) -> Iterator[Incompatibility]:
    """Report extensions that cannot be compiled for the draft's torch."""
    return tools.compilers(scene.setting, scene.goal, draft, scene.extensions.has_prebuilt)


def decoders(scene: Scene, draft: Draft) -> Iterator[Incompatibility]:
    """Report a package that needs another to read files."""
    return tools.decoders(scene.setting, scene.goal, draft)


SOURCES: tuple[Callable[[Scene, Draft], Iterable[Incompatibility]], ...] = (
    requested_releases,
    conda_releases,
    known_limits,
    gpu_code,
    names,
    libraries,
    undeclared,
    release_dates,
    extensions,
    compilers,
    decoders,
)


def lacking_wheels(setting: Setting, versions: Mapping[str, str], python: Python) -> dict[Release, frozenset[str]]:
    """Return those of these releases that have wheels, but none for this Python, each with the Pythons that it has."""
    names = [name for name in versions if name not in setting.recipes.family]
    names = [name for name in names if not setting.is_torchs_own(parsed(f"{name}==={versions[name]}"))]
    releases = filter(None, map_concurrently(lambda name: setting.releases.find(name, versions[name]), names))
    pythons = {release: release.pythons_on(setting.platform) for release in releases}
    return {release: own for release, own in pythons.items() if own and python.abi not in own}


def built_for_lack_of_wheels(setting: Setting, plan: Plan) -> dict[Release, frozenset[str]]:
    """Do the same for the releases that a plan builds from source. An old release seldom compiles on a later Python."""
    sources = [package for package in plan.incoming if package.artifact and package.artifact.kind == "sdist"]
    versions = {package.name: package.version for package in sources if not package.against_torch}
    return lacking_wheels(setting, versions, plan.candidate.python)
