"""Which environment a path, a name or an interpreter stands for."""

import os
import shutil
import sys
from pathlib import Path
from typing import Protocol

from torchfix.environment.conda_meta import known_environments
from torchfix.environment.layout import kind_of, read_layout
from torchfix.model.environment import Layout
from torchfix.model.errors import BadInputError, contradiction
from torchfix.model.settings import CondaSettings
from torchfix.system.files import nearest_existing

# ComfyUI's portable release spells its folder with one d.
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
        place = _required_default()
    path = expand_home(place)
    if isinstance(place, str) and _may_be_a_name(place):
        path = _look_up(context, place) or path
    if os.path.lexists(path) and not path.is_dir():
        return _around(path.absolute())
    inside = (path / name for name in _INSIDE_A_PROJECT)
    return real(next(filter(kind_of, (path, *inside)), path)), None


def _required_default() -> Path:
    prefix = default_prefix()
    if prefix is None:
        hint = "Name one: a path, a conda name or an interpreter."
        raise BadInputError("no-environment", "No environment is active", hint)
    return prefix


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
    """Return the active environment. Of two nested activations, the one whose python comes first counts."""
    active = [os.environ[name] for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if os.environ.get(name)]
    if not active:
        return None
    python = shutil.which("python") or ""
    return Path(min(active, key=lambda prefix: not python.startswith(prefix + os.sep)))


def default_prefix() -> Path | None:
    """Return the active environment, or else ./env or ./.venv."""
    local = (path.absolute() for path in (Path("env"), Path(".venv")) if kind_of(path))
    return active_prefix() or next(local, None)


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
