"""Direct requirements: those that name a folder, an archive or a repository instead of a version on an index."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from packaging.utils import canonicalize_name

from torchfix.model.build import Artifact
from torchfix.model.environment import Dist, Environment
from torchfix.model.redaction import redact
from torchfix.model.request import Request
from torchfix.model.specs import holds, parse_conda_spec
from torchfix.system.urls import local_path, without_login

_LINE = re.compile(
    r"(?P<editable>-e\s+)?"
    r"(?:(?P<name>[\w.-]+)\s*(?P<extras>\[[^\]]*\])?\s*@\s*)?"
    r"(?P<url>[\w+]+:/.*?)(?P<trailing_extras>\[[\w, .-]*\])?"
    r"(?:(?:\s+;|;\s)\s*(?P<marker>.+))?"
)
_REPOSITORY = re.compile(r"(?P<address>\w+\+\w+://[^/]*/[^@]*)(?:@(?P<revision>.+))?")


@dataclass(frozen=True)
class DirectLine:
    """A line such as `name[extra] @ URL ; marker` or `-e URL[extra]`."""

    url: str
    name: str | None = None
    extras: str = ""
    """With their brackets."""
    marker: str | None = None
    editable: bool = False

    @classmethod
    def parse(cls, line: str) -> "DirectLine | None":
        """Read a line of a requirements file. Return None if it is an ordinary requirement."""
        parts = _LINE.fullmatch(line.strip())
        if parts is None:
            return None
        extras = parts["extras"] or parts["trailing_extras"] or ""
        name = parts["name"] and canonicalize_name(parts["name"])
        return cls(parts["url"], name, extras, parts["marker"], bool(parts["editable"]))

    def __str__(self) -> str:
        """Write the line without its marker, which pip does not accept on every kind of line."""
        if self.editable:
            return f"-e {self.url}{self.extras}"
        if self.name:
            return f"{self.name}{self.extras} @ {self.url}"
        return self.url + self.extras

    def at(self, address: str) -> "DirectLine":
        """Return the same line with another address."""
        return replace(self, url=address + self.url.removeprefix(self.address))

    def with_extras(self, extras: Collection[str]) -> "DirectLine":
        """Return the same line with these extras."""
        return replace(self, extras=f"[{','.join(sorted(extras))}]" if extras else "")

    def applies(self, platform: str, python: str) -> bool:
        """Return whether its marker holds for this platform and Python version."""
        return holds(self.marker, platform, python)

    def option(self, key: str) -> str | None:
        """Return a value from the URL's fragment, such as `egg`, `sha256` or `subdirectory`."""
        for pair in self.url.partition("#")[2].split("&"):
            if pair.startswith(f"{key}="):
                return pair.removeprefix(f"{key}=")
        return None

    @property
    def _repository(self) -> re.Match[str] | None:
        return _REPOSITORY.fullmatch(self.url.partition("#")[0])

    @property
    def is_repository(self) -> bool:
        """Whether it names a version control repository."""
        return self._repository is not None

    @property
    def is_remote_repository(self) -> bool:
        """Whether it names a repository that is reached over the network."""
        return self.is_repository and not re.match(r"\w+\+file:", self.url)

    @property
    def address(self) -> str:
        """The URL without its revision and fragment."""
        if repository := self._repository:
            return repository["address"]
        return self.url.partition("#")[0]

    @property
    def revision(self) -> str | None:
        """The branch, tag or commit that it asks for."""
        if repository := self._repository:
            return repository["revision"]
        return None

    @property
    def folder(self) -> Path | None:
        """The project's folder, if it names one on this machine."""
        path = local_path(self.address)
        if path and path.is_dir():
            return path / (self.option("subdirectory") or "")
        return None

    @property
    def location(self) -> str:
        """A key that is equal for all lines and artifacts that name the same project, at any revision."""
        return location_of(self.address, self.option("subdirectory"))

    def is_source_of(self, artifact: Artifact | None) -> bool:
        """Return whether the artifact comes from the place that this line names."""
        return artifact is not None and location_of(artifact.url, artifact.subdirectory) == self.location


def location_of(url: str, subdirectory: str | None) -> str:
    """Return a key that is equal for all addresses of one project."""
    if path := local_path(url):
        return str((path / (subdirectory or "")).resolve())
    place = unquote(without_login(redact(url))).rstrip("/").removesuffix(".git")
    return f"{place}#{subdirectory or ''}"


def direct_lines(lines: Iterable[str]) -> list[DirectLine]:
    """Return the direct requirements among these lines."""
    return list(filter(None, map(DirectLine.parse, lines)))


def installed_from(line: DirectLine, base: Environment) -> Dist | None:
    """Return the distribution that was installed from the place that the line names."""
    for dist in base.dists:
        if not dist.conda_owner and line.name in (None, dist.name) and line.is_source_of(dist.origin):
            return dist
    return None


def asks_for_installed(line: DirectLine, origin: Artifact, base: Environment) -> bool:
    """Return whether a line asks for exactly what was installed from its place, as far as is known without fetching."""
    if line.is_repository:
        return _is_commit_of(line, origin) or _was_last_requested(line, base)
    hashes = {line.option("sha256"), origin.sha256} - {None}
    return line.editable == origin.editable and len(hashes) < 2


def _is_commit_of(line: DirectLine, origin: Artifact) -> bool:
    revision = line.revision or ""
    return len(revision) >= 7 and (origin.commit or "").startswith(revision)


def _was_last_requested(line: DirectLine, base: Environment) -> bool:
    """A branch stays at its installed commit while the request is the same, so that a repair upgrades nothing."""
    if base.record is None:
        return False
    recorded = direct_lines((*base.record.request.specs, *base.record.request.direct))
    revisions = {earlier.revision for earlier in recorded if earlier.location == line.location}
    return revisions == {line.revision}


def requested_packages(request: Request, dists: Sequence[Dist]) -> tuple[str, ...]:
    """List the requirements of a request, and the names of the packages that it gives as paths or conda specs."""
    lines = direct_lines((*request.specs, *request.direct))
    installed = [dist for dist in dists if any(line.is_source_of(dist.origin) for line in lines)]
    conda = [parse_conda_spec(spec) for spec in request.conda_specs]
    return (*request.specs, *(package.name for package in (*installed, *conda) if package))
