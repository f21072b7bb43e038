"""Has uv, pip or libmamba solve the dependencies inside lanes, and completes a lock when it is to be used."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from packaging.version import InvalidVersion, Version

from torchfix.backends.pip.solving.survey import TorchChoices
from torchfix.backends.protocol import LockRequest
from torchfix.model.build import Build
from torchfix.model.declared import Declared
from torchfix.model.errors import ConflictError, HashMismatchError, TorchfixError, TryAgainError
from torchfix.model.finding import Add
from torchfix.model.plan import Candidate, LockedPackage, Plan, outline
from torchfix.model.recipes import Recipes
from torchfix.model.request import Request, name_of
from torchfix.model.specs import parsed
from torchfix.model.text import join_words
from torchfix.planner.facts import NO_RELEASE, Draft, Lane, Step, Versions, specifier_for
from torchfix.planner.goal import Goal, Setting
from torchfix.planner.lanes import LaneGroup
from torchfix.planner.search import LanesChangedError
from torchfix.rules.fit import pairs_for


class BackendResolver:
    """The resolver for the lanes of one Python. It gives the same answer to the same question without solving again."""

    def __init__(self, setting: Setting, goal: Goal, group: LaneGroup, *, may_download: bool = False) -> None:
        self.refusals = 0
        self._setting = setting
        self._goal = goal
        self._group = group
        self._may_download = may_download
        self._answers: dict[Hashable, Draft | ConflictError] = {}

    def lanes(self) -> Sequence[Lane]:
        """List the lanes, best first."""
        return self._group.lanes

    def read(self, lane: Lane) -> bool:
        """Read the lane's own wheels, and list the builds of each companion that it has."""
        return self._group.read(lane.candidate.builds)

    def needs_survey(self, lanes: Sequence[Lane]) -> bool:
        """Say whether a dependency could decide between these lanes. What conda supplies is not known to a survey."""
        families = {tuple(build.version for build in family) for family in _families(lanes)}
        is_settled = len(families) == 1 and all(
            len({b.version for b in each}) < 2 for each in lanes[0].companions.values()
        )
        if is_settled or lanes[0].route != "pip" or self._setting.from_recipes:
            return False
        request = self._goal.request
        return self.refusals > 0 or (self._setting.has_other_packages(request) and request.project is None)

    def survey(self, lanes: Sequence[Lane], limits: Sequence[str], steps: Sequence[Step]) -> Draft:
        """Solve with any of these lanes' torches. The draft has the best lane with the torch that was taken."""
        self._setting.backends.context.reporter.phase("resolve", "Checking which torch the other packages require")
        draft = self._survey(lanes, limits, steps)
        # The resolver takes the first lane's torch or else the newest, which need not be the nearest that it accepts.
        refused = 1
        while self._goal.near and (position := lanes.index(draft.lane)) > refused:
            middle = (refused + position + 1) // 2
            try:
                draft = self._survey(lanes[:middle], limits, steps)
            except ConflictError:
                refused = middle
        return draft

    def _survey(self, lanes: Sequence[Lane], limits: Sequence[str], steps: Sequence[Step]) -> Draft:
        constraints = (*limits, *(step.constraint for step in steps), *self._family_limits(lanes))
        versions = self._surveyed(lanes, tuple(filter(None, constraints)))
        taken = [lane for lane in lanes if versions.get("torch") in (None, lane.torch.version)] or lanes
        needs = [parsed(f"{name}=={versions[name]}") for name in lanes[0].companions if name in versions]
        lane = min(taken, key=lambda lane: not all(map(lane.meets, needs)))
        return Draft(lane, versions)

    def torch_for(self, limits: Sequence[str]) -> Version | None:
        """Return a torch with which these limits can be met, whether or not it would run on the machines."""
        if self._group.route != "pip" or self._setting.from_recipes:
            return None
        try:
            return self._surveyed(self.lanes()[:1], tuple(limits)).get("torch")
        except LanesChangedError:
            return self.torch_for(limits)
        except TorchfixError:
            return None

    def lock(self, lanes: Sequence[Lane], limits: Sequence[str], steps: Sequence[Step]) -> Draft:
        """Solve everything in the first of these lanes. The plan has only the companions that something needs."""
        question = (lanes[0].candidate, tuple(limits), tuple((step.constraint, step.adds) for step in steps))
        return self._answer(question, lambda: self._locked(lanes[0], limits, steps))

    def refused_alike(self, error: ConflictError, lanes: Sequence[Lane]) -> Sequence[Lane]:
        """A conflict in which neither torch nor its pins have a part is the same with any torch."""
        own = {*self._setting.recipes.family, *(name_of(pin) for lane in lanes for pin in lane.candidate.pins)}
        own.update(name for row in self._setting.recipes.extension for name in row.names)
        if error.for_any_torch or (error.is_complete and own.isdisjoint(error.packages)):
            return self.lanes()
        return lanes

    def _locked(self, lane: Lane, limits: Sequence[str], steps: Sequence[Step]) -> Draft:
        setting = self._setting
        pairs = [
            pair for build in lane.candidate.builds for pair in pairs_for(build, setting.machines, setting.recipes)
        ]
        pins = [*lane.candidate.pins, *(pair.pin for pair in pairs if pair.package != "torch")]
        pins += [step.constraint for step in steps if step.constraint]
        candidate = replace(lane.candidate, pins=tuple(dict.fromkeys(pins)))
        absent = [name + NO_RELEASE for name, builds in lane.companions.items() if not builds]
        goal = self._goal.with_limits([*limits, *absent])
        goal = goal.with_constraints(Add(line) for step in steps for line in step.adds)
        plan = lock(setting, goal, candidate, lane.route, may_download=self._may_download)
        versions = versions_in(plan.packages, setting.recipes)
        companions = tuple(build for build in candidate.companions if build.name in versions)
        plan = replace(plan, candidate=replace(plan.candidate, companions=companions))
        self._group.list_companions(package.name for package in plan.packages if package.is_wheel)
        alike = [each for each in plan.substitutes if each.version is None and each.provider in versions]
        served = {each.name: versions[each.provider] for each in alike}
        lane = replace(lane, candidate=replace(lane.candidate, companions=companions))
        return Draft(lane, versions, plan, served=served)

    def _surveyed(self, lanes: Sequence[Lane], constraints: tuple[str, ...]) -> Versions:
        question = (tuple(map(tuple, _families(lanes))), constraints)
        return self._answer(question, lambda: self._ask_survey(lanes, constraints)).versions

    def _answer(self, question: Hashable, solve: Callable[[], Draft]) -> Draft:
        if question not in self._answers:
            try:
                self._answers[question] = solve()
            except ConflictError as error:
                # The default index may lack a companion that PyTorch's index has.
                if self._group.list_companions(error.packages):
                    raise LanesChangedError from None
                self.refusals += 1
                self._answers[question] = error
        answer = self._answers[question]
        if isinstance(answer, ConflictError):
            raise answer
        return answer

    def _ask_survey(self, lanes: Sequence[Lane], constraints: tuple[str, ...]) -> Draft:
        setting = self._setting
        first = lanes[0].candidate
        # A pin that only some builds need must not limit the rest.
        pins = tuple(pin for pin in first.pins if all(pin in lane.candidate.pins for lane in lanes))
        specs = [spec for spec in self._goal.request.specs if name_of(spec) not in setting.recipes.family]
        specs = [spec for spec in specs if not setting.is_torchs_own(parsed(spec))]
        choices = TorchChoices(_families(lanes), constraints)
        request = lock_request(setting, self._goal, replace(first, pins=pins))
        packages = setting.backends.pip.locker.survey(request, specs, choices)
        self._group.list_companions(package.name for package in packages)
        return Draft(lanes[0], versions_in(packages, setting.recipes))

    def _family_limits(self, lanes: Sequence[Lane]) -> list[str]:
        """Keep the resolver to the releases of torch and its companions that these lanes have."""
        usable = {"torch": {lane.torch.version for lane in lanes}}
        for name in lanes[0].companions:
            usable[name] = {build.version for lane in lanes for build in lane.companions[name]}
        return [name + specifier_for(versions, self._group.versions_of(name)) for name, versions in usable.items()]


