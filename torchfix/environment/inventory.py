"""Every package in an environment, the files that it records, and its builds of torch. Its own code is not run."""

import csv
import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name
from packaging.version import Version

from torchfix.environment.record import FOLDER, record_in
from torchfix.model.build import Artifact, Build, hex_digest
from torchfix.model.codec import ShapeError, decode, encode
from torchfix.model.environment import CondaPackage, Dist, Environment, Layout, Substitute
from torchfix.model.evidence import Owner
from torchfix.model.plan import Plan
from torchfix.model.recipes import Recipes
from torchfix.model.redaction import redact
from torchfix.model.specs import (
    KERNELS_HEADER,
    archs_in,
    device_packages,
    headers_in,
    parse_version,
    resolver_lines,
    torch_needed_by,
    torch_range,
    variant_in,
    version_in,
)
from torchfix.model.variant import MPS, Variant
from torchfix.rules.requirements import installed_devices
from torchfix.system.files import read_json, replace_file, text_if_any
from torchfix.system.process import own_environ, run, script_path
from torchfix.system.urls import local_path

_INFO = re.compile(r"/site-packages/([^/]+?)(?:-\d[^/]*)?\.(?:dist|egg)-info(?:/(?:METADATA|PKG-INFO))?$")
_SUBDIR = re.compile(r"/(noarch|(linux|osx|win)-\w+)/?$")
_WHEEL_INSTALLERS = ("pip", "uv")


class RecordedFile(NamedTuple):
    """A file that a package lists as its own, with its size and hash if those are known."""

    path: str
    """Absolute."""
    size: int | None = None
    digest: str | None = None

    @property
    def sha256(self) -> str | None:
        """The recorded SHA-256 in hexadecimal."""
        algorithm, _, value = (self.digest or "").partition("=")
        if algorithm != "sha256":
            return None
        return hex_digest(value)


@dataclass(frozen=True)
class Inventory:
    """The packages of an environment, with their files."""

    layout: Layout
    dists: tuple[Dist, ...]
    conda: tuple[CondaPackage, ...]
    files: dict[Owner, list[RecordedFile]]
    baked: dict[str, Owner] = field(default_factory=dict)
    """The files into which conda wrote the environment's path, each with its package."""

    @cached_property
    def owners(self) -> dict[str, Owner]:
        """The package of each path. Where two packages record a file, pip's is taken to have come later."""
        return {file.path: owner for owner, files in self.files.items() for file in files}

    @cached_property
    def _dists_by_name(self) -> dict[str, Dist]:
        return {dist.name: dist for dist in reversed(self.dists)}

    def files_of(self, name: str) -> list[RecordedFile]:
        """List the files of the distribution that Python imports by this name, or else of the conda package."""
        dist = self._dists_by_name.get(name)
        if dist and not dist.conda_owner:
            return self.files.get(owner_of(dist), [])
        name = canonicalize_name((dist and dist.conda_owner) or name)
        return next((self.files[owner_of(each)] for each in self.conda if canonicalize_name(each.name) == name), [])


class _CondaEntry(NamedTuple):
    """What one file in conda-meta says."""

    package: CondaPackage
    files: list[RecordedFile]
    baked: list[str]
    metadata: list[RecordedFile]
    """The metadata files of the Python distributions that it holds."""


def owner_of(package: Dist | CondaPackage) -> Owner:
    """Make the key under which an inventory lists a package's files."""
    if isinstance(package, Dist):
        return Owner(package.name, package.version, "pip")
    return Owner(package.name, package.version, "conda")


def read_inventory(layout: Layout) -> Inventory:
    """Read the packages of both managers. Nothing in the environment is run."""
    entries = list(_conda_entries(layout.prefix))
    files = {owner_of(entry.package): entry.files for entry in entries}
    baked: dict[str, Owner] = {}
    for entry in entries:
        baked |= dict.fromkeys(entry.baked, owner_of(entry.package))
    dists = tuple(_all_dists(layout, entries))
    for dist in dists:
        if not dist.conda_owner:
            files.setdefault(owner_of(dist), []).extend(_own_files(dist, layout))
    return Inventory(layout, dists, tuple(entry.package for entry in entries), files, baked)


def _all_dists(layout: Layout, entries: list[_CondaEntry]) -> Iterator[Dist]:
    from_conda = {file.path: (entry.package.name, file.size) for entry in entries for file in entry.metadata}
    hidden: set[str] = set()
    for site in layout.site_dirs:
        # Python never imports a package that an earlier folder has too.
        dists = [dist for dist in dists_in(site) if dist.name not in hidden or layout.holds(dist)]
        hidden.update(dist.name for dist in dists)
        for dist in dists:
            owner, size = from_conda.get(str(_metadata_file(dist.info)), (None, None))
            if owner and not _reinstalled_by_pip(dist.info, size):
                # Conda packages often ship the direct_url.json of the machine that built them.
                yield replace(dist, conda_owner=owner, origin=None)
            else:
                yield dist


