"""Where torchfix keeps things, and reading, writing and copying files.

A write leaves either the old content or the new, and an edit to a copy never shows in its original.
"""

import contextlib
import errno
import json
import os
import re
import shutil
import stat
import struct
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeVar

import platformdirs
import tomli

from torchfix.model.errors import BadInputError
from torchfix.system.delete import delete_scratch, temporary_folder
from torchfix.system.urls import local_path as local_path

T = TypeVar("T")
R = TypeVar("R")
_DISK_THREADS = 4
_BATCH = 32
_COMPILED = re.compile(r"\.(so(\.\d+)*|dylib|dll|pyd|a|lib|cubin|fatbin|hsaco|co|aks2)$")
_UV_ARCHIVES = re.compile(r"/archive-v\d+/")
_SMALLEST_SHARED = 1 << 20
_CHUNK = 1 << 17
# From linux/fs.h and linux/fiemap.h.
_FICLONE = 0x40049409
_FS_IOC_FIEMAP = 0xC020660B
_FIEMAP = struct.Struct("=QQIII4x")
_EXTENT = struct.Struct("=QQQ16xI12x")
_SYNC = 1
_LAST = 1
_SHARED = 0x2000
_MOST_EXTENTS = 256
_PAUSES = tuple(0.01 * 2**step for step in range(10))
"""Ten seconds in all."""
_FIRST_WITH_LONG_PATHS = 15063
_PEB_FLAGS = 3
_IS_LONG_PATH_AWARE = 0x80


def cache_dir() -> Path:
    """Return the folder for downloads and other things that can be made again. No environment depends on it."""
    return _folder("TORCHFIX_CACHE_DIR", platformdirs.user_cache_dir)


def data_dir() -> Path:
    """Return the folder for downloaded Pythons, which environments do depend on."""
    return _folder("TORCHFIX_DATA_DIR", platformdirs.user_data_dir)


def log_dir() -> Path:
    """Return the folder for the logs of recent runs."""
    return _folder("TORCHFIX_LOG_DIR", platformdirs.user_log_dir)


def _folder(variable: str, default: Callable[..., str]) -> Path:
    try:
        return Path(os.environ.get(variable) or default("torchfix", appauthor=False)).expanduser().absolute()
    except RuntimeError:
        cause = "the home folder that it refers to is not known"
    except OSError:
        cause = "it is a relative path, and the working folder no longer exists"
    raise BadInputError(
        "bad-usage", f"Cannot find the folder for {variable}: {cause}", f"Set {variable} to a full path."
    )


def replace_file(path: Path, content: bytes | str, *, durable: bool = False, partial: Path | None = None) -> None:
    """Write a new file over `path`. The old one is never edited: it may be a hard link into a cache."""
    if isinstance(content, str):
        content = content.encode(errors="surrogateescape")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial or path.with_name(f".torchfix-{os.urandom(6).hex()}.part")
    try:
        with partial.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, partial)
        rename(partial, path, over=True)
    finally:
        delete_scratch(partial)
    if durable:
        sync_folder(path.parent)


def rename(source: Path | str, target: Path | str, *, over: bool = False) -> None:
    """Rename a file or a folder, with `over` onto one that exists.

    On Windows a virus scanner or an indexer holds a new file open for a moment, so this tries again, as uv does.
    """
    move = os.replace if over else os.rename
    for pause in _PAUSES if sys.platform == "win32" else ():
        with contextlib.suppress(PermissionError):
            return move(source, target)
        time.sleep(pause)
    return move(source, target)


def allow_long_paths() -> None:
    """Lift Windows' limit of 260 characters for this process. A stage's and the cache's paths pass it first.

    Windows sets this flag itself only where an administrator has turned long paths on. Go's runtime sets it likewise.
    """
    if sys.platform == "win32" and sys.getwindowsversion().build >= _FIRST_WITH_LONG_PATHS:
        import ctypes

        current_peb = ctypes.WinDLL("ntdll").RtlGetCurrentPeb
        current_peb.restype = ctypes.c_void_p
        ctypes.c_ubyte.from_address(current_peb() + _PEB_FLAGS).value |= _IS_LONG_PATH_AWARE


def sync_folder(folder: Path) -> None:
    """Make the renames in a folder survive a power loss, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def walk(
    root: Path | str, below: str = "", skip: Collection[str] = (), unopened: Collection[str] = ()
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield every entry under `root` with its relative path, folders before their content. Links are not followed.

    `skip` names entries of `root` to leave out, and `unopened` the paths of folders whose content is left out.
    """
    with os.scandir(root) as scan:
        entries = [entry for entry in scan if entry.name not in skip]
    for entry in entries:
        name = below + entry.name
        yield name, entry
        if entry.is_dir(follow_symlinks=False) and name not in unopened:
            yield from walk(entry.path, f"{name}/", (), unopened)


