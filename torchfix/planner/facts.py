"""What the planner knows: lanes, and the incompatibilities between releases and lanes. Nothing here does I/O."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from packaging.requirements import Requirement
from packaging.specifiers import Specifier
from packaging.version import Version

from torchfix.model.build import Build
from torchfix.model.finding import Finding
from torchfix.model.plan import Candidate, Plan
from torchfix.model.request import name_of
from torchfix.model.specs import allows, on, within

Versions = Mapping[str, Version]
"""Packages by their names on the default index, each with its version less any local tag."""

NO_RELEASE = "<0"
_OPPOSITES = {">=": "<", ">": "<=", "<": ">=", "<=": ">", "==": "!=", "!=": "=="}


@dataclass(frozen=True, eq=False)
class Lane:
    """A route, a Python and a build of torch. A resolver solves everything else inside it."""

    route: str
    candidate: Candidate
    companions: Mapping[str, tuple[Build, ...]] = field(default_factory=dict)
    """For each companion that has been listed, its builds that work with this torch, best first."""
    grade: Hashable = ()
    """Lanes of one grade differ only in their version and variant. No dependency is worth a step to a lower one."""

    @property
    def torch(self) -> Build:
        """The lane's build of torch."""
        return self.candidate.torch

    @cached_property
    def key(self) -> Hashable:
        """What stays the same when more is read about the lane's wheels."""
        torch = self.torch
        return torch.version, torch.variant, torch.route, torch.channel_style, torch.source == "installed"

    def meets(self, need: Requirement) -> bool:
        """Say whether the lane can meet a requirement. Only one on torch or a listed companion can fail."""
        if need.name == "torch":
            return allows([need], self.torch)
        return need.name not in self.companions or any(allows([need], each) for each in self.companions[need.name])

    def limited_to(self, needs: Sequence[Requirement]) -> "Lane":
        """Return the lane with the builds of each companion that meet these requirements, where any do."""
        companions = {
            name: tuple(build for build in builds if allows(on(name, needs), build)) or builds
            for name, builds in self.companions.items()
        }
        return replace(self, companions=companions)

    def choosing(self, preferred: Versions) -> "Lane":
        """Return the lane with one build of each listed companion: the preferred release, or else the best."""
        chosen = []
        for name, builds in self.companions.items():
            chosen += sorted(builds, key=lambda build: build.version != preferred.get(name))[:1]
        companions = dict.fromkeys(self.companions, ()) | {build.name: (build,) for build in chosen}
        return replace(self, candidate=replace(self.candidate, companions=tuple(chosen)), companions=companions)


@dataclass(frozen=True)
class Lanes:
    """The lanes that pass a test. Two of these are equal if their labels are."""

    label: Hashable
    has: Callable[[Lane], bool] = field(compare=False)

    @classmethod
    def other_than(cls, lanes: Iterable[Lane]) -> "Lanes":
        """Return all lanes but these."""
        keys = frozenset(lane.key for lane in lanes)
        return cls(keys, lambda lane: lane.key not in keys)


NO_LANE = Lanes("none", lambda lane: False)


@dataclass(frozen=True)
class Cause:
    """Why an incompatibility holds."""

    finding: Finding
    """What the user is told if it cannot be avoided. A note is never shown."""
    clause: str
    """The same in a clause: 'vllm 0.35.0 requires torch==2.14.0'."""
    by: str = ""
    """What stands in the way, where that is neither torch nor another package: 'the driver'."""
    driver: str | None = None
    """The oldest driver that would end it."""
    python: str | None = None
    """A Python on which it does not hold."""
    packages: frozenset[str] | None = None
    """For a resolver's refusal: the packages that its report names."""
    behind: "Incompatibility | None" = None
    """For a resolver's refusal: the earlier fact that it follows from."""


