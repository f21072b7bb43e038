"""Finds the environment that a path, a name or an interpreter stands for, or that a command takes by default."""

import contextlib
import os
import shutil
import sys
from pathlib import Path
from typing import Protocol

from torchfix.environment.conda_meta import known_environments
from torchfix.environment.layout import expand_home, kind_of, prefix_around, python_at_hand, real
from torchfix.environment.notebook import ACTIVATIONS, notebook_kernel
from torchfix.environment.projects import environment_of, project_folders
from torchfix.model.errors import BadInputError, contradiction
from torchfix.model.settings import CondaSettings
from torchfix.system.files import nearest_existing

_INSIDE_A_PROJECT = (".venv", "python_embeded", "python_embedded")


class HasCondaSettings(Protocol):
    """Conda's configuration is read only when a name has to be looked up."""

    @property
    def conda_settings(self) -> CondaSettings:
        """The user's conda configuration."""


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
        return prefix_around(path.absolute())
    return real(environment_inside(path) or path), None


def environment_inside(place: str | Path) -> Path | None:
    """Return the environment that a path stands for if it names only the folder around one."""
    folder = expand_home(place)
    if kind_of(folder):
        return None
    return next(filter(kind_of, (folder / name for name in _INSIDE_A_PROJECT)), None)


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


def is_kernels(prefix: Path) -> bool:
    """Say whether this is the environment of the notebook kernel in whose cell torchfix runs."""
    kernel = notebook_kernel()
    with contextlib.suppress(BadInputError):
        return kernel is not None and prefix_around(kernel.interpreter)[0] == prefix
    return False
