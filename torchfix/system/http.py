"""HTTP as pip would do it for this user. A login goes only to the server that it was given for."""

import hashlib
import os
import posixpath
import ssl
import warnings
from collections.abc import Callable, Iterable, Mapping
from http.client import BadStatusLine, UnknownProtocol, responses
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

import requests
import truststore
import urllib3
from requests.adapters import HTTPAdapter

from torchfix import __version__
from torchfix.model.errors import HashMismatchError, UnreachableError
from torchfix.model.redaction import redact
from torchfix.model.settings import Connection
from torchfix.system.delete import delete_scratch
from torchfix.system.files import rename
from torchfix.system.urls import host_and_port, require_variables, split_url

CONNECTIONS = 12
_CONNECT_TIMEOUT = 10
_QUICK_TIMEOUT = 4
_Login = tuple[bytes, bytes]


class _SystemTrust(HTTPAdapter):
    """Trusts the operating system's certificates as well, as pip does."""

    def init_poolmanager(self, *args: Any, **options: Any) -> None:
        """Create the connection pool with the system's trust store."""
        context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        super().init_poolmanager(*args, **options, ssl_context=context)  # type: ignore[no-untyped-call,unused-ignore]


class _Session(requests.Session):
    """Looks a host's proxy up once. requests would read every environment variable twice for each request."""

    def __init__(self) -> None:
        super().__init__()
        self._settings: dict[tuple[str, str], Any] = {}

    def merge_environment_settings(self, url: Any, *arguments: Any, **options: Any) -> Any:
        """Return the settings for a request. All requests of one session are given the same options."""
        server = split_url(url)[:2]
        if server not in self._settings:
            self._settings[server] = super().merge_environment_settings(url, *arguments, **options)
        return self._settings[server]


