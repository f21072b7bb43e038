"""`list`: an environment's packages, with who asked for each and what holds it back. It needs no network."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchfix.context import Context
from torchfix.environment.conda_meta import users_pins
from torchfix.environment.layout import layout_at
from torchfix.environment.places import locate
from torchfix.environment.projects import find_project
from torchfix.inputs.dependency_files import read_files
from torchfix.model.environment import Environment
from torchfix.model.errors import BadInputError
from torchfix.model.redaction import redact
from torchfix.model.request import Request, Stated, name_of
from torchfix.model.specs import applying, conda_name_of, parse_conda_spec, parsed
from torchfix.operations.failures import partial_result
from torchfix.options import Options
from torchfix.results import EnvironmentInfo, ListedPackage, ListResult, RequirementInfo
from torchfix.revisions import memory
from torchfix.revisions.exact import installed_versions
from torchfix.rules.requirements import DependencyGraph, Package, bare, closure, conda_dependencies, is_met
from torchfix.verification.verify import inspect

_Named = Iterator[tuple[str, RequirementInfo]]
"""Requirements, each with the name of the package that it is about."""


def list_packages(context: Context, options: Options) -> ListResult:
    """Read an environment's packages and the request that it remembers."""
    prefix, interpreter = locate(context, options.place)
    with partial_result(ListResult(prefix=prefix)):
        _, environment = inspect(context, layout_at(prefix, interpreter))
    request = Request(())
    if environment.record:
        request = memory.without_implied(memory.remembered(environment), environment)
    graph = DependencyGraph.of(environment, context.host.platform, request)
    stated = [line for line in (*request.stated, *_of_project(environment)) if _applies(line, graph)]
    asked = _by_package(graph, _askers(request, stated, environment))
    limits = _by_package(graph, chain(_limits(request, stated, graph), _conda_limits(request, environment)))
    pins = [line for line in stated if environment.dist(name_of(line.text))]
    outside = [line for line in pins if not is_met(parsed(line.text), environment)]
    unmet = _by_package(graph, ((name_of(line.text), _in_file(line)) for line in outside))
    versions = {Package(dist.name, "system"): dist.version for dist in environment.dists}
    versions |= installed_versions(environment)
    packages = [
        ListedPackage(
            name=package.name,
            version=versions[package],
            manager=package.manager,
            requested=bool(asked[package]),
            requested_by=tuple(asked[package]),
            needed_by=tuple(sorted({other.name for other in graph.dependents(package)})),
            held_by=tuple(need for need in limits[package] if need not in unmet[package]),
            unmet=tuple(unmet[package]),
        )
        for package in sorted(graph.needs, key=lambda package: package.name)
    ]
    described = EnvironmentInfo.of(environment)
    return ListResult(
        prefix=prefix, interpreter=environment.layout.interpreter, environment=described, packages=tuple(packages)
    )


def limits_on_packages(
    environment: Environment, request: Request, platform: str
) -> dict[Package, list[RequirementInfo]]:
    """Return the upper limits on each Python distribution: those of the request, and those of other packages."""
    graph = DependencyGraph.of(environment, platform, request)
    return _by_package(graph, _limits(request, [line for line in request.stated if _applies(line, graph)], graph))


def _of_project(environment: Environment) -> Iterator[Stated]:
    """What uv or Poetry installed was asked for by the project's file. If that cannot be read, the rest is listed."""
    if project := find_project(environment.layout):
        with contextlib.suppress(BadInputError):
            declared = read_files([project.file], groups=read_files([project.file]).groups)
            yield from (Stated(line.text, line.file, line.where) for line in declared.pip)


def _applies(line: Stated, graph: DependencyGraph) -> bool:
    python = graph.environment.layout.python
    return bool(applying([line.text], graph.platform, python.version if python else "3.0"))


def _by_package(graph: DependencyGraph, requirements: _Named) -> dict[Package, list[RequirementInfo]]:
    found = defaultdict(list)
    for name, need in dict.fromkeys(requirements):
        for package in graph.find(name):
            found[package].append(need)
    return found


def _in_file(line: Stated) -> RequirementInfo:
    number = line.where.rpartition(", line ")[2]
    is_in_it = number.isdigit() and not line.is_included
    return RequirementInfo(redact(bare(parsed(line.text))), Path(line.file), int(number) if is_in_it else None)


def _askers(request: Request, stated: list[Stated], environment: Environment) -> _Named:
    from_files = {name_of(line.text) for line in stated}
    for spec in request.without_files:
        if spec != "torch" or spec not in from_files:
            yield name_of(spec), RequirementInfo(redact(spec))
    yield from ((name_of(line.text), _in_file(line)) for line in stated if not line.is_constraint)
    for spec in request.conda_specs:
        if canonicalize_name(conda_name_of(spec)) not in from_files:
            yield conda_name_of(spec), RequirementInfo(spec)
    for dist in environment.dists:
        if dist.origin and dist.name not in from_files:
            yield dist.name, RequirementInfo(f"{dist.name} @ {redact(dist.origin.url)}")


def _limits(request: Request, stated: list[Stated], graph: DependencyGraph) -> _Named:
    environment = graph.environment
    in_force = {*request.specs, *request.constraints, *request.overrides}
    from_files = {line.text for line in stated}
    lines = [RequirementInfo(text) for text in sorted(in_force) if text in request.typed or text not in from_files]
    lines += [_in_file(line) for line in stated if line.text in in_force or line not in request.stated]
    wheels = [dist.name for dist in environment.dists if not dist.conda_owner]
    for dist, need in closure([*request.specs, *wheels], environment, graph.platform):
        if not (dist.conda_owner or graph.is_overridden(name_of(str(need)))):
            lines.append(RequirementInfo(redact(bare(need)), package=dist.name))
    yield from ((name_of(need.requirement), need) for need in lines if _caps(parsed(need.requirement).specifier))


def _conda_limits(request: Request, environment: Environment) -> _Named:
    lines = [RequirementInfo(spec) for spec in request.conda_specs]
    lines += [RequirementInfo(pin, environment.prefix / "conda-meta/pinned") for pin in users_pins(environment.prefix)]
    for package in environment.conda:
        lines += [RequirementInfo(spec, package=package.name) for _, spec in conda_dependencies(package)]
    for need in lines:
        spec = parse_conda_spec(need.requirement)
        if spec and re.search(r"<|(?<![>!])=", spec.version):
            yield spec.name, need


def _caps(specifier: SpecifierSet) -> bool:
    return any(clause.operator in ("<", "<=", "==", "===", "~=") for clause in specifier)