def nearest_existing(path: Path) -> Path:
    """Return the path itself if it exists, or else its closest parent that does."""
    return next(place for place in (path, *path.parents) if os.path.exists(place))


def sha256_of(path: Path | str) -> str:
    """Return a file's SHA-256 hash, in hex."""
    import hashlib

    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
    return digest.hexdigest()


def same_content(one: str, other: str) -> bool:
    """Say whether two files hold the same bytes. Unlike `filecmp`, this never trusts an earlier answer."""
    with open(one, "rb", 1 << 12) as first, open(other, "rb", 1 << 12) as second:
        chunk = first.read(_CHUNK)
        if len(chunk) == _CHUNK and (blocks := _shared_blocks(first)) and blocks == _shared_blocks(second):
            return True
        while chunk == second.read(_CHUNK):
            if len(chunk) < _CHUNK:
                return True
            chunk = first.read(_CHUNK)
        return False


def _shared_blocks(file: IO[bytes]) -> list[tuple[int, ...]] | None:
    """Say where on the disk a reflinked file lies, so that gigabytes need not be read. None for any other file."""
    if sys.platform != "linux":
        return None
    import fcntl

    details = os.fstat(file.fileno())
    request = bytearray(_FIEMAP.pack(0, details.st_size, _SYNC, 0, _MOST_EXTENTS) + bytes(_EXTENT.size * _MOST_EXTENTS))
    with contextlib.suppress(OSError):
        fcntl.ioctl(file, _FS_IOC_FIEMAP, request)
    count = _FIEMAP.unpack_from(request)[3]
    extents = list(_EXTENT.iter_unpack(request[_FIEMAP.size :]))[:count]
    if [flags for *_, flags in extents] != [_SHARED] * (count - 1) + [_SHARED | _LAST]:
        return None
    return [(details.st_dev, details.st_size), *extents]


def read_json(path: Path) -> Any:
    """Return the content of a JSON file, or None if it is absent or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def remember(path: Path, data: object) -> None:
    """Write a cache entry. A cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        replace_file(path, json.dumps(data))


def decode_text(data: bytes) -> str:
    """Decode a user's text by its byte order mark, or else as UTF-8, or else as a Western Windows would."""
    from bs4 import UnicodeDammit

    return UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""


def read_text(path: Path) -> str:
    """Read a text file, as any common editor or shell saves it."""
    return decode_text(path.read_bytes()).replace("\r\n", "\n").replace("\r", "\n")


def text_if_any(path: Path) -> str:
    """Read a UTF-8 file that a program wrote. The text is empty if the file is absent or cannot be read."""
    with contextlib.suppress(OSError):
        if path.is_file():
            return path.read_text(encoding="utf-8-sig", errors="replace")
    return ""


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file. This may raise OSError or ValueError."""
    return parse_toml(read_text(path))


def parse_toml(text: str) -> dict[str, Any]:
    """Parse TOML text. This may raise ValueError."""
    data: dict[str, Any] = tomli.loads(text)
    return data


def link_or_copy(source: Path | str, target: Path | str) -> None:
    """Make a hard link, or a copy where linking is not possible. `target` must not exist."""
    try:
        os.link(source, target)
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError:
        shutil.copy2(source, target)


def map_on_disk(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Read or write many files on a few threads. None is still at work when this raises, so its folder can go."""
    from concurrent.futures import ThreadPoolExecutor

    batches = [items[start : start + _BATCH] for start in range(0, len(items), _BATCH)]
    with ThreadPoolExecutor(_DISK_THREADS) as pool:
        return list(chain.from_iterable(pool.map(lambda batch: list(map(function, batch)), batches)))


def is_never_edited(path: str, size: int) -> bool:
    """Say whether a file is bytecode, which Python replaces whole, or a compiled library that is worth sharing."""
    return path.endswith(".pyc") or (size >= _SMALLEST_SHARED and bool(_COMPILED.search(path)))


def links_into_cache(link: str) -> bool:
    """Say whether a symbolic link leads to a file of a package that uv or conda has unpacked in a cache."""
    target = Path(os.readlink(link))
    return target.is_absolute() and os.path.isfile(target) and _is_in_unpacked_package(target.parent)


def _is_in_unpacked_package(folder: Path) -> bool:
    if _UV_ARCHIVES.search(folder.as_posix()):
        return True
    return any(os.path.isfile(place / "info/repodata_record.json") for place in (folder, *folder.parents))


