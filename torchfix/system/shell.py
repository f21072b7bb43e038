"""The variables by which a shell can put other libraries and packages in front of an environment's."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from torchfix.model.evidence import Shell
from torchfix.system.process import environ_without, run

_VARIABLES = (
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "DYLD_LIBRARY_PATH",
    "DYLD_INSERT_LIBRARIES",
    "PYTHONPATH",
    "PYTHONHOME",
)


def shell_variables(moved: tuple[Path, Path] | None = None) -> dict[str, str]:
    """Return the search paths that are set. With `moved`, entries in the first folder point into the second."""
    variables = {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)}
    if moved is None:
        return variables
    return {name: _after_move(value, *moved) for name, value in variables.items()}


def _after_move(search_path: str, source: Path, target: Path) -> str:
    entries = search_path.split(os.pathsep)
    for position, entry in enumerate(entries):
        # A relative entry cannot be resolved if the working folder was deleted.
        with contextlib.suppress(OSError):
            real = Path(os.path.realpath(entry))
            if entry and real.is_relative_to(source):
                entries[position] = str(target / real.relative_to(source))
    return os.pathsep.join(entries)


def clean_shell() -> dict[str, str]:
    """Return the environment variables without those that bring in other libraries or packages."""
    return {**environ_without(*_VARIABLES), "PYTHONNOUSERSITE": "1"}


def read_shell() -> Shell:
    """Collect the search paths that this shell sets, and the loaded modules that set them."""
    variables = shell_variables()
    folders = set(":".join(variables.values()).split(":")) - {""}
    return Shell(tuple(variables.items()), tuple(_modules_behind(folders)), is_windows=os.name == "nt")


def _modules_behind(folders: set[str]) -> Iterator[tuple[str, str]]:
    """Yield each folder with a loaded module that adds it."""
    program = os.environ.get("LMOD_CMD") or os.environ.get("MODULES_CMD")
    if not program or not folders:
        return
    for module in filter(None, os.environ.get("LOADEDMODULES", "").split(":")):
        for folder in sorted(folders & _folders_set_by(module, program)):
            yield folder, module


def _folders_set_by(module: str, program: str) -> set[str]:
    """Lmod and Environment Modules both print a module's settings, with full paths, on `show`."""
    shown = run([program, "sh", "show", module], timeout=20)
    settings = [line for line in (shown.stderr + shown.stdout).splitlines() if re.search("LD_|PYTHON", line)]
    return set(re.findall(r"/[^\s\"':,)]*", "\n".join(settings)))
