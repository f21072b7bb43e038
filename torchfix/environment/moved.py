"""Finds out whether an environment was moved or copied, from the paths that its installers wrote into it."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchfix.binaries.windows import python_of
from torchfix.environment.conda_meta import known_environments
from torchfix.environment.inventory import Inventory
from torchfix.environment.layout import kind_of, read_layout
from torchfix.model.environment import Layout
from torchfix.model.evidence import Move
from torchfix.system.files import text_if_any

_LONGEST_HEAD = 4400  # Two lines that hold the longest path that Linux allows.
_LARGEST_LAUNCHER = 1 << 20
_VIEWS_OF_A_PROCESS = ("/proc", "/dev/fd")
_PYTHON = re.compile(r"(python|pypy)[\d.]*[tw]?")
_VIRTUAL_ENV = re.compile(r"^\s*(?:export )?VIRTUAL_ENV=(.+)$", re.MULTILINE)
# A path that is too long for a #! line, or has a space in it, is started through the shell.
_SHELL_WRAPPER = re.compile(r"#!/bin/sh\n'''exec' (.+?) \"\$0\"")
_SHEBANG = re.compile(r'#!\s*(?:"(.+?)"|(\S+))')


def find_moves(inventory: Inventory, live: Path | None = None) -> list[Move]:
    """List the other paths that the environment takes for its own. A stage may also name its `live` path."""
    layout = inventory.layout
    if layout.kind == "system":
        return []
    moves = []
    for prefix, files in _claims(inventory).items():
        if _is_same(prefix, layout.prefix) or (live and _is_same(prefix, live)):
            continue
        written = [file for file in files if _was_written_on_install(file, inventory)]
        # A script that was pointed at the system's Python was edited on purpose.
        if written and not _is_system(prefix):
            moves.append(Move(str(prefix), tuple(written), _baked_packages(inventory)))
    return moves


def was_made_here(prefix: Path) -> bool:
    """Say whether a tool made this environment at this path. One that came in a clone or an archive names another."""
    layout = read_layout(prefix)
    if layout is None or any(map(_is_in_git, {prefix.absolute(), prefix.resolve()})):
        return False
    if layout.is_conda:
        return prefix in known_environments() or _all_name(prefix, list(_conda_claims(layout)))
    if layout.kind != "venv" or _interpreter_of(str(layout.interpreter)):
        return False
    batch = layout.scripts / "activate.bat"
    if os.name == "nt" and str(prefix) in text_if_any(batch):
        return _all_name(prefix, [(str(batch), prefix)])
    return _all_name(prefix, list(_activate_claims(layout)))


def _all_name(prefix: Path, claims: Sequence[tuple[str, Path]]) -> bool:
    """Say whether the environment's own files name it, in a way that only somebody who knew its path could write."""
    return bool(claims) and all(
        _lies_in(file, prefix) and _is_same(path, prefix) and not _depends_on_reader(path) for file, path in claims
    )


