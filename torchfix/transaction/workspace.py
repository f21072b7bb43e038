"""The folder beside an environment where its stage, undo tree and journal live, and what must hold before a change.

The checks refuse a change before anything is downloaded: a path that cannot be swapped, a full disk, a running program.
"""

import contextlib
import difflib
import errno
import hashlib
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from torchfix.environment.known import WORKSPACES
from torchfix.environment.layout import read_layout
from torchfix.model.codec import ShapeError, decode, encode
from torchfix.model.errors import BadInputError, TryAgainError
from torchfix.system.delete import delete_empty_folder, delete_if_signed, delete_scratch, mounts_in
from torchfix.system.files import read_json, rename, replace_file, sync_folder
from torchfix.transaction.clone import base_folders, require_self_contained

if TYPE_CHECKING:
    import psutil
    from filelock import BaseFileLock

SEAL = ".torchfix-seal.json"
"""The file in the undo tree that lists the state which `undo` is to restore."""
_CANNOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
_JOURNAL_FORMAT = 1
_IGNORE_ALL = "# Written by torchfix.\n*\n"
# Activation scripts put the path between double quotes, and the name into a prompt that the shell expands again.
_EXPANDED = re.compile(r'[$`"\\\x00-\x1f\x7f]')
# Some put the name between single quotes as it is, so what follows an apostrophe is read as code.
_CODE_AFTER_APOSTROPHE = re.compile("['\u2018-\u201e].*?([;&|<>(])")


@dataclass(frozen=True)
class Origin:
    """An empty file whose inode and ctime torchfix writes into its journals and seals, to know them again.

    The file system chooses both, so no clone or archive can supply them. They outlast `mv`, and are the same from
    every node and container that mounts the folder.
    """

    path: Path

    @property
    def stamp(self) -> str:
        """What tells this file from any copy of it. It is empty if there is no such file."""
        try:
            details = self.path.lstat()
        except OSError:
            return ""
        return f"{details.st_ino}-{details.st_ctime_ns}"

    def has_stamped(self, file: Path) -> bool:
        """Say whether a journal or a seal was written here. Those of earlier releases have no stamp."""
        data = read_json(file)
        return isinstance(data, dict) and bool(self.stamp) and data.get("origin") == self.stamp