@dataclass(frozen=True)
class Incompatibility:
    """These releases of a package work only where they get what they need."""

    package: str
    """Empty if it is about the whole request."""
    versions: str
    needs: "Lanes | Requirement"
    """Certain lanes, or certain versions of torch, of a companion or of another package."""
    cause: Cause
    is_firm: bool = True
    """If not, it is avoided where the request allows that, and is otherwise a warning."""
    adds: tuple[str, ...] = ()
    """Requirements whose packages make up for what a lane lacks."""
    given: tuple[tuple[str, Version], ...] = ()
    """It holds only beside these releases of other packages."""

    def covers(self, versions: Versions) -> bool:
        """Say whether these packages include the releases that it is about."""
        if self.package and not (self.package in versions and within(versions[self.package], self.versions)):
            return False
        return all(versions.get(name) == version for name, version in self.given)

    def rules_out(self, lane: Lane) -> bool:
        """Say whether the lane itself lacks what the releases need."""
        if isinstance(self.needs, Lanes):
            return not self.needs.has(lane)
        return not lane.meets(self.needs)

    def is_broken(self, versions: Versions, lanes: Sequence[Lane]) -> bool:
        """Say whether these versions lack what they need, in every one of these lanes."""
        if not self.covers(versions) or (self.adds and all(name_of(line) in versions for line in self.adds)):
            return False
        if isinstance(self.needs, Requirement) and self.needs.name not in ("torch", *lanes[0].companions):
            return self.needs.name in versions and not within(versions[self.needs.name], str(self.needs.specifier))
        return all(map(self.rules_out, lanes))

    @property
    def is_refusal(self) -> bool:
        """Whether a resolver gave it, which therefore need not be told."""
        return self.cause.packages is not None

    @property
    def other(self) -> str | None:
        """The package whose versions it needs, unless that is torch."""
        if isinstance(self.needs, Lanes) or self.needs.name == "torch":
            return None
        return self.needs.name

    def other_releases(self) -> list[str]:
        """Return a constraint for each range of the package's releases that it does not cover, the older first."""
        clauses = sorted(
            map(Specifier, filter(None, self.versions.split(","))), key=lambda each: ">" not in each.operator
        )
        return [f"{self.package}{_OPPOSITES[clause.operator]}{clause.version}" for clause in clauses]


@dataclass(frozen=True)
class Step:
    """A constraint, or more packages, that a resolver was given because of an incompatibility."""

    fact: Incompatibility
    constraint: str = ""
    adds: tuple[str, ...] = ()


@dataclass(frozen=True)
class Draft:
    """A set of releases in one lane, which is yet to be checked. Until it is locked it has only the requested ones."""

    lane: Lane
    versions: Versions
    plan: Plan | None = None
    steps: tuple[Step, ...] = ()
    served: Versions = field(default_factory=dict)
    """The packages that are left out because another has their modules, each with the release that it counts as."""


def exclusions(facts: Iterable[Incompatibility], lanes: Sequence[Lane]) -> list[Step]:
    """Return the constraints that keep out releases which work in none of these lanes.

    No constraint can leave out a range in the middle, so such a range counts only if all above it is out too.
    """
    ranges: dict[str, list[Incompatibility]] = {}
    for fact in facts:
        is_about_one_package = fact.package and not (fact.given or fact.adds or fact.is_refusal)
        if fact.is_firm and is_about_one_package and all(map(fact.rules_out, lanes)):
            ranges.setdefault(fact.package, []).append(fact)
    return [step for own in ranges.values() for step in _outside(own)]


def _outside(facts: list[Incompatibility]) -> list[Step]:
    one_sided = [fact for fact in facts if "," not in fact.versions]
    steps = [Step(fact, next(iter(fact.other_releases()), fact.package + NO_RELEASE)) for fact in one_sided]
    by_end = {fact.package + fact.versions.partition(",")[2]: fact for fact in facts if "," in fact.versions}
    for position, step in enumerate(steps):
        while below := by_end.pop(step.constraint, None):
            step = steps[position] = Step(below, below.other_releases()[0])
    return steps


def specifier_for(chosen: Collection[Version], among: Iterable[Version]) -> str:
    """Return the specifier that allows exactly the chosen ones of a package's releases."""
    if not chosen:
        return NO_RELEASE
    oldest = min(chosen)
    newest = max(chosen)
    if oldest == newest:
        return f"=={oldest}"
    gaps = sorted({version for version in among if oldest < version < newest} - set(chosen))
    return ",".join([f">={oldest}", f"<={newest}", *(f"!={version}" for version in gaps)])