def _own_files(dist: Dist, layout: Layout) -> list[RecordedFile]:
    # A venv may share the packages of a conda environment, and those differ from their RECORD by design.
    if not layout.holds(dist) and not _is_from_wheel(dist.info):
        return []
    return recorded_by(dist)


def _conda_entries(prefix: Path) -> Iterator[_CondaEntry]:
    for info in sorted(prefix.glob("conda-meta/*.json")):
        data = read_json(info)
        if isinstance(data, dict) and {"name", "version"} <= data.keys():
            yield _conda_entry(data, info, prefix)


def _conda_entry(data: dict[str, Any], info: Path, prefix: Path) -> _CondaEntry:
    files, baked = _conda_files(data, str(prefix))
    metadata = []
    provides = []
    for file in files:
        if "-info" in file.path and (match := _INFO.search(file.path.replace("\\", "/"))):
            metadata.append(file)
            provides.append(canonicalize_name(match[1]))
    package = CondaPackage(
        name=data["name"],
        version=str(data["version"]),
        build=data.get("build", ""),
        channel=_SUBDIR.sub("", redact(str(data.get("channel") or ""))).rstrip("/"),
        info=info,
        depends=tuple(data.get("depends") or ()),
        provides=tuple(provides),
    )
    return _CondaEntry(package, files, baked, metadata)


def _conda_files(data: dict[str, Any], prefix: str) -> tuple[list[RecordedFile], list[str]]:
    """List a package's files, and those of them that had the prefix written into them."""
    details = {entry.get("_path"): entry for entry in (data.get("paths_data") or {}).get("paths") or ()}
    files = []
    baked = []
    for name in data.get("files") or details:
        path = _join(prefix, name)
        entry = details.get(name, {})
        if entry.get("path_type", "hardlink") != "hardlink":
            # Links and generated files have no size of their own.
            files.append(RecordedFile(path))
        elif _has_prefix(entry):
            sha256 = entry.get("sha256_in_prefix")
            files.append(RecordedFile(path, None, sha256 and f"sha256={sha256}"))
            baked.append(path)
        else:
            sha256 = entry.get("sha256")
            files.append(RecordedFile(path, entry.get("size_in_bytes"), sha256 and f"sha256={sha256}"))
    return files, baked


def _has_prefix(entry: dict[str, Any]) -> bool:
    """conda records the placeholder that it replaced. libmamba records only that the hash changed."""
    shipped = entry.get("sha256")
    return bool(entry.get("prefix_placeholder")) or entry.get("sha256_in_prefix", shipped) != shipped


def _join(folder: str, name: str) -> str:
    # normpath is slow, and there are tens of thousands of files.
    if os.sep == "/" and not name.startswith((".", "/")) and "/." not in name:
        return f"{folder}/{name}"
    return os.path.normpath(os.path.join(folder, name))


def _metadata_file(info: Path) -> Path:
    if info.is_file():
        return info
    if info.suffix == ".dist-info":
        return info / "METADATA"
    return info / "PKG-INFO"


def _is_from_wheel(info: Path) -> bool:
    return text_if_any(info / "INSTALLER").strip() in _WHEEL_INSTALLERS


def _reinstalled_by_pip(info: Path, conda_size: int | None) -> bool:
    if conda_size is None or not _is_from_wheel(info):
        return False
    metadata = _metadata_file(info)
    return not metadata.exists() or metadata.stat().st_size != conda_size


def dists_in(site: Path) -> Iterator[Dist]:
    """Read the distributions in one site-packages folder."""
    if not site.is_dir():
        return
    for name in sorted(os.listdir(site)):
        # pip leaves '~orch' folders when it is killed.
        if name.endswith((".dist-info", ".egg-info")) and not name.startswith(("~", "-")):
            yield _read_dist(site / name)
        elif name.endswith(".egg-link") and (dist := _read_egg_link(site / name)):
            yield dist


def _read_egg_link(link: Path) -> Dist | None:
    project = Path(text_if_any(link).partition("\n")[0].strip())
    if not project.is_absolute():
        return None
    info = next(project.glob("*.egg-info"), None)
    if info is None:
        return None
    return replace(_read_dist(info), info=link, origin=Artifact(project.as_uri(), kind="directory", editable=True))