def _lies_in(path: str | Path, folder: str | Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _depends_on_reader(path: Path) -> bool:
    """Such a path, as /proc/self/cwd/env is, leads to the right place wherever the folder lies."""
    return any(_lies_in(step, view) for step in path.parents for view in _VIEWS_OF_A_PROCESS)


def _is_in_git(prefix: Path) -> bool:
    """Git's list of tracked files is read as it is, because running git would obey the repository's own settings."""
    for folder in prefix.parents:
        name = re.escape(os.fsencode(prefix.relative_to(folder).as_posix()))
        index = _git_index(folder)
        # Each path in the list comes after 12 bits that hold its length, and ends with a zero.
        for path in re.finditer(name + rb"(?=(/[^\0]*)?\0)", index):
            length = int.from_bytes(index[path.start() - 2 : path.start()], "big") & 0xFFF
            if length == len(path[0]) + len(path[1] or b""):
                return True
    return False


def _git_index(folder: Path) -> bytes:
    """In a submodule or a second work tree, .git is a file that names the real folder."""
    git = folder / ".git"
    if os.path.isfile(git):
        git = folder / text_if_any(git).removeprefix("gitdir:").strip()
    if os.path.isfile(git / "index") and os.access(git / "index", os.R_OK):
        return (git / "index").read_bytes()
    return b""


def _claims(inventory: Inventory) -> dict[Path, list[str]]:
    """Collect each path that is named as the environment's, with the files that name it."""
    claims: dict[Path, list[str]] = {}
    for file, prefix in (
        *_activate_claims(inventory.layout),
        *_conda_claims(inventory.layout),
        *_script_claims(inventory),
    ):
        claims.setdefault(prefix, []).append(file)
    return claims


def _is_same(one: Path, other: Path) -> bool:
    """Compare folders and not names, because links and bind mounts give one folder several names."""
    try:
        return os.path.samefile(one, other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


def _is_system(prefix: Path) -> bool:
    if prefix in (Path("/"), Path("/usr"), Path("/usr/local")):
        return True
    try:
        return kind_of(prefix) == "system"
    except OSError:
        return False


def _activate_claims(layout: Layout) -> Iterator[tuple[str, Path]]:
    """Read the path in a venv's activate script. A relocatable venv works it out when it is run, and names none."""
    if layout.is_conda:
        return
    script = layout.scripts / "activate"
    for value in _VIRTUAL_ENV.findall(text_if_any(script)):
        if path := _absolute_path(value):
            yield str(script), path
            return


def _conda_claims(layout: Layout) -> Iterator[tuple[str, Path]]:
    """Read the prefix that conda wrote into the build settings of its Python."""
    for file in sorted(layout.prefix.glob("lib/pkgconfig/python-3*.pc")):
        if match := re.search(r"^prefix=(/.+)$", text_if_any(file), re.MULTILINE):
            yield str(file), Path(match[1])


def _script_claims(inventory: Inventory) -> Iterator[tuple[str, Path]]:
    """Read the interpreter that each installed command starts."""
    for script in sorted(map(str, inventory.layout.scripts.glob("*"))):
        if script not in inventory.owners:
            continue
        if script.endswith(".exe"):
            yield from _launcher_claim(script)
        python = _interpreter_of(script)
        if python and _PYTHON.fullmatch(python.name) and python.parent.name == "bin":
            yield script, python.parent.parent


def _launcher_claim(launcher: str) -> Iterator[tuple[str, Path]]:
    with contextlib.suppress(OSError), open(launcher, "rb") as file:
        python = Path(python_of(file.read(_LARGEST_LAUNCHER)) or "")
        if python.is_absolute():
            yield launcher, Path(str(python.parent).removesuffix("\\Scripts"))


def _interpreter_of(script: str) -> Path | None:
    try:
        with open(script, "rb") as file:
            head = os.fsdecode(file.read(_LONGEST_HEAD)) if file.peek(2).startswith(b"#!") else ""
    except (OSError, UnicodeError):
        return None
    if wrapper := _SHELL_WRAPPER.match(head):
        return _absolute_path(wrapper[1])
    if shebang := _SHEBANG.match(head):
        return _absolute_path(shlex.quote(shebang[1] or shebang[2]))
    return None


def _absolute_path(shell_word: str) -> Path | None:
    try:
        (word,) = shlex.split(shell_word)
    except ValueError:
        return None
    if not os.path.isabs(word):
        return None
    return Path(word)


def _was_written_on_install(file: str, inventory: Inventory) -> bool:
    """Tell a path that an installer wrote from one that a package was shipped with, such as its author's Python."""
    if file in inventory.baked:
        return True
    owner = inventory.owners.get(file)
    if owner is None:
        return os.path.basename(file) == "activate"
    command = re.compile(rf"^{re.escape(os.path.basename(file).removesuffix('.exe'))}\s*=", re.MULTILINE)
    dists = (dist for dist in inventory.dists if owner.name in (dist.name, dist.conda_owner))
    return any(command.search(text_if_any(dist.info / "entry_points.txt")) for dist in dists)


def _baked_packages(inventory: Inventory) -> tuple[str, ...]:
    return tuple(sorted({owner.name for owner in inventory.baked.values()}))