class Workspace:
    """The paths under `<parent>/.torchfix/<name>` that changes to one environment use."""

    def __init__(self, live: Path) -> None:
        self.live = live
        self.root = live.parent / WORKSPACES / live.name
        self.stage = self.root / "stage"
        self.previous = self.root / "previous"
        """The undo tree."""
        self.spare = self.root / "spare"
        """Holds a tree between the two renames that stand in for an exchange."""
        self.outgoing = self.root / "outgoing"
        """The moves that take an in-place change back, until it has passed its check."""
        self.retired = self.root / "retired"
        """An old tree that may still hold files of the user's."""
        self.trash = self.root / "trash"
        """An old tree that holds none."""
        self.scratch = self.root / "scratch"
        self.cache = self.root / "cache"
        """For --no-cache."""
        self.kept = self.root / "kept"
        """Files that could not be proven to be replaceable. torchfix never deletes them."""
        self.origin = Origin(self.root / "origin")
        self.journal = Journal(self.root / "journal.json", self.origin)
        self.last_edits = Journal(self.root / "edits.json", self.origin)
        """The entry of the change that `undo` would take back, if that edited other files."""
        self.unwritable: OSError | None = None
        self.is_held = False
        self.rescued: Path | None = None
        """Where `held` moved the folders that it found and that torchfix may not have made."""
        self._lock = self.root / "lock"
        self._running = self.root / "running"
        """Exists from the start of a run to its end. It proves that the temporary folders are that run's."""

    @contextlib.contextmanager
    def held(self, *, dry_run: bool = False) -> Iterator[None]:
        """Lock the workspace, and clear its temporary folders afterwards.

        Where the parent cannot be written, there is no lock, and `require_writable` refuses any change.
        """
        if dry_run:
            yield
            return
        missing = [folder for folder in self.root.parents if not folder.exists()]
        self._refuse_other_owner()
        self._refuse_links()
        self._refuse_users_folders()
        lock = self._acquire()
        if not self.is_held:
            yield
            return
        try:
            self._begin()
            try:
                yield
            finally:
                self._end()
        finally:
            self._release(lock, missing)

    def require_writable(self) -> None:
        """Refuse a change to an environment that cannot be written, or whose parent cannot."""
        if self.live.exists() and not os.access(self.live, os.W_OK):
            message = f"Cannot write in {self.live}: it is read-only"
        elif self.unwritable:
            message = f"Cannot write in {self.live.parent}: {self.unwritable.strerror}"
        else:
            return
        hint = "Choose a place that you can write to: --prefix for install, --into for repair."
        raise BadInputError("read-only", message, hint)

    def has_own_undo_tree(self) -> bool:
        """Say whether the undo tree, and the edits that go with it, were provably made here."""
        edits = filter(os.path.lexists, [self.last_edits.path])
        return all(map(self.origin.has_stamped, [self.previous / SEAL, *edits]))

    def new_kept_folder(self) -> Path:
        """Return an unused path in kept/, named for the present time."""
        folder = self.kept / time.strftime("%Y-%m-%d-%H%M%S")
        while os.path.lexists(folder):
            folder = folder.with_name(f"{folder.name}+")
        return folder

    def trees(self) -> list[Path]:
        """List the folders here that hold packages: the undo tree, and what a run is using or has left."""
        folders = (self.previous, self.stage, self.outgoing, self.retired, self.trash, self.scratch, self.cache)
        return list(filter(os.path.lexists, folders))

    def _temporary_folders(self) -> list[Path]:
        """Those that exist. While there is a journal, the stage and the outgoing files belong to it."""
        folders = [self.scratch, self.cache]
        if not self.journal.path.exists():
            folders += [self.stage, self.outgoing, self.trash]
        return [folder for folder in folders if os.path.lexists(folder)]

    def _acquire(self) -> "BaseFileLock":
        import filelock

        lock = filelock.FileLock(self._lock, mode=0o644)
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except filelock.Timeout as error:
            message = f"Another torchfix is working on {self.live}"
            raise TryAgainError("busy", message, "Wait for it to end, then try again.") from error
        except OSError as error:
            if error.errno not in _CANNOT_WRITE:
                raise
            self.unwritable = error
        self.is_held = lock.is_locked
        return lock

    def _release(self, lock: "BaseFileLock", made: Sequence[Path]) -> None:
        is_idle = set(self.root.iterdir()) <= {self._lock, self.origin.path}
        if is_idle:
            delete_scratch(self.origin.path)
        # Deleted while it is held: whoever opened it meanwhile sees that it is gone, and starts over.
        if is_idle and sys.platform != "win32":
            delete_scratch(self._lock)
        lock.release()
        if is_idle:
            delete_empty_folder(self.root)
            with contextlib.suppress(OSError):
                if os.listdir(self.root.parent) == [".gitignore"]:
                    delete_if_signed(self.root.parent / ".gitignore", _IGNORE_ALL.encode())
            for folder in (self.root.parent, *made):
                delete_empty_folder(folder)

    def _begin(self) -> None:
        """Move aside the folders that no killed run accounts for. A run builds on nothing that it finds here."""
        if not self.journal.path.exists():
            unexplained = [] if self._running.exists() else self._temporary_folders()
            self._rescue([*unexplained, *filter(os.path.lexists, [self.spare])])
        for folder in (self.scratch, self.cache):
            delete_scratch(folder)
        self._running.touch()
        if not self.origin.stamp:
            self.origin.path.touch()
        ignore_in_git(self.root.parent)

    def _rescue(self, folders: Sequence[Path]) -> None:
        for folder in folders:
            if delete_empty_folder(folder):
                continue
            if folder == self.stage and not os.path.lexists(self.retired):
                rename(folder, self.retired)  # Earlier releases leave one when killed. Its packages need not be kept.
                continue
            self.rescued = self.rescued or self.new_kept_folder()
            self.rescued.mkdir(parents=True, exist_ok=True)
            rename(folder, self.rescued / folder.name)

    def _end(self) -> None:
        for folder in self._temporary_folders():
            delete_scratch(folder)
        if not self.journal.path.exists():
            delete_scratch(self._running)

    def _refuse_other_owner(self) -> None:
        """Whoever owns it could put any tree in the environment's place."""
        for folder in filter(os.path.lexists, (self.root.parent, self.root)):
            if sys.platform != "win32" and (folder.is_symlink() or folder.lstat().st_uid != os.geteuid()):
                raise BadInputError(
                    "foreign-workspace",
                    f"{folder} is a link or belongs to another user",
                    "Run torchfix as that user, or keep the environment in a folder of your own.",
                )

    def _refuse_links(self) -> None:
        """torchfix makes none here. Through one, a run would write somewhere else."""
        for path in self.root.glob("*"):
            if path.is_symlink():
                message = f"{path} is a link, which torchfix did not make"
                raise BadInputError("foreign-workspace", message, "Move it somewhere else, and try again.")

    def _refuse_users_folders(self) -> None:
        """Every run leaves one of these behind, unless it leaves nothing at all."""
        if any(map(os.path.lexists, (self._lock, self._running, self.journal.path, self.previous, self.kept))):
            return
        if folders := self._temporary_folders():
            raise BadInputError(
                "foreign-workspace",
                f"torchfix needs the path {folders[0]}, and did not make what is there",
                "Move it somewhere else, and try again.",
            )


