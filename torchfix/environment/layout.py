"""Finds the environment that a path, a name or an interpreter stands for, and where its parts are."""

import ast
import base64
import contextlib
import hashlib
import os
import re
import shlex
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path, PurePath
from typing import Any, Protocol

import platformdirs
from packaging.utils import canonicalize_name

from torchfix.environment.conda_meta import known_environments
from torchfix.environment.notebook import ACTIVATIONS, notebook_kernel
from torchfix.environment.probe import activated
from torchfix.model.environment import Kind, Layout, ManagedProject, Origin
from torchfix.model.errors import BadInputError, contradiction
from torchfix.model.finding import Drop
from torchfix.model.machine import Python
from torchfix.model.settings import CondaSettings
from torchfix.model.specs import any_marker
from torchfix.model.variant import version_tuple
from torchfix.system.files import nearest_existing, read_json, read_toml, replace_file, text_if_any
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
_SIGNS_OF_A_PROJECT = ("pyproject.toml", "requirements.txt", "environment.yml", "setup.py", ".git")
_INSIDE_A_PROJECT = (".venv", "python_embeded", "python_embedded")


class HasCondaSettings(Protocol):
    """Conda's configuration is read only when a name has to be looked up."""

    @property
    def conda_settings(self) -> CondaSettings:
        """The user's conda configuration."""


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


def place_for_install(context: HasCondaSettings, prefix: Path | None, name: str | None) -> Path:
    """Return where --prefix or --name puts an environment. The default is ./env."""
    if prefix and name:
        raise contradiction("--prefix", "--name")
    if name:
        return real(named_place(context, name))
    return real(prefix or Path("env"))


def places_to_offer() -> dict[Path, str]:
    """List the likely places for an install, each with a label."""
    usual = Path("env").absolute()
    places = {usual: "add to it" if kind_of(usual) else "a new environment"}
    active = active_prefix()
    # Conda's base is always active, and torchfix's own environment is in use.
    if active and kind_of(active) and not (active / "condabin").exists() and active != Path(sys.prefix):
        places[active] = "add to the active environment"
    return places


def named_place(context: HasCondaSettings, name: str) -> Path:
    """Return the conda environment with this name, or where conda would make it."""
    settings = context.conda_settings
    if name in ("base", "root"):
        return _base(settings)
    if not name or name.startswith(".") or set(name) & set("/\\:# "):
        raise BadInputError("bad-usage", f"{name!r} cannot be a conda environment's name", "For a path, use --prefix.")
    usual = [folder / name for folder in settings.envs_dirs]
    return _existing(name, usual) or _first_writable(usual)


def _base(settings: CondaSettings) -> Path:
    if not settings.root:
        raise BadInputError("no-environment", "Conda was not found, so there is no base", "Give another name.")
    return settings.root


def _existing(name: str, usual: list[Path]) -> Path | None:
    registered = [place for place in known_environments() if place.parts[-2:] == ("envs", name)]
    for place in (*usual, *registered):
        if (place / "conda-meta").is_dir() or _has_workspace(place):
            return place
    return None


def _first_writable(places: list[Path]) -> Path:
    return next((place for place in places if os.access(nearest_existing(place), os.W_OK)), places[-1])


def _has_workspace(prefix: Path) -> bool:
    return (prefix.parent / ".torchfix" / prefix.name).is_dir()


def locate(context: HasCondaSettings, place: str | Path | None) -> tuple[Path, Path | None]:
    """Return the prefix, which need not exist, and the interpreter if one was named."""
    if place is None:
        place = default_prefix()
    if place is None:
        return python_at_hand()
    path = expand_home(place)
    if isinstance(place, str) and _may_be_a_name(place):
        path = _look_up(context, place) or path
    if os.path.lexists(path) and not path.is_dir():
        return _around(path.absolute())
    inside = (path / name for name in _INSIDE_A_PROJECT)
    return real(next(filter(kind_of, (path, *inside)), path)), None


