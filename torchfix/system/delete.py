"""The one module that deletes. It never follows a link and never crosses a mount.

Each function names the proof that it needs: torchfix made the path, it is an empty folder, or it has torchfix's header.
scripts/check_deletion.py bans deletion in every other module.
"""

import contextlib
import errno
import os
import re
import stat
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

MARKER = ".made-by-torchfix"
_HAS_MOUNTINFO = sys.platform == "linux"
_MARKER_TEXT = b"torchfix made this folder and may delete everything in it. Do not keep your own files here.\n"


def delete_scratch(path: Path) -> None:
    """Delete a file or folder that torchfix made inside its own workspace, stage, cache or temporary folder.

    That includes its `.part` files elsewhere. It may be absent. A mount inside it is left as it is, and OSError is
    raised once the rest is deleted.
    """
    try:
        details = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return
    if not _is_real_folder(details):
        _delete_file(str(path))
        return
    real = path.resolve()
    mounts = {str(mount) for mount in mounts_in(real)}
    if not _delete_folder(str(real), real.parent.stat().st_dev, mounts):
        raise OSError(errno.EBUSY, "Cannot delete a folder that holds a mount point", str(path))


def delete_empty_folder(folder: Path) -> bool:
    """Delete a folder if it is empty, and say whether it was deleted."""
    if not is_real_folder(folder):
        return False
    try:
        folder.rmdir()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[Path]:
    """Make a private folder, by default in the system's temporary folder, and delete it when the block ends."""
    import tempfile

    folder = Path(tempfile.mkdtemp(prefix="torchfix-", dir=parent))
    try:
        yield folder
    finally:
        delete_scratch(folder)


def claim_folder(folder: Path) -> bool:
    """Make a folder and mark it as torchfix's. Return False, and write nothing, if it holds someone else's files."""
    if is_claimed(folder):
        return True
    folder.mkdir(parents=True, exist_ok=True)
    if any(entry.name != MARKER for entry in folder.iterdir()):
        return is_claimed(folder)  # Another torchfix may have claimed and filled it meanwhile.
    with contextlib.suppress(FileExistsError), (folder / MARKER).open("xb") as marker:
        marker.write(_MARKER_TEXT)
    return True


def is_claimed(folder: Path) -> bool:
    """Say whether a folder has torchfix's marker."""
    return os.path.isfile(folder / MARKER)


def delete_if_signed(path: Path, first_bytes: bytes) -> bool:
    """Delete a regular file if it starts with the header that torchfix writes, and say whether it was deleted."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        if file.read(len(first_bytes)) != first_bytes:
            return False
    _delete_file(str(path))
    return True


def is_real_folder(path: Path | str) -> bool:
    """Say whether a path is a folder, and not a link to one."""
    try:
        return _is_real_folder(os.lstat(path))
    except OSError:
        return False


def mounts_in(folder: Path) -> list[Path]:
    """List the mount points at or below a folder, including bind mounts of single files or of the same file system."""
    inside = os.path.join(os.path.realpath(folder), "")
    return sorted(Path(mount) for mount in _mount_points() if f"{mount}{os.sep}".startswith(inside))


def _mount_points() -> set[str]:
    if not _HAS_MOUNTINFO:
        import psutil

        return {partition.mountpoint for partition in psutil.disk_partitions(all=True)}
    try:
        table = Path("/proc/self/mountinfo").read_bytes()
    except OSError:
        return set()  # Without /proc, only a change of device shows a mount.
    return {_unescape(line.split(b" ")[4]) for line in table.split(b"\n") if line}


def _unescape(field: bytes) -> str:
    """The kernel writes spaces, tabs, newlines and backslashes in octal."""
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field))


def _is_real_folder(details: os.stat_result) -> bool:
    """A Windows junction looks like a folder, but is a link."""
    if sys.platform == "win32" and details.st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT:
        return False
    return stat.S_ISDIR(details.st_mode)


def _delete_folder(folder: str, device: int, mounts: Collection[str]) -> bool:
    """Return False if a mount keeps the folder from being deleted."""
    details = os.lstat(folder)
    if folder in mounts or details.st_dev != device:
        return False
    if details.st_mode & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(folder, details.st_mode | stat.S_IRWXU)
    with os.scandir(folder) as scan:
        entries = list(scan)
    # The marker goes last, so that a run that is killed here leaves a folder that is still marked.
    entries.sort(key=lambda entry: entry.name == MARKER)
    emptied = True
    for entry in entries:
        if emptied or entry.name != MARKER:
            emptied &= _delete_entry(entry, device, mounts)
    if emptied:
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(folder)
    return emptied


def _delete_entry(entry: os.DirEntry[str], device: int, mounts: Collection[str]) -> bool:
    if entry.path in mounts:
        return False
    with contextlib.suppress(FileNotFoundError):
        if entry.is_dir(follow_symlinks=False) and _is_real_folder(entry.stat(follow_symlinks=False)):
            return _delete_folder(entry.path, device, mounts)
        _delete_file(entry.path)
    return True


def _delete_file(path: str) -> None:
    try:
        os.unlink(path)
    except FileNotFoundError:
        return
    except PermissionError:
        # Only Windows refuses to delete a read-only file. Elsewhere the mode is left alone: hard links share it.
        if os.name != "nt" or os.path.islink(path):
            raise
        os.chmod(path, stat.S_IWRITE)
        os.unlink(path)
