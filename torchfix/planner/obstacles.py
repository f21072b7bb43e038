"""Why a release cannot be used, looked up in a search's facts. Advice is given only after planning with it."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchfix.model.finding import Code, Finding
from torchfix.model.plan import Rejection
from torchfix.model.request import Request, name_of
from torchfix.model.specs import applying, can_hold_together, on, parsed
from torchfix.model.text import join_words
from torchfix.model.variant import version_tuple
from torchfix.planner.facts import NO_LANE, Draft, Incompatibility, Lane, Versions
from torchfix.planner.goal import Goal, Setting
from torchfix.planner.ranking import Screen
from torchfix.planner.search import best_choice
from torchfix.planner.sources import Scene, built_for_lack_of_wheels
from torchfix.rules.fit import floor_of

_MOST_WITH_ADVICE = 6
_FEWEST_MOVED_TO_EXTRAS = 3
_ITSELF = "a fault in its later releases"
_CLOSEST_FIRST = ("ruled-out", "constrained", "companion-mismatch", "numpy-abi", "driver-too-old", "arch-unsupported")
_BLAMED: dict[Code, str] = {
    "driver-too-old": "the driver",
    "arch-unsupported": "the GPU",
    "system-library-too-old": "the operating system",
    "python-unsupported": "the Python version",
}


@dataclass(frozen=True)
class Advice:
    """Something that the user could do, and what it would change."""

    text: str
    driver: str | None = None
    python: str | None = None
    without: str | None = None
    """The package whose pins would be lifted."""
    asks: str | None = None
    """A requirement that would be added."""


@dataclass(frozen=True)
class Obstacle:
    """What stands between a package and one of its releases."""

    by: str
    """A noun phrase: 'the driver'."""
    evidence: tuple[str, ...]
    advice: Advice | None = None
    code: Code = "no-plan"

    def after(self, *clauses: str) -> "Obstacle":
        """Return the obstacle with these clauses before its evidence."""
        return replace(self, evidence=(*(f"{clause}." for clause in clauses), *self.evidence))


@dataclass(frozen=True)
class Explainer:
    """Reads the facts of a search that has ended."""

    scene: Scene
    facts: Sequence[Incompatibility]
    any_plan: Callable[[Setting, Goal, Collection[str]], Versions | None]
    """Finds some plan for other machines or another goal, in which only the named packages lack their wheels."""
    draft: Draft | None = None
    """The plan, if there is one."""
    _followed: dict[Advice, Versions | None] = field(default_factory=dict)

    def held_back(self) -> list[Finding]:
        """Return a warning for each requested package that is behind its newest release."""
        warnings = []
        for number, (name, version, newer) in enumerate(self._behind_newest()):
            obstacles = self._obstacles(name, newer)
            remedy = ""
            if number < _MOST_WITH_ADVICE:
                obstacles, remedy = self._proven_first(obstacles, self._floors(name, version))
            if obstacles:
                summary = f"{name} is held at {version} by {obstacles[0].by}; its newest release is {newer[0]}"
                warnings.append(
                    Finding("package-held-back", summary, obstacles[0].evidence, remedy, "warning", package=name)
                )
        return warnings

    def hollow_release(self) -> Finding | None:
        """Report an old release that resolves only because it keeps all that it needs in extras, as sglang's do."""
        for name, version, newer in self._behind_newest():
            if self._is_hollow(name, newer[0]):
                obstacles, remedy = self._proven_first(self._obstacles(name, newer), self._floors(name, version))
                obstacle = obstacles[0]
                summary = f"{name} {newer[0]} is ruled out by {obstacle.by}, and no older release would run"
                hollow = f"{name} {version} can be installed only because it leaves what it needs to its extras."
                remedy = f"{remedy} To install it all the same, ask for {name}=={version}.".strip()
                return Finding(obstacle.code, summary, (*obstacle.evidence, hollow), remedy, package=name)
        return None

    def dead_end(self) -> tuple[Finding, frozenset[str]]:
        """Say why there is no plan, and which packages have a part in that."""
        fact = self._blocking_fact()
        causes = list(_causes(fact))
        packages = frozenset(
            name for each in causes for name in (each.package, each.other, *(each.cause.packages or ())) if name
        )
        root = causes[-1]
        if root.cause.finding.scope == "host":
            return root.cause.finding, packages
        obstacles, remedy = self._proven_first(list(self._obstacles_of(fact, fact.package)), ())
        obstacle = obstacles[0]
        if root.is_refusal:
            hint = "Check the names, and loosen the pins that conflict. -v shows the resolver's full report."
            # The conflict may be with a pin that the user never wrote.
            evidence = obstacle.evidence[1:] if obstacle.by in _BLAMED.values() else ()
            evidence += tuple(filter(None, map(self.scene.setting.backends.indexes.why_bound, sorted(packages))))
            return replace(root.cause.finding, evidence=evidence, remedy=remedy or hint), packages
        finding = replace(
            root.cause.finding, severity="error", constraints=(), remedy=remedy or root.cause.finding.remedy
        )
        if finding.code == "no-plan" or not finding.summary:
            code = obstacle.code if finding.summary else finding.code
            summary = _subject(root, self._newest(root))
            if obstacle.by != _ITSELF:
                summary += f", which {obstacle.by} rules out"
            evidence = tuple(line for line in obstacle.evidence if line[:-1] not in summary)
            finding = replace(
                finding,
                code=code,
                summary=summary[0].upper() + summary[1:] if summary.startswith("a ") else summary,
                evidence=evidence,
            )
        return finding, packages

    def _newest(self, fact: Incompatibility) -> Version | None:
        package = self.scene.requested.get(fact.package)
        return next((each for each in package.versions if fact.covers({fact.package: each})), None) if package else None

    def _blocking_fact(self) -> Incompatibility:
        """Prefer what keeps every release of one requested package out of every lane."""
        lanes = self.scene.group.lanes
        firm = [fact for fact in self.facts if fact.is_firm and not fact.adds]
        for name, package in self.scene.requested.items():
            about = [fact for fact in firm if fact.package == name or (fact.cause.behind and not fact.package)]
            blocking = [[fact for fact in about if fact.covers({name: each})] for each in package.versions]
            if best_choice(lanes, {name: package.versions}, tuple(chain.from_iterable(blocking))) is None:
                return _against_all(blocking, lanes)
        return _broadest(firm, lanes)

    def _behind_newest(self) -> Iterator[tuple[str, Version, list[Version]]]:
        assert self.draft
        listed = {name: package.versions for name, package in self.scene.requested.items()}
        for name in self._free_companions():
            listed[name] = sorted(self.scene.group.versions_of(name), reverse=True)
        for name, versions in listed.items():
            version = self.draft.versions.get(name)
            if version and (newer := [each for each in versions if each > version and not each.is_prerelease]):
                yield name, version, newer

    def _free_companions(self) -> list[str]:
        """Whoever limits one of the torch family expects the others to follow. So does one who wants only PyTorch."""
        assert self.draft
        request = self.scene.goal.limited
        needs = map(parsed, (*request.specs, *request.constraints))
        is_limited = any(
            need.name in self.scene.setting.recipes.family and (need.specifier or need.url) for need in needs
        )
        if is_limited or not self.scene.requested:
            return []
        new = [
            build for build in self.draft.lane.candidate.companions if build.is_wheel and build.source != "installed"
        ]
        return [build.name for build in new if build.name in request.names]

    def _floors(self, name: str, version: Version) -> tuple[str, ...]:
        """Advice counts if it gives a newer release of this package, and no older one of those before it."""
        assert self.draft
        names = [*self.scene.requested, name]
        before = [other for other in names[: names.index(name)] if other in self.draft.versions]
        return (*(f"{other}>={self.draft.versions[other]}" for other in before), f"{name}>{version}")

    def _obstacles(self, name: str, newer: Sequence[Version]) -> list[Obstacle]:
        """The Python or the platform is the cause only if it rules out every newer release."""
        assert self.draft
        if name not in self.scene.requested:
            need = parsed(f"{name}=={newer[0]}")
            obstacle = self._for_lanes(lambda lane: lane.meets(need), [need], name)
            return [obstacle.after(f"{name} {newer[0]} is not built for {self.draft.lane.torch}")]
        blocking = [self._against({**self.draft.versions, name: version}, name) for version in newer]
        request = self.scene.goal.request
        if request.python or request.python_range:
            # Whoever names a Python knows that packages leave old ones behind.
            blocking = [
                facts for facts in blocking if not any("requires Python" in fact.cause.clause for fact in facts)
            ]
        if not any(blocking):
            return []
        obstacles = list(self._obstacles_of(_hardest(blocking, self.scene.group.lanes), name))
        release = self.scene.requested[name].releases.get(newer[0])
        text = f"Ask for {name}>={newer[0]}"
        if release and release.source and not release.wheel_for(self.scene.setting.machine, self.scene.group.python):
            text += " to build it from source"
        return [*obstacles, replace(obstacles[0], advice=Advice(f"{text}.", asks=f"{name}>={newer[0]}"))]

    def _against(self, versions: Versions, name: str) -> list[Incompatibility]:
        assert self.draft
        about = [fact for fact in self.facts if fact.package == name or name in dict(fact.given)]
        about = [fact for fact in about if fact.covers(versions) and not fact.adds]
        read = [fact for fact in about if not fact.is_refusal]
        # If there are lanes that would suit the release, then it is out because the resolver refused it in those.
        suiting = [lane for lane in self.scene.group.lanes if not any(fact.rules_out(lane) for fact in read)]
        refusals = [fact for fact in about if suiting and all(map(fact.rules_out, suiting))]
        return refusals or [fact for fact in about if fact.rules_out(self.draft.lane)]

    def _obstacles_of(self, fact: Incompatibility, name: str) -> Iterator[Obstacle]:
        """Yield what may be behind a fact, the most likely first."""
        cause = fact.cause
        if cause.behind:
            own = [] if cause.clause == cause.behind.cause.clause else [_report(fact)]
            own = own if cause.behind.package not in ("", fact.package) else []
            yield from (
                obstacle.after(*own) for obstacle in self._obstacles_of(cause.behind, cause.behind.package or name)
            )
        elif fact.is_refusal:
            report = self._stated_limit(fact) or _report(fact)
            yield from (obstacle.after(report) for obstacle in self._among(cause.packages or frozenset(), name))
        elif cause.by:
            yield Obstacle(
                cause.by, (f"{cause.clause}.",), self._for_machine(cause.driver, cause.python), cause.finding.code
            )
        elif fact.other and fact.other not in self.scene.setting.recipes.family:
            yield from (obstacle.after(cause.clause) for obstacle in self._among(frozenset([fact.other]), name))
        elif fact.needs is NO_LANE:
            yield Obstacle(_ITSELF, (f"{cause.clause}.",))
        else:
            needs = [fact.needs] if isinstance(fact.needs, Requirement) else []
            yield self._for_lanes(lambda lane: not fact.rules_out(lane), needs, name).after(cause.clause)

    def _stated_limit(self, refusal: Incompatibility) -> str | None:
        """Find a package of the plan whose own metadata keeps the refused releases out."""
        plan = self.draft.plan if self.draft else None
        for package in plan.packages if plan else ():
            if package.name not in (refusal.cause.packages or ()):
                continue
            extras = self.scene.requested[package.name].extras if package.name in self.scene.requested else ()
            setting = self.scene.setting
            needs = setting.releases.requirements(package, setting.platform, self.scene.group.python, extras)
            for need in on(refusal.package, needs):
                if not can_hold_together(need.specifier, SpecifierSet(refusal.versions)):
                    return f"{package.name} {package.version} requires {need.name}{need.specifier}"
        return None

    def _among(self, packages: frozenset[str], name: str) -> Iterator[Obstacle]:
        """Yield the user's pins on some packages, then torch's pins on them, then the packages themselves."""
        request = self.scene.goal.request
        stated = [need for need in map(parsed, (*request.specs, *request.constraints)) if need.specifier]
        for other in dict.fromkeys(name_of(need.name) for need in stated):
            if other in packages - {name}:
                # The resolver does not say which of several pins on one package is in the way.
                line = other + str(SpecifierSet(",".join(str(need.specifier) for need in on(other, stated))))
                yield Obstacle(line, (), Advice(f"Ask for {other} in place of {line}.", without=other))
        lane = self.draft.lane if self.draft else self.scene.group.lanes[0]
        for pin in lane.candidate.pins:
            if name_of(pin) in packages and not all(pin in other.candidate.pins for other in self._unfit_lanes()):
                obstacle = self._for_lanes(lambda other, pin=pin: pin not in other.candidate.pins, [], name)  # type: ignore[misc]
                yield obstacle.after(f"{lane.torch} needs {pin}")
        for other in self.scene.requested:
            if name and other in packages - {name} and self.draft and other in self.draft.versions:
                advice = Advice(f"Install {name} without {other}, in an environment of its own.", without=f"-{other}")
                yield Obstacle(f"{other} {self.draft.versions[other]}", (), advice)
        yield Obstacle("a conflict among its dependencies", ())

    def _unfit_lanes(self) -> list[Lane]:
        group = self.scene.group
        screen = Screen(group.ranking.context)
        return [group.lane_of(rejection, screen) for rejection in group.ranking.rejections]

    def _for_lanes(self, suits: Callable[[Lane], bool], needs: Sequence[Requirement], name: str) -> Obstacle:
        """Say why the plan is in none of the lanes that suit a release."""
        group = self.scene.group
        request = self.scene.goal.limited
        stated = applying((*request.specs, *request.constraints), self.scene.setting.platform, group.python.version)
        on_family = [pin for pin in stated if pin.name in self.scene.setting.recipes.family and pin.specifier]
        if usable := list(filter(suits, group.lanes)):
            return self._for_another_package(usable[0], name)
        rejections = [
            each for each, lane in zip(group.ranking.rejections, self._unfit_lanes(), strict=True) if suits(lane)
        ]
        if rejections:
            return self._rejected(min(rejections, key=_distance))
        for pin in on_family:
            line = f"{pin.name}{pin.specifier}"
            advice = Advice(f"Ask for {pin.name} in place of {line}.", without=pin.name)
            return Obstacle(line, (f"The request has {line}.",), advice)
        if group.keeps_torch:
            ask = next((Advice(f"Add {need} to the request.", asks=str(need)) for need in needs), None)
            return Obstacle("the installed torch", (f"{group.lanes[0].torch} stays.",), ask)
        wanted = join_words(needs) or "build of torch that would do"
        if self.scene.goal.keeps_torch:
            return Obstacle("the installed torch", (f"The sources have no {wanted} for {group.lanes[0].torch}.",))
        return Obstacle("the range of torch builds on offer", (f"The sources have no {wanted} here.",))

    def _for_another_package(self, lane: Lane, name: str) -> Obstacle:
        versions = (
            self.draft.versions
            if self.draft
            else {each: found.versions[0] for each, found in self.scene.requested.items()}
        )
        for fact in self.facts:
            other = (fact.package if fact.is_firm else "") or fact.cause.finding.package or name
            if other != name and (fact.is_firm or not fact.package) and fact.covers(versions) and fact.rules_out(lane):
                advice = Advice(f"Put {name} and {other} in separate environments.", without=f"-{other}")
                return Obstacle(other, (f"{fact.cause.clause}.",), advice)
        return Obstacle("the other packages", (f"They do not all work with {lane.torch}.",))

    def _rejected(self, rejection: Rejection) -> Obstacle:
        setting = self.scene.setting
        evidence: tuple[str, ...] = (f"{rejection.build} cannot be used: {rejection.why}.",)
        if rejection.finding:
            evidence = rejection.finding.evidence[:1]
        floor = None
        if rejection.code == "driver-too-old":
            floor = floor_of(rejection.build.variant, setting.machine.system, setting.recipes)
        python = None
        if rejection.code == "python-unsupported":
            python = min(rejection.build.pythons, key=version_tuple, default=None)
        if rejection.code not in _BLAMED:
            return Obstacle("the range of torch builds on offer", evidence)
        return Obstacle(_BLAMED[rejection.code], evidence, self._for_machine(floor, python), rejection.code)

    def _for_machine(self, driver: str | None, python: str | None) -> Advice | None:
        setting = self.scene.setting
        if python:
            return Advice(f"Add --python {python}.", python=python)
        archs = filter(None, (setting.recipes.arch(gpu.arch) for machine in setting.machines for gpu in machine.gpus))
        if driver and all(version_tuple(driver)[0] <= version_tuple(row.last_driver or driver)[0] for row in archs):
            return Advice(f"Update the driver to {driver} or later.", driver=driver)
        return None

    def _proven_first(self, obstacles: list[Obstacle], floors: Sequence[str]) -> tuple[list[Obstacle], str]:
        """Put first the obstacle whose advice leads to a plan, and return that advice."""
        for obstacle in () if self.scene.goal.request.project else obstacles:
            if obstacle.advice and self._works(obstacle.advice, floors):
                return [obstacle, *obstacles], obstacle.advice.text
        return obstacles, ""

    def _works(self, advice: Advice, floors: Sequence[str]) -> bool:
        earlier = self._followed.get(advice)
        if earlier and all(earlier.get(need.name, "0") in need.specifier for need in map(parsed, floors)):
            return True
        plan = self.draft.plan if self.draft else None
        sources = [release.name for release in built_for_lack_of_wheels(self.scene.setting, plan)] if plan else []
        if advice.asks:
            sources.append(name_of(advice.asks))
        self._followed[advice] = self.any_plan(*self._following(advice, floors), sources)
        return self._followed[advice] is not None

    def _following(self, advice: Advice, floors: Sequence[str]) -> tuple[Setting, Goal]:
        setting = self.scene.setting
        request = self.scene.goal.request
        if advice.driver:
            machines = [
                replace(each, driver=max(each.driver or "0", advice.driver, key=version_tuple), cuda=None)
                for each in setting.machines
            ]
            setting = replace(setting, machines=tuple(machines))
        if advice.python:
            setting = replace(setting, base=None)
        request = replace(_without(request, advice.without), python=advice.python or request.python or self._python())
        if advice.asks:
            request = replace(request, specs=(*request.specs, advice.asks))
            floors = floors[-1:]
        return setting, replace(self.scene.goal, request=request, may_build=False).with_limits(floors)

    def _python(self) -> str | None:
        """Advice for a plan is tried on the plan's Python, since that is the one that the user would get again."""
        if self.draft is None or self.scene.setting.base:
            return None
        return self.scene.group.python.path or self.scene.group.python.version

    def _is_hollow(self, name: str, newest: Version) -> bool:
        assert self.draft and self.draft.plan
        setting = self.scene.setting
        package = self.scene.requested.get(name)
        python = self.scene.group.python
        if package is None or package.extras or newest not in package.releases:
            return False
        wheel = next(
            filter(None, (each.wheel_for(setting.machine, python) for each in package.releases.values())), None
        )
        locked = next((each for each in self.draft.plan.packages if each.name == name and each.is_wheel), None)
        if not (wheel and locked):
            return False
        required = setting.releases.required_names(wheel, setting.platform, python)
        missing = required - setting.releases.required_names(locked, setting.platform, python)
        return "torch" in missing and len(missing & setting.releases.mentioned_names(locked)) >= _FEWEST_MOVED_TO_EXTRAS


