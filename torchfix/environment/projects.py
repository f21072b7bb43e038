"""The project that an environment belongs to, and the lock that uv or Poetry keeps for it."""

import base64
import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import platformdirs
from packaging.utils import canonicalize_name

from torchfix.environment.layout import kind_of
from torchfix.model.environment import Layout, ManagedProject, Origin
from torchfix.model.specs import any_marker
from torchfix.system.files import read_toml

_SIGNS_OF_A_PROJECT = ("pyproject.toml", "requirements.txt", "environment.yml", "setup.py", ".git")


_LOCKS = {"uv": "uv.lock", "poetry": "poetry.lock"}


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
