"""The backends of one run, and the package sources that they share."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from torchfix.backends.bytecode import was_installed_before
from torchfix.backends.conda import store
from torchfix.backends.conda.backend import CondaBackend
from torchfix.backends.conda.channels import own_channels
from torchfix.backends.conda.engine import Engine
from torchfix.backends.conda.runtimes import Runtimes
from torchfix.backends.pip.backend import PipBackend
from torchfix.backends.protocol import Backend
from torchfix.catalog.indexes import Indexes
from torchfix.catalog.wheels import is_stored
from torchfix.context import Context
from torchfix.inputs.pip_config import read_pip_settings
from torchfix.inputs.request_builder import RequestBuilder
from torchfix.lockfiles.locks import origins_in
from torchfix.model.declared import Declared
from torchfix.model.environment import Origin
from torchfix.model.errors import UnreachableError
from torchfix.model.machine import Python
from torchfix.model.plan import LockedPackage, Plan
from torchfix.model.request import Request, Sources, name_of
from torchfix.model.settings import Index, PipSettings
from torchfix.model.specs import conda_name_of, parsed, pinned_variant
from torchfix.system.cache import Cache
from torchfix.system.urls import local_path


@dataclass(frozen=True)
class Backends:
    """Each backend is started on first use. `close` stops them."""

    context: Context
    platform: str
    sources: Sources
    cache: Cache
    files: RequestBuilder | None = None
    """The user's dependency files, which may name more indexes."""
    bundled_channel: Path | None = None
    """A local conda channel that came with a lock."""
    request: Request | None = None
    """What this run asks for, apart from what the environment remembers."""
    prefix: Path | None = None
    """The environment that is to be changed, replaced or locked for. Its packages keep their origins."""
    locked: tuple[Origin, ...] = ()
    """Where the packages of a project's earlier locks came from."""
    _started: list[CondaBackend] = field(default_factory=list, init=False)

    def for_route(self, route: str) -> Backend:
        """Return the backend that locks and builds plans of this route."""
        backend: Backend = getattr(self, route)
        return backend

    @cached_property
    def pip_settings(self) -> PipSettings:
        """The user's settings for pip and uv, with what their dependency files add."""
        files = self.files.general if self.files else None
        settings = read_pip_settings(
            self.sources.index_url, offline=self.sources.offline, files=files, prefix=self.prefix
        )
        return replace(settings, indexes=(*settings.indexes, *self._for_tagged_pins()))

    def _for_tagged_pins(self) -> Iterator[Index]:
        """PyTorch's index also has other projects' builds, such as `xformers==0.0.22+cu118`."""
        recipes = self.context.recipes
        for spec in self.request.specs if self.request else ():
            variant = pinned_variant(parsed(spec))
            if variant and name_of(spec) not in recipes.family:
                yield Index(f"{recipes.lists['torch_index'][-1]}/{variant}", "everywhere", packages=(name_of(spec),))

    @cached_property
    def indexes(self) -> Indexes:
        """The indexes that wheels come from."""
        indexes = Indexes(self.context.recipes, self.sources, self.pip_settings, self.cache)
        files = self.files.general if self.files else Declared()
        indexes.add_origins(filter(self._has_allowed_hash, self.installed_origins))
        indexes.add_origins([each for each in self.locked if not indexes.has_own_source(each.name)])
        named = [line.text for line in files.indexes]
        if self.sources.index_url and self.pip_settings.index_url:
            named.append(self.pip_settings.index_url)
        if named and indexes.origins:
            indexes.release_origins(self.request.names if self.request else (), named)
        indexes.add_origins(files.origins)
        return indexes

    @cached_property
    def installed_origins(self) -> tuple[Origin, ...]:
        """Where the environment's wheels came from."""
        return origins_in(self.prefix) if self.prefix else ()

    def _has_allowed_hash(self, origin: Origin) -> bool:
        """A requirement with --hash names its file, wherever that is."""
        lines = self.request.hashes if self.request else ()
        allowed = [line.split()[1:] for line in lines if line.split()[0] == origin.name]
        return not allowed or (origin.file is not None and origin.file.sha256 in allowed[0])

    @cached_property
    def pip(self) -> PipBackend:
        """The backend for virtual environments."""
        return PipBackend(self.indexes, self.context.reporter, lambda: self.runtimes)

    @cached_property
    def conda(self) -> CondaBackend:
        """The backend for conda environments."""
        backend = CondaBackend(Engine(self.runtimes, self.platform, self._conda_homes()), self.pip, self.platform)
        self._started.append(backend)
        return backend

    def _conda_homes(self) -> dict[str, str]:
        """A package may move to another channel when it is requested together with channels that lack its own."""
        homes = own_channels(self.prefix, self.context.recipes) if self.prefix else {}
        if not (self.request and self.sources.channels):
            return homes
        requested = {*self.request.names, *map(conda_name_of, self.request.conda_specs)}
        named = {channel.rstrip("/").rpartition("/")[2] for channel in self.sources.channels}
        return {name: url for name, url in homes.items() if name not in requested or url.rpartition("/")[2] in named}

    @cached_property
    def runtimes(self) -> Runtimes:
        """The small conda prefixes that torchfix makes for itself."""
        context = self.context
        return Runtimes(
            context.recipes, self.sources, context.conda_settings, context.reporter, self.cache, self.bundled_channel
        )

    @property
    def skipped_channels(self) -> dict[str, UnreachableError]:
        """The default channels that could not be reached so far."""
        return {name: error for backend in self._started for name, error in backend.engine.skipped.items()}

    def with_cached_size(self, plan: Plan) -> Plan:
        """Return a plan that says how much of it needs no download."""
        packages = [*plan.incoming, *(package for tool in plan.tools for package in tool.packages)]
        at_hand = [package for package in packages if self.has_copy(package, plan.candidate.python)]
        return replace(plan, cached_size=sum(package.size for package in at_hand))

    def has_copy(self, package: LockedPackage, python: Python) -> bool:
        """Say whether a package's file is on this machine, in the cache or at its own address."""
        artifact = package.artifact
        if artifact is None or local_path(artifact.url):
            return True
        if package.is_conda:
            return store.is_cached(artifact, self.cache)
        return was_installed_before(package, python, self.cache) or is_stored(artifact, self.cache)

    def close(self) -> None:
        """Stop the worker processes."""
        for backend in self._started:
            backend.engine.close()