def _hardest(blocking: Sequence[Sequence[Incompatibility]], lanes: Sequence[Lane]) -> Incompatibility:
    """Of the facts against each of some releases, pick one against the newest that has a file for this Python."""
    with_file = [facts for facts in blocking if facts and not any(map(_is_about_files, facts))]
    facts = next(iter(with_file or filter(None, blocking)))

    def vagueness(fact: Incompatibility) -> tuple[bool, ...]:
        is_unexplained = fact.is_refusal and not fact.cause.behind
        return is_unexplained, not fact.package, not all(map(fact.rules_out, lanes)), "," in fact.versions

    return min(facts, key=vagueness)


def _against_all(blocking: Sequence[Sequence[Incompatibility]], lanes: Sequence[Lane]) -> Incompatibility:
    """If the releases that do resolve would not run on the machine, no change of pins would help."""
    fact = _hardest(blocking, lanes)
    if not fact.is_refusal or fact.cause.behind:
        return fact
    return next(filter(_is_about_the_machine, chain.from_iterable(blocking)), fact)


def _broadest(facts: Sequence[Incompatibility], lanes: Sequence[Lane]) -> Incompatibility:
    """What rules out only some of the lanes does not explain why none is left."""
    general = [fact for fact in facts if not (fact.package or fact.given or fact.is_refusal)]
    if left := [lane for lane in lanes if not any(fact.rules_out(lane) for fact in general)]:
        lanes, facts = left, [fact for fact in facts if fact not in general] or facts
    return min(facts, key=lambda fact: (bool(fact.package or fact.given), not fact.rules_out(lanes[0])))


