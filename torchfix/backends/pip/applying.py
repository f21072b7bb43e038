"""Puts a plan's wheels into a stage.

No installer is pointed at the stage itself. Wheels go into an empty folder, and their files are then moved
over by renames. So nothing can write through a hard link into the live tree, or uninstall from it.

uv links files from its cache, where an edit in some environment may have reached them. So the files are first made
the folder's own, and are then compared with the hashes in their wheel's RECORD.
"""

import contextlib
import csv
import hashlib
import io
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from torchfix.backends import bytecode
from torchfix.backends.downloads import Downloads, files_of, with_artifacts
from torchfix.backends.pip.installer import Installation, Installer
from torchfix.backends.pip.installers import Installers
from torchfix.backends.protocol import StageContext
from torchfix.catalog.wheels import stored_path
from torchfix.environment.inventory import dists_in, recorded_by
from torchfix.environment.modules import providers_in
from torchfix.model.build import Artifact
from torchfix.model.environment import Dist, Layout
from torchfix.model.errors import TorchfixError
from torchfix.model.events import Reporter
from torchfix.model.machine import Python
from torchfix.model.plan import LockedPackage
from torchfix.model.redaction import redact
from torchfix.model.text import counted, join_words
from torchfix.rules.overlaps import collisions_among
from torchfix.system.cache import Cache
from torchfix.system.delete import delete_empty_folder, delete_scratch, temporary_folder
from torchfix.system.files import Copier, map_on_disk, replace_file, sha256_of, walk
from torchfix.system.process import bytes_written
from torchfix.system.urls import local_path
from torchfix.transaction.clone import merge_tree
from torchfix.transaction.salvage import PROVENANCE, record_digest, site_folders

BUILT_PART = "built-v1"
"""The part of the cache with the wheels that were compiled here, and can be compiled again."""
_QUIRKS_PART = "quirks-v1"
_HASHES_PART = "hashes-v1"
_SMALLEST_REMEMBERED = 16 << 20
_Differences = dict[str, str | None]
"""The files of a package that are not as its RECORD says, each with its hash. A file that is absent has none."""


