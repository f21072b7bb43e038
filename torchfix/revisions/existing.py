"""What a request means for an environment that already exists."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchfix.backends.pip.direct import DirectLine, asks_for_installed, direct_lines, installed_from
from torchfix.backends.pip.installed_pins import own_dists
from torchfix.catalog.indexes import is_file_of
from torchfix.catalog.pages import Link
from torchfix.context import Context
from torchfix.environment.conda_meta import users_pins
from torchfix.environment.record import record_in
from torchfix.lockfiles.locks import direct_requirement, installed_files
from torchfix.machine.pythons import is_version, named_python
from torchfix.model.build import Artifact
from torchfix.model.environment import Dist, Environment, Layout, LocalSource
from torchfix.model.finding import Constraint, Finding, Refetch, Remove
from torchfix.model.machine import Python
from torchfix.model.request import Request, name_of
from torchfix.model.specs import (
    allows,
    allows_variant,
    applying,
    conda_range,
    has_conda_spec,
    parse_conda_spec,
    parsed,
    version_of,
    with_marker,
    within,
)
from torchfix.model.variant import CPU, version_tuple
from torchfix.planner.goal import Goal
from torchfix.rules.fit import meant_backend
from torchfix.rules.learning import constraints_in
from torchfix.rules.requirements import DependencyGraph, bare, is_met, needs_of
from torchfix.system.urls import local_path
from torchfix.verification.verify import Verdict


def adds_a_package(request: Request, layout: Layout) -> bool:
    """Whether the request names, with no condition, a package that the environment's record does not have."""
    record = record_in(layout)
    if record is None or record.packages is None:
        return False
    installed = {canonicalize_name(line.partition(" ")[0]) for line in record.packages}
    unconditional = {name_of(spec) for spec in request.specs if not parsed(spec).marker}
    return bool(unconditional - installed - set(record.request.names))


def needs_another_python(request: Request, layout: Layout) -> bool:
    """Whether the request excludes the environment's Python."""
    return layout.python is not None and not _allows_python(request, layout.python)


def _allows_python(request: Request, python: Python) -> bool:
    if not request.python:
        return within(version_of(python.version), request.python_range)
    wanted = request.python
    if not is_version(wanted):
        wanted = named_python(wanted).minor
    return all(a == b for a, b in zip(version_tuple(wanted), version_tuple(python.version), strict=False))


def meets(request: Request, environment: Environment, platform: str) -> bool:
    """Whether the environment holds what the request asks for. Whether that works is for verification to say."""
    torch = environment.torch
    python = environment.layout.python
    if torch is None or python is None or not allows_variant(request, torch.variant or CPU):
        return False
    limits = applying((*request.constraints, *request.overrides), platform, python.version)
    specs = (*request.specs, *_extras_of_sources(request, environment))
    needs = [*applying(specs, platform, python.version), *_on_installed(limits, environment)]
    return (
        all(_has(need, environment, platform) for need in needs)
        and all(has_conda_spec(spec, environment) for spec in request.conda_specs)
        and set(request.require) <= set(_required(environment))
        and not _outdated_sources(request, environment, platform)
    )


def _extras_of_sources(request: Request, environment: Environment) -> Iterator[str]:
    for line in requested_lines(request):
        if line.extras and (dist := installed_from(line, environment)):
            yield with_marker(dist.name + line.extras, line.marker)


def _required(environment: Environment) -> tuple[str, ...]:
    if environment.record is None:
        return ()
    return environment.record.request.require


def _on_installed(limits: Iterable[Requirement], environment: Environment) -> list[Requirement]:
    return [limit for limit in limits if environment.dist(canonicalize_name(limit.name))]


def _has(need: Requirement, environment: Environment, platform: str) -> bool:
    name = canonicalize_name(need.name)
    dist = environment.dist(name)
    if dist and need.extras:
        for_extras = needs_of(dist, environment, platform, need.extras)
        if not all(is_met(requirement, environment) for requirement in for_extras):
            return False
    for build in environment.builds:
        if build.name == name:
            return allows([need], build)
    conda = environment.conda_package(name)
    if conda and not dist:
        return not need.specifier or conda.version in need.specifier
    return is_met(need, environment)


