"""Finds the modules of installed packages from the files that they record, and the packages that share modules."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from torchfix.environment.inventory import Inventory, RecordedFile, dists_in, owner_of, project_folder, recorded_by
from torchfix.model.environment import Dist, Layout
from torchfix.model.evidence import Collision, Overlap, Owner, Provider
from torchfix.model.recipes import Recipes
from torchfix.rules.overlaps import (
    alternatives_among,
    are_alternatives,
    collisions_among,
    is_library,
    is_module_file,
    may_be_substituted,
    named_like,
    top_level_modules,
)
from torchfix.system.files import sha256_of, text_if_any

_ABOUT_THE_PROJECT = re.compile(r"(LICEN[CS]E|COPYING|NOTICE|README|AUTHORS|CHANGE).*|.*\.(pyc|md|rst)")


def import_names(name: str, inventory: Inventory) -> list[str]:
    """Return the modules that a user of this pip or conda package would import. It may have none."""
    dist = next((dist for dist in inventory.dists if dist.name == name), None)
    if dist and dist.is_editable:
        return _in_project(dist)
    paths = _relative(inventory.files_of(name), inventory.layout.site_dirs)
    modules = top_level_modules(paths)
    packages = [module for module in modules if f"{module.replace('.', '/')}/__init__.py" in paths]
    loose = [module for module in modules if "." not in module and module not in packages]
    if dist and not (packages or loose):
        # Debian's packages, and those from `setup.py install`, record no files.
        loose = _declared(dist)
    return named_like(name, [*packages, *loose]) or _public(packages) or _public(loose)


def module_owners(inventory: Inventory) -> Iterator[tuple[str, str]]:
    """Yield every top-level module with the name of its distribution."""
    for dist in inventory.dists:
        paths = _relative(inventory.files_of(dist.name), inventory.layout.site_dirs)
        yield from ((module, dist.name) for module in top_level_modules(paths))


def installed_providers(inventory: Inventory, owners: Iterable[Owner]) -> Iterator[Provider]:
    """Describe those of the packages that have modules in the environment's own site-packages."""
    distributions = {owner_of(package): package.provides[0] for package in inventory.conda if package.provides}
    conda_owners = {dist.name: dist.conda_owner for dist in inventory.dists}
    for owner in owners:
        distribution = distributions.get(owner) if owner.manager == "conda" else owner.name
        # Conda still lists a package whose modules were cleared for a wheel.
        if owner.manager == "conda" and distribution and not conda_owners.get(distribution):
            continue
        recorded = _relative(inventory.files[owner], inventory.layout.site_dirs[:1])
        if files := {path: recorded[path].sha256 for path in filter(is_module_file, recorded)}:
            yield Provider(owner, distribution, top_level_modules(files), files)


def find_overlaps(inventory: Inventory, recipes: Recipes) -> Iterator[Overlap]:
    """Find each group of installed packages that are builds of one library."""
    remaining = alternatives_among(_sharing_files(inventory, recipes))
    while remaining:
        group = [remaining[0], *(other for other in remaining if are_alternatives(remaining[0], other))]
        remaining = [provider for provider in remaining if provider not in group]
        overwritten = [each.owner for each in group if _is_overwritten(each, group, inventory.layout.site_dirs[0])]
        if len(group) > 1:
            yield Overlap(tuple(group), tuple(overwritten))


def find_collisions(inventory: Inventory, recipes: Recipes) -> Iterator[Collision]:
    """Find the installed packages that collide. A stray copy counts only if it is the one on disk."""
    for collision in collisions_among(_sharing_files(inventory, recipes)):
        rightful = collision.rightful
        if rightful is None or _is_overwritten(rightful, collision.providers, inventory.layout.site_dirs[0]):
            yield collision


def _sharing_files(inventory: Inventory, recipes: Recipes) -> list[Provider]:
    sharing: set[Owner] = set()
    for owner, files in inventory.files.items():
        if others := {inventory.owners[file.path] for file in files if inventory.owners[file.path] is not owner}:
            sharing |= {owner, *others}
    owners = [owner for owner in sorted(sharing, key=str) if may_be_substituted(owner.name, recipes)]
    return list(installed_providers(inventory, owners))


def providers_in(site: Path, recipes: Recipes) -> Iterator[Provider]:
    """Describe the distributions in a folder that is no environment, apart from those that torch decides."""
    for dist in filter(lambda dist: may_be_substituted(dist.name, recipes), dists_in(site)):
        recorded = _relative(recorded_by(dist), [site])
        files = {path: recorded[path].sha256 for path in filter(is_module_file, recorded)}
        yield Provider(owner_of(dist), dist.name, top_level_modules(files), files)


def overwritten_by(leaving: Collection[Owner], inventory: Inventory) -> set[Owner]:
    """Find the other packages that have a module, a command or a data file whose content is a leaving package's."""
    theirs = {(file.path, file.sha256) for owner in leaving for file in inventory.files[owner]}
    paths = {path for path, _ in theirs}
    found = set()
    for owner in inventory.files.keys() - set(leaving):
        shared = (file for file in inventory.files[owner] if file.path in paths and _is_in_use(file, inventory.layout))
        if any(_holds_one_of(theirs, file) for file in shared):
            found.add(owner)
    return found


def _is_in_use(file: RecordedFile, layout: Layout) -> bool:
    """Tests and licences are shared by mistake, and are not worth a download."""
    if _ABOUT_THE_PROJECT.fullmatch(os.path.basename(file.path)):
        return False
    return all(is_library(re.split("[/.]", path)[0]) for path in _relative([file], layout.site_dirs))


def _holds_one_of(records: Collection[tuple[str, str | None]], file: RecordedFile) -> bool:
    if not os.path.isfile(file.path):
        return False
    sha256 = sha256_of(file.path)
    return sha256 != file.sha256 and (file.path, sha256) in records


def _is_overwritten(provider: Provider, others: Iterable[Provider], site: Path) -> bool:
    """Say whether one of a package's modules on disk is another package's file of that name."""
    for other in others:
        for path in provider.files.keys() & other.files.keys():
            theirs = other.files[path]
            if theirs != provider.files[path] and os.path.isfile(site / path) and sha256_of(site / path) == theirs:
                return True
    return False


def _relative(files: Sequence[RecordedFile], sites: Sequence[Path]) -> dict[str, RecordedFile]:
    """Key the files that lie in site-packages by their paths from there."""
    found: dict[str, RecordedFile] = {}
    for start in (f"{site}{os.sep}" for site in sites):
        found |= {file.path[len(start) :].replace(os.sep, "/"): file for file in files if file.path.startswith(start)}
    return found


def _declared(dist: Dist) -> list[str]:
    return [name for name in text_if_any(dist.info / "top_level.txt").split() if name.isidentifier()]


def _in_project(dist: Dist) -> list[str]:
    """Take only packages. A loose file in a project is often a script, which would run if it were imported."""
    project = project_folder(dist)
    if project is None:
        return []
    names = _declared(dist) or [dist.name.replace("-", "_")]
    packages = [name for name in names if _is_package(name, project)]
    return named_like(dist.name, packages) or _public(packages)


def _is_package(name: str, project: Path) -> bool:
    return any(os.path.isfile(folder / name / "__init__.py") for folder in (project, project / "src"))


def _public(modules: Iterable[str]) -> list[str]:
    return [module for module in modules if not any(map(_is_internal, module.split(".")))]


def _is_internal(part: str) -> bool:
    return part.startswith("_") or not is_library(part)
