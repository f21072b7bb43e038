"""Decides when a source package is used, so that a plan is the same with and without consent to run build code.

A package that is published as source is used as source. An older wheel takes its place only where the package
does publish wheels, and this one release has none for the target. What a source archive states is read from it,
and given to the resolver as a stub, so that no package has to be run for a plan.
"""

import re
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from importlib.metadata import PathDistribution
from io import BytesIO
from pathlib import Path

from packaging.utils import canonicalize_name

from torchfix.backends.downloads import Downloads
from torchfix.backends.failures import NeedsConsentError
from torchfix.backends.pip.direct import direct_lines
from torchfix.backends.pip.installer import Problem
from torchfix.backends.pip.installers import Installers
from torchfix.backends.pip.solving.releases import Release, Releases
from torchfix.backends.pip.stubs import Stub
from torchfix.model.errors import ConflictError
from torchfix.model.plan import LockedPackage
from torchfix.model.specs import valid_requirements
from torchfix.system.delete import temporary_folder
from torchfix.system.urls import local_path

_METADATA_FILE = re.compile(r"[^/]+/(PKG-INFO|setup\.py|([^/]+/)?[^/]+\.egg-info/(requires|SOURCES)\.txt)")
_LARGEST_FILE = 2_000_000


@dataclass(frozen=True)
class _Step:
    """How the next run of the resolver treats source packages."""

    builds: bool
    wheels_only: Mapping[str, str] = field(default_factory=dict)
    """For each package, the constraint that keeps it to wheels. It is empty if that was tried and did not work."""

    def with_limits(self, limits: Mapping[str, str]) -> "_Step":
        return replace(self, wheels_only={**self.wheels_only, **limits})

    def blamed_in(self, error: ConflictError) -> list[str]:
        """List the packages whose source may end a conflict. It would not end one with torch."""
        if "torch" in error.packages:
            return []
        return [name for name in error.packages if self.wheels_only.get(name)]