def _may_be_a_name(text: str) -> bool:
    """An environment in the working folder outranks a conda environment of the same name."""
    if os.sep in text or "/" in text or text.startswith((".", "~")):
        return False
    path = Path(text)
    return not (path.is_dir() and kind_of(path)) and not _has_workspace(path)


def _look_up(context: HasCondaSettings, name: str) -> Path | None:
    if name.startswith("python") and (program := shutil.which(name)):
        return Path(program)
    if " " in name:
        return None
    named = named_place(context, name)
    if named.exists() or _has_workspace(named):
        return named
    return None


def active_prefix() -> Path | None:
    """Return the active environment. Of two nested activations, the one whose python comes first counts.

    In a notebook it is the kernel's, as the variables there are those of the server.
    """
    if (kernel := notebook_kernel()) and not kernel.is_overridden:
        return python_at_hand()[0]
    active = [os.environ[name] for name in ACTIVATIONS if os.environ.get(name)]
    if not active:
        return None
    python = shutil.which("python") or ""
    return Path(min(active, key=lambda prefix: not python.startswith(prefix + os.sep)))


def default_prefix() -> Path | None:
    """Return the active environment, or else that of the working folder, or of the project that it lies in."""
    return active_prefix() or next(filter(None, map(environment_of, project_folders())), None)


def environment_of(folder: Path) -> Path | None:
    """Return the environment that belongs to a folder: its env or .venv, or Poetry's for it."""
    return next(filter(kind_of, (folder / "env", folder / ".venv", *_poetry_environments(folder))), None)


def project_folders() -> Iterator[Path]:
    """Yield the working folder, and then those above it that hold a project, up to the top of the repository.

    A folder with another owner, such as /tmp, ends the search: anybody may have written there.
    """
    try:
        here = Path.cwd()
    except FileNotFoundError:
        return  # The working folder has been deleted.
    for folder in (here, *here.parents):
        with contextlib.suppress(OSError):
            if folder.stat().st_uid != here.stat().st_uid or (folder != here and folder.stat().st_mode & stat.S_ISVTX):
                return
        if folder == here or any(os.path.exists(folder / name) for name in _SIGNS_OF_A_PROJECT):
            yield folder
        if os.path.exists(folder / ".git"):
            return


def is_kernels(prefix: Path) -> bool:
    """Say whether this is the environment of the notebook kernel in whose cell torchfix runs."""
    kernel = notebook_kernel()
    with contextlib.suppress(BadInputError):
        return kernel is not None and _around(kernel.interpreter)[0] == prefix
    return False


def python_at_hand(name: str | None = None) -> tuple[Path, Path]:
    """Return the prefix and the interpreter of the named Python. The default is a notebook's, or else that on PATH."""
    names = [os.path.expanduser(name)] if name else ["python", "python3"]
    if not name and (kernel := notebook_kernel()) and not kernel.is_overridden:
        names.insert(0, str(kernel.interpreter))
    for program in filter(None, map(shutil.which, names)):
        if not (name or os.path.isabs(program)):
            continue  # Windows looks in the working folder first.
        with contextlib.suppress(BadInputError):
            return _around(Path(program).absolute())
        # A version manager's shim, or Python 2.
        answer = run([program, "-I", "-c", "import sys; print(sys.executable)"], timeout=20)
        if answer.ok:
            return _around(Path(answer.stdout.strip()))
    if name:
        raise BadInputError("bad-python", f"{name} is not a Python on this machine", "Give its path.")
    hint = "Name one: a path, a conda name or an interpreter."
    raise BadInputError("no-environment", "No environment is active, and there is no Python on PATH", hint)


def _around(interpreter: Path) -> tuple[Path, Path]:
    # A virtual environment's python is a link out of it, so links are followed only as a second resort.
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


_LOCKS = {"uv": "uv.lock", "poetry": "poetry.lock"}


