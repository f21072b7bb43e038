"""Which index each package comes from, and the files that it lists there.

`Indexes.default_links` is the one rule. The planner reads it, and a resolver is shown nothing else.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING
from urllib.parse import unquote

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchfix.catalog.pages import FileHosts, Link, Pages, below, connect, default_index, host_of
from torchfix.catalog.recipes import variant_tags
from torchfix.catalog.wheels import WheelReader, release_in
from torchfix.model.build import Artifact
from torchfix.model.environment import Origin
from torchfix.model.errors import BadInputError, TorchfixError, UnreachableError
from torchfix.model.recipes import Recipes
from torchfix.model.redaction import redact
from torchfix.model.request import Sources
from torchfix.model.settings import ALL_PACKAGES, Format, Index, PipSettings
from torchfix.model.variant import Variant
from torchfix.system.cache import Cache
from torchfix.system.files import sha256_of
from torchfix.system.process import map_concurrently
from torchfix.system.urls import expand_variables, local_path, require_variables, without_login

if TYPE_CHECKING:
    from torchfix.system.http import Http

Listing = list[tuple[Index, Link]]


class Indexes:
    """The package indexes of one run, with the HTTP client and the cache that they share."""

    def __init__(self, recipes: Recipes, sources: Sources, settings: PipSettings, cache: Cache) -> None:
        self.cache = cache
        self.recipes = recipes
        self.sources = replace(sources, exclude_newer=sources.exclude_newer or settings.cutoffs.get(ALL_PACKAGES))
        self.settings = settings
        self.http: Callable[[], Http] = functools.cache(self._connect)
        self.pages = Pages(self.http, cache, offline=sources.offline)
        self.reader = WheelReader(self.http, cache, offline=sources.offline)
        self.hosts = FileHosts(self.http, offline=sources.offline)
        self.skipped: dict[str, UnreachableError] = {}
        """The optional sources that could not be reached, by name: 'default', 'torch-index' and 'amd-index'."""
        self.skipped_pages: dict[str, UnreachableError] = {}
        """The hosts of prebuilt extensions that could not be reached."""
        self.failures: dict[str, TorchfixError] = {}
        """For a package, why an index that may have it could not be asked."""
        self.origins: dict[str, list[Origin]] = {}
        """Where packages came from, with the files that they may have. They are taken from nowhere else."""
        self._listed_by: dict[str, Index] = {}
        self._unreachable_hosts: dict[str, TorchfixError] = {}

    def _connect(self) -> "Http":
        urls = (*self.settings.urls, self.torch_root or "")
        return connect(self.settings.connection, urls, offline=self.sources.offline)

    @cached_property
    def torch_root(self) -> str | None:
        """Return the address of PyTorch's index, or None if it must not be used."""
        named = self.sources.torch_index
        if named == "none" or (named is None and self.settings.no_index):
            return None
        return expand_variables(named or self.recipes.lists["torch_index"][0])

    @cached_property
    def configured(self) -> list[Index]:
        """The indexes that the settings name. Of PyTorch's own, `torch_root` takes the place."""
        settings = self.settings
        indexes = [Index(url, is_flat=True) for url in settings.find_links]
        if not any(index.kind == "main" for index in settings.indexes):
            indexes.append(Index(settings.index_url or default_index(), "main"))
        indexes += map(Index, settings.extra_index_urls)
        indexes += map(self._at_torch_root, settings.indexes)
        return indexes

    def _at_torch_root(self, index: Index) -> Index:
        official = self.recipes.lists["torch_index"][-1]
        if not index.url.startswith(official):
            return index
        url = self.torch_root and self.torch_root.rstrip("/") + index.url.removeprefix(official)
        return replace(index, url=url or "", may_deny=True)

    @cached_property
    def in_use(self) -> list[Index]:
        """The configured indexes that may be asked."""
        indexes = [index for index in self.configured if index.url and (index.packages or index.kind != "explicit")]
        if self.settings.no_index:
            indexes = [index for index in indexes if index.is_flat]
        for index in indexes:
            require_variables(index.url)
        return indexes

    def default_links(self, project: str) -> list[tuple[str, Link]]:
        """List the files that a package may come from, each with its index. Local files come first."""
        found = self._from_origin(project)
        if not self._is_bound(project):
            found += self._by_settings(project)
        if project in self.recipes.family:
            found = self._without_namesakes(project, found)
        pairs = dict.fromkeys((index.url, link) for index, link in found if self._has_allowed_format(link))
        return sorted(pairs, key=lambda pair: not pair[1].url.startswith("file:"))

    def _format_of(self, project: str) -> Format | None:
        """torch and what comes with it exist in one format only."""
        formats = self.settings.formats
        if not formats or project in ("pip", *self.recipes.family) or self.recipes.is_listed("torch_runtime", project):
            return None
        return formats.get(project) or formats.get(ALL_PACKAGES)

    def _has_allowed_format(self, link: Link) -> bool:
        wanted = self.settings.formats and self._format_of(_project_of(link.filename))
        return not wanted or wanted.is_wheel == link.filename.endswith(".whl")

    def links_elsewhere(self, project: str) -> list[tuple[str, Link]]:
        """List the same files, but none from PyTorch's index, which a dependency file may name as one of its own."""
        own = {index.url for index in self.in_use if _is_variant_of(index.url, self.torch_root) and not index.is_flat}
        return [(index, link) for index, link in self.default_links(project) if index not in own]

    def default_copy(self, project: str, link: Link) -> Link | None:
        """Find a file with the link's name, and with its hash if it has one, that the default indexes can serve."""
        for index, other in self.links_elsewhere(project):
            is_copy = other.filename == link.filename and link.sha256 in (None, other.sha256)
            if is_copy and self.hosts.can_fetch(other.url, index):
                return other
        return None

    def _by_settings(self, project: str) -> Listing:
        """Ask the indexes as the user's own tool would."""
        if self._is_tied(project):
            return self._listing([index for index in self.in_use if _matches(project, index.packages)], project)
        usable = [index for index in self.in_use if not _matches(project, index.excluded)]
        wanted = SpecifierSet(self.settings.wanted.get(project, ""))
        found: Listing = []
        for tier in _tiers(usable):
            found += self._listing(tier, project)
            if any(not wanted or _has_version(link, wanted) for _, link in found):
                break
        for index in usable:
            if index.kind == "everywhere" and not index.packages:
                found += self._listing([index], project)
            elif index.kind == "everywhere" and project in index.packages:
                found += [(index, link) for link in self.torch_links(index.url, project)]
        if not found:
            self._note_refusal(usable, project)
        return found

    def _is_tied(self, project: str) -> bool:
        return any(_matches(project, index.packages) for index in self.configured if index.kind != "everywhere")

    def _listing(self, indexes: Iterable[Index], project: str) -> Listing:
        found = []
        for index in indexes:
            # Without its answer, a package of the same name would be taken from the next index.
            if index.kind in ("first", "extra"):
                links = self.pages.links(_page_of(index, project), flat=index.is_flat)
            else:
                is_named = self.settings.index_url is not None or index.url != default_index()
                links = self._links(_page_of(index, project), "default", named=is_named, flat=index.is_flat)
            self._require_access(index, project)
            found += self._files_of(project, index, links)
        return found

    def _files_of(self, project: str, index: Index, links: Iterable[Link]) -> Listing:
        if index.is_flat:
            links = [link for link in links if _project_of(link.filename) == project]
        if index.is_flat or not index.is_dated:
            links = [link._replace(uploaded=0.0) for link in links]
        self._listed_by.update((link.url, index) for link in links)
        return [(index, link) for link in links]

    def _require_access(self, index: Index, project: str) -> None:
        """A 403 is an error unless it may be a storage service's answer for a package that it lacks."""
        refusal = self.pages.denied.get(_page_of(index, project))
        if refusal is None or index.may_deny:
            return
        if index.kind in ("first", "extra", "explicit"):
            raise refusal
        if index.kind == "main" or self.http().is_private(index.url):
            self.pages.links(below(index.url))
            if below(index.url) in self.pages.denied:
                raise refusal

    def _note_refusal(self, indexes: Iterable[Index], project: str) -> None:
        for index in indexes:
            if refusal := self.pages.denied.get(_page_of(index, project)):
                self.failures.setdefault(project, refusal)

    def raise_failure(self, projects: Iterable[str]) -> None:
        """Raise the error of an index that could not be asked, if that may be why one of these was not found."""
        for project in sorted(self.failures.keys() & projects):
            raise self.failures[project]

    def add_origins(self, origins: Iterable[Origin]) -> None:
        """Hold packages to these origins, in place of any that they had."""
        added: dict[str, list[Origin]] = {}
        for origin in origins:
            added.setdefault(origin.name, []).append(origin)
            if origin.index and "@" in origin.index:
                self.http().learn_login(origin.index)
        self.origins |= added

    def release_origins(self, requested: Collection[str], named: Collection[str]) -> None:
        """Forget the origins that this run overrules: with a project's own rule, or with the addresses in `named`.

        An index that is only one of a pool overrules an origin just for a package that is `requested` with it.
        """
        indexes = [index for index in self.in_use if index.url in named]
        ahead = [index for index in indexes if index.kind in ("first", "extra")]

        def is_overruled(project: str) -> bool:
            if self._is_tied(project) or self._listing(ahead, project):
                return True
            is_requested_elsewhere = project in requested and self._home_of(project) not in indexes
            return is_requested_elsewhere and bool(self._listing(indexes, project))

        bound = list(filter(self.has_own_source, self.origins))
        for project in compress(bound, map_concurrently(is_overruled, bound)):
            del self.origins[project]

    def _home_of(self, project: str) -> Index | None:
        """Return the index that a package came from. Where the settings have it too, they know its login."""
        origin = self.origins[project][0]
        if origin.index is None:
            return None
        for index in (*self.in_use, *self.configured):
            if _is_same_place(index.url, origin.index):
                return index
        return self._at_torch_root(Index(origin.index, is_flat=origin.is_flat))

    def has_own_source(self, project: str) -> bool:
        """Say whether a package came from a place of the user's choice. Anyone may publish on the default index."""
        if project not in self.origins or self.recipes.is_listed("torch_runtime", project):
            return False
        origin = self.origins[project][0]
        if origin.file and origin.file.kind not in ("wheel", "sdist"):
            return False
        is_torchs = project in self.recipes.family and _is_variant_of(origin.index, self.torch_root)
        return not (is_torchs or _is_same_place(origin.index or "", default_index()))

    def is_private(self, project: str) -> bool:
        """Say whether the user's settings or the environment hold a package to a place of the user's choice."""
        others = {index.url for index in self.in_use if index.kind != "main"}
        sources = [(index, link) for index, link in self.default_links(project) if not link.filename.endswith(".whl")]
        public = {link.filename for index, link in sources if index not in others}
        has_own_source = any(link.filename not in public for _, link in sources)
        return self._is_tied(project) or self._is_bound(project) or has_own_source

    def _is_bound(self, project: str) -> bool:
        """torchfix chooses the torch family from all sources, so for it an origin is only one more."""
        return self.has_own_source(project) and project not in self.recipes.family

    def _from_origin(self, project: str) -> Listing:
        """List a package's files on the index that it came from.

        A folder is often only a copy, and an index may be gone. Then any index will do that lists the very same file,
        because that shows it to have the same project.
        """
        if not self.has_own_source(project):
            return []
        home = self._home_of(project)
        found = self._at_home(project, home) if home else []
        if found and home and not (home.is_flat or local_path(home.url)):
            return found
        files = [origin.file for origin in self.origins[project] if origin.file]
        others = self._by_settings(project)
        vouching = {index for index, link in others if any(is_file_of(link, file) for file in files)}
        found += [(index, link) for index, link in others if index in vouching]
        return found or [(Index(file.url, is_flat=True), _link_to(file)) for file in files if _may_exist(file)]

    def _at_home(self, project: str, home: Index) -> Listing:
        """An index that is no longer configured must not stop work on other packages when it cannot be reached."""
        if home in self.in_use:
            return self._listing([home], project)
        if not home.url or (self.settings.no_index and not local_path(home.url)):
            return []
        if home.url not in self._unreachable_hosts:
            try:
                links = self.pages.links(_page_of(home, project), flat=home.is_flat)
                self._note_refusal([home], project)
                return self._files_of(project, home, links)
            except (UnreachableError, BadInputError) as error:
                self._unreachable_hosts[home.url] = error
        self.failures[project] = self._unreachable_hosts[home.url]
        return []

    def _without_namesakes(self, project: str, found: Listing) -> Listing:
        """Leave out other sources' files that have the very version of a build from the user's own source."""
        own = self._from_origin(project)
        if not own:
            return found
        stem = f"{project}-{self.origins[project][0].version}-"
        return [pair for pair in found if pair in own or not pair[1].filename.startswith(stem)]

    def is_plain_pool(self) -> bool:
        """Say whether every package may come from every index in use, which is all that pip can be told."""
        indexes = self.in_use
        if self.settings.formats or any(index.excluded or not index.is_dated for index in indexes):
            return False
        if len({index.url for index in indexes}) > 1:
            if len(_tiers(indexes)) > 1 or any(index.packages for index in self.configured):
                return False
        elif any(index.packages and index not in indexes for index in self.configured):
            return False
        return all(map_concurrently(self._needs_no_rule, filter(self._is_bound, self.origins)))

    def _needs_no_rule(self, project: str) -> bool:
        home = self._home_of(project)
        if home in self.in_use and not self._listing([index for index in self.in_use if index != home], project):
            return True
        if home and home not in self.in_use and not local_path(home.url):
            return False
        return set(self._from_origin(project)) == set(self._by_settings(project))

    def origin_of(self, name: str, version: str, file: Artifact) -> Origin:
        """Find out which index listed a planned file."""
        origin = Origin(name, version, file)
        if file.kind not in ("wheel", "sdist"):
            return origin
        index = self._listed_by.get(file.url)
        for known in self.origins.get(name, ()):
            if index is None and known.file and known.file.sha256 == file.sha256:
                return replace(origin, index=known.index, is_flat=known.is_flat)
        with contextlib.suppress(UnreachableError):
            index = index or self._find_index(name, file)
        if index is None or index.url == file.url:
            return origin
        return replace(origin, index=index.url, is_flat=index.is_flat)

    def is_from_elsewhere(self, project: str, file: Artifact) -> bool:
        """Say whether a file is from PyTorch's index or an extension's host. `default_links` has only its namesakes."""
        index = self._listed_by.get(file.url)
        return index is not None and index not in self.in_use and not self._is_bound(project)

    def _find_index(self, name: str, file: Artifact) -> Index | None:
        """The resolver had the indexes as one pool. What no other has is from the main one, which need not be asked."""
        others = [index for index in self.in_use if index.kind != "main"]
        for index, link in self._listing(others, name):
            if is_file_of(link, file):
                return index
        return next((index for index in self.in_use if index.kind == "main"), None)

    def file_again(self, name: str, version: str) -> Artifact | None:
        """Return the file that a release was installed from, at an address that serves it now."""
        origin = next(iter(self.origins.get(name, ())), None)
        if origin is None or origin.file is None or origin.version != version:
            return None
        if origin.file.kind not in ("wheel", "sdist"):
            return None
        with contextlib.suppress(UnreachableError):
            for _, link in self.default_links(name):
                if link.filename == origin.file.filename and is_file_of(link, origin.file):
                    return replace(origin.file, url=link.url)
        if local_path(origin.file.url) and not is_file_of(_link_to(origin.file)._replace(sha256=None), origin.file):
            return None
        return origin.file

    def why_bound(self, project: str) -> str | None:
        """Return a sentence for a conflict, if a package is held to one format or to the place that it came from."""
        if wanted := self._format_of(project):
            return f"{project} may only be {'a wheel' if wanted.is_wheel else 'built from source'} ({wanted.where})."
        if not self._is_bound(project):
            return None
        origin = self.origins[project][0]
        place = origin.index or (origin.file and origin.file.url)
        return (
            f"{project} came from {redact(place or 'another index')}, so a package of that name elsewhere is not taken."
            f" To change that, run `torchfix install {project} --index-url URL`."
        )

    def torch_variants(self, platform: str) -> list[str]:
        """List the variant folders of PyTorch's index: those that the recipes know, and any that its root lists."""
        if not self.torch_root:
            return []
        folder = local_path(self.torch_root)
        if folder and not folder.is_dir():
            raise UnreachableError(self.torch_root, "there is no such folder")
        named = self.sources.torch_index is not None
        listing = self._links(below(self.torch_root), "torch-index", named=named, quick=not named)
        listed = {link.filename for link in listing if Variant.parse(link.filename)}
        return sorted(listed | variant_tags(self.recipes, platform))

    def torch_folder(self, variant: Variant | str | None) -> str:
        """Return the folder of PyTorch's index that has a variant, or AMD's index for AMD's own builds."""
        return below(self.recipes.folder_of(self.torch_root or "", variant))

    def torch_links(self, folder: str, project: str) -> list[Link]:
        """List a project's files in one variant's folder of PyTorch's index."""
        source = "amd-index" if _is_same_place(folder, self.recipes.lists["amd_index"][0]) else "torch-index"
        links = self._links(below(folder, project), source, named=self.sources.torch_index is not None)
        self._listed_by.update((link.url, Index(folder)) for link in links)
        return links

    def optional_page(self, url: str) -> list[Link]:
        """List a page of another project's wheels. A host that does not answer is not asked again."""
        host = host_of(url) or url
        if host in self.skipped_pages:
            return []
        try:
            links = self.pages.links(url, quick=True)
        except UnreachableError as error:
            self.skipped_pages[host] = error
            return []
        self._listed_by.update((link.url, Index(url, is_flat=True)) for link in links)
        return list(filter(self._has_allowed_format, links))

    def _links(self, url: str, source: str, *, named: bool, quick: bool = False, flat: bool = False) -> list[Link]:
        """A source that the user did not name is skipped if it cannot be reached."""
        if not named and source in self.skipped:
            return []
        try:
            return self.pages.links(url, quick=quick, flat=flat)
        except UnreachableError as error:
            if named and not self.sources.offline:
                raise
            self.skipped.setdefault(source, error)
            return []


