"""Changes a tree file by file, for a path that cannot be renamed.

A set of moves is a folder with a list of paths and, for each that should exist, its file. Applying it
can be repeated, so a run that was killed is finished by applying it again.

An addition also lists what enters the tree, and its inverse what leaves it. Each of those, a file or a whole folder, is
renamed in its turn, and replaces nothing.
"""

import errno
import json
import os
import posixpath
import shutil
import stat
from collections.abc import Collection, Sequence
from itertools import accumulate
from pathlib import Path

from torchfix.model.errors import BadInputError, TryAgainError
from torchfix.system.delete import delete_empty_folder, delete_scratch, is_real_folder, mounts_in
from torchfix.system.files import Copier, keep_owner, link_or_copy, read_json, rename, replace_file, same_content
from torchfix.transaction.clone import base_folders, linked_folder_error, own_entries

LIST = ".torchfix-moves.json"
FORMAT = 1
_PARTIAL = ".torchfix-move.part"


def differences(stage: Path, live: Path, copier: Copier) -> list[str]:
    """List the paths at which two trees differ, and the live files that an edit elsewhere could reach.

    conda's base stays linked to its own package cache, which lies inside it.
    """
    may_stay_linked = bool(base_folders(live))
    ours = _signatures(stage)
    theirs = _signatures(live)

    def differs(name: str) -> bool:
        if ours.get(name) != theirs.get(name):
            return True
        staged = f"{stage}/{name}"
        current = f"{live}/{name}"
        if not isinstance(ours[name], tuple) or os.path.samefile(staged, current):
            return False
        return (copier.is_shared(current) and not may_stay_linked) or not same_content(staged, current)

    return sorted(filter(differs, ours.keys() | theirs.keys()))


def _signatures(tree: Path) -> dict[str, object]:
    """Sockets and pipes are left out: a clone has none, and they stay where they are."""
    found: dict[str, object] = {}
    for name, entry in own_entries(tree):
        details = entry.stat(follow_symlinks=False)
        if stat.S_ISLNK(details.st_mode):
            found[name] = os.readlink(entry.path)
        elif stat.S_ISREG(details.st_mode):
            found[name] = (details.st_mode, details.st_size, details.st_mtime_ns)
        elif stat.S_ISDIR(details.st_mode):
            found[name] = stat.S_IFDIR
    return found


def is_moves(folder: Path) -> bool:
    """Say whether a folder is a set of moves, and not a whole tree."""
    return (folder / LIST).exists()


def listed_in(folder: Path, part: str = "paths") -> list[str]:
    """List the paths that a set of moves changes, each folder before its content, or those "entering" or "leaving"."""
    listed = read_json(folder / LIST) or {}
    names = listed.get(part, []) if isinstance(listed, dict) else None
    if not isinstance(names, list) or not all(map(_stays_inside, names)):
        message = f"{folder / LIST} is damaged, or names a path outside the environment"
        raise BadInputError("foreign-workspace", message, f"Move {folder.parent} somewhere else, and try again.")
    return names


