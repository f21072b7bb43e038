"""Tells the user's files from those that torchfix made or can fetch again, and deletes only the second kind.

The evidence is the hashes that packages record, and a manifest of the other files that torchfix wrote. It is read from
the tree itself, so it serves for a partial tree too. Before an old tree is deleted, all else in it moves to kept/.
"""

import base64
import contextlib
import csv
import functools
import json
import os
import posixpath
import re
import shutil
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torchfix.environment.inventory import Inventory
from torchfix.environment.layout import BENEATH
from torchfix.environment.record import FOLDER
from torchfix.model.environment import Layout
from torchfix.model.events import Reporter
from torchfix.model.text import counted
from torchfix.system.delete import delete_scratch, is_real_folder, mounts_in
from torchfix.system.files import read_json, rename, replace_file, same_content, sha256_of, text_if_any, walk
from torchfix.system.urls import local_path
from torchfix.transaction import moves
from torchfix.transaction.clone import base_folders
from torchfix.transaction.workspace import SEAL, Workspace

_EVIDENCE = re.compile(r"\.dist-info/|^conda-meta/")
# What belongs to the old Python or its packages, although no package lists it.
_OF_THE_OLD_PYTHON = re.compile(
    r"(bin|Scripts)/(python|pip|activate|Activate|deactivate|pydoc)[\w.]*|(conda|torchfix)-meta/.*|.*\.pyc"
    r"|.*\.(dist|egg)-info/.*|.*/_virtualenv\.\w+|lib64"
)
MANIFEST = f"{FOLDER}/manifest.json"
FORMAT = 1
PROVENANCE = "provenance_url.json"
"""The file in .dist-info that says where a package that was asked for by name came from (PEP 710)."""
_DERIVED = "derived:"
_SITES = ("lib*/python*/site-packages", "Lib/site-packages", "local/lib*/python*/*-packages")
_RECORD_FIELDS = re.compile(r"(\w+=[\w=-]+)?,\d*")
# What torchfix writes from nothing, whatever the live tree has there.
_RECORD = f"{FOLDER}/record.json"
_REWRITTEN = (
    _RECORD,
    *(f"{FOLDER}/{name}" for name in ("pylock.toml", "conda-lock.yml", "conda-pins.txt", "substitutes.json")),
)
# What the makers of environments write and no package records.
_SCAFFOLD = (
    *("pyvenv.cfg", "CACHEDIR.TAG", ".gitignore", ".lock", "lib64", "bin/𝜋thon"),
    *("bin/[aA]ctivate*", "bin/deactivate*", "bin/python*", "bin/pydoc.bat"),
    *("Scripts/[aA]ctivate*", "Scripts/deactivate*", "Scripts/python*", "Scripts/pydoc.bat"),
    *("conda-meta/*.json", "conda-meta/history"),
    *(f"{site}/_virtualenv.p*" for site in _SITES),
    *(f"{site}/_torchfix_tools.p*" for site in _SITES),
    f"{FOLDER}/tools/**/*",
)


def retire(workspace: Workspace, reporter: Reporter, also_in: Sequence[Path] = ()) -> None:
    """Delete `workspace.retired`, after moving the files that exist nowhere else to `workspace.kept`.

    `also_in` names more trees that outlive it, beside the live tree and the undo tree.
    """
    tree = workspace.retired
    if mounts_in(workspace.trash):
        _keep_whole(workspace.trash, workspace, reporter, "something is mounted inside it")
    delete_scratch(workspace.trash)
    if not os.path.lexists(tree):
        return
    if tree.is_symlink() or mounts_in(tree):
        _keep_whole(tree, workspace, reporter, "it is a link, or something is mounted inside it")
        return
    reporter.phase("clean", "Deleting an older state")
    survivors = [workspace.live, workspace.previous, *also_in, *workspace.kept.glob("*")]
    try:
        _keep(_unique_files(tree, survivors), workspace, reporter)
    except (PermissionError, NotADirectoryError) as error:
        _keep_whole(tree, workspace, reporter, f"{error.filename} cannot be read or moved")
        return
    # Renamed first: a half-deleted tree has lost its evidence, and all of it would look like the user's.
    rename(tree, workspace.trash)
    delete_scratch(workspace.trash)


def users_files(tree: Path, below: str = "") -> Iterator[str]:
    """Yield the files that the user added to a tree or edited. `below` is a folder's name with a final slash."""
    if (tree / below).is_dir():
        proof = read_proof(tree)
        yield from (name for name in _files(tree, below) if not proof.covers(name))