def _is_about_the_machine(fact: Incompatibility) -> bool:
    return any(each.cause.by in _BLAMED.values() for each in _causes(fact))


def _is_about_files(fact: Incompatibility) -> bool:
    return fact.needs is NO_LANE and fact.cause.finding.severity == "note"


def _causes(fact: Incompatibility | None) -> Iterator[Incompatibility]:
    while fact:
        yield fact
        fact = fact.cause.behind


def _subject(fact: Incompatibility, version: Version | None) -> str:
    if fact.cause.finding.summary or version is None or not isinstance(fact.needs, Requirement):
        return fact.cause.clause.partition(": ")[0]
    return f"{fact.package} {version} needs {fact.needs}"


def _report(fact: Incompatibility) -> str:
    """The resolver takes every limit that it is given for one of the user's, also the release that was only tried."""
    tried = rf",? and you require {re.escape(fact.package)}(\[.*?\])?[=<>!][^ ]*$"
    return re.sub(tried, "", fact.cause.clause).replace("you require", "the plan needs")


def _distance(rejection: Rejection) -> tuple[int, Version]:
    """Of equally close builds, the oldest is the one that asks least of the machine."""
    codes = (*_CLOSEST_FIRST, rejection.code)
    return codes.index(rejection.code), rejection.build.version


def _without(request: Request, name: str | None) -> Request:
    """Lift the pins on a package or, for `-name`, leave the package out."""
    specs = [name_of(spec) if name_of(spec) == name else spec for spec in request.specs if f"-{name_of(spec)}" != name]
    constraints = [line for line in request.constraints if name_of(line) != name]
    return replace(request, specs=tuple(specs), constraints=tuple(constraints))
