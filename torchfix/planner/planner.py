"""From a goal to a locked plan: search one Python after another, and where nothing fits, ask or say why."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Protocol

from packaging.version import Version

from torchfix.backends.failures import NeedsConsentError
from torchfix.backends.pip.solving.releases import Release
from torchfix.model.errors import ConflictError, HostError, NoPlanError, StepFailedError, TorchfixError, TryAgainError
from torchfix.model.finding import Finding, Pin
from torchfix.model.machine import Python
from torchfix.model.plan import Plan, outline
from torchfix.model.request import Request, name_of
from torchfix.model.specs import bounds, on, parsed
from torchfix.model.text import join_words
from torchfix.model.variant import version_tuple
from torchfix.planner import extensions, projects, reasons, relaxing
from torchfix.planner.facts import NO_LANE, Draft, Versions
from torchfix.planner.goal import Goal, Resolution, Setting
from torchfix.planner.lanes import LaneProvider
from torchfix.planner.obstacles import Explainer
from torchfix.planner.relaxing import Relaxation
from torchfix.planner.resolver import BackendResolver, lock, with_hashes
from torchfix.planner.search import Search
from torchfix.planner.sources import Scene, built_for_lack_of_wheels, lacking_wheels
from torchfix.planner.tools import with_tools
from torchfix.rules.fit import ABOUT_FIT, ways_round

_MOST_RELAXATIONS = 20
_MOST_PYTHONS = 3
"""For a project. After so many, its pins move."""
_MOST_REFUSALS = 60
"""No other Python is tried after this many of the resolver's refusals. A conda solve takes seconds."""


@dataclass(frozen=True)
class _Searched:
    """One search that has ended, with or without a plan."""

    scene: Scene
    search: Search
    draft: Draft | None

    @property
    def plan(self) -> Plan:
        assert self.draft and self.draft.plan
        return self.draft.plan

    @cached_property
    def lacking(self) -> dict[Release, frozenset[str]]:
        """The releases that the plan builds from source, although other Pythons have wheels of them."""
        return built_for_lack_of_wheels(self.scene.setting, self.plan)

    @property
    def unbuilt(self) -> list[str]:
        """The known extensions that the plan compiles or, with no plan, that are asked for."""
        if self.draft:
            return [package.name for package in extensions.compiled_in(self.plan, self.scene.setting.recipes)]
        return [need.name for need in self.scene.extensions.needs]

    @property
    def is_final(self) -> bool:
        """Whether no other Python or route could do better."""
        if self.scene.setting.base or not self.lacking:
            return bool(self.scene.setting.base or self.scene.is_trial or not self.unbuilt)
        return not (self.unbuilt or frozenset.intersection(*self.lacking.values()))

    @property
    def is_last(self) -> bool:
        """Whether a dead end holds in every lane, or is a new extension, for which no torch is replaced unasked."""
        base = self.scene.setting.base
        facts = [fact for fact in self.search.facts if fact.is_firm and not fact.package]
        if not (base and self.scene.group.keeps_torch):
            return any(fact.needs == NO_LANE and fact.cause.finding.code == "arch-unsupported" for fact in facts)
        causes = [fact.cause.finding for fact in facts if fact.rules_out(self.scene.group.lanes[0])]
        return any(each.code == "extension-mismatch" and not base.dist(each.package or "") for each in causes)

    def may_yield_to(self, scene: Scene) -> bool:
        """Say whether another group of lanes is worth a search."""
        if not self.draft:
            return scene.group.route == self.scene.group.route or scene.extensions.has_any(self.unbuilt, None)
        is_same_route = scene.group.route == self.scene.group.route
        if is_same_route and self.lacking and all(scene.group.python.abi in own for own in self.lacking.values()):
            return True
        return scene.extensions.has_any(self.unbuilt, self.plan.candidate.torch)

    def is_better_than(self, other: "_Searched") -> bool:
        """Say whether this plan compiles less. Saving an extension's build is not worth an outdated package."""
        if not other.draft or (other.lacking and not self.lacking):
            return True
        assert self.draft
        recipes = self.scene.setting.recipes
        saves = extensions.effort(self.plan, recipes) < extensions.effort(other.plan, recipes)
        pairs = [(other.draft.versions.get(name), self.draft.versions.get(name)) for name in other.scene.requested]
        is_outdated = any(old and new and _generation(new) < _generation(old) for old, new in pairs)
        is_near = extensions.is_near(self.plan.candidate.torch, other.plan.candidate.torch)
        return saves and is_near and not is_outdated and len(self.lacking) <= len(other.lacking)


