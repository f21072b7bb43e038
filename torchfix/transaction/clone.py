"""A copy of a live environment that can be changed without touching it."""

import os
import shutil
import stat
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from torchfix.environment.inventory import Inventory, read_inventory
from torchfix.environment.layout import read_layout
from torchfix.environment.record import FOLDER
from torchfix.system.delete import mounts_in
from torchfix.system.files import link_or_copy, walk
from torchfix.transaction.links import require_self_contained, target_in_stage

_SETTINGS_FOLDERS = ("bin/", "Scripts/", "etc/", "conda-meta/", "ssl/")
_SETTINGS = (".pth", "._pth", ".egg-link", ".egg-info", ".cfg", ".conf", ".ini", ".cache", ".db")
_EDITED_BY_PEOPLE = (".json", ".toml", ".yaml", ".yml", ".pem", ".txt")
_A_FOLDER = (0, 0)
_MOST_COPIED = 10_000
"""More files than this, which no package lists, are a data set. Copying it would take minutes and fill the disk."""
BASE_FOLDERS = ("pkgs", "envs", "conda-bld")
_Snapshot = dict[str, tuple[int, int]]


def base_folders(tree: Path) -> list[str]:
    """List the folders in which conda keeps its cache, its builds and other environments inside this one."""
    if not (tree / "conda-meta").is_dir():
        return []
    return [name for name in BASE_FOLDERS if (tree / name).is_dir()]


def own_entries(tree: Path) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Walk an environment, without conda's base folders and without the content of mounted data volumes."""
    return _walk(str(tree), "", base_folders(tree), _data_volumes(tree))


def _walk(
    folder: str, below: str, skipped: Collection[str], unopened: Collection[str]
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if entry.name not in skipped]
    for entry in entries:
        name = below + entry.name
        yield name, entry
        if entry.is_dir(follow_symlinks=False) and name not in unopened:
            yield from _walk(entry.path, f"{name}/", (), unopened)


def _data_volumes(tree: Path) -> set[str]:
    """The mounts inside a tree that hold no part of the environment itself."""
    real = tree.resolve()
    mounts = [mount for mount in mounts_in(real) if mount != real]
    if not mounts or not (layout := read_layout(real)):
        return set()
    needed = [str(layout.interpreter), f"{real}/conda-meta/history", *read_inventory(layout).owners]
    volumes = [mount for mount in mounts if not any(path.startswith(f"{mount}{os.sep}") for path in needed)]
    return {volume.relative_to(real).as_posix() for volume in volumes}


@dataclass(frozen=True)
class Original:
    """A live environment, as it was when it was about to be cloned."""

    inventory: Inventory
    snapshot: _Snapshot
    copied: frozenset[str]
    """The files that a clone must have for itself. The others are hard-linked."""

    @classmethod
    def read(cls, inventory: Inventory, *, may_share_data: bool) -> "Original":
        """List an environment. With `may_share_data`, the user's own files are linked too, if they are very many."""
        snapshot = _snapshot(inventory.layout.prefix)
        root = f"{inventory.layout.prefix}{os.sep}"
        installed = {path.removeprefix(root).replace(os.sep, "/") for path in inventory.owners}
        installed.update(name for name in snapshot if name.startswith(f"{FOLDER}/tools/"))
        unlisted = [name for name, facts in snapshot.items() if name not in installed and facts is not _A_FOLDER]
        if may_share_data and len(unlisted) > _MOST_COPIED:
            unlisted = [name for name in unlisted if _is_setting(name)]
        editable = filter(_is_editable, installed.intersection(snapshot))
        return cls(inventory, snapshot, frozenset([*editable, *unlisted]))

    @property
    def prefix(self) -> Path:
        """The live path."""
        return self.inventory.layout.prefix

    @property
    def copied_size(self) -> int:
        """The bytes that a clone copies and does not hard-link."""
        return sum(self.snapshot[name][0] for name in self.copied)

    def has_changed(self) -> bool:
        """Say whether anything was written since. Bytecode that Python writes does not count."""
        return _snapshot(self.prefix) != self.snapshot

    def clone(self, stage: Path) -> None:
        """Copy the environment to the stage. A link into the live tree becomes a link into the stage."""
        require_self_contained(self.inventory.layout)
        stage.mkdir()
        folders = [(str(self.prefix), str(stage))]
        for name, entry in own_entries(self.prefix):
            target = f"{stage}/{name}"
            if entry.is_symlink():
                os.symlink(target_in_stage(name, self.prefix, stage), target)
            elif entry.is_dir():
                os.mkdir(target)
                folders.append((entry.path, target))
            elif not entry.is_file():
                continue  # A socket or a pipe means nothing without the process that made it.
            elif self._is_shared(name):
                link_or_copy(entry.path, target)
                continue
            else:
                shutil.copy2(entry.path, target)
            _keep_owner(entry.path, target)
        _keep_owner(*folders[0])
        for source, target in reversed(folders):
            shutil.copystat(source, target)

    def _is_shared(self, name: str) -> bool:
        return name.endswith(".pyc") or (name in self.snapshot and name not in self.copied)


def _is_setting(name: str) -> bool:
    """Anything that a tool may open for writing must not share its inode with the live tree."""
    is_metadata = "-info/" in name or "/__editable__" in name
    return is_metadata or name.startswith(_SETTINGS_FOLDERS) or name.endswith(_SETTINGS)


def _is_editable(name: str) -> bool:
    return name.endswith(_EDITED_BY_PEOPLE) or _is_setting(name)


def _snapshot(tree: Path) -> _Snapshot:
    found = {}
    for name, entry in own_entries(tree):
        if "__pycache__" in name:
            continue
        if entry.is_dir(follow_symlinks=False):
            found[name] = _A_FOLDER
        else:
            details = entry.stat(follow_symlinks=False)
            found[name] = (details.st_size, details.st_mtime_ns)
    return found


def give_to_owner(stage: Path, live: Path) -> None:
    """Give what root has added to a user's environment to that user, except for files that the cache shares."""
    owner = live.stat()
    if sys.platform != "win32" and os.geteuid() == 0 and owner.st_uid != 0:
        for _, entry in walk(stage):
            details = entry.stat(follow_symlinks=False)
            if details.st_uid == 0 and (details.st_nlink == 1 or stat.S_ISDIR(details.st_mode)):
                os.lchown(entry.path, owner.st_uid, owner.st_gid)


def _keep_owner(source: str, target: str) -> None:
    """A repair run as root must not take an environment from its user."""
    if sys.platform != "win32" and os.geteuid() == 0:
        details = os.lstat(source)
        if details.st_uid or details.st_gid:
            os.lchown(target, details.st_uid, details.st_gid)
