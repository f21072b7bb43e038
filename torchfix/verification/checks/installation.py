"""Checks that there is an interpreter and one copy of each library, and that the environment was not moved."""

from collections.abc import Iterator
from pathlib import Path

from torchfix.model.environment import CondaPackage, Environment
from torchfix.model.finding import Add, Constraint, Finding, Refetch, Relocate, Remove
from torchfix.model.recipes import Recipes
from torchfix.model.text import join_words
from torchfix.rules.overlaps import collision_warning
from torchfix.rules.requirements import conda_dependencies
from torchfix.verification.case import Case
from torchfix.verification.registry import Rank, rule


@rule(Rank.INSTALLATION)
def check_interpreter(case: Case) -> Iterator[Finding]:
    """Report an interpreter that is gone, or is now another version of Python."""
    if fault := case.environment.layout.interpreter_fault:
        yield interpreter_broken((fault,))


def interpreter_broken(evidence: tuple[str, ...]) -> Finding:
    """Make the finding for a Python that does not start."""
    summary = "The environment's Python does not start"
    return Finding("interpreter-broken", summary, evidence, constraints=(Refetch("python"),), package="python")


@rule(Rank.INSTALLATION)
def check_presence(case: Case) -> Iterator[Finding]:
    """Report that there is no torch, and the reason if one is known."""
    environment = case.environment
    if environment.torch:
        return
    owner = next((package for package in environment.conda if "torch" in package.provides), None)
    if owner is None:
        yield _not_installed(environment, case.recipes)
        return
    gone = f"conda lists {owner}, but its files are gone. pip may have uninstalled it."
    yield Finding(
        "files-damaged", "torch's files are gone", (gone,), constraints=(Refetch(owner.name),), package="torch"
    )


def _not_installed(environment: Environment, recipes: Recipes) -> Finding:
    layout = environment.layout
    evidence = (
        f"There is no torch in {join_words(layout.site_dirs) or layout.prefix}.",
        *(f"{path} was installed for another Python." for path in layout.stranded),
    )
    constraints = (Add("torch"),)
    if layout.python is None or _has_torch_release(layout.python.abi, recipes):
        return Finding(
            "torch-missing", "torch is not installed here", evidence, constraints=constraints, package="torch"
        )
    return Finding(
        "python-unsupported",
        f"No known torch supports Python {layout.python.abi}",
        evidence,
        "torchfix install --replace --python X.Y, with a version that torch supports",
        confidence="likely",
        constraints=constraints,
    )


def _has_torch_release(python: str, recipes: Recipes) -> bool:
    return any(row.name == "torch" and python in row.pythons.split() for row in recipes.measured)


@rule(Rank.INSTALLATION)
def check_duplicates(case: Case) -> Iterator[Finding]:
    """Report torch or a companion that is installed twice, by one manager or by both."""
    overlaid = case.environment.overlaid()
    for build in case.environment.builds:
        if build.name in overlaid:
            yield _installed_by_both(build.name, overlaid[build.name], case)
        elif finding := _recorded_twice(build.name, case.environment):
            yield finding


def _installed_by_both(name: str, covered: CondaPackage, case: Case) -> Finding:
    versions = join_words(dist.version for dist in case.environment.dists if dist.name == name and not dist.conda_owner)
    return Finding(
        "duplicate-install",
        f"pip and conda have both installed {name}",
        (f"conda installed {covered}, and pip installed {versions} over it.",),
        constraints=_keep_one(name, covered, case),
        package=name,
    )


def _keep_one(name: str, covered: CondaPackage, case: Case) -> tuple[Constraint, ...]:
    """pip's copy is the later choice. It stays, unless other conda packages are built on conda's."""
    torch = case.environment.torch
    follows_conda_torch = name != "torch" and torch is not None and not torch.is_wheel
    if follows_conda_torch or _has_dependents(covered, case):
        return Remove(name, "pip"), Refetch(name), Refetch(covered.name)
    return Remove(covered.name, "conda"), Refetch(name)


def _has_dependents(covered: CondaPackage, case: Case) -> bool:
    recipes = case.recipes
    for package in case.environment.conda:
        if recipes.python_name(package.name) in recipes.family or recipes.is_listed("conda_torch_parts", package.name):
            continue
        if covered.name in dict(conda_dependencies(package)):
            return True
    return False


def _visible_records(name: str, environment: Environment) -> list[Path]:
    """Leave out a copy in a later site-packages, such as the system's. It is hidden, and does no harm."""
    records = [dist.info for dist in environment.dists if dist.name == name]
    return [info for info in records if info.parent == records[0].parent]


def _recorded_twice(name: str, environment: Environment) -> Finding | None:
    records = _visible_records(name, environment)
    conda = [package for package in environment.conda if name in package.provides]
    if len(conda) > 1:
        records = [package.info for package in conda]
    if len(records) < 2:
        return None
    return Finding(
        "duplicate-install",
        f"Two versions of {name} are recorded",
        (f"There are {join_words(info.name for info in records)}.",),
        constraints=(Refetch(conda[0].name if conda else name),),
        package=name,
    )


@rule(Rank.REQUEST)
def check_overlaps(case: Case) -> Iterator[Finding]:
    """Report packages that are builds of one library, and have overwritten one another. The next plan keeps one."""
    for overlap in case.evidence.overlaps:
        owners = [provider.owner for provider in overlap.providers]
        modules = set.intersection(*(set(provider.modules) for provider in overlap.providers))
        evidence = ["Python imports the files that were installed last, and uninstalling one package breaks the rest."]
        if overlap.overwritten:
            evidence.insert(0, f"Files of {join_words(overlap.overwritten)} have been overwritten.")
        yield Finding(
            "packages-overlap",
            f"{join_words(owners)} write the same files, those of {join_words(sorted(modules)) or 'one library'}",
            tuple(evidence),
            constraints=tuple(Refetch(owner.name) for owner in overlap.overwritten or owners),
            package=(overlap.overwritten or owners)[0].name,
        )


@rule(Rank.REQUEST)
def check_collisions(case: Case) -> Iterator[Finding]:
    """Warn of unrelated packages that have written over one another's module."""
    yield from map(collision_warning, case.evidence.collisions)


@rule(Rank.REQUEST)
def check_location(case: Case) -> Iterator[Finding]:
    """Report an environment that was moved or copied. Its commands then fail, or run the original."""
    for move in case.evidence.moves:
        files = join_words(map(case.short_path, move.files), limit=4)
        evidence = [
            f"The old path is still written in {files}.",
            "Commands that use the old path fail, or run the environment that is there now.",
        ]
        if move.baked:
            evidence.append(f"conda wrote the path into {join_words(move.baked, limit=4)}, which must be reinstalled.")
        yield Finding(
            "env-moved",
            f"This environment was moved or copied from {move.old_prefix}",
            tuple(evidence),
            constraints=(Relocate(move.old_prefix), *map(Refetch, move.baked)),
        )
