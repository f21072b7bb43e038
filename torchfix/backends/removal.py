"""Packages that leave: taken out of a stage, and later deleted with the old tree that still holds them.

Unlike an installer, the removal cannot be led to files outside the stage. A package's recorded hashes show that its
files are as published, but not that they are still to be had. So its source is asked before its last copy goes.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchfix.backends.namesakes import could_be_file_of, has_files_of, is_same_release
from torchfix.catalog.indexes import Indexes
from torchfix.catalog.pages import Link
from torchfix.catalog.wheels import NoRangesError
from torchfix.environment.inventory import Inventory, dists_in, owner_of, read_inventory, recorded_by
from torchfix.environment.record import FOLDER
from torchfix.model.build import Artifact
from torchfix.model.environment import CondaPackage, Dist, Layout
from torchfix.model.errors import BadInputError, UnreachableError
from torchfix.model.text import join_words
from torchfix.system.delete import delete_empty_folder, delete_scratch, is_real_folder, temporary_folder
from torchfix.system.files import Copier, link_or_copy, read_json, read_toml, rename, text_if_any
from torchfix.system.process import map_concurrently
from torchfix.system.urls import expand_variables, local_path
from torchfix.transaction.clone import leads_out, require_inside
from torchfix.transaction.salvage import PROVENANCE, site_folders
from torchfix.transaction.workspace import Workspace

if TYPE_CHECKING:
    from torchfix.backends.registry import Backends
    from torchfix.system.http import Http

_UNANSWERED = (UnreachableError, BadInputError)
"""A source that cannot be asked, as when its address needs a variable that is not set, has nothing."""


def remove_packages(inventory: Inventory, wheels: Collection[str], conda: Collection[str] = ()) -> None:
    """Remove the named wheels and conda packages from a stage."""
    leaving = _own_packages(inventory, wheels, conda)
    require_inside(inventory.layout.prefix, [package.info.parent for package in leaving])
    _remove_files(files_leaving(inventory, wheels, conda), inventory.layout)
    for package in leaving:
        delete_scratch(package.info)


def files_leaving(inventory: Inventory, wheels: Collection[str], conda: Collection[str] = ()) -> set[str]:
    """List the files that go with the named packages. A file that another package also records stays."""
    leaving = _own_packages(inventory, wheels, conda)
    # A conda package that pip has installed over no longer owns its files.
    gone = [*leaving, *_providers(inventory, wheels)]
    paths = _paths_of(inventory, leaving)
    for owner in inventory.files.keys() - set(map(owner_of, gone)):
        paths.difference_update(file.path for file in inventory.files[owner])
    return paths


def _own_packages(inventory: Inventory, wheels: Collection[str], conda: Collection[str]) -> list[Dist | CondaPackage]:
    dists = (dist for dist in inventory.dists if not dist.conda_owner and inventory.layout.holds(dist))
    return [*(each for each in inventory.conda if each.name in conda), *(each for each in dists if each.name in wheels)]


def uncover(layout: Layout, names: Collection[str]) -> None:
    """Clear conda's copy of these distributions, as pip would before it installs its own. Conda's record stays."""
    site = layout.site_dirs[0]
    if not any(dist.name in names for dist in dists_in(site)):
        return
    inventory = read_inventory(layout)
    paths = _paths_of(inventory, _providers(inventory, names))
    _remove_files([path for path in paths if path.startswith(f"{site}{os.sep}")], layout)


def _providers(inventory: Inventory, names: Collection[str]) -> list[CondaPackage]:
    """The conda packages whose main Python distribution has one of these names."""
    return [package for package in inventory.conda if package.provides and package.provides[0] in names]


def _paths_of(inventory: Inventory, packages: Iterable[Dist | CondaPackage]) -> set[str]:
    paths: set[str] = set()
    for package in packages:
        paths.update(file.path for file in inventory.files[owner_of(package)])
    return paths


def _remove_files(paths: Iterable[str], layout: Layout) -> None:
    """A recorded path outside the stage is ignored. One that a link puts outside refuses the change."""
    by_folder: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        if path.startswith(f"{layout.prefix}{os.sep}"):
            by_folder[os.path.dirname(path)].append(path)
    folders = [Path(folder) for folder in sorted(by_folder, key=len, reverse=True)]
    require_inside(layout.prefix, filter(Path.exists, folders))
    for folder in folders:
        for path in by_folder[str(folder)]:
            if os.path.islink(path) or not os.path.isdir(path):
                delete_scratch(Path(path))
        _prune(folder, layout)


def _prune(folder: Path, layout: Layout) -> None:
    """Drop stale bytecode and empty folders. An empty folder would still import, as a namespace package."""
    cache = folder / "__pycache__"
    if cache.is_dir() and not leads_out(cache, layout.prefix):
        for bytecode in cache.glob("*.pyc"):
            module = bytecode.name.partition(".")[0]
            if not (folder / f"{module}.py").exists():
                delete_scratch(bytecode)
        delete_empty_folder(cache)
    while layout.site_dirs[0] in folder.parents and delete_empty_folder(folder):
        folder = folder.parent


def keep_last_copies(
    doomed: Sequence[Path], others: Sequence[Path], workspace: Workspace, backends: "Backends"
) -> None:
    """Put into kept/ the packages of trees that are about to be deleted, unless another tree or a source has them."""
    for tree in filter(is_real_folder, doomed):
        survivors = [*others, *workspace.kept.glob("*")]
        conda = _conda_records_only_in(tree, survivors)
        owned = {str(tree / name) for record in conda.values() for name in record.get("files", ())}
        wheels = [dist for dist in _wheels_only_in(tree, survivors) if str(dist.info / "METADATA") not in owned]
        files = _unavailable_wheels(wheels, tree, backends) | _unavailable_conda(conda, tree, backends)
        if files:
            folder = _keep(chain.from_iterable(files.values()), tree, workspace)
            backends.context.reporter.note(
                f"{join_words(files)} could not be found at any source, so the last copy is kept in {folder}"
            )


def _conda_records_only_in(tree: Path, survivors: Sequence[Path]) -> dict[Path, Any]:
    infos = [info for info in tree.glob("conda-meta/*.json") if not _in_any(survivors, f"conda-meta/{info.name}")]
    return {info: record for info in infos if isinstance(record := read_json(info), dict)}


def _in_any(trees: Sequence[Path], name: str) -> bool:
    return any(os.path.exists(tree / name) for tree in trees)


def _wheels_only_in(tree: Path, survivors: Sequence[Path]) -> Iterator[Dist]:
    """Leave out those from a local file or folder: the deletion itself looks for that."""
    sites = [site for survivor in survivors for site in site_folders(survivor)]
    for dist in chain.from_iterable(map(dists_in, site_folders(tree))):
        is_local = (dist.info / PROVENANCE).exists() or (dist.origin and local_path(dist.origin.url))
        record = text_if_any(dist.info / "RECORD")
        twins = (text_if_any(site / dist.info.name / "RECORD") for site in sites)
        if record and not is_local and not any(is_same_release(record, twin) for twin in twins):
            yield dist


def _unavailable_wheels(wheels: Sequence[Dist], tree: Path, backends: "Backends") -> dict[str, list[str]]:
    if not wheels:
        return {}
    sources = _WheelSources(tree, backends.indexes)
    answers = zip(wheels, map_concurrently(sources.have, wheels), strict=True)
    missing = [dist for dist, is_available in answers if not is_available]
    return {f"{dist.name} {dist.version}": [file.path for file in recorded_by(dist)] for dist in missing}


def _unavailable_conda(records: dict[Path, Any], tree: Path, backends: "Backends") -> dict[str, list[str]]:
    def is_available(info: Path) -> bool:
        url = str(records[info].get("url") or "")
        with contextlib.suppress(*_UNANSWERED):
            return bool(local_path(url)) or _is_served(backends.runtimes.private_url(url), backends.runtimes.http)
        return False

    answers = zip(records, map_concurrently(is_available, records), strict=True)
    missing = [info for info, is_there in answers if not is_there]
    return {info.stem: [str(info), *(f"{tree}/{name}" for name in records[info].get("files", ()))] for info in missing}


def _is_served(url: str, http: "Http") -> bool:
    """Not every host answers HEAD. The body is not read."""
    with contextlib.suppress(UnreachableError), http.request(url, {"Range": "bytes=0-0"}) as response:
        return response.ok
    return False


class _WheelSources:
    """Where the wheels of one tree could be fetched again."""

    def __init__(self, tree: Path, indexes: Indexes) -> None:
        self._indexes = indexes
        self._locked: dict[str, list[str]] = {}
        with contextlib.suppress(OSError, ValueError, KeyError):
            for package in read_toml(tree / FOLDER / "pylock.toml")["packages"]:
                files = [*package.get("wheels", ()), package.get("sdist", {})]
                self._locked[package["name"]] = [expand_variables(file["url"]) for file in files if "url" in file]
        infos = [info.stem for site in site_folders(tree) for info in site.glob("torch-*+*.dist-info")]
        self._variants = [stem.partition("+")[2] for stem in infos]

    def have(self, dist: Dist) -> bool:
        """Say whether one of them has a wheel with this package's very files, or the source that it was built from."""
        sources = [self._is_at_origin] if dist.origin else [self._is_locked, self._is_listed, self._is_on_torch_index]
        for has in sources:
            with contextlib.suppress(*_UNANSWERED):
                if has(dist):
                    return True
        return False

    def _is_at_origin(self, dist: Dist) -> bool:
        assert dist.origin
        return dist.origin.kind == "archive" and self._gives(expand_variables(dist.origin.url), dist)

    def _is_locked(self, dist: Dist) -> bool:
        return any(self._gives(url, dist) for url in self._locked.get(dist.name, ()) if could_be_file_of(url, dist))

    def _is_listed(self, dist: Dist) -> bool:
        return self._offer([link for _, link in self._indexes.default_links(dist.name)], dist)

    def _is_on_torch_index(self, dist: Dist) -> bool:
        folders = map(self._indexes.torch_folder, self._variants if self._indexes.torch_root else ())
        return any(self._offer(self._indexes.torch_links(folder, dist.name), dist) for folder in folders)

    def _offer(self, links: Sequence[Link], dist: Dist) -> bool:
        """The source counts only if there is no wheel. Where a wheel has other files, ours is a private build."""
        urls = [link.url for link in links if could_be_file_of(link.url, dist)]
        wheels = [url for url in urls if Artifact(url).filename.endswith(".whl")]
        return any(self._gives(url, dist) for url in wheels or urls)

    def _gives(self, url: str, dist: Dist) -> bool:
        path = local_path(url)
        if not Artifact(url).filename.endswith(".whl"):
            return path.exists() if path else _is_served(url, self._indexes.http())
        try:
            return bool(has_files_of(url, dist, self._indexes))
        except NoRangesError:
            return _is_served(url, self._indexes.http())


def _keep(paths: Iterable[str], tree: Path, workspace: Workspace) -> Path:
    """The folder appears whole or not at all. A file that no other tree shares needs no copy, since this tree goes."""
    workspace.scratch.mkdir(exist_ok=True)
    with temporary_folder(workspace.scratch) as scratch:
        copier = Copier(scratch, owned_like=tree)
        (scratch / "kept").mkdir()
        for path in map(Path, set(paths)):
            if path.is_relative_to(tree) and path.is_file() and not path.is_symlink():
                target = scratch / "kept" / path.relative_to(tree)
                target.parent.mkdir(parents=True, exist_ok=True)
                place = link_or_copy if path.stat().st_nlink == 1 else copier.share
                place(str(path), str(target))
        workspace.kept.mkdir(exist_ok=True)
        folder = workspace.new_kept_folder()
        rename(scratch / "kept", folder)
        return folder
