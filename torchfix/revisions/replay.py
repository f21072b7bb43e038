"""Between locks and environments, with nothing solved: a lock as a plan, and an environment as a lock."""

from collections.abc import Sequence
from dataclasses import replace

from packaging.version import Version

from torchfix.backends.namesakes import without_namesakes
from torchfix.backends.registry import Backends
from torchfix.backends.tools.installed import with_tools_of
from torchfix.catalog.indexes import is_file_of
from torchfix.catalog.pages import Link
from torchfix.catalog.torch_wheels import WheelCatalog, own_files, past_blocked_hosts
from torchfix.catalog.wheels import artifact_at, files_by_version, read_name
from torchfix.lockfiles.conda_lock import installed_packages, locked, record_of
from torchfix.lockfiles.locks import LockFile, allows_python, installed_files, unreadable
from torchfix.machine.pythons import is_version, local_pythons, named_python
from torchfix.model.build import Artifact, Build
from torchfix.model.environment import Dist, Environment
from torchfix.model.errors import BadInputError, TorchfixError
from torchfix.model.finding import Finding
from torchfix.model.machine import Machine, Python
from torchfix.model.plan import Candidate, LockedPackage, Plan
from torchfix.model.specs import bounds
from torchfix.model.text import join_words
from torchfix.model.variant import version_tuple
from torchfix.rules.fit import check_fit, floor_of
from torchfix.system.process import map_concurrently
from torchfix.system.urls import expand_variables, local_path

_NEW_LOCK = "Make a lock for this machine with `torchfix plan --lock DIR`."
_REPLACE = "Add --replace to build the environment again from empty."


def plan_from_lock(
    backends: Backends, lock: LockFile, machines: Sequence[Machine], wanted_python: str | None, base: Environment | None
) -> Plan:
    """Return the whole plan that a lock gives on these machines. Raises if it does not fit them."""
    machine = machines[0]
    recipes = backends.context.recipes
    if lock.metadata and lock.metadata.platform != machine.platform:
        message = f"{lock.path} is for {lock.metadata.platform}, not {machine.platform}"
        raise TorchfixError("lock-mismatch", message, _NEW_LOCK)
    python = _choose_python(lock, machine, wanted_python, base)
    packages = lock.packages(machine, python)
    _require_files(packages, python)
    backends.indexes.add_origins(lock.origins(packages))
    if base is None:
        packages = past_blocked_hosts(backends.indexes, packages)
    torch, *companions = builds_in(backends, lock, packages)
    warnings = require_fit(check_fit(torch, machines, recipes), "The lock does not fit this machine", _NEW_LOCK)
    candidate = Candidate(
        torch,
        python,
        tuple(companions),
        min_driver=floor_of(torch.variant, machine.system, recipes),
        reasons=(f"It is locked in {lock.path}.",),
        warnings=(*warnings, *backends.indexes.hosts.warnings()),
    )
    tools = lock.tools() if backends.sources.fetch_tools else ()
    plan = Plan(candidate, lock.route, machine.platform, tuple(packages), tools=tools)
    if lock.metadata:
        plan = replace(plan, conda_specs=lock.metadata.conda_specs, conda_pins=lock.metadata.conda_pins)
    if base and any(package.is_conda for package in packages) != base.layout.is_conda:
        message = f"The lock is for another kind of environment than {base.prefix}"
        raise BadInputError("lock-mismatch", message, _REPLACE)
    return plan


def require_fit(findings: Sequence[Finding], problem: str, hint: str) -> tuple[Finding, ...]:
    """Raise if any finding about a build's fit is an error. Otherwise return them, as they are warnings."""
    if errors := [replace(finding, remedy=hint) for finding in findings if finding.is_error]:
        raise TorchfixError(errors[0].code, f"{problem}: {errors[0].evidence[0]}", hint, errors)
    return tuple(findings)


