"""Tells an installed package from another build of the same name and version, by the hashes in their RECORD files.

pip and uv do not note the index that a package came from, so nothing else shows that it is a private build.
"""

import csv
import re
import zipfile
import zlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, cast

from packaging.tags import Tag, parse_tag
from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from torchfix.catalog.indexes import Indexes
from torchfix.catalog.wheels import NoRangesError, RemoteFile, artifact_at
from torchfix.lockfiles.locks import installed_files
from torchfix.model.build import Artifact
from torchfix.model.environment import Dist, Environment
from torchfix.model.errors import TorchfixError, UnreachableError
from torchfix.model.plan import LockedPackage, Plan
from torchfix.model.recipes import Recipes
from torchfix.model.text import join_words
from torchfix.system.files import short_path, text_if_any
from torchfix.system.process import map_concurrently
from torchfix.system.urls import local_path

if TYPE_CHECKING:
    from torchfix.backends.downloads import Downloads

_LARGEST_LISTING = 20_000_000
_MADE_BY_INSTALLER = re.compile(r"^\.\./|\.dist-info/|\.pyc$")
_TAKES_FROM_AN_INDEX = re.compile(r"pip|uv|poetry|pdm", re.IGNORECASE)
_COME_WITH_PYTHON = ("pip", "setuptools", "wheel")
"""A distribution's Python puts its own patched copies of these into a new environment."""


def is_same_release(installed: str, other: str) -> bool:
    """Compare two RECORD files. The second may be that of a wheel, where some files have other paths."""
    if installed == other or not other:
        return bool(other)
    try:
        ours = {
            row[1] for row in csv.reader(installed.splitlines()) if row[1:] and not _MADE_BY_INSTALLER.search(row[0])
        }
        return ours - {""} <= {row[1] for row in csv.reader(other.splitlines()) if row[1:]}
    except csv.Error:
        return False


def has_files_of(url: str, dist: Dist, indexes: Indexes) -> bool | None:
    """Say whether a wheel has a package's very files. None means that it cannot be read. Raises NoRangesError."""
    try:
        file = local_path(url) or cast(IO[bytes], RemoteFile(indexes.http(), url, None, _LARGEST_LISTING))
        with zipfile.ZipFile(file) as wheel:
            records = [wheel.read(name) for name in wheel.namelist() if name.endswith(".dist-info/RECORD")]
    except (OSError, UnreachableError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError):
        return None
    installed = text_if_any(dist.info / "RECORD")
    return any(is_same_release(installed, record.decode(errors="replace")) for record in records)


def could_be_file_of(url: str, dist: Dist) -> bool:
    """Say whether a file is the source of a package's version, or a wheel of it for the same Python and processor."""
    filename = Artifact(url).filename
    try:
        if not filename.endswith(".whl"):
            return parse_sdist_filename(filename)[1] == Version(dist.version)
        _, version, _, tags = parse_wheel_filename(filename)
        return version == Version(dist.version) and not set(map(_kind, _tags_of(dist))).isdisjoint(map(_kind, tags))
    except ValueError:
        return False


def _tags_of(dist: Dist) -> set[Tag]:
    lines = re.findall(r"^Tag: *(\S+)", text_if_any(dist.info / "WHEEL"), re.MULTILINE)
    return set(chain.from_iterable(map(parse_tag, lines)))


def _kind(tag: Tag) -> tuple[str, str]:
    """Wheels are often renamed from linux to manylinux, with no change to the tags inside."""
    return tag.abi, re.sub(r"^manylinux(_\d+_\d+|\d+)", "linux", tag.platform)


