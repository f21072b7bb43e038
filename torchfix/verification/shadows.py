"""Finds other copies of torch that Python would import first."""

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from torchfix.environment.layout import shares_base_packages
from torchfix.model.environment import Environment
from torchfix.model.evidence import Shadow


def user_site(environment: Environment) -> Path | None:
    """Return the folder that `pip install --user` fills, if this environment's Python reads it."""
    layout = environment.layout
    if os.environ.get("PYTHONNOUSERSITE") or layout.python is None:
        return None
    if layout.kind == "venv" and not shares_base_packages(layout.prefix):
        return None
    base = os.environ.get("PYTHONUSERBASE")
    if sys.platform == "win32":
        folder = Path(base or Path(os.environ.get("APPDATA", ""), "Python"))
        return folder / f"Python{layout.python.minor.replace('.', '')}/site-packages"
    return Path(base or os.path.expanduser("~/.local")) / f"lib/python{layout.python.abi}/site-packages"


def find_shadows(environment: Environment, variables: Mapping[str, str]) -> Iterator[Shadow]:
    """List the first copy of torch, and of each companion, that comes before the environment's own."""
    places = list(_earlier_places(environment, variables))
    for build in environment.builds:
        dist = environment.dist(build.name)
        if dist and dist.is_editable:
            continue
        for place in places:
            if path := _module_in(Path(place.path), build.name):
                yield replace(place, name=build.name, path=str(path))
                break


def _earlier_places(environment: Environment, variables: Mapping[str, str]) -> Iterator[Shadow]:
    """List the folders that come before the environment's own on sys.path, each as a shadow with no name yet."""
    if environment.layout.kind == "embedded":
        return  # Its ._pth file makes it ignore the working folder and the variables.
    entries = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    places = [Shadow("", os.curdir, "working folder"), *(Shadow("", entry, "PYTHONPATH") for entry in entries)]
    if site := user_site(environment):
        places.append(Shadow("", str(site), "user site"))
    own = {folder.resolve() for folder in environment.layout.site_dirs}
    for place in places:
        try:
            folder = Path(os.path.realpath(place.path))
        except FileNotFoundError:
            continue  # The working folder has been deleted.
        if folder in own:
            return
        yield replace(place, path=str(folder))


def _module_in(folder: Path, name: str) -> Path | None:
    if os.path.isfile(folder / name / "__init__.py"):
        return folder / name
    if os.path.isfile(folder / f"{name}.py"):
        return folder / f"{name}.py"
    return None