def builds_in(backends: Backends, lock: LockFile, packages: Sequence[LockedPackage]) -> list[Build]:
    """Return the lock's torch and then its companions. Another tool's lock does not say, so its wheels are asked."""
    recipes = backends.context.recipes
    by_name = {recipes.python_name(package.name): package for package in packages}
    family = {name: package for name, package in by_name.items() if name in recipes.family}
    if "torch" not in family:
        raise unreadable(lock.path, "it holds no torch")
    for package in packages:
        _require_own_file(lock, package, backends.platform)
    if builds := _stated_builds(lock, family):
        return builds
    catalog = WheelCatalog(backends.indexes, backends.platform)
    for file in filter(None, (family[name].artifact for name in recipes.family if name in family)):
        catalog.add_file(file)
    catalog.read(catalog.builds((), None))
    builds = catalog.builds((), None)
    if not builds or builds[0].name != "torch":
        raise unreadable(lock.path, f"its torch is not a wheel for {backends.platform}")
    return builds


def _stated_builds(lock: LockFile, family: dict[str, LockedPackage]) -> list[Build]:
    """What torchfix noted in the lock, unless its packages were edited afterwards."""
    if lock.metadata is None:
        return []
    builds = [build.as_build() for build in lock.metadata.builds]
    versions = {name: package.version.partition("+")[0] for name, package in family.items()}
    if any(versions.get(build.name) != str(build.version) for build in builds):
        return []
    return builds


def _require_own_file(lock: LockFile, package: LockedPackage, platform: str) -> None:
    wheel = package.artifact and read_name(package.artifact.filename, platform)
    if not wheel:
        return
    version = version_tuple(package.version.partition("+")[0])
    if wheel.name != package.name or version_tuple(wheel.version.public) != version:
        why = f"its file for {package.name} {package.version} is that of {wheel.name} {wheel.version}"
        raise unreadable(lock.path, why)


def _require_files(packages: Sequence[LockedPackage], python: Python) -> None:
    for package in packages:
        if package.artifact is None:
            message = f"The lock has no {package.name} {package.version} for this system and Python {python.minor}"
            raise TorchfixError("lock-mismatch", message, _NEW_LOCK)


def _choose_python(lock: LockFile, machine: Machine, wanted: str | None, base: Environment | None) -> Python:
    locked = lock.metadata.python if lock.metadata else None
    if base and base.layout.python:
        choices = [base.layout.python]
    elif lock.route == "conda":
        return Python(locked or "3")
    else:
        choices = _pythons_for(wanted or locked, lock)
    fitting = [python for python in choices if python.abi == locked]
    if not locked:
        fitting = [python for python in choices if allows_python(str(lock.python), python)]
    if not fitting:
        raise _wrong_python(locked or str(lock.python), choices, base)
    for python in fitting:
        if all(package.artifact for package in lock.packages(machine, python)):
            return python
    return fitting[0]


def _pythons_for(wanted: str | None, lock: LockFile) -> list[Python]:
    if wanted is None:
        # Where this machine has none that the lock allows, one that the lock names is fetched.
        return [*local_pythons(), *(Python(str(version)) for version in bounds(lock.python) if version.minor)]
    if is_version(wanted.removesuffix("t")):
        return [*local_pythons(wanted), Python(wanted)]
    return [named_python(wanted)]


def _wrong_python(locked: str, choices: Sequence[Python], base: Environment | None) -> TorchfixError:
    found = next((python.minor for python in choices), "none")
    message = f"The lock is for Python {locked}, and this is {found}"
    hint = "Leave --python out, or name one that fits."
    if base:
        message = f"The lock is for Python {locked}, and {base.prefix} has {found}"
        hint = _REPLACE
    return TorchfixError("lock-mismatch", message, hint, [Finding("python-unsupported", message, remedy=hint)])


