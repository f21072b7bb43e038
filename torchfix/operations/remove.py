"""`remove`: take packages out of an environment, with what only they needed."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from torchfix.context import Context
from torchfix.environment.layout import layout_at
from torchfix.environment.modules import find_overlaps
from torchfix.environment.projects import find_project
from torchfix.inputs.dependency_files import read_files
from torchfix.model.environment import Environment
from torchfix.model.errors import BadInputError, TorchfixError
from torchfix.model.evidence import Overlap
from torchfix.model.request import Request, Stated, name_of
from torchfix.model.specs import conda_name_of
from torchfix.model.text import join_words
from torchfix.operations.change import ways
from torchfix.operations.change.opening import (
    examined,
    existing_place,
    installed_names,
    open_environment,
    remembered_request,
)
from torchfix.operations.request import load_request
from torchfix.options import Options
from torchfix.results import ChangeResult
from torchfix.revisions import memory
from torchfix.rules.requirements import DependencyGraph, Package, closure, needs_of
from torchfix.system.files import short_path
from torchfix.verification.verify import inspect


def remove(context: Context, options: Options, names: tuple[str, ...]) -> ChangeResult:
    """Drop packages, or what only some files asked for, from the environment and from the request that it remembers."""
    if not (names or options.file):
        raise BadInputError("bad-usage", "No package was named", "Name the packages to remove, or a file with -f.")
    context.start_detecting()
    loaded = load_request(context, replace(options, specs=("torch",), file=()), context.host.platform)
    live = existing_place(context, options)
    with open_environment(context, live, options, loaded) as opened:
        layout = layout_at(live)
        inventory, environment = inspect(context, layout)
        served = [name for name in names if environment.substitute(canonicalize_name(name))]
        unwanted = installed_names(context, tuple(name for name in names if name not in served), environment)
        unwanted += tuple(map(canonicalize_name, served))
        before = memory.without_implied(remembered_request(context, layout, opened.request), environment)
        lines = [line for file in options.file for line in _lines_of(file, before, environment)]
        request = memory.with_pins_restored(memory.without_lines(_without(before, unwanted), lines), lines)
        graph = DependencyGraph.of(environment, context.host.platform, before)
        alternatives = _alternatives(environment, find_overlaps(inventory, context.recipes))
        released = [name_of(line.text) for line in lines if not line.is_constraint]
        leaving = _leaving(
            graph, (*unwanted, *_only_serving(graph, released, request)), released, request, alternatives
        )
        job, base = examined(opened.job, layout, request, will_change=bool(leaving))
        # What is wrong with a package that goes needs no fixing.
        gone = {package.name for package in leaving}
        base = replace(base, findings=tuple(finding for finding in base.findings if finding.package not in gone))
        request = memory.with_companions(request, environment, leaving=gone)
        outcome = ways.change(replace(job, base=base), base, request, options, also=leaving)
        if staying := [name for name in released if name not in {"torch", *gone} and graph.find(name)]:
            context.reporter.note(f"These stay, since something else needs or asked for them: {join_words(staying)}.")
        return ways.finish(job, outcome)


def _lines_of(file: Path, request: Request, environment: Environment) -> list[Stated]:
    """Return what a file, or a folder's files, asked for when they were added. They may have been deleted since."""
    path = Path(os.path.realpath(file))
    if lines := [line for line in request.stated if path in (Path(line.file), Path(line.file).parent)]:
        return lines
    if path.is_file() and not read_files([path]).lists_packages:
        return []
    hint = "Name the packages instead."
    if files := sorted({short_path(Path(line.file)) for line in request.stated}):
        hint = f"It remembers {join_words(files, limit=20)}."
    raise BadInputError("not-installed", f"{file} was not added to {environment.prefix} with torchfix", hint)


def _without(request: Request, names: tuple[str, ...]) -> Request:
    if kept := {"torch", "python"}.intersection(names):
        message = f"{join_words(sorted(kept))} cannot be removed: every environment of torchfix has it"
        raise BadInputError("bad-usage", message, "To get rid of the environment, delete its folder.")
    return memory.without_packages(request, names)


def _alternatives(environment: Environment, overlaps: Iterable[Overlap]) -> list[set[str]]:
    """List the groups of packages that can serve for one another."""
    groups = [{provider.owner.name for provider in overlap.providers} for overlap in overlaps]
    for provider in {substitute.provider for substitute in environment.substitutes}:
        groups.append({provider, *(each.name for each in environment.substitutes if each.provider == provider)})
    return groups


def _only_serving(graph: DependencyGraph, released: Iterable[str], request: Request) -> list[str]:
    """Name the released packages that are needed only as the provider of another, which can then take over."""
    environment = graph.environment
    required = {
        name_of(need.name) for dist in environment.dists for need in needs_of(dist, environment, graph.platform)
    }
    return sorted(
        {each.provider for each in environment.substitutes}.intersection(released) - {*required, *request.names}
    )


def _leaving(
    graph: DependencyGraph,
    names: tuple[str, ...],
    released: Iterable[str],
    request: Request,
    alternatives: Iterable[set[str]],
) -> list[Package]:
    """The named packages, and those that nothing else needs. Raises if a package that stays needs one.

    A package may go although it is needed, if an alternative to it is installed or wanted. That one then serves.
    One of `released` goes only if nothing needs it. What another tool installed goes only with what that tool added.
    """
    requested = (*request.names, *map(name_of, request.askers), *map(conda_name_of, request.conda_specs))
    wanted = {*requested, *_required_by_others(graph, names), *(dist.name for dist in graph.environment.dists)}
    replaceable = {name for group in alternatives if (group & wanted).difference(names) for name in group} & set(names)
    named = graph.find_all(name for name in names if name not in replaceable)
    foreign = graph.find_all(graph.environment.foreign_names())
    spared = (*requested, *(package.name for package in foreign - graph.reachable(named & foreign)))
    leaving = graph.needed_only_by(named | (graph.find_all(released) - graph.find_all(spared)), spared)
    for package in sorted(named - leaving, key=str):
        if users := sorted(other.name for other in graph.dependents(package) if other not in leaving):
            message = f"{package.name} cannot be removed, because it is needed by {join_words(users)}"
            project = find_project(graph.environment.layout)
            hint = f"Use `{project.tool} remove`." if project else "Remove them together, or keep it."
            raise TorchfixError("package-needed", message, hint)
    # The dependencies of one that is replaced stay, since its alternative has much the same.
    for name in replaceable:
        leaving |= {Package(name, "pip"), *_unneeded_by_conda(graph, name)}
    return sorted(leaving, key=str)


def _required_by_others(graph: DependencyGraph, names: tuple[str, ...]) -> set[str]:
    """Name the served packages that a package which stays requires."""
    environment = graph.environment
    if not environment.substitutes:
        return set()
    staying = graph.distributions_in(graph.needs.keys() - graph.needed_only_by(graph.find_all(names), ()))
    needs = closure([*graph.specs, *staying], environment, graph.platform)
    return {canonicalize_name(need.name) for dist, need in needs if dist.name in staying}


def _unneeded_by_conda(graph: DependencyGraph, name: str) -> Iterator[Package]:
    """A conda package that others depend on stays on conda's books, and only its modules are replaced."""
    for conda in graph.environment.conda:
        package = Package(conda.name, "conda")
        if name in (conda.name, *conda.provides) and all(
            other.manager != "conda" for other in graph.dependents(package)
        ):
            yield package
