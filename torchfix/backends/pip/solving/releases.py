"""The releases of any package on the default indexes, and what each of them requires."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from torchfix.catalog.indexes import Indexes
from torchfix.catalog.pages import Link
from torchfix.catalog.wheels import Contents, artifact_at, best_wheel, read_name
from torchfix.model.build import Artifact
from torchfix.model.errors import TryAgainError
from torchfix.model.machine import Machine, Python
from torchfix.model.plan import LockedPackage
from torchfix.model.specs import marker_values, valid_requirements

_TWO_YEARS = 2 * 365 * 24 * 3600
_EXTRA = re.compile(r"""\bextra *== *["']([\w.-]+)""")
_SOURCE_VERSION = re.compile(r"-(?=(\d.*)\.(?:tar\.gz|zip)$)")


@dataclass(frozen=True)
class Release:
    """One version of a package, with its files for every platform."""

    name: str
    version: Version
    files: tuple[Link, ...]

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def wheels(self) -> list[Link]:
        """Its wheels, for any platform and Python."""
        return [link for link in self.files if link.filename.endswith(".whl")]

    @property
    def source(self) -> Artifact | None:
        """Its source archive, if it has one."""
        archives = (link for link in self.files if not link.filename.endswith(".whl"))
        return next((Artifact(link.url, link.sha256, link.size, "sdist") for link in archives), None)

    @property
    def uploaded(self) -> float | None:
        """When its first file was published, if the index says."""
        return min((link.uploaded for link in self.files if link.uploaded), default=None)

    @property
    def python_floor(self) -> SpecifierSet:
        """The lower bounds of its Requires-Python. Like uv, torchfix goes by the wheels for the upper ones."""
        stated = next((link.requires_python for link in self.files if link.requires_python), "")
        try:
            return SpecifierSet(",".join(str(clause) for clause in SpecifierSet(stated) if ">" in clause.operator))
        except InvalidSpecifier:
            return SpecifierSet()

    def is_years_older_than(self, other: "Release") -> bool:
        """Say whether it is too old to stand in for another release."""
        return bool(self.uploaded and other.uploaded and other.uploaded - self.uploaded > _TWO_YEARS)

    def supports(self, python: Python) -> bool:
        """Say whether this Python is new enough for it."""
        return self.python_floor.contains(python.version, prereleases=True)

    def wheel_for(self, machine: Machine, python: Python) -> LockedPackage | None:
        """Return the wheel that an installer would take on this machine and Python."""
        links = {link.filename: link for link in self.wheels}
        best = best_wheel(links, machine, python.abi)
        if best is None or not self.supports(python):
            return None
        link = links[best]
        return LockedPackage(self.name, str(self.version), Artifact(link.url, link.sha256, link.size))

    def wheel_on(self, platform: str) -> Artifact | None:
        """Return one of its wheels for a platform, whatever the Python."""
        return next((artifact_at(link) for link in self.wheels if read_name(link.filename, platform)), None)

    def pythons_on(self, platform: str) -> frozenset[str]:
        """Return the Pythons that it has wheels for on a platform."""
        names = (read_name(link.filename, platform, link.requires_python) for link in self.wheels)
        return frozenset().union(*(name.pythons for name in names if name))


class Releases:
    """Lists releases and reads their requirements. No code of a package is run."""

    def __init__(self, indexes: Indexes) -> None:
        self._indexes = indexes
        self.of = cache(self._list)
        """Returns a package's releases that are not yanked or past --exclude-newer, newest first."""

    def find(self, name: str, version: str) -> Release | None:
        """Return one release of a package, if the indexes list it."""
        wanted = _public_version(version)
        return next((release for release in self.of(name) if release.version == wanted), None)

    def of_source(self, package: LockedPackage) -> Release | None:
        """Return the release of a package that is to be built from one of these indexes' source archives."""
        file = package.artifact
        if file is None or file.kind != "sdist" or self._indexes.is_from_elsewhere(package.name, file):
            return None
        return self.find(package.name, package.version)

    def allowed_by(self, name: str, specifier: SpecifierSet) -> list[Release]:
        """List the releases that a specifier allows, newest first. Pre-releases count only if it names one."""
        prereleases = bool(specifier.prereleases)
        return [release for release in self.of(name) if specifier.contains(release.version, prereleases=prereleases)]

    def requirements(
        self, package: LockedPackage, platform: str, python: Python, extras: Collection[str] = ()
    ) -> list[Requirement]:
        """Return what a wheel requires on a platform. The list is empty if the wheel cannot be read in parts."""
        environments = [marker_values(platform, python.version) | {"extra": extra} for extra in ("", *extras)]
        return [need for need in self._stated(package) if _applies(need, environments)]

    def required_names(self, package: LockedPackage, platform: str, python: Python) -> set[str]:
        """Return the packages that a wheel requires with no extra."""
        return {canonicalize_name(need.name) for need in self.requirements(package, platform, python)}

    def mentioned_names(self, package: LockedPackage) -> set[str]:
        """Return the packages that a wheel requires with any extra, on any platform."""
        return {canonicalize_name(need.name) for need in self._stated(package)}

    def extras(self, wheel: Artifact) -> set[str] | None:
        """Return the extras that a wheel's requirements name. None if it cannot be read in parts."""
        contents = self._contents(wheel)
        if contents.metadata is None:
            return None
        return set(map(canonicalize_name, _EXTRA.findall("\n".join(contents.metadata))))

    def _stated(self, package: LockedPackage) -> list[Requirement]:
        return valid_requirements(self._contents(package.artifact).requires)

    def _contents(self, file: Artifact | None) -> Contents:
        if file is None or file.kind != "wheel":
            return Contents()
        try:
            return self._indexes.reader.read(file)
        except TryAgainError:
            return Contents()

    def _list(self, name: str) -> list[Release]:
        files = defaultdict(list)
        for _, link in self._indexes.default_links(name):
            version = version_in(link.filename)
            if version and not link.yanked and self._is_before_cutoff(link):
                files[version].append(link)
        return [Release(name, version, tuple(files[version])) for version in sorted(files, reverse=True)]

    def _is_before_cutoff(self, link: Link) -> bool:
        cutoff = self._indexes.sources.exclude_newer
        return cutoff is None or (link.uploaded is not None and link.uploaded <= cutoff.timestamp())


def _applies(need: Requirement, environments: list[dict[str, str]]) -> bool:
    return need.marker is None or any(map(need.marker.evaluate, environments))


def version_in(filename: str) -> Version | None:
    """Return the version that the name of a wheel or a source archive has, less any local tag."""
    if filename.endswith(".whl") and "-" in filename:
        return _public_version(filename.split("-")[1])
    # Both the name and the version may have a dash, as in thop-0.0.31-2005241907.tar.gz.
    return next(filter(None, map(_public_version, _SOURCE_VERSION.findall(filename))), None)


@cache
def _public_version(text: str) -> Version | None:
    try:
        return Version(text.partition("+")[0])
    except InvalidVersion:
        return None
