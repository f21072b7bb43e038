"""The search for the best plan on one Python. It learns facts, and never forgets one.

The best plan has the newest release of the first requested package, then of the second, and so on. Among those, its
lane is the one that the resolver's dependencies suit best, and then the first in the order of ranking.py.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from packaging.version import Version

from torchfix.model.errors import ConflictError
from torchfix.model.finding import Finding
from torchfix.model.specs import within
from torchfix.planner.facts import (
    Cause,
    Draft,
    Incompatibility,
    Lane,
    Lanes,
    Step,
    Versions,
    exclusions,
    specifier_for,
)

Facts = tuple[Incompatibility, ...]
Wanted = Mapping[str, Sequence[Version]]
"""Each requested package with the releases that the request allows, the most wanted first."""
_FAR_BEHIND = 10


class Resolver(Protocol):
    """Solves the dependencies. `survey` and `lock` raise ConflictError if they have no solution."""

    def lanes(self) -> Sequence[Lane]:
        """List the lanes, best first."""

    def read(self, lane: Lane) -> bool:
        """Read the lane's own wheels. Return whether the lanes may have changed since this was last asked."""

    def needs_survey(self, lanes: Sequence[Lane]) -> bool:
        """Say whether a dependency could decide between these lanes."""

    def survey(self, lanes: Sequence[Lane], limits: Sequence[str], steps: Sequence[Step]) -> Draft:
        """Solve with any of these lanes' torches, and without torch's own dependencies."""

    def lock(self, lanes: Sequence[Lane], limits: Sequence[str], steps: Sequence[Step]) -> Draft:
        """Solve everything in the first of these lanes."""

    def refused_alike(self, error: ConflictError, lanes: Sequence[Lane]) -> Sequence[Lane]:
        """Return all the lanes in which a refusal in these lanes would be the same."""

    def torch_for(self, limits: Sequence[str]) -> Version | None:
        """Return a torch with which these limits can be met, whether or not it would run on the machines."""


_Solve = Callable[[Sequence[Lane], Sequence[str], Sequence[Step]], Draft]


@dataclass(frozen=True)
class Choice:
    """The most wanted releases that no known fact rules out, and the lanes in which none does."""

    releases: Versions
    lanes: tuple[Lane, ...]


class _RefusedError(Exception):
    """The resolver refused a choice. That says something about other choices too."""

    def __init__(self, facts: Iterable[Incompatibility]) -> None:
        self.facts = tuple(facts)


class LanesChangedError(Exception):
    """The resolver met a companion whose builds it did not know. They are now listed."""


class BrokenLimitError(ConflictError):
    """Every solution of the resolver breaks a firm fact."""

    def __init__(self, fact: Incompatibility) -> None:
        super().__init__(fact.cause.clause, packages=filter(None, (fact.package, fact.other)))
        self.fact = fact