class Copier:
    """Gives a tree files of its own, so that an edit in it shows nowhere else.

    A reflink does that and takes no space. Where there are none, only what nobody edits is hard-linked, and never a
    file of another user's.
    """

    def __init__(self, scratch: Path, *, owned_like: Path | None = None) -> None:
        """`scratch` is a folder on the tree's file system. With `owned_like`, copies keep their owner and group."""
        self._scratch = scratch
        self._keeps_owner = owned_like is not None
        self._user = (owned_like or scratch).stat().st_uid
        self._owner_of_new_files = (scratch.stat().st_uid, scratch.stat().st_gid)
        with temporary_folder(scratch) as folder:
            (folder / "original").touch()
            self.has_reflinks = _reflink(f"{folder}/original", f"{folder}/reflink")

    def may_link(self, path: str, details: os.stat_result) -> bool:
        """Say whether a file may be a hard link."""
        return not self.has_reflinks and details.st_uid == self._user and is_never_edited(path, details.st_size)

    def share(self, source: str, target: str) -> None:
        """Give the tree a package's file, in the cheapest way that is safe. `target` must not exist."""
        if self.may_link(target, os.lstat(source)):
            link_or_copy(source, target)
        else:
            self.copy(source, target)

    def copy(self, source: str, target: str) -> None:
        """Copy a file with its mode and times. `target` must not exist."""
        details = os.stat(source)
        if self.has_reflinks and _reflink(source, target):
            shutil.copystat(source, target)
        elif not _copy_plain_file(source, target, details):
            shutil.copy2(source, target)
        if self._keeps_owner and (details.st_uid, details.st_gid) != self._owner_of_new_files:
            keep_owner(source, target)

    def is_shared(self, path: str) -> bool:
        """Say whether a file is a hard link that may not be one, or a symbolic link into a cache."""
        details = os.lstat(path)
        if stat.S_ISLNK(details.st_mode):
            return links_into_cache(path)
        return stat.S_ISREG(details.st_mode) and details.st_nlink > 1 and not self.may_link(path, details)

    def unshare(self, paths: Iterable[str]) -> None:
        """Replace each of these files that is shared with a copy, by one rename."""

        def replace(path: str) -> None:
            spare = f"{folder}/{threading.get_ident()}"
            self.copy(os.path.realpath(path) if os.path.islink(path) else path, spare)
            rename(spare, path, over=True)

        with temporary_folder(self._scratch) as folder:
            map_on_disk(replace, list(filter(self.is_shared, paths)))


def _copy_plain_file(source: str, target: str, details: os.stat_result) -> bool:
    """Copy in half the time that `shutil.copy2` takes for a small file. Return False if that has to do it after all."""
    if sys.platform != "linux":
        return False
    with open(source, "rb", 0) as reader, open(target, "xb", 0) as writer, contextlib.suppress(OSError):
        has_attributes = os.listxattr(reader.fileno())
        if not has_attributes and os.sendfile(writer.fileno(), reader.fileno(), 0, details.st_size) == details.st_size:
            os.fchmod(writer.fileno(), stat.S_IMODE(details.st_mode))
            os.utime(writer.fileno(), ns=(details.st_atime_ns, details.st_mtime_ns))
            return True
    return False


def _reflink(source: str, target: str) -> bool:
    """Make a copy that shares its blocks until either file is written to. Return False where that is not possible."""
    if sys.platform == "darwin":
        import ctypes

        return not ctypes.CDLL(None).clonefile(os.fsencode(source), os.fsencode(target), 0)
    if sys.platform == "linux":
        import fcntl

        with open(source, "rb", 0) as reader, open(target, "xb", 0) as writer, contextlib.suppress(OSError):
            fcntl.ioctl(writer, _FICLONE, reader.fileno())
            return True
        delete_scratch(Path(target))
    return False


def keep_owner(source: str, target: str) -> None:
    """Give a copy its original's owner and group, as far as this user may. root must not take a user's environment."""
    if sys.platform != "win32":
        details = os.lstat(source)
        owner = details.st_uid if os.geteuid() == 0 else -1
        with contextlib.suppress(OSError):
            os.lchown(target, owner, details.st_gid)


def short_path(path: Path) -> str:
    """Return the path as the user would type it from the working folder."""
    with contextlib.suppress(ValueError, OSError):
        return os.path.join(".", *path.relative_to(Path.cwd()).parts)
    return str(path)


def is_disk_full(error: OSError) -> bool:
    """Say whether the error means that the disk or the user's quota is full."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT)