@dataclass(frozen=True)
class _Way:
    """What stands in the way, and the goal that gets past it."""

    obstacle: Finding
    goal: Goal | None = None
    action: str = ""
    """What the user is asked to allow, such as 'change torch==2.16.0 to torch==2.14.1'."""
    needs_consent: bool = True


class Strategy(Protocol):
    """Finds the best plan for a goal. A Planner is one: it changes an environment as little as it can."""

    def resolve(self, goal: Goal, *, may_download: bool = False) -> Resolution:
        """Return the best plan, and the goal from which the next search starts."""


class Planner:
    """Finds plans. It keeps nothing about a goal between calls: what has been learned comes in with the goal."""

    def __init__(self, setting: Setting, live: Path | None = None, *, relax: bool = False) -> None:
        """`live` is where the environment will be. With `relax`, pins may move unasked."""
        self.setting = setting
        self.relax = relax
        self._provider = LaneProvider(setting, live)
        self._reporter = setting.backends.context.reporter

    def resolve(self, goal: Goal, *, may_download: bool = False) -> Resolution:
        """Return the best plan for a goal. Raises NoPlanError if there is none."""
        goal = projects.prepared(self.setting, goal.with_limits(self.setting.backends.pip_settings.constraints))
        goal = extensions.with_windows_builds(self.setting, goal)
        for turn in count():
            try:
                found = self._as_releases(goal, may_download) or self._best(self.setting, goal, may_download)
                if found and found.draft and (fewer := projects.without_needless_builds(goal, found.plan)):
                    goal = fewer
                    continue
                if found and found.draft:
                    return self._resolution(self._with_wheels(found, may_download))
                way = self._way_past(goal, found)
            except NeedsConsentError as error:
                if not goal.may_build and (sources := projects.remote_sources(goal)):
                    rest = self.resolve(projects.without_lines(goal, sources), may_download=may_download)
                    return projects.with_unread(rest, sources)
                goal = self._with_consent(goal, [error.package], error)
                continue
            except TorchfixError as error:
                if not (fewer := projects.without_unreachable(goal, error)):
                    raise
                goal = fewer
                continue
            if not (way.goal and turn < _MOST_RELAXATIONS and (goal.request.project or self._is_allowed(way))):
                break
            goal = way.goal
        raise self._refusal(way, goal)

    def resolve_as_is(self, goal: Goal) -> Resolution | None:
        """Return the best plan for a goal, if it has one with nothing relaxed. Nobody is asked."""
        goal = goal.with_limits(self.setting.backends.pip_settings.constraints)
        try:
            found = self._best(self.setting, goal, may_download=False)
            return self._resolution(found) if found and found.draft else None
        except NoPlanError:
            return None

    def complete(self, goal: Goal, plan: Plan) -> Plan:
        """Give every package a file and a hash. An outline is first solved like any other plan, for its own torch."""
        if plan.unread:
            names = [f"{package.name} {package.version}".strip() for package in plan.unread]
            goal = self._with_consent(goal, names, NeedsConsentError(join_words(names, limit=30)))
        if plan.unread or not plan.complete:
            torch = plan.candidate.torch
            python = goal.request.python or plan.candidate.python.path or plan.candidate.python.version
            request = replace(goal.request, route=plan.route, python=None if self.setting.base else python)
            own = replace(goal, request=request).with_constraints([Pin(str(torch).replace(" ", "=="))])
            found = self._best(self.setting, own, may_download=True)
            if not (found and found.draft):
                raise ConflictError(f"The request cannot be met with {torch}")
            solved = self.equipped(own, found.plan)
            plan = replace(solved, candidate=replace(solved.candidate, reasons=plan.candidate.reasons))
        if not plan.complete:
            hint = "Run it without --offline, or with a cache that an earlier run has filled."
            raise TryAgainError("network", "The whole plan cannot be locked from the cache alone", hint)
        return with_hashes(self.setting, plan, goal.request)

    def alternates(self, resolution: Resolution, most: int, *, locked: bool) -> tuple[Plan, ...]:
        """Return the plans that would be tried next. Those of a larger request are outlines, for `complete`."""
        plans = list(resolution.alternates[:most])
        goal = resolution.goal
        if not locked or self.setting.has_other_packages(goal.request):
            return tuple(plans)
        if most and self._may_offer_conda(goal, resolution.plan):
            plans = [*self._on_conda(goal), *plans][:most]
        try:
            return tuple(filter(None, (self._locked_alternate(goal, plan) for plan in plans)))
        except TorchfixError as error:
            self._reporter.detail(f"Could not look up every alternate: {error.message}")
            return ()

    def equipped(self, goal: Goal, plan: Plan) -> Plan:
        """Return the plan with the compilers and libraries that it needs beyond its packages."""
        return with_tools(self.setting, goal, plan)

    def source_warnings(self, goal: Goal, plan: Plan | None) -> list[Finding]:
        """Say which default sources could not be reached."""
        if self.setting.from_recipes:
            return []
        known = tuple(self._provider.catalog(goal).known_builds(goal.request.names))
        context = replace(self._provider.context(self.setting, replace(goal, constraints=())), builds=known)
        return reasons.source_warnings(self.setting.backends, context, plan)

    def _best(self, setting: Setting, goal: Goal, may_download: bool, *, is_trial: bool = False) -> _Searched | None:
        """Return the search with the best plan or, if there is no plan, the one that explains most.

        A plan that must compile something stands only if no other Python does better, nor conda on a new path.
        """
        best: _Searched | None = None
        refusals = 0
        provider = self._provider if setting.base is self.setting.base else LaneProvider(setting)
        cost = partial(self._pins_without_wheels, setting, goal)

        def wants_conda() -> bool:
            return bool(best and best.unbuilt and not is_trial)

        for group in provider.groups(setting, goal, cost, wants_conda):
            scene = Scene(setting, goal, group, is_trial)
            if refusals > _MOST_REFUSALS or (best and not best.may_yield_to(scene)):
                continue
            self._reporter.phase("resolve", "Looking for a build that fits")
            own = projects.on_python(setting, goal, group.python)
            resolver = BackendResolver(setting, own, group, may_download=may_download)
            found = _search(Scene(setting, own, group, is_trial), resolver)
            refusals += resolver.refusals
            if goal.request.project and found:
                refusals += _MOST_REFUSALS // _MOST_PYTHONS + 1
            if found and found.draft and (best is None or found.is_better_than(best)):
                best = _noting_why(found, best)
                if best.is_final:
                    break
            elif best is None or (best.scene.group.keeps_torch and not best.draft):
                best = found
                if found and found.is_last:
                    break
        return best

    def _as_releases(self, goal: Goal, may_download: bool) -> _Searched | None:
        """Return a plan with prebuilt releases in the place of their makers' repositories, if there is one."""
        request, moves = extensions.as_releases(self.setting, goal.request, relax=self.relax)
        while moves:
            note = f"Changed {join_words(moves.values(), limit=1000)}, which is prebuilt."
            found = self._best(self.setting, replace(goal, request=request).with_note(note), may_download)
            if not (found and found.draft) or moves.keys() <= set(found.unbuilt):
                return None
            if moves.keys().isdisjoint(found.unbuilt):
                return found
            names = moves.keys() - set(found.unbuilt)
            request, moves = extensions.as_releases(self.setting, goal.request, names, relax=self.relax)
        return None

    def _pins_without_wheels(self, setting: Setting, goal: Goal, python: Python) -> int:
        """Count the exact pins that have no wheel for a Python. The further their wheels are, the more they count."""
        if setting.base or goal.request.python or goal.request.route == "conda":
            return 0
        exact = filter(None, (re.fullmatch(r"[\w.\[\],-]+==([\w.]+)", spec) for spec in goal.request.specs))
        versions = {name_of(pin[0]): pin[1] for pin in exact if name_of(pin[0]) not in setting.recipes.family}
        lacking = lacking_wheels(setting, versions, python).values()
        minor = version_tuple(python.minor)[1]
        distances = [min(abs(version_tuple(abi)[1] - minor) for abi in abis) for abis in lacking]
        # A project has a Python of its own to prefer.
        return 100 * len(distances) + (0 if goal.request.project else max(distances, default=0))

    def _with_wheels(self, found: _Searched, may_download: bool) -> _Searched:
        """With --relax, move a pin that would be compiled to the nearest release that has a wheel."""
        goal = found.scene.goal
        python = found.scene.group.python
        lacking = built_for_lack_of_wheels(self.setting, found.plan) if self.relax else {}
        nearest = {}
        for release in lacking:
            others = [each for each in self.setting.releases.of(release.name) if not each.version.is_prerelease]
            wheels = [each.version for each in others if each.wheel_for(self.setting.machine, python)]
            nearest[release.name] = relaxing.nearest_version(release.version, wheels)
        if self.relax and found.unbuilt:
            nearest |= found.scene.extensions.nearest_prebuilt()
        request, moves = relaxing.repinned(goal.request, nearest)
        if not moves:
            return found
        note = f"Relaxed {join_words(moves, limit=1000)}. The pinned releases have no wheels for Python {python.minor}."
        pinned = replace(
            request, python=request.python or (None if self.setting.base else python.path or python.version)
        )
        moved = self._best(self.setting, replace(goal, request=pinned).with_note(note), may_download)
        return moved if moved and moved.draft else found

    def _resolution(self, found: _Searched) -> Resolution:
        """Add the plan's tools, its reasons and its warnings, which are all looked up in the facts."""
        assert found.draft
        goal = found.scene.goal
        group = found.scene.group
        facts = found.search.facts
        plan = self.equipped(goal, found.plan)
        warnings = [*plan.candidate.warnings, *goal.warnings, *reasons.remaining_warnings(facts, found.draft)]
        if plan.complete:
            explainer = Explainer(found.scene, facts, self._any_plan, found.draft)
            if hollow := explainer.hollow_release():
                raise NoPlanError(hollow.code, hollow.summary, hollow.remedy, [hollow])
            warnings += [] if goal.request.project else explainer.held_back()
            warnings += found.scene.extensions.warnings(found.draft)
            warnings += reasons.source_build_warnings(plan, built_for_lack_of_wheels(self.setting, plan))
        sentences = [
            *goal.notes,
            *projects.family_moves(goal, plan),
            *(kept.reason for kept in [goal.keeps_torch] if kept),
            *self.setting.backends.pip_settings.notes,
            *reasons.why_chosen(group, facts, found.draft, found.scene.requested),
            *found.scene.extensions.reasons(found.draft),
            *plan.candidate.reasons,
        ]
        if plan.route == "conda" and self._provider.may_try_conda(goal.request):
            sentences += self._why_no_wheels(goal)
        elif self._may_offer_conda(goal, plan):
            sentences.append("conda-forge has CPU-only builds, of about 0.5 GB with all they need. Add --route conda.")
        pins = reasons.pins_that_count(found.draft, found.scene.requested)
        candidate = replace(
            plan.candidate, reasons=tuple(dict.fromkeys(sentences)), warnings=tuple(warnings), pins=pins
        )
        others = [outline(each, group.route, plan.platform) for each in reasons.runners_up(group, facts, found.draft)]
        return Resolution(replace(plan, candidate=candidate), goal, tuple(others))

    def _any_plan(self, setting: Setting, goal: Goal, may_compile: Collection[str] = ()) -> Versions | None:
        try:
            found = self._best(setting, goal, may_download=False, is_trial=True)
        except TorchfixError:
            return None
        if not (found and found.draft and found.draft.plan):
            return None
        compiled = {release.name for release in built_for_lack_of_wheels(setting, found.draft.plan)}
        return found.draft.versions if compiled.issubset(may_compile) else None

    def _may_offer_conda(self, goal: Goal, plan: Plan) -> bool:
        """Say whether the plan has gigabytes of CUDA that nothing will use, where conda may have a CPU build."""
        variant = plan.candidate.torch.variant
        is_oversized = self._provider.context(self.setting, goal).backend in (None, "cpu") and bool(
            variant and variant.is_cuda
        )
        return is_oversized and plan.route == "pip" and self._provider.may_try_conda(goal.request)

    def _on_conda(self, goal: Goal) -> Iterator[Plan]:
        goal = replace(goal, request=replace(goal.request, route="conda"))
        try:
            group = next(self._provider.groups(self.setting, goal, lambda python: 0), None)
        except TorchfixError as error:
            self._reporter.detail(f"No conda plans: {error.message}")
            return
        if group and not group.lanes[0].torch.is_wheel:
            candidate = reasons.with_reasons(group.lanes[0].candidate, group.ranking.context)
            yield outline(candidate, "conda", self.setting.platform)

    def _locked_alternate(self, goal: Goal, plan: Plan) -> Plan | None:
        try:
            return with_tools(self.setting, goal, lock(self.setting, goal, plan.candidate, plan.route))
        except StepFailedError:
            return None

    def _why_no_wheels(self, goal: Goal) -> list[str]:
        goal = replace(goal, request=replace(goal.request, route="pip"))
        if "default" in self.setting.backends.indexes.skipped:
            return []
        if next(self._provider.groups(self.setting, goal, lambda python: 0), None):
            return []
        finding, _ = self._no_torch_fits(goal)
        return [f"No wheels fit, so the plan takes conda's builds. {finding.summary}."]

    def _with_consent(self, goal: Goal, packages: Sequence[str], error: NeedsConsentError) -> Goal:
        """Ask once to run the source packages that are in the way. Raises NoPlanError if the user does not agree."""
        names = join_words(packages, limit=30)
        question = f"Only the build code of {names} knows the requirements. Run that code?"
        if goal.may_build or not (self._reporter.interactive and self._reporter.confirm(question)):
            raise error
        return replace(goal, may_build=True)

    def _is_allowed(self, way: _Way) -> bool:
        if self.relax or not way.needs_consent:
            return True
        question = f"{way.obstacle.summary}. {way.action[0].upper()}{way.action[1:]}?"
        return self._reporter.interactive and self._reporter.confirm(question, "--relax")

    def _refusal(self, way: _Way, goal: Goal) -> TorchfixError:
        self.setting.backends.indexes.hosts.raise_if_builds_were_lost()
        finding = way.obstacle
        if kept := goal.keeps_torch:
            finding = replace(finding, evidence=(*finding.evidence, kept.reason), remedy=kept.remedy)
        finding = _with_files(finding, goal.request)
        if way.goal and not self.relax:
            finding = replace(finding, remedy=f"Add --relax to {way.action}.")
        kind = HostError if finding.scope == "host" else NoPlanError
        return kind(finding.code, finding.summary, finding.remedy, [finding, *self.source_warnings(goal, None)])

    def _way_past(self, goal: Goal, found: _Searched | None) -> _Way:
        if found:
            goal = found.scene.goal
            obstacle, packages = Explainer(found.scene, found.search.facts, self._any_plan).dead_end()
            if unpinned := projects.without_pins_against_names(goal, found.search.facts, self.setting.recipes.family):
                return _Way(obstacle, unpinned)
        else:
            (obstacle, relaxation), packages = self._no_torch_fits(goal), frozenset(["torch"])
        is_project = goal.request.project is not None and obstacle.scope != "host"
        if is_project and (looser := projects.before_loosening(goal, obstacle, packages, self.setting.recipes.family)):
            return _Way(obstacle, looser, needs_consent=False)
        if not found and (unlocked := _without_locked_torch(goal, self.setting.recipes.family)):
            return _Way(obstacle, unlocked, needs_consent=False)
        if found:
            obstacle, relaxation = self._dead_end(found, obstacle, packages)
        if found and is_project and not (relaxation and relaxation.moves):
            lanes = found.scene.group.lanes
            return _Way(obstacle, projects.after_loosening(goal, obstacle, packages, found.search.facts, lanes))
        if relaxation and relaxation.moves:
            return self._relaxed(goal, obstacle, relaxation)
        if self._provider.catalog(goal).cutoff and obstacle.code in ABOUT_FIT:
            return self._past_cutoff(goal, obstacle)
        return _Way(obstacle)

    def _relaxed(self, goal: Goal, obstacle: Finding, relaxation: Relaxation) -> _Way:
        # Whoever gives a lock as a file asks for the torch stack to be chosen anew, so that needs no more consent.
        is_expected = relaxing.moves_only_torchs_stack(goal.limited, relaxation, self.setting.recipes)
        constraints = tuple(line for line in relaxation.request.constraints if line not in goal.limits)
        relaxed = replace(goal, request=replace(relaxation.request, constraints=constraints))
        relaxed = relaxed.with_note(f"Relaxed {join_words(relaxation.moves, limit=1000)}. {obstacle.summary}.")
        return _Way(obstacle, relaxed, f"change {join_words(relaxation.moves, limit=8)}", not is_expected)

    def _past_cutoff(self, goal: Goal, obstacle: Finding) -> _Way:
        """The GPU is newer than the project. Its other packages still come from their day."""
        versions = [
            build.version for tier in self._provider.tiers(goal) for build in tier.builds(()) if build.name == "torch"
        ]
        goal = replace(goal, near=goal.near or max(versions, default=None), ignores_cutoff=True)
        goal = goal.with_note("No torch from before --exclude-newer fits, so it and what it needs are later.")
        return _Way(obstacle, goal, "take the nearest torch from after --exclude-newer")

    def _dead_end(
        self, found: _Searched, obstacle: Finding, packages: frozenset[str]
    ) -> tuple[Finding, Relaxation | None]:
        def solve(request: Request) -> Versions | None:
            with suppress(TorchfixError):
                other = self._best(self.setting, replace(found.scene.goal, request=request), may_download=False)
                return other.draft.versions if other and other.draft else None
            return None

        if found.scene.extensions.is_cause_of(obstacle):
            return obstacle, found.scene.extensions.way_past(obstacle, solve)
        if obstacle.scope == "host":
            return obstacle, None
        try:
            return obstacle, self._loosened(found, ConflictError(obstacle.summary, (), packages))
        except ConflictError as remaining:
            if remaining.packages <= packages:
                return obstacle, None
            return replace(obstacle, evidence=(*obstacle.evidence, f"With looser pins: {remaining.message}.")), None

    def _loosened(self, found: _Searched, conflict: ConflictError) -> Relaxation | None:
        """Loosen the pins that the dead end's facts name, until the same lanes can be locked."""
        goal = found.scene.goal
        group = found.scene.group
        facts = tuple(fact for fact in found.search.facts if not fact.is_refusal)

        def solve(request: Request) -> Plan:
            self._reporter.phase("resolve", "Looking for the nearest versions that agree")
            resolver = BackendResolver(self.setting, replace(goal, request=request, limits=()), group)
            plan = Search(resolver, {}, found.scene.inspect, facts).solve().plan
            assert plan
            return plan

        patch = relaxing.any_patch_of_python(goal.limited, group.lanes[0].candidate, conflict)
        return patch or relaxing.loosen(goal.limited, conflict, solve, self.setting.recipes)

    def _no_torch_fits(self, goal: Goal) -> tuple[Finding, Relaxation | None]:
        """Say why no build of torch fits, with the nearest request that has one."""
        setting = self.setting
        indexes = setting.backends.indexes
        if "default" in indexes.skipped and not setting.from_recipes:
            raise indexes.skipped["default"]
        contexts = [self._provider.context(setting, goal, tier) for tier in self._provider.tiers(goal)]
        everywhere = tuple(self._provider.catalog(goal).known_builds(goal.request.names, everywhere=True))
        finding, relaxation = relaxing.explain_tiers(contexts, everywhere, is_change=setting.base is not None)
        remedy = "Loosen the pins or constraints."
        if len({gpu.arch for machine in setting.machines for gpu in machine.gpus}) > 1:
            remedy = "Make one environment for each kind of GPU."
        elif indexes.torch_root is None or ("torch-index" in indexes.skipped and not setting.from_recipes):
            remedy = (
                "PyTorch's own index has more variants, and was not used. Name it, or a mirror, with --torch-index."
            )
        elif setting.base:
            remedy = "Another Python may have a build that fits: `torchfix install --replace --python X.Y`."
        evidence = (*finding.evidence, *ways_round(setting.machines, setting.recipes))
        return replace(finding, evidence=evidence, remedy=remedy), relaxation


