"""Keeps one provider of each module in a plan. The packages that it serves for are left out, and remembered."""

import ctypes.util
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchfix.backends.pip.solving.releases import Releases
from torchfix.backends.pip.stubs import Stub
from torchfix.backends.protocol import LockRequest
from torchfix.catalog.gpu_code import GpuCodeReader
from torchfix.catalog.indexes import Indexes
from torchfix.environment.inventory import owner_of, read_inventory, write_substitutes
from torchfix.environment.layout import read_layout
from torchfix.environment.modules import installed_providers, overwritten_by
from torchfix.lockfiles.locks import LockFile
from torchfix.model.environment import Environment, Layout, Substitute
from torchfix.model.errors import ConflictError, TorchfixError
from torchfix.model.evidence import Collision, Owner, Provider
from torchfix.model.finding import Finding, Refetch
from torchfix.model.machine import Machine
from torchfix.model.plan import Change, LockedPackage, Plan
from torchfix.model.request import Request, name_of
from torchfix.model.specs import applying, on, valid_requirements
from torchfix.model.text import join_words
from torchfix.model.variant import version_tuple
from torchfix.rules.overlaps import (
    Preference,
    alternatives_among,
    collision_warning,
    collisions_among,
    may_be_substituted,
)
from torchfix.rules.requirements import is_met, needs_of
from torchfix.system.process import map_concurrently

Lock = Callable[[LockRequest, Sequence[Stub]], Plan]
"""Resolves a request, and takes the stubs for packages that are there already."""
_Served = Mapping[Provider, Provider]
"""Each package that is left out, with the one that serves for it."""