def as_installed(environment: Environment, platform: str) -> Plan:
    """Describe an environment as a plan. Only packages that came from a path or URL have a file in it."""
    torch = environment.torch
    python = environment.layout.python
    if torch is None or python is None:
        raise TorchfixError("torch-missing", f"{environment.prefix} has no torch", "Run `torchfix install` first.")
    dists = {dist.name: dist for dist in reversed(environment.dists) if not dist.conda_owner}
    wheels = [LockedPackage(name, dist.version, dist.origin) for name, dist in sorted(dists.items())]
    companions = tuple(build for build in environment.builds if build is not torch)
    packages = (*installed_packages(environment), *wheels)
    candidate = Candidate(torch, python, companions)
    return Plan(candidate, environment.layout.route, platform, packages, substitutes=environment.substitutes)


def freeze(backends: Backends, environment: Environment) -> Plan:
    """Return the plan that would make this environment again from empty."""
    plan = as_installed(environment, backends.platform)
    wheels = [replace(package, artifact=None) for package in plan.packages if package.is_wheel]
    conda = [package for package in plan.packages if package.is_conda]
    whole = from_empty(backends, replace(plan, packages=(*conda, *wheels)), environment)
    return without_namesakes(whole, environment, backends.pip.downloads)


def from_empty(backends: Backends, plan: Plan, environment: Environment) -> Plan:
    """Turn a change to an environment into a plan for a new one, by finding a file for each package that stays."""
    own = own_files(backends.indexes, plan)
    installed = installed_files(environment)

    def with_file(package: LockedPackage) -> LockedPackage:
        if package.is_conda:
            return locked(record_of(package))
        dist = environment.dist(package.name)
        if package.artifact or dist is None:
            return package
        if dist.name in installed and (file := _same_file(backends, dist, installed[dist.name])):
            return LockedPackage(dist.name, dist.version, file)
        if dist.origin is None and dist.name in own:
            return LockedPackage(dist.name, dist.version, own[dist.name])
        return LockedPackage(dist.name, dist.version, _find_file(backends, dist, plan.candidate))

    packages = backends.pip.downloads.with_sizes(map_concurrently(with_file, plan.packages))
    if lost := [f"{package.name} {package.version}" for package in packages if package.artifact is None]:
        backends.context.reporter.note(f"No source has {join_words(lost, limit=30)}, so that is left out.")
    plan = replace(plan, packages=tuple(package for package in packages if package.artifact), changes=None)
    return with_tools_of(environment.prefix, plan)


def _same_file(backends: Backends, dist: Dist, file: Artifact) -> Artifact | None:
    if file.kind in ("wheel", "sdist"):
        return backends.indexes.file_again(dist.name, dist.version)
    path = local_path(file.url)
    if path is None or path.exists():
        return replace(file, url=expand_variables(file.url))
    return None


def _find_file(backends: Backends, dist: Dist, candidate: Candidate) -> Artifact | None:
    """Find a release on the indexes. One that came from a folder or a file that is gone is not the same there."""
    if dist.origin and dist.name not in backends.context.recipes.family:
        links = [link for _, link in backends.indexes.default_links(dist.name) if is_file_of(link, dist.origin)]
        return next(map(artifact_at, links), None)
    files = files_by_version(_links_for(backends, dist, candidate), dist.name, backends.context.host, candidate.python)
    link = files.get(Version(dist.version))
    return artifact_at(link) if link else None


def _links_for(backends: Backends, dist: Dist, candidate: Candidate) -> list[Link]:
    indexes = backends.indexes
    is_only_there = indexes.recipes.is_listed("only_on_torch_index", f"{dist.name} {dist.version}")
    belongs_to_torch = Version(dist.version).local or indexes.recipes.is_listed("torch_runtime", dist.name)
    links = []
    if indexes.torch_root and (belongs_to_torch or is_only_there):
        links = indexes.torch_links(indexes.torch_folder(candidate.torch.variant), dist.name)
        if is_only_there:
            return links
    return links + [link for _, link in indexes.default_links(dist.name)]