def _with_files(finding: Finding, request: Request) -> Finding:
    """Say where the pins that a refusal quotes are written, if more than one file is involved."""
    if len({line.file for line in request.stated}.union(request.files)) < 2:
        return finding
    words = {word.strip(".,;:()") for word in " ".join((finding.summary, *finding.evidence)).split()}
    quoted = [line for line in request.stated if line.text in words and parsed(line.text).specifier]
    return replace(finding, evidence=(*finding.evidence, *(f"{line.text} is in {line.where}." for line in quoted)))


def _without_locked_torch(goal: Goal, family: Collection[str]) -> Goal | None:
    """Trade a lock's versions of the torch family for the nearest that fit. The project's own limits stay."""
    request = goal.request
    freed = set(request.movable).intersection(family)
    pins = [line for line in request.constraints if name_of(line) in freed]
    versions = [version for pin in on("torch", map(parsed, pins)) for version in bounds(pin.specifier)]
    if not versions:
        return None
    constraints = tuple(line for line in request.constraints if line not in pins)
    request = replace(request, constraints=constraints, movable=tuple(sorted(set(request.movable) - freed)))
    note = f"The lock's torch {max(versions)} has no build that fits, so the nearest that does is taken."
    return replace(goal, request=request, near=max(versions)).with_note(note)