class Overlaps:
    """Finds the packages of a plan that would overwrite one another, from their own lists of files."""

    def __init__(self, indexes: Indexes, releases: Releases) -> None:
        self.reader = GpuCodeReader(indexes.http, indexes.cache, indexes.recipes, offline=indexes.sources.offline)
        self._releases = releases
        self._recipes = indexes.recipes
        self._installed: dict[Layout, list[Provider]] = {}
        self._unpacked: dict[tuple[str, str], Provider] = {}

    def lock(self, request: LockRequest, lock: Lock) -> Plan:
        """Resolve a request so that each module has one provider. An earlier choice stands while it suits."""
        request = self._without_needless_refetches(request)
        if known := _still_suitable(request):
            with suppress(ConflictError):
                plan = self._settle(request, known, lock)
                if set(known) <= set(plan.substitutes):
                    return plan
        # A package that takes its provider's place comes at the version that it counted as, so that nothing else moves.
        if same := _versions_served(request):
            with suppress(ConflictError):
                asked = replace(request.request, constraints=(*request.request.constraints, *same))
                return self._settle(replace(request, request=asked), (), lock)
        return self._settle(request, (), lock)

    def in_lock(self, plan: Plan, lock: LockFile, asked: Request, machine: Machine, base: Environment | None) -> Plan:
        """Leave the alternatives out of the plan that a lock file gives. No version is changed."""
        request = LockRequest(plan.candidate, asked, machine, base)
        served = self._choose(plan, request, plan.incoming)
        substitutes = [_as_substitute(other, kept, is_alike=False) for other, kept in served.items()]
        if lock.metadata:
            substitutes += lock.metadata.substitutes or ()
        if base is None:
            return self._with_collisions(self._without(plan, served, substitutes, request), None)
        return self.onto(self._without(plan, served, [*substitutes, *base.substitutes], request), base)

    def onto(self, plan: Plan, base: Environment) -> Plan:
        """Complete the changes of a plan that was made without the environment, so that what stays in it is whole."""
        plan = self._with_collisions(plan, base)
        overwritten = self._overwritten(plan, base)
        again = [package for package in plan.packages if package.name in overwritten and package.artifact]
        restored = (Change(package.name, package.manager, package.label, package) for package in again)
        return replace(plan, changes=(*(plan.changes or ()), *restored))

    def record(self, plan: Plan, stage: Path) -> None:
        """Store who serves whom in a stage, and note the files of its packages that no index lists.

        Those are source and conda packages. If they overlap, the stage fails, and the next attempt knows them.
        """
        write_substitutes(stage, plan.substitutes)
        incoming = list(filter(self._is_open, plan.incoming))
        modules = zip(incoming, self.reader.modules_of_all(incoming), strict=True)
        unlisted = {(package.name, package.manager) for package, found in modules if not found}
        if unlisted and (layout := read_layout(stage)):
            self._unpacked |= {_key(each): each for each in self._read(layout) if _key(each) in unlisted}

    def _settle(self, request: LockRequest, known: Sequence[Substitute], lock: Lock) -> Plan:
        """Resolve again until the providers suit all who ask, and are whole. Each round adds a new constraint."""
        stubs = [_stub(substitute, request.base) for substitute in known]
        plan = lock(request, stubs)
        while plan.complete:
            served = self._choose(plan, request, [self._listable(each, plan.platform) for each in plan.incoming])
            unmet = {each: limit for each in served if (limit := self._unmet(each, served[each], plan, request))}
            limits = {served[other].owner.name + limit for other, limit in unmet.items()}
            if not limits.issubset(request.request.constraints):
                limited = _limited(request, sorted(limits))
                with suppress(ConflictError):
                    plan, request = lock(limited, stubs), limited
                    continue
            # An overlap that is installed already meets only one side's limits, and is better mended than refused.
            for other, limit in unmet.items():
                conflict = _irreconcilable(served[other], other, limit)
                if other not in self._in(request.base):
                    raise conflict
                warning = Finding("packages-overlap", conflict.message, severity="warning", package=other.owner.name)
                plan = replace(plan, candidate=replace(plan.candidate, warnings=(*plan.candidate.warnings, warning)))
            alike = {other for other, kept in served.items() if other not in unmet and self._number_alike(other, kept)}
            new = [_as_substitute(other, kept, is_alike=other in alike) for other, kept in served.items()]
            plan = self._without(plan, served, [*new, *known], request)
            if not (refetches := self._overwritten(plan, request.base) - request.refetched):
                return self._with_collisions(plan, request.base)
            request = replace(request, constraints=(*request.constraints, *map(Refetch, sorted(refetches))))
            plan = lock(request, stubs)
        return plan

    def _with_collisions(self, plan: Plan, base: Environment | None) -> Plan:
        """Refuse to break a package that stays. Of two that come together, or collided before, there is a warning."""
        staying = self._staying(plan, base)
        providers = self._sharing(plan, base, [self._listable(each, plan.platform) for each in plan.incoming])
        warnings = []
        for collision in collisions_among(providers):
            new = [provider for provider in collision.providers if provider not in staying]
            if collision.rightful or not new:
                continue
            if len(new) == 1 and not self._collided_in(base, collision):
                raise _would_overwrite(new[0], collision)
            warnings.append(collision_warning(collision))
        return replace(plan, candidate=replace(plan.candidate, warnings=(*plan.candidate.warnings, *warnings)))

    def _collided_in(self, base: Environment | None, collision: Collision) -> bool:
        keys = set(map(_key, collision.providers))
        return any(collisions_among(each for each in self._in(base) if _key(each) in keys))

    def _without_needless_refetches(self, request: LockRequest) -> LockRequest:
        """An installed package that is about to give way need not be found on an index first."""
        if not request.refetched:
            return request
        served = _preference(request, ()).choose(alternatives_among(_with_shared_modules(self._in(request.base))))
        needless = {Refetch(other.owner.name) for other in served}
        return replace(request, constraints=tuple(each for each in request.constraints if each not in needless))

    def _listable(self, package: LockedPackage, platform: str) -> LockedPackage:
        """A source archive does not say what it installs, but its release's wheel for another Python does."""
        release = self._releases.of_source(package)
        wheel = release.wheel_on(platform) if release else None
        return replace(package, artifact=wheel) if wheel else package

    def _choose(self, plan: Plan, request: LockRequest, packages: Iterable[LockedPackage]) -> _Served:
        alternatives = alternatives_among(self._sharing(plan, request.base, packages))
        return _preference(request, plan.incoming).choose(alternatives) if alternatives else {}

    def _sharing(self, plan: Plan, base: Environment | None, packages: Iterable[LockedPackage]) -> list[Provider]:
        """Return those of the new and the staying packages that have a module in common, with their files."""
        incoming = list(filter(self._is_open, packages))
        modules = dict(zip(incoming, self.reader.modules_of_all(incoming), strict=True))
        providers = self._staying(plan, base)
        for package in incoming:
            if modules[package]:
                owner = Owner(package.name, package.version, package.manager)
                providers.append(Provider(owner, package.name, modules[package]))
            elif unpacked := self._unpacked.get((package.name, package.manager)):
                providers.append(unpacked)
        wheels = {(package.name, package.manager): package for package in incoming if modules[package]}

        def with_files(provider: Provider) -> Provider:
            if wheel := wheels.get(_key(provider)):
                return replace(provider, files=self.reader.hashes(wheel))
            return provider

        return map_concurrently(with_files, _with_shared_modules(providers))

    def _is_open(self, package: LockedPackage) -> bool:
        return may_be_substituted(package.name, self._recipes)

    def _read(self, layout: Layout) -> list[Provider]:
        inventory = read_inventory(layout)
        owners = [owner for owner in inventory.files if may_be_substituted(owner.name, self._recipes)]
        return list(installed_providers(inventory, owners))

    def _in(self, base: Environment | None) -> list[Provider]:
        if base is None:
            return []
        if base.layout not in self._installed:
            self._installed[base.layout] = self._read(base.layout)
        return self._installed[base.layout]

    def _staying(self, plan: Plan, base: Environment | None) -> list[Provider]:
        changed = {(change.name, change.manager) for change in plan.changes or ()}
        return [provider for provider in self._in(base) if _key(provider) not in changed]

    def _number_alike(self, other: Provider, kept: Provider) -> bool:
        """Say whether two packages number their releases alike, so that a limit on one can be put on the other."""
        ours, theirs = _release(kept.owner.version), _release(other.owner.version)
        return ours == theirs or self._has_release(kept, theirs) or self._has_release(other, ours)

    def _has_release(self, provider: Provider, release: tuple[int, ...]) -> bool:
        """The name of a conda package may be a stranger's on the index, which is therefore not asked."""
        releases = self._releases.of(provider.owner.name) if provider.owner.manager == "pip" else []
        return any(_release(str(each.version)) == release for each in releases)

    def _unmet(self, other: Provider, kept: Provider, plan: Plan, request: LockRequest) -> str:
        """Return the limits on a package that is left out, if its provider's version is outside them."""
        if other.owner.version == kept.owner.version or not self._number_alike(other, kept):
            return ""
        limits = SpecifierSet()
        for specifier in self._specifiers_on(other.distribution or "", plan, request):
            limits &= specifier
        return "" if limits.contains(kept.owner.version, prereleases=True) else str(limits)

    def _specifiers_on(self, name: str, plan: Plan, request: LockRequest) -> list[SpecifierSet]:
        python = plan.candidate.python
        needs = _stated(request)
        extras: dict[str, Collection[str]] = {
            canonicalize_name(need.name): need.extras for need in needs if need.extras
        }
        for found in map_concurrently(
            lambda package: self._releases.requirements(package, plan.platform, python, extras.get(package.name, ())),
            plan.incoming,
        ):
            needs += found
        changed = {change.name for change in plan.changes or ()}
        if base := request.base:
            for dist in (dist for dist in base.dists if dist.name not in changed):
                needs += needs_of(dist, base, plan.platform, extras.get(dist.name, ()))
        return [need.specifier for need in on(name, needs)]

    def _without(self, plan: Plan, served: _Served, substitutes: Iterable[Substitute], request: LockRequest) -> Plan:
        """Take the served wheels out. A served conda package stays on conda's books, and its modules are cleared."""
        gone = {_key(other) for other in served if other.owner.manager == "pip"}
        packages = tuple(package for package in plan.packages if (package.name, package.manager) not in gone)
        changes = plan.changes
        if changes is not None:
            leaving = [each.owner for each in self._in(request.base) if _key(each) in gone]
            changes = tuple(change for change in changes if (change.name, change.manager) not in gone)
            changes = (*(Change(owner.name, "pip", owner.version, None) for owner in leaving), *changes)
        plan = replace(plan, packages=packages, changes=changes)
        present = {package.name for package in packages}
        present.update(each.owner.name for each in self._staying(plan, request.base))
        wheels = {package.name for package in packages if package.is_wheel}
        valid = [each for each in substitutes if each.provider in present and each.name not in wheels]
        by_name = {substitute.name: substitute for substitute in reversed(valid)}
        reasons = (*plan.candidate.reasons, *_reasons(served, request, plan))
        candidate = replace(plan.candidate, reasons=reasons)
        return replace(plan, candidate=candidate, substitutes=tuple(by_name[name] for name in sorted(by_name)))

    def _overwritten(self, plan: Plan, base: Environment | None) -> set[str]:
        """Name the packages that stay, and whose files another package has replaced or is about to."""
        if base is None:
            return set()
        names = self._sharing_with_removed(plan, base) | self._covering(plan, base) | _uncovered(plan, base)
        return names - {package.name for package in plan.incoming}

    def _sharing_with_removed(self, plan: Plan, base: Environment) -> set[str]:
        removed = {(change.name, change.manager) for change in plan.changes or () if change.after is None}
        if not removed:
            return set()
        inventory = read_inventory(base.layout)
        leaving = [owner for owner in inventory.files if (owner.name, owner.manager) in removed]
        owners = overwritten_by(leaving, inventory).difference(map(owner_of, base.overlaid().values()))
        return {owner.name for owner in owners if may_be_substituted(owner.name, self._recipes)}

    def _covering(self, plan: Plan, base: Environment) -> set[str]:
        """Clearing a conda package's modules takes those of its provider too."""
        with_modules = {each.distribution for each in self._staying(plan, base) if each.owner.manager == "conda"}
        with_modules |= {self._recipes.python_name(package.name) for package in plan.incoming if package.is_conda}
        return {substitute.provider for substitute in plan.substitutes if substitute.name in with_modules}