@dataclass
class Search:
    """One search. When it has run, its facts say why no better plan exists."""

    resolver: Resolver
    wanted: Wanted
    inspect: Callable[[Draft], Iterable[Incompatibility]]
    """Finds out what would not work in a draft."""
    facts: Facts = ()
    _last: Versions = field(default_factory=dict)

    def run(self) -> Draft | None:
        """Return the best plan, or None if there is none.

        Each turn that does not return has learned a new fact, or read a wheel or a listing for the first time.
        There are only so many of each, so the loop ends.
        """
        while choice := best_choice(self.resolver.lanes(), self.wanted, self.facts):
            try:
                draft = self._try(choice)
            except _RefusedError as refusal:
                self._learn(refusal.facts)
                continue
            except LanesChangedError:
                continue
            if draft and not self._learn(self.inspect(draft)):
                return draft
        return None

    def run_fairly(self) -> Draft | None:
        """Run, and let a package go first if one that was named earlier holds it far back for little gain.

        In `tokenizers transformers`, the newest tokenizers would leave only a transformers from years ago.
        """
        draft = self.run()
        for name in list(self.wanted):
            is_held = any(fact.package == name and fact.given for fact in self.facts)
            if draft and is_held and self._lag(draft, [name]) >= _FAR_BEHIND:
                before = self.wanted
                self.wanted = {name: before[name], **before}
                other = self.run()
                if other and self._lag(other, before) < self._lag(draft, before):
                    draft = other
                else:
                    self.wanted = before
        return draft

    def _lag(self, draft: Draft, names: Iterable[str]) -> int:
        """Count the releases of these packages that are wanted more than the draft's."""
        return sum(len(_before(draft.versions[name], self.wanted[name])) for name in names if name in draft.versions)

    def solve(self) -> Draft:
        """Lock any releases that the known facts allow. Raises ConflictError if that fails."""
        lanes = self.resolver.lanes()
        draft = Draft(lanes[0], {})
        try:
            if self.resolver.needs_survey(lanes):
                draft = self._avoiding(self.resolver.survey, lanes, ())
            lane = self._limited(draft.lane, draft.versions).choosing(draft.versions)
            return self._avoiding(self.resolver.lock, [lane], ())
        except LanesChangedError:
            return self.solve()

    def _learn(self, facts: Iterable[Incompatibility]) -> bool:
        known = self.facts
        self.facts = tuple(dict.fromkeys((*known, *facts)))
        return self.facts != known

    def _try(self, choice: Choice) -> Draft | None:
        """Lock a choice. Return None if something was learned on the way, which may change the choice."""
        if self._learn(self.inspect(Draft(choice.lanes[0], choice.releases))):
            return None
        lane, versions = self._best_lane(choice)
        chosen = self._limited(lane, versions).choosing(versions)
        if self.resolver.read(chosen):
            return None
        draft = self._exactly(self.resolver.lock, [chosen], choice.releases)
        self._last = draft.versions
        if self.resolver.read(draft.lane):
            return None
        return draft

    def _best_lane(self, choice: Choice) -> tuple[Lane, Versions]:
        """Return the lane that the dependencies of the chosen releases suit, and the versions that those would have."""
        lanes = self._suiting([self._limited(lane, choice.releases) for lane in choice.lanes], choice.releases)
        versions = {**self._last, **choice.releases}
        while self.resolver.needs_survey(lanes):
            surveyed = self._exactly(self.resolver.survey, lanes, choice.releases)
            versions = {**surveyed.versions, **choice.releases}
            fewer = self._suiting(lanes, versions)
            if surveyed.lane in fewer or len(fewer) == len(lanes):
                return surveyed.lane, versions
            lanes = fewer
        return self._suiting(lanes, versions)[0], versions

    def _suiting(self, lanes: Sequence[Lane], versions: Versions) -> Sequence[Lane]:
        """Keep the lanes in which these versions need not move. Advice on a dependency is not worth another torch."""
        facts = [
            fact
            for fact in self.facts
            if fact.covers(versions) and (fact.is_firm or fact.package in self.wanted or not fact.versions)
        ]
        for fact in sorted(facts, key=lambda fact: not fact.is_firm):
            lanes = [lane for lane in lanes if lane.grade == lanes[0].grade and not fact.rules_out(lane)] or lanes
        return lanes

    def _limited(self, lane: Lane, versions: Versions) -> Lane:
        facts = [fact for fact in self.facts if fact.covers(versions) and fact.is_firm]
        return lane.limited_to([fact.needs for fact in facts if not isinstance(fact.needs, Lanes)])

    def _exactly(self, solve: _Solve, lanes: Sequence[Lane], releases: Versions) -> Draft:
        try:
            return self._avoiding(solve, lanes, self._pins(releases), is_final=solve == self.resolver.lock)
        except ConflictError as error:
            # Learning this alone would do, but would take a solve for each older release.
            ranges = list(self._refused_ranges(partial(self._avoiding, solve, lanes), lanes, releases))
            raise _RefusedError([*ranges, self._refusal(error, lanes, releases, is_explained=not ranges)]) from None

    def _refused_ranges(
        self, solve: Callable[[Sequence[str]], Draft], lanes: Sequence[Lane], refused: Versions
    ) -> Iterator[Incompatibility]:
        """Find the best releases after the refused ones, and have the resolver refuse all that lie between.

        What the resolver takes when it is free only says which ranges to ask about.
        """
        try:
            found = self._releases_in(solve(()))
        except ConflictError as error:
            yield self._refusal(error, lanes, {})
            return
        given: dict[str, Version] = {}
        for name, order in self.wanted.items():
            if given.items() <= refused.items():
                order = order[order.index(refused[name]) :]
            left = [version for version in order if _viable_in(lanes, self.facts, name, {**given, name: version})]
            ask_all = True
            while better := _before(found.get(name, refused[name]), left):
                part = better if ask_all else better[: (len(better) + 1) // 2]
                versions = specifier_for(part, self.wanted[name])
                try:
                    found = _within(self._releases_in(solve([*self._pins(given), name + versions])), name, part)
                    ask_all = False
                except ConflictError as error:
                    yield self._refusal(error, lanes, given, name, versions)
                    left = left[len(part) :]
                    ask_all = True
            if not left:
                return
            given[name] = left[0]

    def _releases_in(self, draft: Draft) -> Versions:
        """A requested package that another serves for is met by that one's release."""
        served = {name: version for name, version in draft.served.items() if version in self.wanted.get(name, ())}
        return {**served, **draft.versions}

    def _pins(self, releases: Versions) -> list[str]:
        return [f"{name}=={version}" for name, version in releases.items() if len(self.wanted[name]) > 1]

    def _refusal(
        self,
        error: ConflictError,
        lanes: Sequence[Lane],
        given: Versions,
        name: str = "",
        versions: str = "",
        *,
        is_explained: bool = True,
    ) -> Incompatibility:
        """Turn a resolver's refusal into a fact, with the earlier fact that it follows from if there is one."""
        behind = self._earlier_fact(error, lanes, {name, *given})
        if behind is None and is_explained and error.packages & _family(lanes):
            best = [f"{name}=={each}" for each in self.wanted.get(name, ()) if within(each, versions)][:1]
            behind = self._other_torch(lanes, [*self._pins(given), *best], name)
        if behind is None:
            lanes = self.resolver.refused_alike(error, lanes)
        if error.is_complete:
            given = {other: version for other, version in given.items() if other in error.packages}
        others = list(given.items())
        if others and not name:
            name, version = others.pop()
            versions = f"=={version}"
        finding = Finding("no-plan", f"The request cannot be met: {error.message}")
        cause = Cause(finding, error.message, packages=error.packages, behind=behind)
        return Incompatibility(name, versions, Lanes.other_than(lanes), cause, given=tuple(others))

    def _earlier_fact(self, error: ConflictError, lanes: Sequence[Lane], asked: set[str]) -> Incompatibility | None:
        """What keeps out other releases than those that were `asked` about is no part of their refusal."""
        if isinstance(error, BrokenLimitError):
            return error.fact
        names = error.packages - asked
        involved = [step.fact for step in exclusions(self.facts, lanes) if step.fact.package in names]
        return min(involved, key=lambda fact: fact.package in self.wanted, default=None)

    def _other_torch(self, lanes: Sequence[Lane], limits: Sequence[str], name: str) -> Incompatibility | None:
        torch = self.resolver.torch_for(limits)
        if torch is None or any(lane.torch.version == torch for lane in lanes):
            return None
        clause = f"a dependency of {name or 'the request'} requires torch=={torch}"
        needs = Lanes(torch, lambda lane: lane.torch.version == torch)
        return Incompatibility(name, "", needs, Cause(Finding("no-plan", clause), clause))

    def _avoiding(
        self, solve: _Solve, lanes: Sequence[Lane], limits: Sequence[str], *, is_final: bool = False
    ) -> Draft:
        """Solve as if the facts were in the packages' metadata. Advice counts only for a plan that may be the last."""
        facts = [fact for fact in self.facts if (fact.package or fact.other) and not fact.is_refusal]
        facts = [fact for fact in facts if fact.is_firm or is_final]
        if solve == self.resolver.survey:
            facts = [fact for fact in facts if not fact.adds]
        facts.sort(key=lambda fact: not fact.is_firm)
        return _branch(partial(solve, lanes, limits), lanes, facts, tuple(exclusions(facts, lanes)))


def _branch(
    solve: Callable[[Sequence[Step]], Draft],
    lanes: Sequence[Lane],
    facts: Sequence[Incompatibility],
    steps: tuple[Step, ...],
) -> Draft:
    """Solve, and if the solution breaks a fact, try each way around it in turn."""
    draft = solve(steps)
    broken = [fact for fact in facts if fact.is_broken(draft.versions, lanes)]
    if not broken:
        return replace(draft, steps=steps)
    fact = broken[0]
    ways = [[step] for step in _ways_around(fact, lanes) if step not in steps]
    firsts = [step for each in broken for step in _ways_around(each, lanes)[:1] if step not in steps]
    if len(firsts) > 1:
        ways.insert(0, firsts)  # That usually works, and then takes one solve.
    for way in ways:
        try:
            return _branch(solve, lanes, facts, (*steps, *way))
        except ConflictError:
            continue
    if fact.is_firm:
        raise BrokenLimitError(fact)
    return _branch(solve, lanes, [other for other in facts if other != fact], steps)


def _ways_around(fact: Incompatibility, lanes: Sequence[Lane]) -> list[Step]:
    """Give the package what it needs, or else take another release of it."""
    ways = []
    if fact.adds:
        ways.append(Step(fact, adds=fact.adds))
    if fact.other and fact.other not in _family(lanes):
        ways.append(Step(fact, str(fact.needs)))
    if fact.is_firm or not fact.adds:
        ways += [Step(fact, constraint) for constraint in fact.other_releases()]
    return ways


def _family(lanes: Sequence[Lane]) -> set[str]:
    return {"torch", *lanes[0].companions}


def _before(version: Version, order: Sequence[Version]) -> Sequence[Version]:
    if version in order:
        return order[: order.index(version)]
    return order


def _within(found: Versions, name: str, versions: Sequence[Version]) -> Versions:
    """A range also holds releases that were not listed, such as release candidates. Those are no answer."""
    if found.get(name, versions[0]) not in versions:
        raise ConflictError(f"only {name} {found[name]} would fit", packages=[name])
    return {name: versions[0], **found}


def best_choice(lanes: Sequence[Lane], wanted: Wanted, facts: Facts) -> Choice | None:
    """Return the first releases, in the order of the request, that no firm fact rules out in some lane."""
    lanes = _viable_in(lanes, facts, "", {})
    for name, order in wanted.items():
        # Without this, the search below could go through all releases of the others to find that one has none.
        lanes = _with_a_release(lanes, facts, name, order)
    return _first_choice(lanes, list(wanted.items()), facts, {})


def _with_a_release(lanes: Sequence[Lane], facts: Facts, name: str, order: Sequence[Version]) -> list[Lane]:
    lacking = set(lanes)
    for version in order:
        if lacking:
            lacking -= set(_viable_in(list(lacking), facts, name, {name: version}))
    return [lane for lane in lanes if lane not in lacking]


def _first_choice(
    lanes: Sequence[Lane], wanted: Sequence[tuple[str, Sequence[Version]]], facts: Facts, chosen: Versions
) -> Choice | None:
    if not (lanes and wanted):
        return Choice(chosen, tuple(lanes)) if lanes else None
    (name, order), *rest = wanted
    advice = [fact for fact in facts if fact.package == name and not (fact.is_firm or fact.adds)]
    for follows_advice in (True, False):
        for version in order:
            releases = {**chosen, name: version}
            left = _viable_in(lanes, facts, name, releases)
            is_advised = not any(fact.covers(releases) and all(map(fact.rules_out, left)) for fact in advice)
            if left and is_advised == follows_advice and (choice := _first_choice(left, rest, facts, releases)):
                return choice
    return None


def _viable_in(lanes: Sequence[Lane], facts: Facts, name: str, releases: Versions) -> list[Lane]:
    """Return the lanes that no firm fact rules out once `name` has joined the other releases."""
    firm = [fact for fact in facts if fact.is_firm and not fact.adds]
    about = [fact for fact in firm if (fact.package == name or name in dict(fact.given)) and fact.covers(releases)]
    return [lane for lane in lanes if not any(fact.rules_out(lane) for fact in about)]