def _families(lanes: Iterable[Lane]) -> list[list[Build]]:
    """List each lane's torch with its companions. Of several builds of one release, only the first counts."""
    families = []
    for lane in lanes:
        releases = {(build.name, build.version): build for builds in lane.companions.values() for build in builds}
        families.append([lane.torch, *releases.values()])
    return families


def versions_in(packages: Iterable[LockedPackage], recipes: Recipes) -> dict[str, Version]:
    """Return each package's version, by its name on the default index. A wheel covers conda's copy."""
    versions = {}
    for package in sorted(packages, key=lambda package: package.is_wheel):
        try:
            versions[recipes.python_name(package.name)] = Version(package.version.partition("+")[0])
        except InvalidVersion:
            continue
    return versions


def lock(setting: Setting, goal: Goal, candidate: Candidate, route: str, *, may_download: bool = False) -> Plan:
    """Resolve every package around a candidate. Raises StepFailedError if that is impossible."""
    requested = tuple(build for build in candidate.companions if build.name in goal.request.names)
    unlocked = outline(replace(candidate, companions=requested), route, setting.platform, goal.request)
    if not all(build.artifact or build.index or build.source == "installed" for build in candidate.builds):
        return unlocked
    setting.backends.context.reporter.phase("resolve", f"Locking {candidate.torch}")
    try:
        request = replace(lock_request(setting, goal, candidate), may_download=may_download)
        return setting.backends.for_route(route).lock(request)
    except (TryAgainError, ConflictError):
        # With no network, a package that is not in the cache looks like one that does not exist.
        if not setting.from_recipes:
            raise
        return unlocked