def _uncovered(plan: Plan, base: Environment) -> set[str]:
    """Name the conda packages whose modules were cleared for a provider that now goes."""
    lapsed = {each.name for each in base.substitutes} - {each.name for each in plan.substitutes}
    planned = {package.name for package in plan.packages if package.is_conda}
    return {package.name for name, package in base.overlaid().items() if name in lapsed} & planned


def _key(provider: Provider) -> tuple[str, str]:
    return provider.owner.name, provider.owner.manager


def _release(version: str) -> tuple[int, ...]:
    """Builds of one release differ in a fourth number, a post-release or a local tag."""
    return version_tuple(version.partition("+")[0].partition(".post")[0])[:3]


def _with_shared_modules(providers: Sequence[Provider]) -> list[Provider]:
    by_module = defaultdict(list)
    for provider in providers:
        for module in provider.modules:
            by_module[module].append(provider)
    return list(dict.fromkeys(provider for group in by_module.values() if len(group) > 1 for provider in group))


def _stated(request: LockRequest) -> list[Requirement]:
    """List what the user and earlier findings require."""
    lines = (*request.request.specs, *request.request.constraints, *request.added, *request.candidate.pins)
    return applying(map(str, valid_requirements(lines)), request.machine.platform, request.candidate.python.version)


def _limited(request: LockRequest, limits: Collection[str]) -> LockRequest:
    """A provider that is to move is not fetched again at the version that it has."""
    moving = {Refetch(name_of(limit)) for limit in limits}
    constraints = tuple(each for each in request.constraints if each not in moving)
    asked = replace(request.request, constraints=(*request.request.constraints, *limits))
    return replace(request, request=asked, constraints=constraints)


