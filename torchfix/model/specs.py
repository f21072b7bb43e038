"""Versions, markers, requirements, package metadata and conda's specs."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from torchfix.model.build import Build
from torchfix.model.environment import Environment
from torchfix.model.request import Request
from torchfix.model.variant import CPU, Variant, dotted, version_tuple

ALWAYS = "os_name != ''"
NEVER = "os_name == ''"
"""Markers have no words for true and false."""
_COMPARISON = re.compile(r'(?:\w+|"[^"]*") (?:[<>=!~]+|in|not in) (?:\w+|"[^"]*")')
_SYSTEMS = {
    "linux": ("linux", "Linux", "posix"),
    "macos": ("darwin", "Darwin", "posix"),
    "windows": ("win32", "Windows", "nt"),
}
specifier_of = cache(SpecifierSet)
version_of = cache(Version)

parsed = cache(Requirement)

KERNELS_HEADER = "torch/include/ATen/cuda/CUDAConfig.h"


def marker_values(platform: str, python: str) -> dict[str, str]:
    """Return the values that environment markers have on a platform with a given Python."""
    system, processor = platform.split("-")
    sys_platform, platform_system, os_name = _SYSTEMS[system]
    full = python
    if python.count(".") < 2:
        full += ".0"
    if system == "windows":
        processor = "AMD64"
    return {
        "sys_platform": sys_platform,
        "platform_system": platform_system,
        "os_name": os_name,
        "platform_machine": processor,
        "python_version": ".".join(python.split(".")[:2]),
        "python_full_version": full,
        "implementation_version": full,
        "implementation_name": "cpython",
        "platform_python_implementation": "CPython",
        "extra": "",
    }


def holds(marker: Marker | str | None, platform: str, python: str, extras: Iterable[str] = ()) -> bool:
    """Say whether a marker is true on a platform, with no extra or with one of these. An invalid one never is."""
    return not marker or any(_evaluate(str(marker), platform, python, extra) for extra in ("", *extras))


def is_valid_marker(marker: Marker | str | None) -> bool:
    """Say whether a marker can be evaluated. `python_version ~= "3"` can be parsed, but has no meaning."""
    return not marker or _evaluate(str(marker), "linux-x86_64", "3.12", "") is not None


def without_invalid_tests(marker: str) -> Marker:
    """Count each comparison that has no meaning as true, as uv does with a package's metadata."""
    return Marker(_COMPARISON.sub(lambda test: test[0] if is_valid_marker(test[0]) else ALWAYS, marker))


@cache
def _evaluate(marker: str, platform: str, python: str, extra: str) -> bool | None:
    try:
        return Marker(marker).evaluate(marker_values(platform, python) | {"extra": extra})
    except (ValueError, KeyError, SyntaxError, RecursionError):
        return None


def with_marker(requirement: str, marker: object) -> str:
    """Append an environment marker, if there is one. A URL needs the space before the semicolon."""
    if not marker:
        return requirement
    return f"{requirement} ; {marker}"


def all_markers(*markers: object) -> str:
    """Return the marker that is true where all of these are. Empty ones are skipped."""
    return " and ".join(f"({marker})" for marker in markers if marker)


def any_marker(*markers: str) -> str:
    """Return the marker that is true where any of these is. An empty one is true everywhere."""
    if not all(markers):
        return ""
    return " or ".join(f"({marker})" for marker in markers)


def platform_marker(platform: str) -> str:
    """Return the marker that is true on one platform."""
    values = marker_values(platform, "3")
    return "sys_platform == '{sys_platform}' and platform_machine == '{platform_machine}'".format_map(values)


@cache
def within(version: Version, specifier: str | None) -> bool:
    """Say whether a specifier allows a version. No specifier allows every version."""
    return specifier_of(specifier or "").contains(version, prereleases=True)


def parse_version(text: str) -> Version | None:
    """Return the version that a text gives, or None if it is not one."""
    try:
        return version_of(text)
    except InvalidVersion:
        return None


def public_version(text: str) -> Version | None:
    """Return a version without its local tag, or None if it does not follow PEP 440."""
    return parse_version(text.partition("+")[0])


def specifier_in(text: str) -> SpecifierSet | None:
    """Return a range of versions, or None if it does not follow PEP 440."""
    try:
        return SpecifierSet(text)
    except InvalidSpecifier:
        return None


def applying(specs: Iterable[str], platform: str, python: str) -> list[Requirement]:
    """Return the requirements whose markers are true on this platform and Python."""
    return [need for need in map(parsed, specs) if holds(need.marker, platform, python)]


def on(name: str, requirements: Iterable[Requirement]) -> list[Requirement]:
    """Return the requirements on the package with this canonical name."""
    return [need for need in requirements if canonicalize_name(need.name) == name]