def _files(tree: Path, below: str = "", skip: Sequence[str] = ()) -> Iterator[str]:
    """Sockets and pipes hold no data, and are left out."""
    for name, entry in walk(tree / below, below, skip):
        if entry.is_symlink() or entry.is_file():
            yield name


def _unique_files(tree: Path, survivors: Sequence[Path]) -> list[str]:
    """The cheapest test comes first: most files are hard links that a surviving tree shares.

    The proof comes last, so that a local wheel is read only if its package has left the environment.
    """
    whole = base_folders(tree)
    twins_of = _twin_finder(survivors)
    proof = read_proof(tree)
    unique = []
    for name in _files(tree, skip=[*whole, moves.LIST, SEAL]):
        path = f"{tree}/{name}"
        twins = twins_of(name)
        if _is_linked(path, twins):
            continue
        if not any(_same_content(path, twin) for twin in twins) and not proof.covers(name):
            unique.append(name)
    return [*whole, *unique]


def _twin_finder(survivors: Sequence[Path]) -> Callable[[str], list[str]]:
    """Make a function that says where the surviving trees would have a name. A link may not survive."""
    roots = [os.path.realpath(survivor) for survivor in survivors]

    @functools.cache
    def real_folders(folder: str) -> list[str]:
        if not folder:
            return roots
        parent, _, name = folder.rpartition("/")
        return [f"{place}/{name}" for place in real_folders(parent) if is_real_folder(f"{place}/{name}")]

    def twins_of(name: str) -> list[str]:
        folder, _, file = name.rpartition("/")
        return [f"{place}/{file}" for place in real_folders(folder)]

    return twins_of


def _is_linked(path: str, twins: Sequence[str]) -> bool:
    details = os.lstat(path)
    for twin in twins:
        try:
            if os.path.samestat(details, os.lstat(twin)):
                return True
        except OSError:
            continue
    return False


def _same_content(one: str, other: str) -> bool:
    if os.path.islink(one) or os.path.islink(other):
        return os.path.islink(one) and os.path.islink(other) and os.readlink(one) == os.readlink(other)
    try:
        return os.path.isfile(other) and os.path.getsize(one) == os.path.getsize(other) and same_content(one, other)
    except OSError:
        return False


def _keep(names: Sequence[str], workspace: Workspace, reporter: Reporter) -> None:
    if not names:
        return
    folder = workspace.new_kept_folder()
    # The evidence moves last, so that a run that is killed here can be finished with it.
    for name in sorted(names, key=lambda name: bool(_EVIDENCE.search(name))):
        source = workspace.retired / name
        if not os.access(source.parent, os.W_OK):
            source.parent.chmod(stat.S_IRWXU)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        rename(source, folder / name)
    reporter.note(f"Moved {counted(len(names), 'file')} that only an older state of the environment held to {folder}")


def _keep_whole(tree: Path, workspace: Workspace, reporter: Reporter, reason: str) -> None:
    folder = workspace.new_kept_folder()
    workspace.kept.mkdir(exist_ok=True)
    rename(tree, folder)
    reporter.note(f"An older state of the environment was not deleted, because {reason}. It is now in {folder}")


def own_files(inventory: Inventory) -> Iterator[str]:
    """Yield the files that the user added. An edited file of a package is not one: it stays in the undo tree."""
    prefix = inventory.layout.prefix
    for name in users_files(prefix):
        if str(prefix / name) not in inventory.owners and not _OF_THE_OLD_PYTHON.fullmatch(name):
            yield name


def carry(names: Iterable[str], old: Layout, new: Layout) -> None:
    """Copy files to the same place in the new tree, unless it has its own. site-packages moves with the Python."""
    for name in names:
        source = old.prefix / name
        target = new.prefix / name
        if source.is_relative_to(old.site_dirs[0]):
            target = new.site_dirs[0] / source.relative_to(old.site_dirs[0])
        if not os.path.lexists(target) and Path(os.path.realpath(target.parent)).is_relative_to(new.prefix):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, target, follow_symlinks=False)


@dataclass(frozen=True)
class Origin:
    """Where a package came from, as the JSON in its .dist-info or its conda record says."""

    data: Any

    @functools.cached_property
    def is_gone(self) -> bool:
        """Whether that is a local file or folder that no longer has the package. This may read a large wheel."""
        match self.data:
            case {"url": str(url), "archive_info": {"hashes": {"sha256": str(sha256)}}} if path := local_path(url):
                return not os.access(path, os.R_OK) or not path.is_file() or sha256_of(path) != sha256
            case {"url": str(url)} if path := local_path(url):
                return not os.path.exists(path)
        return False