def _tiers(indexes: Sequence[Index]) -> list[list[Index]]:
    """Group the indexes in the order in which they are asked."""
    before = [[index] for kind in ("first", "extra") for index in indexes if index.kind == kind]
    pool = [index for index in indexes if index.kind in ("main", "pooled")]
    after = [[index] for index in indexes if index.kind == "last"]
    return list(filter(None, [*before, pool, *after]))


def _matches(project: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(project, pattern) for pattern in patterns)


def _page_of(index: Index, project: str) -> str:
    if index.is_flat:
        return index.url
    return below(index.url, project)


def _project_of(filename: str) -> str:
    """The name of an old source archive may have dashes of its own."""
    if filename.endswith(".whl"):
        return canonicalize_name(filename.partition("-")[0])
    return canonicalize_name(re.split(r"-(?=\d[^-]*$)", filename)[0])


def _has_version(link: Link, wanted: SpecifierSet) -> bool:
    version = release_in(link.filename)
    return version is not None and wanted.contains(version, prereleases=True)


def _is_same_place(one: str, other: str) -> bool:
    return _place(one) == _place(other)


def _is_variant_of(url: str | None, root: str | None) -> bool:
    """Say whether a URL is that of a variant's folder on an index like PyTorch's."""
    parent, _, folder = _place(url or "").replace("\\", "/").rpartition("/")
    return root is not None and parent == _place(root).replace("\\", "/") and Variant.parse(folder) is not None


def _place(url: str) -> str:
    if path := local_path(url):
        return os.path.realpath(path)
    return unquote(without_login(redact(url))).rstrip("/")


def is_file_of(link: Link, file: Artifact) -> bool:
    """Say whether a link leads to this very file: by its hash, or where there is none, by its address."""
    if link.filename != file.filename:
        return False
    if link.sha256 and file.sha256:
        return link.sha256 == file.sha256
    path = local_path(link.url)
    if path and file.sha256:
        return os.path.isfile(path) and sha256_of(path) == file.sha256
    return _is_same_place(link.url, file.url)


def _link_to(file: Artifact) -> Link:
    return Link(file.filename, file.url, file.sha256, file.size, uploaded=0.0)


def _may_exist(file: Artifact) -> bool:
    path = local_path(file.url)
    return file.kind in ("wheel", "sdist") and (path is None or os.path.isfile(path))