def pinned_variant(requirement: Requirement) -> Variant | None:
    """Return the variant that a requirement names in its local tag, as `torch==2.10.0+cu128` does."""
    tags = (clause.version.partition("+")[2] for clause in requirement.specifier if clause.operator != "!=")
    return next(filter(None, map(Variant.parse, tags)), None)


def pinned_variants(specs: Iterable[str]) -> list[Variant]:
    """Return every variant that these requirements name in their local tags."""
    return [variant for spec in specs if (variant := pinned_variant(parsed(spec)))]


def allows(requirements: Sequence[Requirement], build: Build) -> bool:
    """Return whether a build meets every requirement. A pre-release must be installed already or asked for."""
    # AMD publishes some stable builds of torchvision under the number of their source tree, such as 0.29.0a0.
    is_stable = build.source == "installed" or (build.variant is not None and build.variant.is_amds_own)
    if build.version.is_prerelease and not is_stable:
        asked_for = any(need.url or need.specifier.prereleases for need in requirements)
        if not asked_for:
            return False
    return all(_meets(need, build) for need in requirements)


def _meets(requirement: Requirement, build: Build) -> bool:
    """`torch==2.10.0+cu128` also matches the default index's 2.10.0, which is a cu128 build with no tag."""
    spellings = [build.full_version]
    if tag := build.local or build.variant:
        spellings.append(f"{build.version}+{tag}")
    if build.variant is None and (wanted := pinned_variant(requirement)):
        # The wheel has not been read yet, so it may still turn out to be that variant.
        spellings.append(f"{build.version}+{wanted}")
    return any(requirement.specifier.contains(version, prereleases=True) for version in spellings)


def allows_variant(request: Request, variant: Variant) -> bool:
    """Return whether a request's variant and CUDA range allow this variant."""
    if request.variant not in (None, variant):
        return False
    if request.cuda_range and variant.is_cuda:
        return within(Version(dotted(variant.version)), request.cuda_range)
    return True


def bounds(specifier: SpecifierSet) -> list[Version]:
    """Return the versions that a specifier names, without local tags or wildcards."""
    return list(filter(None, (public_version(clause.version.removesuffix(".*")) for clause in specifier)))


def can_hold_together(one: SpecifierSet, other: SpecifierSet) -> bool:
    """Return whether some version meets both specifiers."""
    both = one & other
    edges = bounds(both)
    # Two ranges that overlap do so at a bound, just above one, or at zero.
    samples = [Version("0"), *edges, *(Version(f"{edge.base_version}.0.0.1") for edge in edges)]
    return any(both.contains(sample, prereleases=True) for sample in samples)


def _assigned(source: str, name: str) -> str | None:
    match = re.search(rf"""^{name}\s*(?::[^=\n]+)?=\s*['"]([^'"\n]+)['"]""", source, re.MULTILINE)
    if match is None:
        return None
    return match[1]


def version_in(version_py: str) -> str | None:
    """Return the `__version__` that a `version.py` assigns."""
    return _assigned(version_py, "__version__")


def variant_in(version_py: str, *, is_torch: bool) -> Variant | None:
    """Read the variant from a `version.py`. A companion gives it only as the version's local tag."""
    tag = (version_in(version_py) or "").partition("+")[2]
    tagged = Variant.parse(tag)
    if not is_torch:
        return tagged
    if cuda := _assigned(version_py, "cuda"):
        return Variant.cuda(cuda)
    # `hip` stopped following ROCm's own numbers, so the tag and `rocm` come first.
    if rocm := _assigned(version_py, "rocm") or _assigned(version_py, "hip"):
        return tagged or Variant("rocm", version_tuple(rocm)[:2])
    if _assigned(version_py, "xpu"):
        return Variant("xpu")
    if version_in(version_py):
        return tagged or CPU
    return None


def archs_in(header: str) -> tuple[str, ...] | None:
    """Read the GPU architectures from the -gencode flags in CUDAConfig.h."""
    flags = re.search(r"define\s+NVCC_FLAGS_EXTRA\s+(.*)", header)
    if flags is None:
        return None
    codes = re.findall(r"code=(\[[^\]]*\]|[^;\s]+)", flags[1])
    return tuple(dict.fromkeys(re.findall(r"(?:sm|compute)_\d+[af]?", " ".join(codes)))) or None


def device_packages(requires: Iterable[str]) -> dict[str, list[Requirement]]:
    """Return the packages with the kernels for each AMD GPU. A wheel of AMD's has none, and names them as extras."""
    packages: dict[str, list[Requirement]] = {}
    for line in requires:
        if extra := re.search(r"extra *== *.device-(gfx\w+)", line):
            packages.setdefault(extra[1], []).extend(valid_requirements([line.partition(";")[0]]))
    return packages