def ignore_in_git(folder: Path) -> None:
    """Keep a folder out of `git status` and `git add`, unless it has rules of its own."""
    if not os.path.lexists(folder / ".gitignore"):
        with contextlib.suppress(OSError):
            replace_file(folder / ".gitignore", _IGNORE_ALL)


@dataclass(frozen=True)
class Hunk:
    """One place where two texts differ, after `skip` characters that they share."""

    skip: int
    old: str
    new: str


@dataclass(frozen=True)
class Edit:
    """A file outside the environment, such as its lock, that changes together with it or not at all.

    It holds only the lines that change, because it is stored, and the others may have the user's credentials.
    """

    path: str
    before: str | None = None
    """The hash of the content, or None if there is no such file."""
    after: str | None = None
    hunks: tuple[Hunk, ...] = ()
    outlasts_undo: bool = False
    """True for the lock of --lock, which is the user's to keep."""

    @classmethod
    def of(cls, path: Path, text: str | None) -> "Edit":
        """Describe the writing of a text to a file, or with None its deletion."""
        return cls.between(path, exact_text(path), text)

    @classmethod
    def between(cls, path: Path, before: str | None, after: str | None) -> "Edit":
        """Describe a file's step from one text to another. A link stays, and what it points to changes."""
        old, new = ((text or "").splitlines(keepends=True) for text in (before, after))
        hunks = []
        skip = 0
        for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
            lines = "".join(old[start:end])
            if kind != "equal":
                hunks.append(Hunk(skip, lines, "".join(new[new_start:new_end])))
            skip = len(lines) if kind == "equal" else 0
        return cls(str(path.resolve()), _digest(before), _digest(after), tuple(hunks))

    @property
    def inverse(self) -> "Edit":
        """The edit that takes this one back."""
        return Edit(
            self.path, self.after, self.before, tuple(Hunk(each.skip, each.new, each.old) for each in self.hunks)
        )

    @property
    def is_overtaken(self) -> bool:
        """Whether somebody else has written to the file since."""
        return _digest(exact_text(Path(self.path))) not in (self.before, self.after)

    def settle(self, *, is_made: bool) -> None:
        """Make the edit, or take it back. A file that somebody has written to since is left alone."""
        edit = self if is_made else self.inverse
        path = Path(self.path)
        # Named after the edit, so that the run after a kill finds it in the user's folder.
        partial = path.with_name(f".torchfix-{_digest(f'{path.name} {self.before} {self.after}')!s:.12}.part")
        delete_scratch(partial)
        rest = exact_text(path)
        if _digest(rest) != edit.before or edit.before == edit.after:
            return
        rest = rest or ""
        if edit.after is None:
            delete_if_signed(path, rest.encode(errors="surrogateescape"))
            return
        text = ""
        for hunk in edit.hunks:
            text += rest[: hunk.skip] + hunk.new
            rest = rest[hunk.skip + len(hunk.old) :]
        replace_file(path, text + rest, durable=True, partial=partial)


def exact_text(path: Path) -> str | None:
    """Read a file so that writing the text gives the same bytes. None means that there is no such file."""
    if not path.exists():
        return None
    return path.read_bytes().decode(errors="surrogateescape")


def _digest(text: str | None) -> str | None:
    if text is None:
        return None
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


@dataclass(frozen=True)
class Entry:
    """The step that is about to be taken."""

    step: Literal["swap", "revert", "move", "move back", "retire"]
    aside: Literal["stage", "previous"]
    """The folder that changes places with the live one."""
    incoming: str | None = None
    """The generation of the tree that is to become live. A tree that torchfix did not make has none."""
    keep_undo: bool = True
    edits: tuple[Edit, ...] = ()


