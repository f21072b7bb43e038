"""Works out what kind of environment a folder is, and where its parts are. Nothing in it is run."""

import os
import re
import sys
from itertools import chain
from pathlib import Path

from torchfix.model.environment import Kind, Layout
from torchfix.model.machine import Python
from torchfix.model.variant import version_tuple
from torchfix.system.files import text_if_any

_LIB = re.compile(r"python(3\.\d+)(t?)")


def kind_of(prefix: Path) -> Kind | None:
    """Say what kind of environment a folder is. None means that it is not one."""
    if (prefix / "conda-meta").is_dir():
        return "conda"
    if (prefix / "pyvenv.cfg").is_file():
        return "venv"
    if (prefix / "python.exe").is_file() and any(chain(prefix.glob("python3*._pth"), prefix.glob("python3*.zip"))):
        return "embedded"
    if any(prefix.glob("lib*/python3*/os.py")) or (prefix / "Lib/os.py").is_file():
        return "system"
    return None


def venv_settings(prefix: Path) -> dict[str, str]:
    """Read a virtual environment's pyvenv.cfg."""
    pairs = (line.partition("=") for line in text_if_any(prefix / "pyvenv.cfg").splitlines())
    return {key.strip().lower(): value.strip() for key, _, value in pairs}


def shares_base_packages(prefix: Path) -> bool:
    """Say whether a virtual environment also imports the packages of the Python that made it."""
    return venv_settings(prefix).get("include-system-site-packages", "").lower() == "true"


def interpreter_in(prefix: Path, kind: Kind) -> Path:
    """Return the path of an environment's Python, even if that file is gone."""
    if sys.platform == "win32":
        return prefix / ("Scripts/python.exe" if kind == "venv" else "python.exe")
    paths = [prefix / "bin/python", prefix / "bin/python3"]
    if kind == "system":
        paths.reverse()  # A system's `python` may be Python 2.
    return next(filter(os.path.lexists, paths), prefix / "bin/python")


def read_layout(prefix: Path, interpreter: Path | None = None) -> Layout | None:
    """Describe the environment in a folder. A system may have several Pythons, and `interpreter` chooses one."""
    kind = kind_of(prefix)
    if kind is None:
        return None
    if interpreter is None or kind != "system":
        interpreter = interpreter_in(prefix, kind)
    python = None
    if version := _version(prefix, kind, interpreter):
        python = Python(version.rstrip("t"), str(interpreter), version.endswith("t"))
    sites = _site_dirs(prefix, kind, python)
    if kind == "venv" and (base := _shared_base(prefix)):
        sites += _site_dirs(base, "system", python)
    fault = _fault(interpreter, python, kind)
    return Layout(prefix, kind, interpreter, python, tuple(sites), fault, _stranded(prefix, kind, sites))


def _shared_base(prefix: Path) -> Path | None:
    home = venv_settings(prefix).get("home")
    if home is None or not shares_base_packages(prefix):
        return None
    if sys.platform == "win32":
        return Path(home)
    return Path(home).parent


def _stranded(prefix: Path, kind: Kind, sites: list[Path]) -> tuple[Path, ...]:
    if kind == "system":
        return ()
    own = {site.resolve() for site in sites}
    copies = (path.parent for path in prefix.glob("lib/python3*/site-packages/torch/version.py"))
    return tuple(copy for copy in copies if copy.parent.resolve() not in own)


def _version(prefix: Path, kind: Kind, interpreter: Path) -> str | None:
    """Find the version of Python. It ends in 't' for a free-threaded one."""
    if kind == "system" and (named := _LIB.fullmatch(interpreter.resolve().name)):
        return named[1] + named[2]
    libraries = _library_versions(prefix)
    numbers = version_tuple(_stated_version(prefix, kind))[:3]
    if len(numbers) < 2:
        dlls = (f"3.{path.stem.removeprefix('python3')}" for path in prefix.glob("python3?*.dll"))
        return max(libraries, key=version_tuple, default=next(dlls, None))
    version = ".".join(map(str, numbers))
    if f"{numbers[0]}.{numbers[1]}t" in libraries:
        return f"{version}t"
    return version


def _library_versions(prefix: Path) -> list[str]:
    names = (path.name for path in prefix.glob("lib/python3*") if not path.is_symlink())
    return [name.removeprefix("python") for name in names if _LIB.fullmatch(name)]


def _stated_version(prefix: Path, kind: Kind) -> str:
    if kind == "conda":
        return next((path.name.split("-")[1] for path in prefix.glob("conda-meta/python-[0-9]*.json")), "")
    settings = venv_settings(prefix)
    return settings.get("version_info") or settings.get("version", "")


def _site_dirs(prefix: Path, kind: Kind, python: Python | None) -> list[Path]:
    if sys.platform == "win32":
        return [prefix / "Lib/site-packages"]
    if python is None:
        return []
    name = f"python{python.abi}"
    own = prefix / f"lib/{name}/site-packages"
    others = [f"lib64/{name}/site-packages"]
    if kind == "system":
        others = [
            f"local/lib/{name}/dist-packages",
            f"local/lib64/{name}/site-packages",
            f"local/lib/{name}/site-packages",
            *others,
            "lib/python3/dist-packages",
        ]
    found = [prefix / other for other in others if (prefix / other).is_dir()]
    return [own, *(path for path in found if path.resolve() != own.resolve())]


def _fault(interpreter: Path, python: Python | None, kind: Kind) -> str | None:
    if not interpreter.exists():
        if interpreter.is_symlink():
            return f"{interpreter} points to {os.path.realpath(interpreter)}, which is gone."
        return f"{interpreter} is missing."
    real = _LIB.fullmatch(interpreter.resolve().name)
    if kind == "venv" and python and real and real[1] != python.minor:
        return f"{interpreter} now starts Python {real[1]}, and the packages were installed for {python.minor}."
    return None