class Http:
    """An HTTP client that follows the user's proxy, certificate and login settings."""

    def __init__(self, connection: Connection, urls: Iterable[str] = (), *, offline: bool = False) -> None:
        self.connection = connection
        self.offline = offline
        self._logins: dict[tuple[str, str], dict[str, str]] = {}
        """For each scheme and host, the addresses that have a login, by their paths."""
        self._sessions: dict[tuple[bool, bool], requests.Session] = {}
        for url in urls:
            self.learn_login(url)

    def learn_login(self, url: str) -> None:
        """Use the login in this URL, if it has one, for later requests to its server."""
        if "@" not in url:
            return
        parts = split_url(url)
        if parts.username:
            self._logins.setdefault((parts.scheme, host_and_port(parts)), {}).setdefault(parts.path, url)

    def _address_with_login(self, url: str) -> str:
        """One server may have several indexes with a token each, so the one with the nearest path is taken."""
        parts = split_url(url)
        known = self._logins.get((parts.scheme, host_and_port(parts)))
        if parts.username or not known:
            return url
        return known[max(list(known), key=lambda path: len(posixpath.commonpath([f"/{path}", f"/{parts.path}"])))]

    def _login(self, url: str) -> _Login | None:
        parts = split_url(self._address_with_login(url))
        if not parts.username or "${" in parts.netloc:
            return None
        return _login_bytes(parts.username), _login_bytes(parts.password or "")

    def is_private(self, url: str) -> bool:
        """Say whether fetching the URL needs a secret, which must not be passed to a child."""
        return "${" in url or redact(url) != url or self._address_with_login(url) != url

    def _session(self, *, quick: bool, trusted: bool) -> requests.Session:
        if (quick, trusted) not in self._sessions:
            self._sessions[quick, trusted] = self._new_session(quick=quick, trusted=trusted)
        return self._sessions[quick, trusted]

    def _new_session(self, *, quick: bool, trusted: bool) -> requests.Session:
        retry = urllib3.Retry(
            total=0 if quick else self.connection.retries,
            backoff_factor=0.2,
            status_forcelist=(429, 500, 502, 503, 504),
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        https_adapter: type[HTTPAdapter] = _SystemTrust
        if trusted or self.connection.cert:
            https_adapter = HTTPAdapter
        session = _Session()
        session.mount("https://", https_adapter(max_retries=retry, pool_maxsize=CONNECTIONS))
        session.mount("http://", HTTPAdapter(max_retries=retry, pool_maxsize=CONNECTIONS))
        session.headers["User-Agent"] = f"torchfix/{__version__}"
        return session

    def _is_trusted(self, url: str) -> bool:
        """Say whether the user turned certificate checks off for this host."""
        parts = split_url(url)
        return not {parts.hostname, host_and_port(parts), "*"}.isdisjoint(self.connection.trusted_hosts)

    def _options(self, *, quick: bool, trusted: bool) -> dict[str, Any]:
        settings = self.connection
        options: dict[str, Any] = {
            "timeout": (_CONNECT_TIMEOUT, settings.timeout),
            "verify": settings.cert or True,
            "cert": settings.client_cert,
        }
        if quick:
            options["timeout"] = _QUICK_TIMEOUT
        if trusted:
            options["verify"] = False
        if settings.proxy:
            options["proxies"] = {"http": settings.proxy, "https": settings.proxy}
        return options

    def request(
        self, url: str, headers: Mapping[str, str] | None = None, *, method: str = "GET", quick: bool = False
    ) -> requests.Response:
        """Send a request, but do not read the body yet. With `quick`, a silent host is not retried."""
        if self.offline:
            raise UnreachableError(url, "it is not in the cache, and --offline is set")
        require_variables(url)
        self.learn_login(url)
        trusted = self._is_trusted(url)
        if trusted:
            warnings.simplefilter("ignore", urllib3.exceptions.InsecureRequestWarning)
        session = self._session(quick=quick, trusted=trusted)
        options: dict[str, Any] = {"auth": self._login(url), **self._options(quick=quick, trusted=trusted)}
        try:
            response = session.request(method, url, headers=headers, stream=True, **options)
        except (ValueError, urllib3.exceptions.HTTPError):
            # The original error may quote a part of a password.
            raise UnreachableError(url, "its address, the proxy's or the one it redirects to is not valid") from None
        except OSError as error:
            raise UnreachableError(url, _cause(error)) from error
        # A server's own words may repeat the path, with a token in it.
        response.reason = responses.get(response.status_code, "(an unknown status)")
        if response.status_code in (401, 403, 404):
            require_variables(self._address_with_login(url))
        if response.status_code in (401, 407, 408, 429) or response.status_code >= 500:
            response.close()
            raise self.refusal(url, response)
        return response

    @staticmethod
    def refusal(url: str, response: requests.Response) -> UnreachableError:
        """Make the error for an answer with a bad HTTP status."""
        return UnreachableError(url, f"it answered {response.status_code} {response.reason}")

    def body(self, response: requests.Response) -> bytes:
        """Read the whole body of an answer."""
        try:
            return response.content
        except OSError as error:
            raise UnreachableError(response.url, _cause(error)) from error

    def download(self, url: str, target: Path, sha256: str | None, advance: Callable[[int], None]) -> str:
        """Download a file and return its hash. `target` appears only when it is complete and correct."""
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".torchfix-{os.urandom(6).hex()}.part")
        digest = hashlib.sha256()
        try:
            with self.request(url, {"Accept-Encoding": "identity"}) as response, partial.open("wb") as file:
                if not response.ok:
                    raise self.refusal(url, response)
                for chunk in response.iter_content(1 << 20):
                    file.write(chunk)
                    digest.update(chunk)
                    advance(len(chunk))
            if sha256 and digest.hexdigest() != sha256:
                raise HashMismatchError(target.name)
            rename(partial, target, over=True)
        except requests.RequestException as error:
            raise UnreachableError(url, _cause(error)) from error
        finally:
            delete_scratch(partial)
        return digest.hexdigest()


def _login_bytes(quoted: str) -> bytes:
    """Given text, requests would encode it as Latin-1, and fail on any other letter."""
    return unquote_to_bytes(quoted.encode(errors="surrogateescape"))


def _cause(error: BaseException) -> str:
    """Return the innermost reason, without the layers of requests and urllib3 around it."""
    while (inner := error.__cause__ or error.__context__) is not None:
        error = inner
        if {BadStatusLine, UnknownProtocol} & set(map(type, (error, *error.args))):
            return "its answer is not HTTP"  # The error quotes that answer, which may repeat the path.
    return redact(getattr(error, "strerror", None) or str(error) or type(error).__name__)