def _outdated_sources(request: Request, environment: Environment, platform: str) -> list[DirectLine]:
    lines = requested_lines(request)
    if python := environment.layout.python:
        lines = [line for line in lines if line.applies(platform, python.version)]
    return [line for line in lines if not is_current(line, environment)]


def keeping_variant(request: Request, environment: Environment) -> Request:
    """Carry a remembered --variant over, unless the request says anything about torch's version or variant."""
    if environment.record is None or environment.torch is None or request.variant or request.cuda_range is not None:
        return request
    old = environment.record.request
    is_pinned_anew = any(
        parsed(spec).specifier for spec in request.specs if spec not in old.specs and environment.build(name_of(spec))
    )
    if is_pinned_anew or old.variant != environment.torch.variant or request.cpu != old.cpu:
        return request
    return replace(request, variant=old.variant)


def goal_for(context: Context, request: Request, verdict: Verdict, findings: Sequence[Finding]) -> Goal:
    """Return the goal of changing an environment so that it meets the request and these findings are fixed."""
    environment = verdict.environment
    limits = (*_held_by_local_packages(context, environment), *_conda_pins(context, environment))
    outdated = _outdated_sources(request, environment, context.host.platform)
    dists = [installed_from(line, environment) for line in outdated]
    constraints = (*first_constraints(verdict, findings), *(Refetch(dist.name) for dist in dists if dist))
    return near_installed(context, Goal(request, constraints, limits=limits), environment)


def near_installed(context: Context, goal: Goal, environment: Environment) -> Goal:
    """Return the goal with a preference for the environment's version of torch, and its kind of GPU."""
    if environment.torch:
        goal = replace(goal, near=environment.torch.version)
    if goal.request.cpu:
        return goal
    return replace(goal, intended_backend=meant_backend(environment, context.recipes))


def first_constraints(verdict: Verdict, findings: Sequence[Finding]) -> tuple[Constraint, ...]:
    """Return what these findings ask of the first plan."""
    constraints = constraints_in(findings, verdict.environment.torch)
    files = verdict.inventory.files
    leaving = [owner for owner in files if Remove(owner.name, owner.manager) in constraints]
    libraries = {file.path for owner in leaving for file in files[owner] if ".so" in file.path}
    # A package that shares a library's path with one that goes may have had its copy overwritten.
    staying = [owner for owner in files if owner not in leaving]
    sharing = [owner for owner in staying if not libraries.isdisjoint(file.path for file in files[owner])]
    return tuple(dict.fromkeys((*constraints, *(Refetch(owner.name) for owner in sharing))))


def _held_by_local_packages(context: Context, environment: Environment) -> list[str]:
    """Limits on the torch family from packages that no resolver can move: editable and local ones."""
    family = context.recipes.family
    limits = []
    for dist in environment.dists:
        if not dist.origin or dist.origin.kind == "archive" or dist.name in family:
            continue
        for need in needs_of(dist, environment, context.host.platform):
            if need.name in family and need.specifier and is_met(need, environment):
                limits.append(f"{need.name}{need.specifier}")
    return limits


def _conda_pins(context: Context, environment: Environment) -> list[str]:
    """The user's own conda pins on the torch family. The solver is given the rest."""
    limits = []
    for line in users_pins(environment.prefix):
        spec = parse_conda_spec(line)
        versions = conda_range(line)
        if spec and versions and context.recipes.python_name(spec.name) in context.recipes.family:
            limits.append(context.recipes.python_name(spec.name) + versions)
    return limits


def with_unrequested(request: Request, environment: Environment, platform: str, *, direct: bool) -> Request:
    """Add what the environment holds beyond the request, so that a plan from empty brings it too.

    With `direct`, packages from a folder, a repository or a URL are asked for from there. Otherwise what they require
    stands in for them.
    """
    graph = DependencyGraph.of(environment, platform, request)
    roots = graph.unrequested_roots(request.names)
    from_places = {dist.name: dist for dist in environment.dists if dist.origin and not dist.conda_owner}
    specs = [root.name for root in roots if root.manager == "pip" and root.name not in from_places]
    conda = [root.name for root in roots if root.manager == "conda" and not root.name.startswith("_")]
    lines: list[str] = []
    for dist in (dist for dist in from_places.values() if not environment.build(dist.name)):
        extras = request.extras_of(dist.name)
        if direct:
            lines += _line_for(dist, extras)
        else:
            needs = (need for need in needs_of(dist, environment, platform, extras) if is_met(need, environment))
            specs += [bare(need) for need in needs if not (need.url or canonicalize_name(need.name) in from_places)]
    if environment.layout.is_conda:
        wheels = set(map(name_of, specs)).intersection(own_dists(environment))
        request = replace(request, wheels=(*request.wheels, *sorted(wheels)))
    return replace(
        request,
        specs=(*request.specs, *specs),
        conda_specs=(*request.conda_specs, *conda),
        direct=(*lines, *request.direct),
    )


