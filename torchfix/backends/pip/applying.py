"""Puts a plan's wheels into a stage.

No installer is pointed at the stage itself. Wheels go into an empty folder, and their files are then moved
over by renames. So nothing can write through a hard link into the live tree, or uninstall from it.
"""

import base64
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torchfix.backends import bytecode
from torchfix.backends.downloads import Downloads, files_of, with_artifacts
from torchfix.backends.pip.installer import Installation, Installer
from torchfix.backends.pip.installers import Installers
from torchfix.backends.protocol import StageContext
from torchfix.backends.tools.built_wheels import is_built_wheel
from torchfix.catalog.wheels import stored_path
from torchfix.environment.inventory import dists_in, recorded_by
from torchfix.model.build import Artifact
from torchfix.model.environment import Dist, Layout
from torchfix.model.events import Reporter
from torchfix.model.machine import Python
from torchfix.model.plan import LockedPackage
from torchfix.model.text import redact
from torchfix.system.cache import Cache
from torchfix.system.delete import delete_scratch
from torchfix.system.files import local_path, replace_file
from torchfix.system.process import bytes_written
from torchfix.transaction.links import merge_tree
from torchfix.transaction.proof import PROVENANCE


class WheelInstaller:
    """Downloads, builds and installs locked wheels."""

    def __init__(self, installers: Installers, downloads: Downloads, reporter: Reporter) -> None:
        self.installers = installers
        self.downloads = downloads
        self.reporter = reporter
        self.cache = downloads.indexes.cache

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
        for package in refetched:
            bytecode.forget(package, python, self.cache)

        def attempt(installer: Installer) -> None:
            delete_scratch(target)
            installer.forget([package.name for package in refetched])
            copies = self._download(installer, packages)
            uncached = self._uncached(installer, packages, python)
            self.reporter.phase(_phase(installer, packages, uncached, copies))
            total = sum(package.unpacked_size for package in uncached)
            used = shutil.disk_usage(stage.scratch).used

            def tick(pid: int) -> None:
                # Where the system keeps no count for a process, as on macOS, the disk's own must do.
                written = bytes_written(pid) or shutil.disk_usage(stage.scratch).used - used
                self.reporter.progress(max(written, 0), total or None)

            installation = Installation(layout.interpreter, python, target, tick, variables=variables)
            installer.install(with_artifacts(packages, copies), installation)

        self.installers.use(attempt)
        self.move_in(packages, target, layout, python)

    def build(self, package: LockedPackage, installation: Installation) -> None:
        """Compile a package against the stage's torch, and install it into the installation's own folder."""

        def attempt(installer: Installer) -> None:
            delete_scratch(installation.target)
            installer.install(with_artifacts([package], self._download(installer, [package])), installation)

        self.installers.use(attempt)
        for site in site_folders(installation.target):
            for dist in dists_in(site):
                _record_origin(dist, package.artifact)

    def move_in(self, packages: Sequence[LockedPackage], target: Path, layout: Layout, python: Python) -> None:
        """Complete the packages that were installed into `target`, and move them into the stage."""
        self.reporter.phase("Preparing bytecode")
        for site in site_folders(target):
            self._finish(packages, site, layout.interpreter, python)
        # uv leaves its lock file behind.
        delete_scratch(target / ".lock")
        merge_tree(target, layout.prefix)
        delete_scratch(target)

    def _download(self, installer: Installer, packages: Sequence[LockedPackage]) -> dict[Artifact, Artifact]:
        """Return a local copy of each file that the installer does not download itself, or that is already here."""
        its_own = {package.artifact for package in packages if installer.fetches(package)}
        files = [file for file in files_of(packages) if file not in its_own or stored_path(file, self.cache).exists()]
        if files:
            self.reporter.phase(f"Downloading {len(files)} package(s)")
        return dict(zip(files, self.downloads.fetch(files), strict=True))

    def _uncached(self, installer: Installer, packages: Sequence[LockedPackage], python: Python) -> list[LockedPackage]:
        """Return the packages that have to be unpacked, as opposed to linked from the installer's cache."""
        if not installer.links_from_cache:
            return list(packages)
        return [package for package in packages if not bytecode.was_installed_before(package, python, self.cache)]

    def _finish(self, packages: Sequence[LockedPackage], site: Path, interpreter: Path, python: Python) -> None:
        installed = {dist.name: dist for dist in dists_in(site)}
        files = {}
        for package in packages:
            if dist := installed.get(package.name):
                _record_origin(dist, package.artifact)
                _record_local_file(dist, package.artifact, self.cache)
                files[package] = _files_of(dist)
        bytecode.provide(files, site, interpreter, python, self.cache)


def _phase(
    installer: Installer,
    packages: Sequence[LockedPackage],
    uncached: Sequence[LockedPackage],
    copies: Mapping[Artifact, Artifact],
) -> str:
    if any(package.artifact not in copies for package in uncached):
        return f"Downloading and unpacking {len(packages)} package(s) with {installer.name}"
    return f"Installing {len(packages)} package(s) with {installer.name}"


def site_folders(prefix: Path) -> set[Path]:
    """Return the site-packages of a folder that an installer has filled."""
    return {path.resolve() for path in (*prefix.glob("lib*/python*/site-packages"), *prefix.glob("Lib/site-packages"))}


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
    if file and not is_built_wheel(file, cache):
        origin = {"url": artifact.url, "archive_info": {"hashes": {"sha256": artifact.sha256}}}
        _replace_recorded(dist.info / PROVENANCE, json.dumps(origin).encode())


def _replace_recorded(file: Path, content: bytes) -> None:
    """Write a file of a .dist-info folder, and its hash and size in RECORD."""
    replace_file(file, content)
    name = f"{file.parent.name}/{file.name}"
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    record = file.with_name("RECORD")
    others = [row for row in record.read_text(encoding="utf-8").splitlines() if not row.startswith(f"{name},")]
    replace_file(record, "\n".join([*others, f"{name},sha256={digest},{len(content)}", ""]))