def lock_request(setting: Setting, goal: Goal, candidate: Candidate) -> LockRequest:
    request = LockRequest(candidate, goal.limited, setting.machine, setting.base, goal.constraints, goal.may_build)
    return replace(request, targets=setting.machines)


def with_hashes(setting: Setting, plan: Plan, request: Request) -> Plan:
    """Give every package of a locked plan a hash, downloading what that takes."""
    hashed = dict(zip(plan.packages, setting.backends.pip.downloads.with_hashes(plan.packages), strict=True))
    allowed: dict[str, list[str]] = {}
    for name, *hashes in map(str.split, request.hashes):
        allowed.setdefault(name, []).extend(hashes)
    for package in hashed.values():
        if package.artifact and package.name in allowed and package.artifact.sha256 not in allowed[package.name]:
            raise HashMismatchError(package.artifact.filename, "the requirements file")
    _require_listed(setting, [hashed.get(package, package) for package in plan.incoming])
    plan = replace(plan, packages=tuple(hashed.values()))
    if plan.changes is None:
        return plan
    changes = [replace(each, after=each.after and hashed.get(each.after, each.after)) for each in plan.changes]
    return replace(plan, changes=tuple(changes))


def _require_listed(setting: Setting, packages: Sequence[LockedPackage]) -> None:
    """With --require-hashes, no file is installed that the requirements do not vouch for. That holds for torch too."""
    where = setting.backends.pip_settings.requires_hashes
    if where is None:
        return
    declared = setting.backends.files.declared if setting.backends.files else Declared()
    listed = {
        digest
        for line in (*declared.pip, *declared.constraints)
        for digest in (*line.hashes, *re.findall(r"#sha256=(\w+)", line.text))
    }
    listed |= {
        origin.file.sha256
        for origin in (*declared.origins, *setting.backends.installed_origins)
        if origin.file and origin.file.sha256
    }
    wheels = (package for package in packages if package.is_wheel and package.name != "pip")
    if others := [
        f"{each.name} {each.version}" for each in wheels if each.artifact and each.artifact.sha256 not in listed
    ]:
        message = f"Hashes are required ({where}), and none that is listed fits {join_words(others)}"
        hint = "Pin each with its --hash, or take that setting away."
        raise TorchfixError("hash-mismatch", message, hint)