def _read_dist(info: Path) -> Dist:
    fields = headers_in(text_if_any(_metadata_file(info)))
    name, _, version = info.stem.partition("-")
    requires = fields.get("requires-dist", [])
    lines = resolver_lines(fields)
    if not requires and info.suffix == ".egg-info":
        before_extras = text_if_any(info / "requires.txt").partition("\n[")[0]
        requires = [line for line in before_extras.split() if not line.startswith("[")]
        lines += tuple(f"Requires-Dist: {line}" for line in requires)
    return Dist(
        canonicalize_name(fields.get("name", [name])[0]),
        fields.get("version", [version.partition("-")[0] or "0"])[0],
        info,
        lines,
        tuple(requires),
        origin=_origin_of(info),
    )


def _origin_of(info: Path) -> Artifact | None:
    """What conda built names a folder on its builder's machine, also where conda's own records have been deleted."""
    origin = origin_from(read_json(info / "direct_url.json"))
    return None if origin and text_if_any(info / "INSTALLER").strip() == "conda" else origin


def origin_from(data: Any) -> Artifact | None:
    """Read where a distribution came from, given the content of its direct_url.json."""
    try:
        url = redact(data["url"])
        subdirectory = data.get("subdirectory")
        if "vcs_info" in data:
            vcs = data["vcs_info"]
            return Artifact(f"{vcs['vcs']}+{url}", kind="vcs", commit=vcs["commit_id"], subdirectory=subdirectory)
        if "dir_info" in data:
            return Artifact(url, kind="directory", editable=bool(data["dir_info"].get("editable")))
        sha256 = data.get("archive_info", {}).get("hashes", {}).get("sha256")
        return Artifact(url, sha256, kind="archive", subdirectory=subdirectory)
    except (KeyError, TypeError, AttributeError):
        return None


def recorded_by(dist: Dist) -> list[RecordedFile]:
    """List the files that a distribution records. If its RECORD is gone, that is the one file listed."""
    if dist.info.suffix != ".dist-info":
        names = text_if_any(dist.info / "installed-files.txt").splitlines()
        return [RecordedFile(_join(str(dist.info), name)) for name in names]
    files = _files_in_record(text_if_any(dist.info / "RECORD"), os.path.dirname(dist.info))
    return list(files) or [RecordedFile(str(dist.info / "RECORD"))]


@lru_cache(maxsize=4096)
def _files_in_record(text: str, site: str) -> tuple[RecordedFile, ...]:
    """One change reads an environment several times."""
    try:
        rows = [row for row in csv.reader(text.replace("\0", "").splitlines()) if len(row) == 3]
    except csv.Error:
        return ()
    return tuple(
        RecordedFile(_join(site, name), int(size) if size.isdigit() else None, digest or None)
        for name, digest, size in rows
    )


_SUBSTITUTES = f"{FOLDER}/substitutes.json"


def read_environment(inventory: Inventory, recipes: Recipes, platform: str) -> Environment:
    """Add to an inventory what torch and its companions say of themselves, and what the environment remembers."""
    builds = filter(None, (_read_build(name, inventory, recipes, platform) for name in recipes.family))
    layout = inventory.layout
    record = record_in(layout)
    return Environment(layout, inventory.dists, inventory.conda, tuple(builds), record, _substitutes_in(inventory))


def read_substitutes(prefix: Path) -> tuple[Substitute, ...]:
    """Read which packages serve for which in an environment."""
    try:
        return decode(tuple[Substitute, ...], read_json(prefix / _SUBSTITUTES), strict=False)
    except ShapeError:
        return ()


def write_substitutes(stage: Path, substitutes: tuple[Substitute, ...]) -> None:
    """Store which packages serve for which. This is apart from the record, because a stage needs it to be verified."""
    if substitutes != read_substitutes(stage):
        replace_file(stage / _SUBSTITUTES, json.dumps(encode(substitutes), indent=1) + "\n")


def _substitutes_in(inventory: Inventory) -> tuple[Substitute, ...]:
    """Another tool may have removed a provider since, or installed what it served for."""
    dists = {dist.name for dist in inventory.dists if inventory.layout.holds(dist)}
    packages = dists.union(package.name for package in inventory.conda)
    stored = read_substitutes(inventory.layout.prefix)
    return tuple(each for each in stored if each.provider in packages and each.name not in dists)


def project_folder(dist: Dist) -> Path | None:
    """Return the folder from which an editable distribution is imported."""
    if dist.origin and dist.origin.editable:
        return local_path(dist.origin.url)
    return None