class WheelInstaller:
    """Downloads, builds and installs locked wheels."""

    def __init__(self, installers: Installers, downloads: Downloads, reporter: Reporter) -> None:
        self.installers = installers
        self.downloads = downloads
        self.reporter = reporter
        self.cache = downloads.indexes.cache
        self._recipes = downloads.indexes.recipes

    def install(
        self,
        packages: Sequence[LockedPackage],
        layout: Layout,
        stage: StageContext,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """Install packages into the stage. Any source among them is built in isolation, with these variables."""
        if not packages or layout.python is None:
            return
        python = layout.python
        target = stage.scratch / "wheels"
        refetched = [package for package in packages if package.name in stage.refetch]
        if self.downloads.indexes.sources.offline:
            # The cache may hold the only copy of a wheel, and its hashes show whether that is whole.
            refetched = [package for package in refetched if package.is_source]
        installation = Installation(layout.interpreter, python, target, lambda _: None, variables=variables)

        def attempt(installer: Installer) -> None:
            cache = _UnpackedWheels(self.cache)
            edited = self._unpack(installer, packages, installation, cache, past_cache=refetched)
            if edited:
                self.reporter.detail(f"The cache's copy of {_names(edited)} differs from its RECORD.")
                edited = self._unpack(installer, packages, installation, cache, past_cache=edited)
            if edited:
                hint = "Run `torchfix cache clean`, or add --no-cache."
                raise TorchfixError("files-damaged", f"The cache's copy of {_names(edited)} is damaged", hint)

        self.installers.use(attempt)
        rightful = self._rightful_owners(target)
        self.move_in(packages, target, layout, python)
        # Within one run of an installer, chance decides whose copy of a module is written last.
        for package in filter(lambda each: each.name in rightful, packages):
            bytecode.forget(package, python, self.cache)
            self.install([package], layout, stage, variables)

    def _rightful_owners(self, target: Path) -> set[str]:
        """Name the packages in a folder of whose modules another package there has a stray copy."""
        providers = [each for site in site_folders(target) for each in providers_in(site, self._recipes)]
        return {collision.rightful.owner.name for collision in collisions_among(providers) if collision.rightful}

    def _unpack(
        self,
        installer: Installer,
        packages: Sequence[LockedPackage],
        installation: Installation,
        cache: "_UnpackedWheels",
        past_cache: Sequence[LockedPackage],
    ) -> list[LockedPackage]:
        """Fill the installation's folder, and return the packages whose files are not the published ones."""
        target = installation.target
        delete_scratch(target)
        for package in past_cache:
            bytecode.forget(package, installation.python, self.cache)
        installer.forget([package.name for package in past_cache])
        cache.note_archives()
        self._run(installer, packages, installation)
        Copier(target.parent).unshare(entry.path for _, entry in walk(target))
        edited = set()
        for dist, differences in _differences(target, self.cache).items():
            if not installer.links_from_cache or cache.was_published_with(dist, differences):
                _record_hashes(dist.info, differences)
            else:
                edited.add(dist.name)
        while cache.stale:
            delete_scratch(cache.stale.pop())
        return [package for package in packages if package.name in edited]

    def _run(self, installer: Installer, packages: Sequence[LockedPackage], installation: Installation) -> None:
        copies = self._download(installer, packages)
        uncached = self._uncached(installer, packages, installation.python)
        self.reporter.phase("install", _phase(installer, packages, uncached, copies))
        total = sum(package.unpacked_size for package in uncached)
        scratch = installation.target.parent
        used = shutil.disk_usage(scratch).used

        def tick(pid: int) -> None:
            # Where the system keeps no count for a process, as on macOS, the disk's own must do.
            written = bytes_written(pid) or shutil.disk_usage(scratch).used - used
            # The total is an estimate, and what is written includes the cache's own copy.
            self.reporter.progress(max(min(written, total or written), 0), total or None)

        variables = _with_link_mode(installation.variables)
        installer.install(with_artifacts(packages, copies), replace(installation, tick=tick, variables=variables))

    def build(self, package: LockedPackage, installation: Installation) -> None:
        """Compile a package against the stage's torch, and install it into the installation's own folder."""
        installation = replace(installation, build_variables=_with_link_mode(installation.build_variables))

        def attempt(installer: Installer) -> None:
            delete_scratch(installation.target)
            installer.install(with_artifacts([package], self._download(installer, [package])), installation)

        self.installers.use(attempt)
        for site in site_folders(installation.target):
            for dist in dists_in(site):
                _record_origin(dist, package.artifact)

    def move_in(self, packages: Sequence[LockedPackage], target: Path, layout: Layout, python: Python) -> None:
        """Complete the packages that were installed into `target`, and move them into the stage."""
        self.reporter.phase("install", "Preparing bytecode")
        for site in site_folders(target):
            self._finish(packages, site, layout.interpreter, python, Copier(target.parent))
            self._drop_stray_copies(site, layout.site_dirs[0])
        # uv leaves its lock file behind.
        delete_scratch(target / ".lock")
        if layout.kind == "system":
            _merge_by_scheme(target, layout)
        else:
            merge_tree(target, layout.prefix)
        delete_scratch(target)

    def _drop_stray_copies(self, new: Path, site: Path) -> None:
        """Leave out the new packages' copies of modules that belong to a package in the stage."""
        if not any(os.path.lexists(site / entry.name) for entry in new.iterdir() if entry.name != "__pycache__"):
            return
        installed = list(providers_in(site, self._recipes))
        incoming = list(providers_in(new, self._recipes))
        for collision in collisions_among([*installed, *incoming]):
            strays = [each.owner for each in collision.providers if each in incoming]
            if collision.rightful and collision.rightful not in incoming and strays:
                owner = collision.rightful.owner
                self.reporter.note(f"{strays[0]} has a copy of the module {collision.module}. That of {owner} is kept.")
                for path in filter(lambda path: (site / path).exists(), collision.paths):
                    delete_scratch(new / path)

    def _download(self, installer: Installer, packages: Sequence[LockedPackage]) -> dict[Artifact, Artifact]:
        """Return a local copy of each file that the installer does not download itself, or that is already here."""
        its_own = {package.artifact for package in packages if installer.fetches(package)}
        files = [file for file in files_of(packages) if file not in its_own or stored_path(file, self.cache).exists()]
        if files:
            self.reporter.phase("download", f"Downloading {counted(len(files), 'package')}")
        return dict(zip(files, self.downloads.fetch(files), strict=True))

    def _uncached(self, installer: Installer, packages: Sequence[LockedPackage], python: Python) -> list[LockedPackage]:
        """Return the packages that have to be unpacked, as opposed to linked from the installer's cache."""
        if not installer.links_from_cache:
            return list(packages)
        return [package for package in packages if not bytecode.was_installed_before(package, python, self.cache)]

    def _finish(
        self, packages: Sequence[LockedPackage], site: Path, interpreter: Path, python: Python, copier: Copier
    ) -> None:
        installed = {dist.name: dist for dist in dists_in(site)}
        files = {}
        for package in packages:
            if dist := installed.get(package.name):
                _record_origin(dist, package.artifact)
                _record_local_file(dist, package.artifact, self.cache)
                files[package] = _files_of(dist)
        bytecode.provide(files, site, interpreter, python, self.cache, copier)


class _UnpackedWheels:
    """uv's cache, during one install. It tells a file that was edited from one whose wheel has a wrong RECORD."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._folder = cache.part("uv")
        self._folder.mkdir(exist_ok=True)
        self._before: set[Path] = set()
        with temporary_folder(self._folder) as clock:
            self._started = clock.stat().st_mtime_ns
        self.stale: set[Path] = set()
        """The edited files that uv would use again."""

    def note_archives(self) -> None:
        """List the wheels that are unpacked now, before uv runs."""
        self._before = set(self._folder.glob("archive-v*/*"))

    def was_published_with(self, dist: Dist, differences: _Differences) -> bool:
        """Say whether a wheel had these same differences when it was unpacked, in this run or in an earlier one."""
        facts = json.dumps([dist.info.name, differences], sort_keys=True)
        entry = f"{hashlib.sha256(facts.encode()).hexdigest()}.json"
        if self._cache.recall(_QUIRKS_PART, entry) == differences:
            return True
        stale = self._older_files_like(dist, differences)
        self.stale.update(stale)
        unpacked = set(self._folder.glob("archive-v*/*")) - self._before
        if stale or not any((folder / dist.info.name).exists() for folder in unpacked):
            return False
        self._cache.remember(_QUIRKS_PART, entry, differences)
        return True

    def _older_files_like(self, dist: Dist, differences: _Differences) -> list[Path]:
        """From 0.14, uv keeps each file by its first hash, also after `cache clean`, and links it into new wheels."""
        sizes = {(dist.info.parent / name).stat().st_size for name, sha256 in differences.items() if sha256}
        found = []
        for path in self._folder.glob("files-v*/*/*"):
            with contextlib.suppress(FileNotFoundError):
                details = path.stat()
                is_candidate = details.st_size in sizes and details.st_mtime_ns < self._started
                if is_candidate and sha256_of(path) in differences.values():
                    found.append(path)
        return found


def _merge_by_scheme(target: Path, layout: Layout) -> None:
    """Debian's Python reads local/lib/python3.X/dist-packages. pip lays a prefix out so there, and uv does not."""
    for site in site_folders(target):
        merge_tree(site, layout.site_dirs[0])
        while site != target.resolve() and delete_empty_folder(site):
            site = site.parent
    if (target / "local").is_dir():
        merge_tree(target / "local", layout.home)
        delete_scratch(target / "local")
    merge_tree(target, layout.home)


def _with_link_mode(variables: Mapping[str, str] | None) -> dict[str, str]:
    """Have uv make reflinks where it can. Its symbolic links would lead into a cache, which may be deleted."""
    mode = os.environ.get("UV_LINK_MODE", "")
    if mode in ("", "symlink"):
        mode = "clone"
    return {**(variables or {}), "UV_LINK_MODE": mode}


def _differences(target: Path, cache: Cache) -> dict[Dist, _Differences]:
    """Compare every installed file with its RECORD. Of two wheels that hold one path, either may have supplied it."""
    files = {dist: recorded_by(dist) for site in site_folders(target) for dist in dists_in(site)}
    recorded = {(file.path, file.sha256) for file in chain.from_iterable(files.values())}
    paths = sorted({path for path, _ in recorded if not path.endswith((".pyc", f"{os.sep}RECORD"))})
    hashes = zip(paths, map_on_disk(partial(_hash_if_any, cache), paths), strict=True)
    wrong = dict(pair for pair in hashes if pair not in recorded)
    found: dict[Dist, _Differences] = defaultdict(dict)
    for dist, own in files.items():
        for file in own:
            if file.path in wrong:
                found[dist][Path(os.path.relpath(file.path, dist.info.parent)).as_posix()] = wrong[file.path]
    return found


def _hash_if_any(cache: Cache, path: str) -> str | None:
    """Large libraries are the cache's own files. As in git, one is read again only if its size or time is new."""
    try:
        details = os.stat(path)
        if details.st_size < _SMALLEST_REMEMBERED or details.st_nlink == 1:
            return sha256_of(path)
        entry = f"{details.st_dev}-{details.st_ino}-{details.st_size}-{details.st_mtime_ns}.json"
        if not isinstance(sha256 := cache.recall(_HASHES_PART, entry), str):
            sha256 = sha256_of(path)
            cache.remember(_HASHES_PART, entry, sha256)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    return sha256


def _names(packages: Sequence[LockedPackage]) -> str:
    return join_words([package.name for package in packages], limit=4)


def _phase(
    installer: Installer,
    packages: Sequence[LockedPackage],
    uncached: Sequence[LockedPackage],
    copies: Mapping[Artifact, Artifact],
) -> str:
    if any(package.artifact not in copies for package in uncached):
        return f"Downloading and unpacking {counted(len(packages), 'package')} with {installer.name}"
    return f"Installing {counted(len(packages), 'package')} with {installer.name}"


def _files_of(dist: Dist) -> Iterator[str]:
    site = f"{dist.info.parent}{os.sep}"
    for file in recorded_by(dist):
        if file.path.startswith(site):
            yield file.path.removeprefix(site)


def _record_origin(dist: Dist, artifact: Artifact | None) -> None:
    """Put an archive's own URL in direct_url.json (PEP 610). The installer may have seen only the cached copy."""
    file = dist.info / "direct_url.json"
    if artifact is None or artifact.kind != "archive" or local_path(artifact.url) or not file.exists():
        return
    origin = json.loads(file.read_bytes())
    origin["url"] = redact(artifact.url)
    if artifact.sha256:
        origin["archive_info"] = {"hashes": {"sha256": artifact.sha256}}
    _replace_recorded(file, json.dumps(origin).encode())


def _record_local_file(dist: Dist, artifact: Artifact | None, cache: Cache) -> None:
    """Note the file that a package came from in a --find-links folder. If that goes, this is the only copy."""
    if artifact is None or not artifact.sha256 or (dist.info / "direct_url.json").exists():
        return
    file = local_path(artifact.url)
    if file and not file.is_relative_to(cache.part_to_read(BUILT_PART)):
        origin = {"url": artifact.url, "archive_info": {"hashes": {"sha256": artifact.sha256}}}
        _replace_recorded(dist.info / PROVENANCE, json.dumps(origin).encode())


def _replace_recorded(file: Path, content: bytes) -> None:
    """Write a file of a .dist-info folder, and its hash and size in RECORD."""
    replace_file(file, content)
    _record_hashes(file.parent, {f"{file.parent.name}/{file.name}": hashlib.sha256(content).hexdigest()})


def _record_hashes(info: Path, hashes: Mapping[str, str | None]) -> None:
    """Make a package's RECORD true of these files, so that a later difference is an edit."""
    record = info / "RECORD"
    rows = [row for row in csv.reader(record.read_text(encoding="utf-8").splitlines()) if row and row[0] not in hashes]
    for name, sha256 in hashes.items():
        if sha256:
            rows.append([name, record_digest(bytes.fromhex(sha256)), str((info.parent / name).stat().st_size)])
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    replace_file(record, text.getvalue())
