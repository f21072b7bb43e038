"""An index on the loopback address that shows a resolver exactly the files of `Indexes.default_links`.

pip cannot tie a package to an index, and uv cannot mix the rules of several tools. Both keep the addresses that they
were given in their caches. Behind this index they need no rule, and see no token.
"""

import base64
import contextlib
import hashlib
import hmac
import json
import os
import secrets
import shutil
import socketserver
import time
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from packaging.utils import canonicalize_name
from packaging.version import Version

from torchfix.backends.downloads import Downloads
from torchfix.backends.pip.solving.releases import version_in
from torchfix.backends.pip.stubs import Stub
from torchfix.catalog.indexes import Indexes
from torchfix.catalog.pages import Link
from torchfix.catalog.wheels import artifact_at
from torchfix.model.errors import HostError, TorchfixError
from torchfix.model.events import Reporter
from torchfix.model.plan import LockedPackage
from torchfix.model.redaction import redact
from torchfix.system.process import Task
from torchfix.system.urls import local_path, without_login

HOST = "127.0.0.1"
_FAILED = 424
"""Neither installer asks again after this status."""
_PAGE_TYPE = "application/vnd.pypi.simple.v1+json"


class Gateway:
    """The pages, metadata and files of one run's indexes. Only a client that has this run's password is answered."""

    def __init__(self, indexes: Indexes) -> None:
        self.indexes = indexes
        self.login = f"torchfix:{secrets.token_hex(16)}"
        self.root = ""
        """Its address, while it is being served."""
        self.errors: list[Exception] = []
        self._listed = cache(self._links_of)
        self._hidden: Callable[[str], Collection[Version]] | None = None
        self._downloads = Downloads(indexes, Reporter())
        self._links: dict[tuple[str, str], Link] = {}

    @property
    def url(self) -> str:
        """The address of its simple index, with the password."""
        return f"{self.root}/simple"

    @cached_property
    def _is_needed(self) -> bool:
        has_token = any(without_login(redact(index.url)) != without_login(index.url) for index in self.indexes.in_use)
        return has_token or not self.indexes.is_plain_pool()

    @cached_property
    def _has_login(self) -> bool:
        urls = [self.indexes.settings.connection.proxy or "", *(index.url for index in self.indexes.in_use)]
        return any("@" in url and not local_path(url) for url in urls)

    @contextlib.contextmanager
    def serving(
        self, hidden: Callable[[str], Collection[Version]] | None = None, *, leaks_logins: bool = False
    ) -> Iterator["Gateway | None"]:
        """Serve until the block ends, unless an installer can safely be given the indexes' own addresses.

        `hidden` gives the releases of a package to leave off its page. `leaks_logins` is for a pip that may build: it
        puts its indexes and its proxy into the arguments of the pip that installs the build requirements.
        """
        self._hidden = hidden
        if not (self._is_needed or hidden or (leaks_logins and self._has_login)):
            yield None
            return
        self.errors.clear()
        with _listening(self.indexes.cache.root) as server:
            server.gateway = self
            self.root = f"http://{self.login}@{HOST}:{server.server_address[1]}"
            Task(partial(server.serve_forever, poll_interval=0.01))
            try:
                yield self
            except TorchfixError:
                if not self.errors:
                    raise
            finally:
                server.shutdown()
        if self.errors:
            raise self.errors[0]

    def real_package(self, package: LockedPackage) -> LockedPackage:
        """Put the file's own address into a package that a resolver found here."""
        file = package.artifact
        if file is None or not without_login(file.url).startswith(without_login(self.url)):
            return package
        link = self._links[file.url.rsplit("/", 2)[1], file.filename]
        return replace(package, artifact=replace(file, url=link.url))

    def page(self, project: str) -> bytes | None:
        """Return a package's page in the JSON form of the simple API, or None if it has no files."""
        links = self._listed(project)
        if not links:
            return None
        hidden = self._hidden(project) if self._hidden else ()
        files = [self._entry(link) for link in links if not (hidden and version_in(link.filename) in hidden)]
        return json.dumps({"meta": {"api-version": "1.0"}, "name": project, "files": files}).encode()

    def _links_of(self, project: str) -> list[Link]:
        links: dict[str, Link] = {}
        for _, link in self.indexes.default_links(project):
            links.setdefault(link.filename, link)
        if not links and "default" in self.indexes.skipped:
            self.indexes.failures.setdefault(project, self.indexes.skipped["default"])
        return list(links.values())

    def _entry(self, link: Link) -> dict[str, Any]:
        key = _key_of(link)
        self._links[key, link.filename] = link
        entry = {
            "filename": link.filename,
            "url": f"../../simple/-/{key}/{quote(link.filename, errors='replace')}",
            "hashes": {"sha256": link.sha256} if link.sha256 else {},
            "size": link.size,
            "requires-python": link.requires_python,
            "yanked": link.yanked,
            "core-metadata": link.filename.endswith(".whl"),
        }
        if link.uploaded is not None:
            entry["upload-time"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(link.uploaded))
        return {field: value for field, value in entry.items() if value is not None}

    def metadata(self, key: str, filename: str) -> bytes | None:
        """Return the part of a wheel's metadata that a resolver reads."""
        wheel = artifact_at(self._links[key, filename])
        lines = self.indexes.reader.read(wheel).metadata
        if lines is None:
            lines = self.indexes.reader.read(self._downloads.fetch([wheel])[0]).metadata
        if lines is None:
            return None
        name, version = wheel.filename.split("-")[:2]
        return Stub(name, version, lines).text.encode()

    def file(self, key: str, filename: str) -> Path | None:
        """Return a local copy of a listed file."""
        return local_path(self._downloads.fetch([artifact_at(self._links[key, filename])])[0].url)