def _still_suitable(request: LockRequest) -> list[Substitute]:
    """List the environment's substitutes that this change leaves as they are."""
    base = request.base
    if base is None:
        return []
    removed = request.removed("pip") | request.removed("conda")
    staying = [each for each in base.substitutes if removed.isdisjoint((each.name, each.provider))]
    return [each for each in staying if all(is_met(need, base) for need in on(each.name, _stated(request)))]


def _versions_served(request: LockRequest) -> list[str]:
    base = request.base
    return [f"{each.name}=={base.version_of(each.name)}" for each in base.substitutes] if base else []


def _stub(substitute: Substitute, base: Environment | None) -> Stub:
    """Stand in for a served package. If its version is its provider's, a move of either is a conflict."""
    assert base is not None
    stub = Stub.of(substitute.name, base.version_of(substitute.name) or "0")
    provider = base.dist(substitute.provider)
    if provider is None or provider.conda_owner or substitute.version:
        return stub
    return replace(stub, metadata=(f"Requires-Dist: {provider.name}=={provider.version}",))


def _as_substitute(other: Provider, kept: Provider, *, is_alike: bool) -> Substitute:
    version = None if is_alike else other.owner.version
    return Substitute(other.distribution or other.owner.name, kept.owner.name, version)


def _preference(request: LockRequest, incoming: Collection[LockedPackage]) -> Preference:
    torch = request.candidate.torch
    dists = request.base.dists if request.base else ()
    direct = [each.name for each in incoming if each.artifact and each.artifact.kind in ("archive", "directory", "vcs")]
    return Preference(
        gpu=torch.variant if request.machine.gpus and not request.request.cpu else None,
        has_opengl=_has_opengl,
        unwanted=request.removed("pip") | request.removed("conda"),
        needed_by_torch={canonicalize_name(need.name) for need in valid_requirements(torch.requires or ())},
        direct={*direct, *(dist.name for dist in dists if dist.origin)},
        requested=request.request.names,
        installed={dist.conda_owner or dist.name for dist in dists},
    )


@cache
def _has_opengl() -> bool:
    return sys.platform != "linux" or ctypes.util.find_library("GL") is not None


def _reasons(served: _Served, request: LockRequest, plan: Plan) -> Iterator[str]:
    for other, kept in served.items():
        why = _preference(request, plan.incoming).reason(kept, other)
        yield f"{kept.owner} serves for {other.owner.name}, which has the same modules: {why}."


def _irreconcilable(kept: Provider, other: Provider, limit: str) -> ConflictError:
    names = [kept.owner.name, other.owner.name]
    message = (
        f"{join_words(names)} have the same modules, so only one can be installed, "
        f"and no {names[0]} that fits also suits {names[1]}{limit}"
    )
    return ConflictError(message, packages=names, for_any_torch=True)


def _would_overwrite(new: Provider, collision: Collision) -> TorchfixError:
    (old,) = (provider.owner for provider in collision.providers if provider != new)
    message = f"{new.owner} would overwrite files of {old}: both have a module {collision.module}, with different code"
    hint = (
        f"Leave out {new.owner.name}, or what requires it. To have it instead, first run `torchfix remove {old.name}`."
    )
    return TorchfixError("packages-overlap", message, hint)