def package_folder(name: str, inventory: Inventory) -> Path | None:
    """Find the folder of a package that has the same name as its distribution."""
    projects = filter(None, (project_folder(dist) for dist in inventory.dists if dist.name == name))
    folders = (place / name for place in (*inventory.layout.site_dirs, *projects))
    return next((folder for folder in folders if (folder / "__init__.py").is_file()), None)


def _read_build(name: str, inventory: Inventory, recipes: Recipes, platform: str) -> Build | None:
    folder = package_folder(name, inventory)
    source = text_if_any(folder / "version.py") if folder else ""
    dist = _dist_of(name, version_in(source), inventory)
    conda = next((package for package in inventory.conda if dist and package.name == dist.conda_owner), None)
    # The manager's record comes first: conda-forge's torch calls itself 2.0.0.post200, and its torchvision 0.15.2a0.
    package = conda or dist
    version = parse_version(package.version if package else version_in(source) or "")
    if version is None:
        return None
    build = Build(
        name,
        Version(version.public),
        variant_in(source, is_torch=name == "torch") or Variant.parse(version.local),
        source="installed",
        local=version.local,
        requires=(),
    )
    build = _for_platform(_with_metadata(build, dist, conda, recipes), inventory, platform)
    if name == "torch":
        return _with_archs(build, folder, inventory, recipes, platform)
    return _with_torch_range(build, conda)


def _with_metadata(build: Build, dist: Dist | None, conda: CondaPackage | None, recipes: Recipes) -> Build:
    if dist:
        build = replace(build, requires=dist.requires)
    if conda is None:
        return build
    return replace(
        build,
        variant=build.variant or recipes.conda_variant(conda.build),
        route="conda",
        index=conda.channel,
        build_string=conda.build,
        channel_style=recipes.channel_style_of(conda.build),
    )


def _for_platform(build: Build, inventory: Inventory, platform: str) -> Build:
    python = inventory.layout.python
    build = replace(build, pythons=frozenset([python.abi] if python else []))
    if platform == "macos-arm64" and build.variant and build.variant.backend == "cpu":
        return replace(build, variant=MPS)
    return build


def _with_archs(torch: Build, folder: Path | None, inventory: Inventory, recipes: Recipes, platform: str) -> Build:
    if device_packages(torch.requires or ()):
        return replace(torch, archs=installed_devices(torch.requires or (), inventory.dists), basis="wheel")
    if folder and (archs := archs_in(text_if_any(folder.parent / KERNELS_HEADER))):
        return replace(torch, archs=archs, basis="wheel")
    # The recipes know published builds. They would be wrong about one that was built from source.
    if torch.version.is_prerelease or (torch.local and Variant.parse(torch.local) is None):
        return torch
    return replace(torch, archs=recipes.archs(torch.version, torch.variant, platform, torch.channel_style))


def _with_torch_range(companion: Build, conda: CondaPackage | None) -> Build:
    if conda:
        return replace(companion, needs_torch=torch_range(conda.depends))
    return replace(companion, needs_torch=torch_needed_by(companion.requires or ()))


def _dist_of(name: str, stated: str | None, inventory: Inventory) -> Dist | None:
    """Where two versions are recorded, choose the one whose files are in place."""
    dists = [dist for dist in inventory.dists if dist.name == name]
    public = (stated or "").partition("+")[0]
    exact = [dist for dist in dists if dist.version == stated]
    close = [dist for dist in dists if dist.version.partition("+")[0] == public]
    return next(iter([*exact, *close, *dists]), None)


def lost_packages(live: Environment, stage: Layout, plan: Plan) -> list[str]:
    """List the packages that are gone or different in the stage, although the plan does not name them."""
    sites = [live.layout.site_dirs[0], stage.site_dirs[0]]
    env = {**own_environ(), "PIPAPI_PYTHON_LOCATION": sys.executable, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    script = script_path("pip_view")
    # pip-api runs `python -m pip`, which would take a pip.py in the user's folder.
    finished = run([sys.executable, script, *sites], timeout=300, env=env, cwd=Path(script).parent)
    if not finished.ok:
        return []  # pip gives up on some broken metadata, and then has no opinion.
    before, after = map(_normalized, json.loads(finished.stdout))
    planned = _planned_names(live, plan)
    return [
        f"{name} {version}" for name, version in before.items() if name not in planned and after.get(name) != version
    ]


def _normalized(versions: dict[str, str]) -> dict[str, str]:
    return {canonicalize_name(name): version for name, version in versions.items()}


def _planned_names(live: Environment, plan: Plan) -> set[str]:
    changed = {change.name for change in plan.changes or ()}
    provided = {name for package in live.conda if package.name in changed for name in package.provides}
    return changed | provided | {substitute.name for substitute in plan.substitutes}
