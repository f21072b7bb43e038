"""What kind of environment a folder is, and where its parts are."""

import ast
import contextlib
import os
import re
import shutil
import sys
from itertools import chain
from pathlib import Path

from torchfix.environment.notebook import notebook_kernel
from torchfix.model.environment import Kind, Layout
from torchfix.model.errors import BadInputError
from torchfix.model.machine import Python
from torchfix.model.variant import version_tuple
from torchfix.system.files import replace_file, text_if_any
from torchfix.system.process import run

_LIB = re.compile(r"python(3\.\d+)(t?)")
BENEATH = "zz_torchfix_beneath.pth"
"""The file in site-packages that adds another Python's packages. Its name puts them after all of the environment's."""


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
        interpreter = (kind == "system" and _interpreter_at_hand(prefix)) or interpreter_in(prefix, kind)
    python = None
    if version := _version(prefix, kind, interpreter):
        python = Python(version.rstrip("t"), str(interpreter), version.endswith("t"))
    sites = _site_dirs(prefix, kind, python)
    if kind == "venv" and (base := _shared_base(prefix)):
        sites += _site_dirs(base, "system", python)
    if kind == "venv" and sites:
        sites += sites_beneath(sites[0])
    if kind == "system" and python and not any((site / "torch").is_dir() for site in sites):
        # Without root, that is where pip puts torch, as on a Jetson.
        sites[:0] = [site for site in filter(None, [user_site_of(python)]) if (site / "torch").is_dir()]
    fault = _fault(interpreter, python, kind)
    return Layout(prefix, kind, interpreter, python, tuple(sites), fault, _stranded(prefix, kind, sites))


def has_torch(layout: Layout) -> bool:
    """Say whether a Python has a folder of torch, in whatever state."""
    return any((site / "torch").is_dir() for site in layout.site_dirs)


def _interpreter_at_hand(prefix: Path) -> Path | None:
    """Of a system's several Pythons, its bare prefix stands for the one that the user would start."""
    with contextlib.suppress(BadInputError):
        found, interpreter = python_at_hand()
        return interpreter if found == prefix else None
    return None


def user_site_of(python: Python) -> Path | None:
    """Return the folder that `pip install --user` fills, unless this shell turns it off."""
    if os.environ.get("PYTHONNOUSERSITE"):
        return None
    base = os.environ.get("PYTHONUSERBASE")
    if sys.platform == "win32":
        folder = Path(base or Path(os.environ.get("APPDATA", ""), "Python"))
        return folder / f"Python{python.minor.replace('.', '')}/site-packages"
    return Path(base or os.path.expanduser("~/.local")) / f"lib/python{python.abi}/site-packages"


def on_top_of(beneath: Layout, prefix: Path) -> Layout:
    """Describe a virtual environment, yet to be made, that imports the packages of another Python after its own."""
    sites = (*_site_dirs(prefix, "venv", beneath.python)[:1], *beneath.site_dirs)
    return Layout(prefix, "venv", interpreter_in(prefix, "venv"), beneath.python, sites)


def lay_on_top(beneath: Layout, prefix: Path) -> None:
    """Make a virtual environment import those packages. Unlike --system-site-packages, this can lie on a venv."""
    lines = (f"import site; site.addsitedir({str(site)!a})\n" for site in beneath.site_dirs)
    replace_file(on_top_of(beneath, prefix).site_dirs[0] / BENEATH, "".join(lines))


def sites_beneath(site: Path) -> list[Path]:
    """List the folders that `lay_on_top` has put after this site-packages."""
    with contextlib.suppress(SyntaxError, ValueError):
        return [Path(ast.literal_eval(text)) for text in re.findall(r"\((['\"].+)\)", text_if_any(site / BENEATH))]
    return []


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
            f"local/lib64/{name}/site-packages",
            f"lib/{name}/site-packages",
            *others,
            "lib/python3/dist-packages",
        ]
        if (prefix / "lib/python3/dist-packages").is_dir() or (prefix / f"local/lib/{name}/dist-packages").is_dir():
            own = prefix / f"local/lib/{name}/dist-packages"  # Debian and Ubuntu.
        elif prefix == Path("/usr") and not (prefix / f"lib/{name}/os.py").exists():
            own = prefix / f"local/lib/{name}/site-packages"  # Fedora and Red Hat, which keep Python in lib64.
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


# ComfyUI's portable release spells its folder with one d.


def expand_home(path: str | Path) -> Path:
    """Return the path with ~ or ~user replaced by that home folder."""
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        hint = "Check the user's name, or write the full path."
        raise BadInputError("bad-path", f"Cannot find the home folder in {path}", hint) from error


def real(path: Path) -> Path:
    """Return the folder behind a path. A prefix that is a link stays one: the folder behind it is swapped."""
    resolved = Path(os.path.realpath(expand_home(path)))
    if ".torchfix" in resolved.parts or resolved == resolved.parent:
        raise BadInputError("bad-usage", f"{resolved} cannot be used for an environment", "Choose another path.")
    return resolved


def python_at_hand(name: str | None = None) -> tuple[Path, Path]:
    """Return the prefix and the interpreter of the named Python. The default is a notebook's, or else that on PATH."""
    names = [os.path.expanduser(name)] if name else ["python", "python3"]
    if not name and (kernel := notebook_kernel()) and not kernel.is_overridden:
        names.insert(0, str(kernel.interpreter))
    for program in filter(None, map(shutil.which, names)):
        if not (name or os.path.isabs(program)):
            continue  # Windows looks in the working folder first.
        with contextlib.suppress(BadInputError):
            return prefix_around(Path(program).absolute())
        # A version manager's shim, or Python 2.
        answer = run([program, "-I", "-c", "import sys; print(sys.executable)"], timeout=20)
        if answer.ok:
            return prefix_around(Path(answer.stdout.strip()))
    if name:
        raise BadInputError("bad-python", f"{name} is not a Python on this machine", "Give its path.")
    hint = "Name one: a path, a conda name or an interpreter."
    raise BadInputError("no-environment", "No environment is active, and there is no Python on PATH", hint)


def prefix_around(interpreter: Path) -> tuple[Path, Path]:
    """Return an interpreter's prefix, and the interpreter. A venv's is a link out of it, so links are followed last."""
    for program in (interpreter, interpreter.resolve()):
        if not program.name.startswith("python"):
            continue
        for folder in program.parents[:2]:
            if folder != folder.parent and kind_of(folder):
                return real(folder), program
    raise BadInputError("not-an-environment", f"{interpreter} is not an environment's Python", "Name its folder.")


def layout_at(prefix: Path, interpreter: Path | None = None) -> Layout:
    """Return the layout of the environment at a path. Raises if there is none."""
    if layout := read_layout(prefix, interpreter):
        return layout
    hint = "Name a virtual environment, a conda environment or a Python. `torchfix install` makes a new one."
    if (prefix.parent / ".torchfix" / prefix.name / "journal.json").exists():
        hint = "A swap was interrupted. `torchfix repair` on this path finishes it."
    if prefix.exists():
        raise BadInputError("not-an-environment", f"{prefix} is not a Python environment", hint)
    raise BadInputError("not-an-environment", f"{prefix} does not exist", hint)