def _key_of(link: Link) -> str:
    """uv takes a file from its cache by the address, so that changes when the file does."""
    if link.sha256:
        return link.sha256[:24]
    path = local_path(link.url)
    changed = path.stat().st_mtime_ns if path and path.exists() else ""
    return hashlib.sha256(f"{redact(link.url)} {changed}".encode(errors="replace")).hexdigest()[:24]


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = os.name == "posix"
    daemon_threads = True
    request_queue_size = 128
    gateway: Gateway

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Print nothing. An installer may hang up at any time."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def log_message(self, format: str, *args: Any) -> None:
        """Print nothing."""

    def do_GET(self) -> None:
        """Answer a request. An error is kept for the caller, because pip would go on without the page."""
        expected = b"Basic " + base64.b64encode(self.server.gateway.login.encode())
        if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), expected):
            self._send_head(401, 0, {"WWW-Authenticate": 'Basic realm="torchfix"'})
            return
        try:
            content = self._content(unquote(self.path).strip("/").split("/"))
        except Exception as error:
            self.server.gateway.errors.append(error)
            self._send_head(_FAILED, 0, {})
            return
        self._send(content)

    do_HEAD = do_GET

    def _content(self, parts: list[str]) -> bytes | Path | None:
        match parts:
            case ["simple", project]:
                return self.server.gateway.page(canonicalize_name(project))
            case ["simple", "-", key, filename] if filename.endswith(".metadata"):
                return self.server.gateway.metadata(key, filename.removesuffix(".metadata"))
            case ["simple", "-", key, filename]:
                return self.server.gateway.file(key, filename)
        return None

    def _send(self, content: bytes | Path | None) -> None:
        if content is None:
            self._send_head(404, 0, {})
        elif isinstance(content, bytes):
            self._send_head(200, len(content), {"Content-Type": _PAGE_TYPE, "Cache-Control": "no-store"})
            if self.command == "GET":
                self.wfile.write(content)
        else:
            self._send_head(200, content.stat().st_size, {"Cache-Control": "max-age=31536000, immutable"})
            if self.command == "GET":
                with content.open("rb") as file:
                    shutil.copyfileobj(file, self.wfile)

    def _send_head(self, status: int, length: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(length), **headers}.items():
            self.send_header(name, value)
        self.end_headers()


def _listening(cache_folder: Path) -> _Server:
    """uv keeps what it has built by the index's address, so the same port is used again where it is free."""
    with contextlib.suppress(OSError):
        return _Server((HOST, 20_000 + zlib.crc32(os.fsencode(cache_folder)) % 10_000), _Handler)
    try:
        return _Server((HOST, 0), _Handler)
    except OSError as error:
        message = f"These indexes are combined through a port on {HOST}, and none can be opened: {error.strerror}"
        raise HostError("network", message, "Bring the loopback interface up, or use a single index.") from error