def find_project(layout: Layout) -> ManagedProject | None:
    """Return the project whose lock decides what is installed in this environment."""
    if layout.kind == "system":
        return None
    for folder in _folders_that_may_manage(layout.prefix):
        for tool, name in _LOCKS.items():
            locked = locked_versions(folder / name)
            if locked is not None and (folder / "pyproject.toml").is_file():
                return ManagedProject(tool, folder / name, locked)
    return None


def _folders_that_may_manage(prefix: Path) -> Iterator[Path]:
    if prefix.name == ".venv":
        yield prefix.parent
    named = os.environ.get("UV_PROJECT_ENVIRONMENT")
    for folder in project_folders():
        if (named and (folder / named).resolve() == prefix) or prefix.match(_poetry_name(folder)):
            yield folder


def locked_versions(lock: Path) -> tuple[Origin, ...] | None:
    """List the releases in a uv.lock, a poetry.lock or a pylock.toml. None means that it cannot be read."""
    try:
        data = read_toml(lock)
        packages = data["packages"] if "lock-version" in data else data["package"]
        return tuple(_locked_release(package) for package in packages if "version" in package)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _locked_release(package: Mapping[str, Any]) -> Origin:
    markers = package.get("resolution-markers") or package.get("markers") or package.get("marker", "")
    if isinstance(markers, dict):
        # Poetry gives one for each group that needs one.
        markers = [markers.get(group, "") for group in package["groups"]]
    source = package.get("source", {})
    index = source.get("registry") or source.get("url")
    marker = markers if isinstance(markers, str) else any_marker(*markers)
    return Origin(canonicalize_name(package["name"]), package["version"], index=index, marker=marker)


def _poetry_name(folder: Path) -> str:
    """Return a pattern for the names that Poetry gives the environments of the project in a folder."""
    digest = hashlib.sha256(os.fsencode(os.path.normcase(os.path.realpath(folder)))).digest()
    return f"*-{base64.urlsafe_b64encode(digest).decode()[:8]}-py3.*"


def _poetry_environments(folder: Path) -> Iterator[Path]:
    """By default Poetry keeps a project's environments in its cache. The newest comes first."""
    if os.path.isfile(folder / "poetry.lock"):
        cache = os.environ.get("POETRY_CACHE_DIR") or platformdirs.user_cache_dir("pypoetry", appauthor=False)
        home = Path(os.environ.get("POETRY_VIRTUALENVS_PATH") or Path(cache, "virtualenvs"))
        yield from sorted(home.glob(_poetry_name(folder)), key=os.path.getmtime, reverse=True)


def job_variables(layout: Layout, variables: Mapping[str, str]) -> dict[str, str]:
    """Return a job's variables: those of an activation, with the ones that conda keeps for the environment."""
    state = read_json(layout.prefix / "conda-meta/state")
    own = {}
    if isinstance(state, dict) and isinstance(state.get("env_vars"), dict):
        own = {name: str(value) for name, value in state["env_vars"].items()}
    result = activated(layout, {**variables, **own})
    result.pop("PYTHONHOME", None)
    return result


def without(variables: Mapping[str, str], drops: Iterable[Drop]) -> dict[str, str]:
    """Return the variables with some unset, and some entries taken out of others."""
    result = dict(variables)
    for drop in drops:
        entries = result.pop(drop.variable, "").split(os.pathsep)
        kept = [entry for entry in entries if entry and PurePath(entry) != PurePath(drop.entry or entry)]
        if kept:
            result[drop.variable] = os.pathsep.join(kept)
    return result


def with_activation_scripts(layout: Layout, command: Sequence[str]) -> list[str]:
    """Return a command that first runs the scripts which conda's packages and the user have added to the activation."""
    scripts = sorted(layout.prefix.glob("etc/conda/activate.d/*.sh"))
    if not scripts or sys.platform == "win32":
        return list(command)
    # What the scripts print must not get into the job's output.
    lines = [f". {shlex.quote(str(script))} >&2" for script in scripts]
    return [shutil.which("bash") or "/bin/sh", "-c", "\n".join([*lines, 'exec "$@"']), "torchfix", *command]