class Journal:
    """The file that holds the one entry of an unfinished change."""

    def __init__(self, path: Path, origin: Origin) -> None:
        self.path = path
        self._origin = origin

    def write(self, entry: Entry) -> None:
        """Put the entry on disk, so that it survives a power loss."""
        data = {"format": _JOURNAL_FORMAT, "origin": self._origin.stamp, **encode(entry)}
        replace_file(self.path, json.dumps(data), durable=True)

    def read(self) -> Entry | None:
        """Return the entry that a killed run left, if there is one."""
        if not self.path.exists():
            return None
        data = read_json(self.path)
        try:
            if not isinstance(data, dict) or data.pop("format", None) != _JOURNAL_FORMAT:
                raise ShapeError("it is damaged, or from a later torchfix")
            return decode(Entry, data, strict=False)
        except ShapeError as error:
            hint = (
                "Upgrade torchfix. If that does not help, save what you need from the folders beside it and delete it."
            )
            raise BadInputError("bad-journal", f"Cannot read {self.path}: {error}", hint) from error

    def clear(self) -> None:
        """Record that the change is finished."""
        delete_scratch(self.path)
        sync_folder(self.path.parent)


def require_swappable(workspace: Workspace, *, in_place: bool, cloned: bool = True) -> None:
    """Refuse a change that could lose files, or whose scripts would run the environment's path as code.

    `cloned` is false when the new tree is built from nothing, so that links in the old one do not matter.
    """
    live = workspace.live
    require_safe_path(live)
    if not live.exists():
        return
    if not in_place:
        require_no_mounts(live, "Unmount it first, or add --in-place to change the environment file by file.")
        if folders := base_folders(live):
            raise immovable(live, f"like conda's base, it holds {folders[0]}/, which must stay where it is")
    if cloned and (layout := read_layout(live)):
        require_self_contained(layout)


def require_safe_path(prefix: Path) -> None:
    """Refuse a path that a shell would read as code when the environment is activated."""
    if found := _EXPANDED.search(prefix.as_posix()):
        character = found[0]
    elif found := _CODE_AFTER_APOSTROPHE.search(prefix.name):
        character = found[1]
    else:
        return
    raise BadInputError(
        "bad-path",
        f"The path {str(prefix)!r} contains {character!r}, which a shell would read as code on activation",
        "Choose a path without that character: --prefix for install, --into for repair.",
    )


def prompt_for(prefix: Path) -> str:
    """Return the name to show in the shell's prompt. The scripts for csh and fish cannot hold an apostrophe or `!`."""
    return re.sub("['!]", "_", prefix.name)


def require_no_mounts(live: Path, hint: str) -> None:
    """Refuse to rename a tree that is a mount point or holds one. The mount would move with the old tree."""
    mounts = mounts_in(live)
    if os.path.ismount(live) or live.resolve() in mounts:
        raise immovable(live, "it is a mount point")
    if mounts:
        raise BadInputError("cannot-swap", f"{live} cannot be swapped: {mounts[0]} is a mount point inside it", hint)


def immovable(live: Path, reason: str) -> BadInputError:
    """Make the error for a tree that cannot change places with another."""
    hint = "Build a new environment (`repair --into PATH`), or change this one file by file (--in-place)."
    return BadInputError("cannot-swap", f"{live} cannot be swapped: {reason}", hint)


def processes_using(*folders: Path) -> list[str]:
    """Name the processes that run from an environment. A swap would give them a mix of old and new modules."""
    import psutil

    ours = {process.pid for process in (psutil.Process(), *psutil.Process().parents())}
    roots = tuple(f"{folder}{os.sep}" for folder in folders)
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid not in ours and _uses(process, roots):
                found.append(f"{process.name()} (pid {process.pid})")
    return found


def _uses(process: "psutil.Process", roots: tuple[str, ...]) -> bool:
    command = process.cmdline()
    if not command:
        return False
    program = command[0]
    if os.sep not in program and program.startswith("python"):
        program = shutil.which(program, path=process.environ().get("PATH")) or program
    folder = os.path.realpath(os.path.dirname(os.path.join(process.cwd(), program))) + os.sep
    if any(folder.startswith(f"{root}envs{os.sep}") for root in roots):
        return False  # Another environment, kept inside conda's base.
    if (os.sep in program and folder.startswith(roots)) or process.exe().startswith(roots):
        return True
    maps = Path(f"/proc/{process.pid}/maps")
    mapped = maps.read_bytes() if maps.exists() else b""
    return any(os.fsencode(f" {root}") in mapped for root in roots)