def _line_for(dist: Dist, extras: Collection[str]) -> list[str]:
    """Return the line that installs a package from its folder, repository or URL again, unless that is gone."""
    assert dist.origin
    path = local_path(dist.origin.url)
    if path and not path.exists():
        return []
    return [str(line.with_extras(extras)) for line in direct_lines([direct_requirement(dist.name, dist.origin)])]


def as_installed_on(request: Request, environment: Environment) -> Request:
    """Hold a request to the environment's kind and Python, and to the manager that its torch came from."""
    layout = environment.layout
    request = replace(request, route=layout.route)
    if layout.python:
        request = replace(request, python=layout.python.minor)
    return with_torchs_manager(request, environment)


def with_torchs_manager(request: Request, environment: Environment) -> Request:
    """Keep torch a wheel in a conda environment where it is one."""
    torch = environment.torch
    if environment.layout.is_conda and torch and torch.is_wheel:
        return replace(request, wheels=(*request.wheels, *(build.name for build in environment.builds)))
    return request


_BUILD_OUTPUT = re.compile(r"\..*|__pycache__|build|dist|.*\.egg-info|.*\.log")
# An editable install runs its Python files where they are. Only these need it to be built again.
_BUILD_INPUT = re.compile(
    r"pyproject\.toml|setup\.(py|cfg)|.*(version|requirements).*|.*\.(c|cc|cpp|cu|cuh|h|hpp|pyx|rs)", re.IGNORECASE
)


def requested_lines(request: Request) -> list[DirectLine]:
    """List the folders, archives and repositories that a request names."""
    return direct_lines((*request.specs, *request.direct))


def is_current(line: DirectLine, environment: Environment) -> bool:
    """Whether the environment holds what installing this line now would give."""
    dist = installed_from(line, environment)
    if dist is None or dist.origin is None:
        return _has_same_file(line, environment)
    if source := _fingerprint(line):
        return source in _remembered(environment)
    return asks_for_installed(line, dist.origin, environment)


def fingerprints(request: Request, base: Environment | None) -> tuple[LocalSource, ...]:
    """Return what an environment should remember of its local sources, once the request is installed."""
    current = filter(None, map(_fingerprint, requested_lines(request)))
    return tuple({source.url: source for source in (*_remembered(base), *current)}.values())


def _has_same_file(line: DirectLine, environment: Environment) -> bool:
    """A wheel that was installed by its name may be the very file that the line names."""
    file = installed_files(environment).get(line.name or "")
    return file is not None and is_file_of(
        Link(Artifact(line.address).filename, line.address, line.option("sha256")), file
    )


def _remembered(environment: Environment | None) -> tuple[LocalSource, ...]:
    if environment is None or environment.record is None:
        return ()
    return environment.record.local_sources or ()


def _fingerprint(line: DirectLine) -> LocalSource | None:
    """A digest that changes when a file behind a local line does. None for a line that is not local."""
    path = line.folder or local_path(line.address)
    if path is None:
        return None
    digest = hashlib.sha256(f"editable={line.editable}".encode())
    for file in _source_files(path):
        if file.exists() and (not line.editable or _BUILD_INPUT.fullmatch(file.name)):
            details = file.stat()
            digest.update(os.fsencode(f"{file} {details.st_size} {details.st_mtime_ns}\n"))
    return LocalSource(line.location, digest.hexdigest())


def _source_files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    for folder, subfolders, names in os.walk(path):
        if "pyvenv.cfg" in names or "conda-meta" in subfolders:
            subfolders.clear()
            continue
        subfolders[:] = sorted(name for name in subfolders if not _BUILD_OUTPUT.fullmatch(name))
        yield from (Path(folder, name) for name in sorted(names) if not _BUILD_OUTPUT.fullmatch(name))