def without_namesakes(
    plan: Plan, environment: Environment, downloads: "Downloads", moving: Collection[str] = ()
) -> Plan:
    """Where a plan takes an installed release of unknown origin, give it the wheel that has the installed files.

    Raises if the sources have only another build, whose later releases are then no successors either.
    The packages in `moving` may take any build.
    """
    dists = _of_unknown_origin(environment, downloads.indexes.recipes)
    names = dists.keys() - set(moving)
    suspects = [package for package in filter(_is_from_an_index, plan.incoming) if package.name in names]
    found = map_concurrently(lambda package: _successor(package, dists[package.name], downloads), suspects)
    if lost := [dists[package.name] for package, new in zip(suspects, found, strict=True) if new is None]:
        raise _only_namesakes(lost, environment.prefix)
    return _exchanged(plan, dict(zip(suspects, filter(None, found), strict=True)))


def _of_unknown_origin(environment: Environment, recipes: Recipes) -> dict[str, Dist]:
    known = {*installed_files(environment), *_COME_WITH_PYTHON}
    dists = (dist for dist in reversed(environment.dists) if dist.name not in known and not dist.conda_owner)
    from_index = (dist for dist in dists if _TAKES_FROM_AN_INDEX.match(text_if_any(dist.info / "INSTALLER")))
    return {dist.name: dist for dist in from_index if not _goes_with_torch(dist.name, recipes)}


def _goes_with_torch(name: str, recipes: Recipes) -> bool:
    """One release of these has a build for each torch, and the planner chooses among them."""
    return name in recipes.family or recipes.is_listed("torch_runtime", name) or bool(recipes.extension_row(name))


def _is_from_an_index(package: LockedPackage) -> bool:
    """A file that was named by its address is what the user wants, whatever is installed."""
    return package.artifact is not None and package.artifact.kind in ("wheel", "sdist") and not package.is_prebuilt


def _successor(package: LockedPackage, dist: Dist, downloads: "Downloads") -> LockedPackage | None:
    """Return what may take an installed package's place. None means that the sources have only another build of it."""
    assert package.artifact
    is_again = not package.is_source and could_be_file_of(package.artifact.url, dist)
    if is_again and not _differs(package.artifact, dist, downloads):
        return package
    files = _files_of_release(dist, downloads.indexes)
    wheels = (file for file in files if file.kind == "wheel")
    if own := next((wheel for wheel in wheels if not _differs(wheel, dist, downloads)), None):
        return replace(package, artifact=own) if is_again else package
    return None if files and not _may_be_built_from(files, dist) else package


def _files_of_release(dist: Dist, indexes: Indexes) -> list[Artifact]:
    return [artifact_at(link) for _, link in indexes.default_links(dist.name) if could_be_file_of(link.url, dist)]


def _differs(wheel: Artifact, dist: Dist, downloads: "Downloads") -> bool:
    try:
        return has_files_of(wheel.url, dist, downloads.indexes) is False
    except NoRangesError:
        return _differs(downloads.fetch([wheel])[0], dist, downloads)


def _may_be_built_from(files: Sequence[Artifact], dist: Dist) -> bool:
    """A wheel that an installer built from a release's source has a tag, such as linux_x86_64, that its wheels lack."""
    published = (parse_wheel_filename(file.filename)[3] for file in files if file.kind == "wheel")
    return any(file.kind == "sdist" for file in files) and all(map(_tags_of(dist).isdisjoint, published))


def _exchanged(plan: Plan, new: dict[LockedPackage, LockedPackage]) -> Plan:
    packages = tuple(new.get(package, package) for package in plan.packages)
    changes = plan.changes and tuple(
        replace(change, after=change.after and new.get(change.after, change.after)) for change in plan.changes
    )
    return replace(plan, packages=packages, changes=changes)


def _only_namesakes(dists: Sequence[Dist], prefix: Path) -> TorchfixError:
    releases = join_words(f"{dist.name} {dist.version}" for dist in dists)
    message = f"The sources have only another build of {releases}: its files differ from those that were installed"
    flags = " ".join(f"--reinstall {dist.name}" for dist in dists)
    hint = (
        f"Run `torchfix repair {short_path(prefix)} {flags} --index-url URL` with the index that it came from, "
        "or with the one whose build you want."
    )
    return TorchfixError("hash-mismatch", message, hint)