class SourcePolicy:
    """Runs the resolver, and lets it run build code only when nothing else gives a package's requirements."""

    def __init__(self, installers: Installers, releases: Releases, downloads: Downloads) -> None:
        self._installers = installers
        self._releases = releases
        self._downloads = downloads
        self._read: dict[str, dict[Stub, LockedPackage]] = defaultdict(dict)
        """For each Python, the source releases that a stub stands for. Those with no wheel at all are under ""."""

    def resolve(self, problem: Problem) -> list[LockedPackage]:
        """Return every package that the problem needs. Raises NeedsConsentError if a folder must be run."""
        # A project's folder may have changed since uv last ran it.
        has_projects = any(line.folder for line in direct_lines(problem.requirements))
        step = _Step(builds=problem.may_build and has_projects)
        while True:
            outcome = self._try(problem, step)
            if not isinstance(outcome, _Step):
                return outcome
            step = outcome

    def _try(self, problem: Problem, step: _Step) -> list[LockedPackage] | _Step:
        try:
            packages = self._resolve(problem, step)
        except NeedsConsentError as error:
            return self._past_refusal(error, problem, step)
        except ConflictError as error:
            if blamed := step.blamed_in(error):
                return step.with_limits(dict.fromkeys(blamed, ""))
            error.is_complete = self._downloads.indexes.sources.installer != "pip" and bool(error.packages)
            raise
        if more := self._wheels_instead(self._from_source(packages), problem, step):
            return step.with_limits(more)
        if problem.may_build and not problem.is_survey and any(package.is_unread for package in packages):
            return replace(step, builds=True)
        return packages

    def _resolve(self, problem: Problem, step: _Step) -> list[LockedPackage]:
        known = self._known(problem)
        stubs = {stub: package for stub, package in known.items() if not (step.builds and package.is_unread)}
        constraints = (*problem.constraints, *filter(None, step.wheels_only.values()))
        stated = replace(problem, constraints=constraints, offered=(*problem.offered, *stubs), may_build=step.builds)
        sources = {(stub.name, stub.version): package for stub, package in stubs.items()}
        return [sources.get((package.name, package.version), package) for package in self._installers.resolve(stated)]

    def _known(self, problem: Problem) -> dict[Stub, LockedPackage]:
        known = dict(self._read[problem.python.abi])
        for stub, package in self._read[""].items():
            release = self._releases.find(stub.name, stub.version)
            if release and release.supports(problem.python):
                known[stub] = package
        return known

    def _past_refusal(self, error: NeedsConsentError, problem: Problem, step: _Step) -> _Step:
        """Take a wheel in the place of a source package, or else give the resolver what can be read from its files."""
        refused = self._refused(error)
        if more := self._wheels_instead(refused, problem, step):
            return step.with_limits(more)
        known = self._known(problem)
        for release in refused:
            if release.source and not any(
                (stub.name, stub.version) == (release.name, str(release.version)) for stub in known
            ):
                [file] = self._downloads.fetch([release.source])
                requires = stated_requirements(local_path(file.url) or Path())
                stub = Stub(
                    release.name, str(release.version), tuple(f"Requires-Dist: {line}" for line in requires or ())
                )
                source = replace(file, url=release.source.url)
                package = LockedPackage(stub.name, stub.version, source, is_unread=requires is None)
                self._read[problem.python.abi if release.wheels else ""][stub] = package
                return step
        if step.builds or not problem.may_build:
            raise error
        return replace(step, builds=True)

    def _refused(self, error: NeedsConsentError) -> list[Release]:
        if error.requirement is None:
            return []
        return self._releases.allowed_by(canonicalize_name(error.requirement.name), error.requirement.specifier)[:1]

    def _from_source(self, packages: Iterable[LockedPackage]) -> list[Release]:
        return list(filter(None, map(self._releases.of_source, packages)))

    def _wheels_instead(self, sources: Iterable[Release], problem: Problem, step: _Step) -> dict[str, str]:
        """Return a constraint for each of these source releases that a wheel should replace."""
        limits = {}
        for source in sources:
            if source.name not in step.wheels_only and (wheels := self._stand_ins(source, problem)):
                limits[source.name] = self._only(wheels)
        return limits

    def _stand_ins(self, source: Release, problem: Problem) -> list[Release]:
        stable = [release for release in self._releases.of(source.name) if not release.version.is_prerelease]
        wheels = [release for release in stable if release.wheel_for(problem.machine, problem.python)]
        if source.wheels:
            return [release for release in wheels if not release.is_years_older_than(source)]
        # The resolver came this far back because the newer releases are for another torch. So is this one.
        newer = [release for release in wheels if release.version > source.version]
        if newer and self._requires_torch(newer[0], problem):
            return newer
        return []

    def _only(self, wheels: list[Release]) -> str:
        """Return the constraint that allows these releases of a package, and no other."""
        oldest = wheels[-1]
        kept = {release.version for release in wheels}
        later = [release.version for release in self._releases.of(oldest.name) if release.version > oldest.version]
        clauses = [f">={oldest.version}", *(f"!={version}" for version in later if version not in kept)]
        return oldest.name + ",".join(clauses)

    def _requires_torch(self, release: Release, problem: Problem) -> bool:
        wheel = release.wheel_for(problem.machine, problem.python)
        needs = self._releases.requirements(wheel, problem.machine.platform, problem.python) if wheel else []
        return any(need.name == "torch" for need in needs)


def stated_requirements(archive: Path) -> list[str] | None:
    """Return the requirements that a source archive's own files state. None if only its build code knows them."""
    files = _metadata_files(archive)
    with temporary_folder() as folder:
        for name in ("PKG-INFO", "requires.txt"):
            (folder / name).write_bytes(files.get(name, b""))
        requires = PathDistribution(folder).requires or []
    # setuptools lists a package's files whenever it lists its requirements. distutils knew no requirements.
    script = files.get("setup.py", b"")
    is_stated = "SOURCES.txt" in files or (b"distutils" in script and b"require" not in script)
    if requires or is_stated:
        return list(map(str, valid_requirements(requires)))
    return None


def _metadata_files(archive: Path) -> dict[str, bytes]:
    try:
        if zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as zipped:
                names = filter(_METADATA_FILE.fullmatch, zipped.namelist())
                return {name.rpartition("/")[2]: zipped.open(name).read(_LARGEST_FILE) for name in names}
        with tarfile.open(archive) as tar:
            members = [member for member in tar if member.isfile() and _METADATA_FILE.fullmatch(member.name)]
            return {
                each.name.rpartition("/")[2]: (tar.extractfile(each) or BytesIO()).read(_LARGEST_FILE)
                for each in members
            }
    except (OSError, tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError):
        return {}