def headers_in(metadata: str) -> dict[str, list[str]]:
    """Return the one-line fields of core metadata by lower-case name, much faster than the email parser."""
    fields: dict[str, list[str]] = {}
    for line in re.split(r"\r?\n\r?\n", metadata, maxsplit=1)[0].splitlines():
        name, colon, value = line.partition(":")
        if colon and not name[:1].isspace():
            fields.setdefault(name.lower(), []).append(value.strip())
    return fields


def resolver_lines(fields: dict[str, list[str]]) -> tuple[str, ...]:
    """Return the lines of the metadata that a resolver reads."""
    lines = []
    for name in ("requires-dist", "requires-python", "provides-extra"):
        lines += [f"{name.title()}: {value}" for value in fields.get(name, ())]
    return tuple(lines)


def valid_requirements(lines: Iterable[str]) -> list[Requirement]:
    """Parse requirements, and skip the invalid ones."""
    found = []
    for line in lines:
        try:
            found.append(Requirement(line))
        except InvalidRequirement:
            continue
    for requirement in found:
        if not is_valid_marker(requirement.marker):
            requirement.marker = without_invalid_tests(str(requirement.marker))
    return found


def torch_needed_by(requires: Iterable[str]) -> str | None:
    """Return the torch versions that these requirements allow, as a specifier, or None for any."""
    about_torch = valid_requirements(line for line in requires if line.lower().startswith("torch"))
    for requirement in about_torch:
        if requirement.name == "torch" and "extra" not in str(requirement.marker):
            return str(requirement.specifier) or None
    return None


class CondaSpec(NamedTuple):
    """The parts of a spec such as `pytorch::pytorch=1.12=*cuda*`."""

    name: str
    version: str
    """The version with its operator. It is empty if any version will do."""
    build: str | None
    channel: str | None


@cache
def parse_conda_spec(text: str) -> CondaSpec | None:
    """Split a conda spec into its parts. Return None for text that is not one."""
    from rattler import MatchSpec, exceptions

    try:
        spec = MatchSpec(text)
    except (exceptions.InvalidMatchSpecError, UnicodeError):
        return None
    version = (spec.version or "").removeprefix("*")
    # To conda, the second word of any sentence is a version, and the rest of it a build.
    if not spec.name.normalized or re.fullmatch(r"\D+", version) or re.search(r"[;\s]", spec.build or ""):
        return None
    version = re.sub(r"^(?=\w)", "=", version)
    return CondaSpec(spec.name.normalized, version, spec.build, spec.channel.name if spec.channel else None)


def conda_name_of(text: str) -> str:
    """Return the package's name in a conda spec."""
    if spec := parse_conda_spec(text):
        return spec.name
    return text


def conda_range(text: str) -> str | None:
    """Return the versions that a conda spec allows as a PEP 440 specifier, or None if that cannot express them."""
    spec = parse_conda_spec(text)
    if spec is None:
        return None
    specifier = specifier_in(re.sub(r"(^=|(?<=,))(?=\w)", "==", spec.version))
    return None if specifier is None else str(specifier)


def as_requirement(conda_spec: str) -> str | None:
    """Return a conda spec's name and versions as a PEP 508 requirement. None if the name cannot be one."""
    line = conda_name_of(conda_spec) + (conda_range(conda_spec) or "")
    return line if valid_requirements([line]) else None


def torch_range(depends: Iterable[str]) -> str | None:
    """Return the versions of pytorch that a package's dependencies allow."""
    ranges = (conda_range(line) for line in depends if line.split()[0] == "pytorch")
    return ",".join(filter(None, ranges)) or None


def has_conda_spec(text: str, environment: Environment) -> bool:
    """Say whether one of the environment's conda packages matches a spec, by conda's own version rules."""
    package = environment.conda_package(conda_name_of(text))
    if package is None:
        return False
    from rattler import BuildString, MatchSpec, PackageRecord, exceptions

    build = BuildString.new_unchecked(package.build)
    try:
        record = PackageRecord(package.name, package.version, build, build_number=0, subdir="noarch")
        return MatchSpec(text).matches(record)
    except (exceptions.InvalidMatchSpecError, exceptions.InvalidVersionError, exceptions.InvalidPackageNameError):
        return False


def contradict(first: str, second: str) -> bool:
    """Say whether no release can meet both of two requirements on one package."""
    one = parsed(first)
    other = parsed(second)
    if one.marker and other.marker and one.marker != other.marker:
        return False
    tags = {pinned_variant(one), pinned_variant(other)} - {None}
    return len(tags) > 1 or not can_hold_together(_without_tags(one), _without_tags(other))


def _without_tags(requirement: Requirement) -> SpecifierSet:
    return SpecifierSet(re.sub(r"\+[\w.]+", "", str(requirement.specifier)))