class ListedFile(NamedTuple):
    """What a package says of one of its files."""

    name: str
    origin: Origin
    digests: tuple[str, ...] = ()
    is_generated: bool = False
    """Whether its content is made at install time, so that the package's own hash may not describe it."""
    is_link: bool = False


@dataclass(frozen=True)
class Proof:
    """The evidence that one tree holds about its own files."""

    tree: Path
    recorded: dict[str, list[ListedFile]] = field(default_factory=dict)
    manifest: dict[str, str] = field(default_factory=dict)

    def covers(self, name: str) -> bool:
        """Say whether deleting this file would lose nothing of the user's."""
        try:
            if any(file.origin.is_gone for file in self.recorded.get(name, ())):
                return False
            return self._is_bookkeeping(name) or self._is_bytecode(name) or self._is_unchanged(name)
        except OSError:
            return False

    def _is_bookkeeping(self, name: str) -> bool:
        """A list of hashes cannot hold its own, so it is known by its exact form."""
        path = self.tree / name
        if name == MANIFEST:
            return path.read_bytes() == _manifest_bytes(self.manifest)
        if name.endswith(".dist-info/RECORD") and name in self.recorded:
            return all(_RECORD_FIELDS.fullmatch(",".join(row[1:])) for row in _rows(path))
        return False

    def _is_bytecode(self, name: str) -> bool:
        """Python compiles it again from its source."""
        folder, _, file = name.rpartition("__pycache__/")
        if not name.endswith(".pyc") or file == name or "/" in file:
            return False
        source = f"{folder}{file.partition('.')[0]}.py"
        if source not in self.recorded and not (self.tree / source).exists():
            return False
        with (self.tree / name).open("rb") as bytecode:
            return bytecode.read(4)[2:] == b"\r\n"

    def _is_unchanged(self, name: str) -> bool:
        path = self.tree / name
        files = self.recorded.get(name, ())
        if path.is_symlink() and any(file.is_link for file in files) and not os.path.isabs(os.readlink(path)):
            return True
        expected: set[str] = set()
        for file in files:
            expected.update(file.digests)
        if name in self.manifest:
            expected.add(self.manifest[name])
        return bool(expected) and not expected.isdisjoint(_spellings(digest_of(path)))


def read_proof(tree: Path) -> Proof:
    """Collect the evidence from a tree's RECORD files, conda-meta and manifest."""
    recorded: dict[str, list[ListedFile]] = defaultdict(list)
    for file in (*_wheel_files(tree), *_conda_files(tree)):
        recorded[file.name].append(file)
    return Proof(tree, dict(recorded), _read_manifest(tree))


def write_manifest(stage: Path, live: Path, *, keeps_earlier: bool = False) -> None:
    """Record the hashes of the files in a stage that torchfix wrote and that no package's hash describes.

    A file that was cloned or derived from the live tree is listed only if the live tree's evidence covers it.
    Otherwise a user's edit would become torchfix's own after one change, so it is only noted as derived.
    `keeps_earlier` is for a stage that is added to the live tree, whose own files stay.
    """
    before = _read_manifest(live)
    live_proof = functools.cache(lambda: read_proof(live))
    manifest = {name: digest for name, digest in before.items() if keeps_earlier}
    for name in _unhashed_files(stage):
        is_new = not os.path.lexists(live / name)
        if not is_new and _is_cloned(stage / name, live / name):
            manifest[name] = before.get(name, "")
        elif is_new or name in _REWRITTEN or live_proof().covers(name):
            manifest[name] = digest_of(stage / name)
        else:
            manifest[_DERIVED + name] = digest_of(stage / name)
    replace_file(stage / MANIFEST, _manifest_bytes({name: digest for name, digest in manifest.items() if digest}))


def accept_record(live: Path) -> None:
    """Count a record that was written again in a live tree as torchfix's own."""
    replace_file(live / MANIFEST, _manifest_bytes(_read_manifest(live) | {_RECORD: digest_of(live / _RECORD)}))


def accept_derived(stage: Path) -> None:
    """Count the derived files of a rejected stage as torchfix's own. Their originals are live again."""
    if manifest := _read_manifest(stage):
        accepted = {name.removeprefix(_DERIVED): digest for name, digest in manifest.items()}
        with contextlib.suppress(OSError):  # On a full disk they are kept.
            replace_file(stage / MANIFEST, _manifest_bytes(accepted))


def digest_of(path: Path) -> str:
    """Describe a file by its hash, and a link by its target."""
    if path.is_symlink():
        return f"link={os.readlink(path)}"
    return f"sha256={sha256_of(path)}"


