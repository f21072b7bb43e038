"""Plans that start from empty, and are then compared with an environment: for `sync`, `upgrade` and a rebuild."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from packaging.version import InvalidVersion, Version

from torchfix.backends.pip.direct import location_of
from torchfix.backends.tools.installed import without_tools_in
from torchfix.lockfiles.conda_lock import installed_record
from torchfix.lockfiles.locks import installed_files
from torchfix.model.build import Artifact
from torchfix.model.environment import Environment
from torchfix.model.finding import Constraint, NeedTool, Refetch, of_kind
from torchfix.model.plan import Change, LockedPackage, Plan
from torchfix.planner.goal import Goal, Resolution
from torchfix.planner.planner import Planner
from torchfix.planner.resolver import versions_in
from torchfix.revisions import existing
from torchfix.revisions.replay import from_empty
from torchfix.rules.requirements import Package


def installed_versions(environment: Environment) -> dict[Package, str]:
    """Return each package that torchfix may change, with its version as a plan would write it."""
    versions = {Package(each.name, "conda"): f"{each.version} {each.build}" for each in environment.conda}
    for dist in reversed(environment.dists):
        if not dist.conda_owner and environment.layout.holds(dist):
            versions[Package(dist.name, "pip")] = dist.version
    return versions


def as_changes(
    plan: Plan,
    base: Environment,
    constraints: Sequence[Constraint],
    *,
    removes: bool,
    hashed: Collection[str] | None = None,
) -> Plan:
    """Compare a whole plan with an environment. With `removes`, what the plan lacks is removed.

    A package whose file is unknown is installed again if its file is named: by a URL, by being in `hashed`, or by a
    lock, for which `hashed` is None.
    """
    damaged = {constraint.name for constraint in of_kind(constraints, Refetch)}
    changes = list(_additions(plan.packages, base, damaged, hashed))
    if removes:
        planned = {Package(package.name, package.manager) for package in plan.packages}
        # A lock from another tool seldom lists pip, and an environment without it would use the system's.
        planned.add(Package("pip", "pip"))
        gone = {package: version for package, version in installed_versions(base).items() if package not in planned}
        changes[:0] = [Change(package.name, package.manager, version, None) for package, version in gone.items()]
    return replace(plan, changes=tuple(changes))


def _additions(
    packages: Sequence[LockedPackage], base: Environment, damaged: Collection[str], hashed: Collection[str] | None
) -> Iterator[Change]:
    installed = installed_versions(base)
    files = {"pip": installed_files(base), "conda": _conda_files(base)}

    def is_installed(package: LockedPackage) -> bool:
        if package.is_wheel and package.artifact is None:
            return True  # It stays as it is, perhaps in the Python beneath.
        version = installed.get(Package(package.name, package.manager))
        is_named = hashed is None or package.name in hashed
        return version is not None and _is_same(
            package, version, files[package.manager].get(package.name), is_named=is_named
        )

    changed = {package.name for package in packages if not is_installed(package)}
    for package in packages:
        # An extension is compiled for one torch.
        is_stale = package.against_torch and "torch" in changed
        if package.name in changed or package.name in damaged or is_stale:
            yield Change(package.name, package.manager, installed.get(Package(package.name, package.manager)), package)


def _conda_files(base: Environment) -> dict[str, Artifact]:
    records = map(installed_record, base.conda)
    return {record["name"]: Artifact(record["url"], record.get("sha256"), kind="conda") for record in records}


def _is_same(package: LockedPackage, version: str, installed: Artifact | None, *, is_named: bool) -> bool:
    wanted = package.artifact
    if wanted is None:
        return version == package.label
    if wanted.kind in ("directory", "vcs"):
        return installed is not None and _place(installed) == _place(wanted)
    if package.label not in (version, "0"):
        return False
    if installed is None:
        return not (is_named or wanted.kind == "archive")
    if package.is_conda and not (wanted.sha256 and installed.sha256):
        return True
    return installed.sha256 == wanted.sha256 or (not installed.sha256 and _place(installed) == _place(wanted))


def _place(artifact: Artifact) -> tuple[str, str | None, bool]:
    return location_of(artifact.url, artifact.subdirectory), artifact.commit, artifact.editable


@dataclass(frozen=True)
class Exact:
    """Plans as if the environment were empty, so that what it held before makes no difference."""

    fresh: Planner
    base: Environment

    def resolve(self, goal: Goal, *, may_download: bool = False) -> Resolution:
        """Return the changes that make the environment hold exactly what the goal needs."""
        found = self.fresh.resolve(goal, may_download=may_download)
        whole = self.fresh.complete(found.goal, found.plan)
        hashed = [line.split()[0] for line in goal.request.hashes]
        plan = as_changes(whole, self.base, found.goal.constraints, removes=True, hashed=hashed)
        plan = self.fresh.setting.backends.pip.overlaps.onto(plan, self.base)
        if not of_kind(found.goal.constraints, NeedTool):
            plan = without_tools_in(self.base.prefix, plan)
        return replace(found, plan=plan)


@dataclass(frozen=True)
class Upgrade:
    """Learns the newest versions that work from a plan made from empty, and then moves the environment to them."""

    fresh: Planner
    changing: Planner
    base: Environment
    names: Collection[str]
    """The packages to upgrade. Empty means all."""

    def resolve(self, goal: Goal, *, may_download: bool = False) -> Resolution:
        """Return the changes that upgrade the packages. Others move only where they must."""
        request = goal.request
        # An image's hundreds of packages seldom fit together, and are not this request's to put right.
        if self.base.layout.kind != "system":
            request = existing.with_unrequested(request, self.base, self.fresh.setting.platform, direct=False)
        request = replace(request, specs=(*request.specs, *(name for name in self.names if name not in request.names)))
        newest = self.fresh.resolve(replace(goal, request=existing.as_installed_on(request, self.base), near=None)).plan
        # A package of the Python beneath is part of a plan only if the request leads to it.
        beneath = [
            dist.name for dist in self.base.dists if dist.name in self.names and not self.base.layout.holds(dist)
        ]
        asked = replace(goal.request, specs=(*goal.request.specs, *beneath))
        found = self.changing.resolve(replace(goal, request=asked).with_limits(self._pins(newest)))
        held_back = [each for each in newest.candidate.warnings if each.code == "package-held-back"]
        warnings = [each for each in held_back if not self.names or each.package in self.names]
        warnings += [each for each in found.plan.candidate.warnings if each.code != "package-held-back"]
        candidate = replace(found.plan.candidate, reasons=newest.candidate.reasons, warnings=tuple(warnings))
        # The pins were only for this search. After a failed attempt the newest that works may be another.
        return Resolution(replace(found.plan, candidate=candidate), goal)

    def _pins(self, newest: Plan) -> Iterator[str]:
        recipes = self.fresh.setting.recipes
        installed = {dist.name: dist for dist in reversed(self.base.dists)}
        for name, version in versions_in(newest.packages, recipes).items():
            dist = installed.get(name)
            is_wanted = not self.names or name in self.names
            if (
                dist
                and is_wanted
                and (dist.origin is None or name in recipes.family)
                and _is_newer(version, dist.version)
            ):
                yield f"{name}=={version}"


def _is_newer(version: Version, installed: str) -> bool:
    try:
        return version > Version(Version(installed).public)
    except InvalidVersion:
        return False


class Rebuilder(Planner):
    """Changes an environment as little as it can, but in a new place, so that what stays is fetched too."""

    def equipped(self, goal: Goal, plan: Plan) -> Plan:
        """Return the plan with its tools, and with a file for every package."""
        plan = super().equipped(goal, plan)
        if self.setting.base and plan.complete:
            return from_empty(self.setting.backends, plan, self.setting.base)
        return plan