def _search(scene: Scene, resolver: BackendResolver) -> _Searched | None:
    """Search one group of lanes. The installed torch stays unless a newer release's own metadata asks for another."""
    group = scene.group
    if group.keeps_torch and not scene.goal.keeps_torch and (scene.requested or scene.goal.request.direct):
        if resolver.torch_for(()) not in (None, group.lanes[0].torch.version):
            return None
    wanted = {} if scene.is_trial else {name: package.versions for name, package in scene.requested.items()}
    search = Search(resolver, wanted, scene.inspect)
    draft = search.run_fairly()
    if (
        group.keeps_torch
        and not scene.goal.keeps_torch
        and not (group.lanes and all(group.lanes[0].companions.values()))
    ):
        return None
    return _Searched(scene, search, draft) if group.lanes else None


def _generation(version: Version) -> tuple[int, ...]:
    """Before version 1, each minor version is one."""
    return version.release[: 1 if version.major else 2]


def _noting_why(found: _Searched, first: _Searched | None) -> _Searched:
    """Say why an earlier Python, or the wheels, were passed over."""
    if first is None:
        return found
    why = "the request cannot be met there"
    if first.draft and first.lacking:
        why = f"there are no wheels of {join_words(first.lacking, limit=4)} for it"
    elif first.draft:
        why = f"{join_words(first.unbuilt)} would have to be compiled there, for {first.plan.candidate.torch}"
    goal = found.scene.goal
    if first.scene.group.route != found.scene.group.route:
        goal = goal.with_note(f"Not a virtual environment, but conda's: {why}. `--route pip` insists on one.")
    elif first.scene.group.python.minor != found.scene.group.python.minor:
        goal = goal.with_note(f"Not Python {first.scene.group.python.minor}: {why}.")
    return replace(found, scene=replace(found.scene, goal=goal))