def _stays_inside(name: object) -> bool:
    if not isinstance(name, str):
        return False
    path = Path(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts


def renamed_by(folder: Path) -> list[str]:
    """List what enters or leaves the tree. Only an addition and its inverse have any."""
    return [*listed_in(folder, "entering"), *listed_in(folder, "leaving")]


def write_list(
    folder: Path, paths: Collection[str], *, entering: Sequence[str] = (), leaving: Sequence[str] = ()
) -> None:
    """Make a folder into the set of moves that changes these paths."""
    listed = {"format": FORMAT, "paths": sorted(paths), "entering": entering, "leaving": leaving}
    replace_file(folder / LIST, json.dumps(listed), durable=True)


def require_applicable(folder: Path, live: Path) -> None:
    """Refuse moves that would write through a link, or replace a mount point or a folder with other files in it."""
    names = set(listed_in(folder))
    _require_no_links_above(live, names.union(renamed_by(folder)))
    _require_free(live, listed_in(folder, "entering"))
    leaving = [live.resolve() / name for name in listed_in(folder, "leaving")]
    for mount in mounts_in(live):
        if mount.relative_to(live.resolve()).as_posix() in names or any(map(mount.is_relative_to, leaving)):
            message = f"{mount} would have to be replaced, but it is a mount point"
            raise BadInputError("cannot-swap", message, "Unmount it, and try again.")
    for name in names:
        if is_real_folder(live / name) and _exists(folder, name) and not is_real_folder(folder / name):
            _require_all_listed(live, name, names)


def _require_free(live: Path, names: Sequence[str]) -> None:
    for name in names:
        if os.path.lexists(live / name) and not name.endswith(".pyc"):
            message = f"Something else has put {name} into {live} in the meantime"
            raise TryAgainError("changed-meanwhile", message, "Nothing was changed. Remove that, or leave it as it is.")


def _require_no_links_above(live: Path, names: set[str]) -> None:
    """A link that is itself listed is replaced before anything is placed below it."""
    for folder in {posixpath.dirname(name) for name in names}:
        for step in accumulate(folder.split("/"), posixpath.join):
            if not (live / step).is_symlink():
                continue
            if step in names:
                break
            raise linked_folder_error(step, os.path.realpath(live / step))


def _require_all_listed(live: Path, folder: str, names: Collection[str]) -> None:
    for path in (live / folder).rglob("*"):
        if path.relative_to(live).as_posix() not in names:
            message = f"{live / folder} would have to be replaced by a file, but it holds {path.name}"
            raise BadInputError("cannot-swap", message, "Move that folder somewhere else, and try again.")


def capture(folder: Path, live: Path, inverse: Path) -> None:
    """Write the moves that would take a set of moves back."""
    delete_scratch(inverse)
    inverse.mkdir()
    paths = listed_in(folder)
    for name in paths:
        if _exists(live, name):
            _place(live / name, inverse / name)
    entering, leaving = (listed_in(folder, part)[::-1] for part in ("leaving", "entering"))
    write_list(inverse, paths, entering=entering, leaving=leaving)


def apply(folder: Path, live: Path, inverse: Path) -> None:
    """Make the listed paths of the live tree equal to those in a set of moves. What leaves goes into its inverse."""
    for name in listed_in(folder, "leaving"):
        _transfer(name, live, inverse)
    paths = listed_in(folder)
    for name in reversed(paths):
        if _exists(live, name):
            _make_room(folder, name, live / name)
    placed = [name for name in paths if _exists(folder, name)]
    folders = {name: None for name in placed if is_real_folder(folder / name)}
    for name in folders:
        _place(folder / name, live / name)
    for name in listed_in(folder, "entering"):
        _transfer(name, folder, live)
    for name in placed:
        if name not in folders:
            _place(folder / name, live / name)


def _transfer(name: str, origin: Path, destination: Path) -> None:
    """Move a file or a folder to another tree, unless that has been done, or its place there is taken."""
    source = origin / name
    target = destination / name
    if not _exists(origin, name) or os.path.lexists(target) or os.path.realpath(target.parent) != str(target.parent):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # It lies on another file system, or in a lower layer of an image.
        _copy_whole(source, target)
        delete_scratch(source)


def _copy_whole(source: Path, target: Path) -> None:
    if not is_real_folder(source):
        _place(source, target)
        return
    partial = target.with_name(_PARTIAL)
    delete_scratch(partial)
    try:
        shutil.copytree(source, partial, symlinks=True)
        rename(partial, target)
    finally:
        delete_scratch(partial)


def _make_room(folder: Path, name: str, target: Path) -> None:
    if _exists(folder, name) and is_real_folder(folder / name) == is_real_folder(target):
        return
    if is_real_folder(target):
        delete_empty_folder(target)  # A folder that has gained files since then stays, with them.
    else:
        delete_scratch(target)


def _exists(root: Path, name: str) -> bool:
    """A path that is reached through a link does not count: it is another file."""
    path = root / name
    return os.path.lexists(path) and os.path.realpath(path.parent) == str(path.parent)


def _place(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if is_real_folder(source):
        if not target.is_dir():
            target.mkdir()
            keep_owner(str(source), str(target))
        return
    partial = target.with_name(_PARTIAL)
    delete_scratch(partial)
    if source.is_symlink():
        partial.symlink_to(os.readlink(source))
    else:
        link_or_copy(source, partial)
    rename(partial, target, over=True)
    # Renaming one link of a file over another does nothing, and leaves both.
    delete_scratch(partial)