def record_digest(sha256: bytes) -> str:
    """Write a hash as a RECORD file does."""
    return "sha256=" + base64.urlsafe_b64encode(sha256).rstrip(b"=").decode()


def _spellings(digest: str) -> list[str]:
    """RECORD files use base64. Conda, the manifest and a few wheels use hex."""
    kind, _, value = digest.partition("=")
    if kind == "link":
        return [digest]
    return [digest, record_digest(bytes.fromhex(value))]


def _is_cloned(copy: Path, original: Path) -> bool:
    if copy.is_symlink() or original.is_symlink():
        return copy.is_symlink() and original.is_symlink() and os.readlink(copy) == os.readlink(original)
    ours = copy.stat()
    theirs = original.stat()
    return ours.st_size == theirs.st_size and ours.st_mtime_ns == theirs.st_mtime_ns


def _unhashed_files(tree: Path) -> list[str]:
    names = set(_REWRITTEN)
    # An environment that lies on another Python has that one's commands, which no package of its own records.
    is_on_top = any(any(tree.glob(f"{site}/{BENEATH}")) for site in _SITES)
    borrowed = ("bin/*", "Scripts/*", *(f"{site}/{BENEATH}" for site in _SITES)) if is_on_top else ()
    for pattern in (*_SCAFFOLD, *borrowed):
        names.update(path.relative_to(tree).as_posix() for path in tree.glob(pattern))
    names.update(file.name for file in (*_wheel_files(tree), *_conda_files(tree)) if file.is_generated)
    return [name for name in names if _needs_hash(tree, name)]


def _needs_hash(tree: Path, name: str) -> bool:
    """Bytecode and RECORD files are known by their form."""
    if name.endswith((".pyc", "/RECORD")) or name.startswith(("../", "/")):
        return False
    return (tree / name).is_symlink() or (tree / name).is_file()


def _manifest_bytes(manifest: dict[str, str]) -> bytes:
    return json.dumps({"format": FORMAT, "files": manifest}, indent=1, sort_keys=True).encode()


def _read_manifest(tree: Path) -> dict[str, str]:
    match read_json(tree / MANIFEST):
        case {"format": 1, "files": dict(files)}:
            return {name: digest for name, digest in files.items() if isinstance(digest, str)}
    return {}


def site_folders(tree: Path) -> set[Path]:
    """Return the real paths of the site-packages in a tree, which need not be a whole environment."""
    sites = {Path(os.path.realpath(site)) for pattern in _SITES for site in tree.glob(pattern)}
    return {site for site in sites if site.is_relative_to(tree.resolve())}


def _wheel_files(tree: Path) -> Iterator[ListedFile]:
    for site in site_folders(tree):
        folder = site.relative_to(tree.resolve()).as_posix()
        for record in site.glob("*.dist-info/RECORD"):
            origin = _wheel_origin(record.parent)
            yield from (_wheel_file(folder, row[0], row[1], origin) for row in _rows(record) if len(row) == 3)


def _wheel_origin(info: Path) -> Origin:
    """Conda's packages often ship the direct_url.json of the machine that built them."""
    data = read_json(info / "direct_url.json") or read_json(info / PROVENANCE)
    if data and text_if_any(info / "INSTALLER").strip() != "conda":
        return Origin(data)
    return Origin(None)


def _rows(record: Path) -> list[list[str]]:
    with contextlib.suppress(csv.Error):
        return [row for row in csv.reader(text_if_any(record).splitlines()) if row]
    return [["unreadable"]]


def _wheel_file(site: str, path: str, digest: str, origin: Origin) -> ListedFile:
    name = posixpath.normpath(posixpath.join(site, path.replace("\\", "/")))
    if digest.startswith("sha256="):
        return ListedFile(name, origin, (digest.rstrip("="),))
    return ListedFile(name, origin, is_generated=True)


def _conda_files(tree: Path) -> Iterator[ListedFile]:
    for info in tree.glob("conda-meta/*.json"):
        match record := read_json(info):
            case {"paths_data": {"paths": list(entries)}}:
                origin = Origin(record)
                yield from (_conda_file(entry, origin) for entry in entries if isinstance(entry, dict))


def _conda_file(entry: dict[str, Any], origin: Origin) -> ListedFile:
    digests = tuple(f"sha256={entry[key]}" for key in ("sha256", "sha256_in_prefix") if entry.get(key))
    kind = entry.get("path_type", "hardlink")
    as_shipped = kind == "hardlink" and len(set(digests)) == 1 and not entry.get("prefix_placeholder")
    name = str(entry.get("_path")).replace("\\", "/")
    return ListedFile(name, origin, digests, is_generated=not as_shipped, is_link=kind == "softlink")
