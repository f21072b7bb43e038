"""Turns SPECs into a request: those of the command line, which outrank the files, and those of conda's files."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchfix.inputs.values import URL_HINT, is_valid_url, parse_requirement, real_path, split_extras
from torchfix.model.declared import Line
from torchfix.model.errors import BadInputError
from torchfix.model.recipes import Recipes
from torchfix.model.redaction import redact
from torchfix.model.request import DEFAULT_SPECS, Request, name_of
from torchfix.model.specs import (
    CondaSpec,
    can_hold_together,
    conda_range,
    parse_conda_spec,
    pinned_variants,
    valid_requirements,
)
from torchfix.model.text import join_words
from torchfix.model.variant import CPU, Variant
from torchfix.system.urls import local_path

_EDITABLE = re.compile(r"(-e|--editable)[=\s]+")
_LOCATION = re.compile(r"[.~/]|[\w.-]+[/\\]|[a-z+]+://|[A-Za-z]:[/\\]")

_METAPACKAGES = {"pytorch-gpu": "cuda-version", "pytorch-cpu": "cpuonly"}
"""Each stands for pytorch and this spec."""


def parse_variant(text: str) -> Variant:
    """Parse the value of --variant, which may also be a CUDA version such as 12.6."""
    if variant := Variant.parse(text.lower()):
        return variant
    if re.fullmatch(r"\d{1,2}\.\d", text):
        return Variant.cuda(text)
    raise BadInputError("bad-usage", f"{text!r} is not a variant", "Give one such as cu126, rocm7.2, xpu or cpu.")


def request_from(specs: Iterable[str], recipes: Recipes) -> Request:
    """Parse SPECs in pip's or conda's spelling, such as `pytorch=2.5`, `pytorch-cuda=12.1` or `python<3.11`."""
    parts = [read_spec(text, recipes) for text in specs]
    requirements: list[str] = []
    conda_specs: list[str] = []
    conda_builds: list[str] = []
    direct: list[str] = []
    for part in parts:
        requirements += part.specs
        conda_specs += part.conda_specs
        conda_builds += part.conda_builds
        direct += part.direct
    if not (requirements or conda_specs or direct):
        requirements = list(DEFAULT_SPECS)
    python, python_range = python_of(requirements)
    variant, cuda_range = _variant_of(parts)
    return Request(
        with_torch([spec for spec in requirements if name_of(spec) != "python"]),
        python=python,
        python_range=python_range,
        variant=variant,
        cuda_range=cuda_range,
        conda_specs=tuple(conda_specs),
        conda_builds=tuple(conda_builds),
        direct=tuple(direct),
    )


def with_torch(specs: Sequence[str]) -> tuple[str, ...]:
    """Return the requirements without repeats, and with torch in front if they lack it."""
    if "torch" not in map(name_of, specs):
        specs = ["torch", *specs]
    return tuple(dict.fromkeys(specs))


def python_of(specs: Iterable[str]) -> tuple[str | None, str | None]:
    """Return the Python version that the requirements named `python` pin, or else the range that they allow."""
    ranges = [str(Requirement(spec).specifier) for spec in specs if name_of(spec) == "python"]
    allowed = ",".join(filter(None, ranges))
    pinned = list(dict.fromkeys(re.findall(r"==(\d+(?:\.\d+)*)", allowed)))
    version = max(pinned, key=len, default=None)
    if version is None:
        return None, allowed or None
    others = [clause for clause in allowed.split(",") if not clause.startswith("==")]
    agrees = all(f"{version}.".startswith(f"{other}.") for other in pinned)
    if not (agrees and allows_python(",".join(others), version)):
        raise BadInputError("bad-spec", f"No Python version matches {allowed}", "Keep one requirement for python.")
    return version, None


def allows_python(allowed: str, version: str) -> bool:
    """Tell whether a range has a release of a Python version, which may be a series such as 3.10."""
    return can_hold_together(SpecifierSet(allowed), SpecifierSet(f"=={version}.*"))


def _variant_of(parts: Sequence[Request]) -> tuple[Variant | None, str | None]:
    """Return the variant that the parts name, or else the range of CUDA versions that they allow."""
    variants = list(dict.fromkeys(part.variant for part in parts if part.variant))
    if len(variants) > 1:
        raise BadInputError("bad-usage", f"The request names both {join_words(variants)}", "Keep one of them.")
    if variants:
        return variants[0], None
    ranges = [part.cuda_range for part in parts if part.cuda_range is not None]
    if not ranges:
        return None, None
    return None, ",".join(filter(None, ranges))


def is_location(spec: str) -> bool:
    """Tell whether a SPEC is a folder, a source archive or a repository, such as `.[dev]` or `-e lib`."""
    if _EDITABLE.match(spec):
        return True
    return bool(_LOCATION.match(spec)) and not spec.endswith(".whl") and "::" not in spec


def direct_line(spec: str) -> str:
    """Return a SPEC that is a location as a line of a requirements file, with a URL for its path."""
    location, extras = split_extras(_EDITABLE.sub("", spec))
    url = _url_of(location)
    if not _EDITABLE.match(spec):
        return url + extras
    folder = local_path(url)
    if folder is None or not os.path.isdir(folder):
        message = f"{redact(location)} cannot be editable: it is not a local folder"
        raise BadInputError("bad-spec", message, "Give it without -e, or give the folder of its source.")
    return f"-e {url}{extras}"


def read_spec(text: str, recipes: Recipes) -> Request:
    """Return the part of a request that one SPEC gives."""
    if text.lower().endswith((".txt", ".in", ".yml", ".yaml", ".toml", ".lock", ".cfg")) and os.path.isfile(text):
        hint = f"Give it as -f {text}. Each file needs its own -f."
        raise BadInputError("bad-spec", f"{text} is a file, not a requirement", hint)
    if is_location(text):
        return Request((), direct=(direct_line(text),))
    name = re.split(r"[^\w.-]", text.strip().rpartition("::")[2])[0].lower()
    if recipes.is_listed("conda_cuda_selectors", name) and (conda := parse_conda_spec(text)):
        if re.fullmatch(r"=*\d+\.\d[\d.*]*", conda.version):
            return Request((), variant=Variant.cuda(conda.version))
        return Request((), cuda_range=conda_range(text) or "")
    if name == "cpuonly":
        return Request((), variant=CPU)
    return _read_package(text, recipes)


def _read_package(text: str, recipes: Recipes) -> Request:
    requirement = _requirement(text, recipes)
    if requirement is None:
        return Request((), conda_specs=(text.strip(),))
    if canonicalize_name(requirement.name) == "pytorch":
        requirement.name = "torch"
    conda = None if valid_requirements([text]) else parse_conda_spec(text)
    if conda and conda.build and canonicalize_name(requirement.name) in recipes.family:
        variant = _variant_of_build(conda.build, recipes)
        return Request((str(requirement),), variant=variant, conda_builds=(f"{conda.name}=*={conda.build}",))
    return Request((str(requirement),))


def _variant_of_build(build: str, recipes: Recipes) -> Variant | None:
    """A plain `py38` is on macOS's builds, and on those of a companion that go with every variant."""
    variant = recipes.conda_variant(build.strip("*"))
    if variant == CPU and "cpu" not in build:
        return None
    return variant


def _url_of(location: str) -> str:
    if "://" in location:
        if not is_valid_url(location):
            raise BadInputError("bad-spec", "One of the requested packages has an invalid URL", URL_HINT)
        return location
    path = real_path(location)
    if not os.path.exists(path):
        raise BadInputError("bad-spec", f"{location} does not exist", "Check the path.")
    return path.as_uri()


def _requirement(text: str, recipes: Recipes) -> Requirement | None:
    """Return None for a spec that only conda can read."""
    if text.endswith(".whl") and " @ " not in text and "@" not in text.split("/")[0]:
        url = _url_of(text)
        text = f"{url.rsplit('/', 1)[-1].split('-')[0]} @ {url}"
    try:
        return parse_requirement(text)
    except InvalidRequirement as error:
        if parse_conda_spec(text):
            return _from_conda_spec(text, recipes)
        message = f"{redact(text)!r} is not a requirement: {str(error).splitlines()[0]}"
        raise BadInputError(
            "bad-spec", message, "Write it as for pip, such as torch==2.5.1 or `name @ URL`."
        ) from error


def _from_conda_spec(text: str, recipes: Recipes) -> Requirement | None:
    conda = parse_conda_spec(text)
    versions = conda_range(text)
    if conda is None or versions is None:
        return None
    chosen_by_torchfix = recipes.python_name(conda.name) in (*recipes.family, "python")
    if (conda.build or conda.channel) and not chosen_by_torchfix:
        return None
    try:
        return Requirement(conda.name + versions)
    except InvalidRequirement:
        # conda allows names that pip does not, such as _libgcc_mutex.
        return None


def with_typed(files: Request, typed: Request) -> Request:
    """Add the command line's request to that of the files."""
    outranked = {name_of(spec) for spec in typed.specs if spec != name_of(spec)}
    specs = [spec for spec in files.specs if name_of(spec) not in outranked]
    files = _without_locked(files, outranked)
    request = replace(
        _with_typed_python(files, typed),
        specs=with_torch([*specs, *typed.specs]),
        typed=typed.specs,
        overrides=tuple(line for line in files.overrides if name_of(line) not in outranked),
        conda_specs=(*files.conda_specs, *typed.conda_specs),
        conda_builds=(*files.conda_builds, *typed.conda_builds),
        direct=tuple(dict.fromkeys((*files.direct, *typed.direct))),
    )
    if typed.variant or pinned_variants(typed.specs):
        return replace(request, variant=typed.variant, cuda_range=typed.cuda_range)
    if typed.cuda_range is not None:
        return replace(request, cuda_range=typed.cuda_range)
    return request


def _without_locked(files: Request, names: set[str]) -> Request:
    """Drop the limits that a lock puts on these packages."""
    unlocked = names.intersection(files.movable)
    return replace(
        files,
        constraints=tuple(line for line in files.constraints if name_of(line) not in unlocked),
        movable=tuple(name for name in files.movable if name not in unlocked),
    )


def _with_typed_python(files: Request, typed: Request) -> Request:
    if typed.python:
        return replace(files, python=typed.python)
    if not typed.python_range or (files.python and allows_python(typed.python_range, files.python)):
        return files
    if files.python_range and can_hold_together(SpecifierSet(files.python_range), SpecifierSet(typed.python_range)):
        return replace(files, python=None, python_range=f"{files.python_range},{typed.python_range}")
    return replace(files, python=None, python_range=typed.python_range)


@dataclass(frozen=True)
class CondaRequest:
    """What the conda specs ask for."""

    family: Request
    """The variant, the CUDA range and the build strings of the torch family."""
    requirements: tuple[Line, ...]
    """The torch family and Python, as PEP 508 requirements."""
    other_specs: tuple[str, ...]
    notes: tuple[str, ...]


def conda_request(lines: Sequence[Line], recipes: Recipes, *, pip_has_torch: bool) -> CondaRequest:
    """Sort conda specs. If torch comes from pip alone, the CUDA packages are ordinary conda packages."""
    specs = _parsed(lines)
    selectors, spare_selectors = _variant_selectors({spec.name for _, spec in specs}, recipes, pip_has_torch)
    family: list[Line] = []
    python: list[Line] = []
    others: list[str] = []
    dropped: list[str] = []
    notes: list[str] = []
    for line, spec in specs:
        if spec.name == "python":
            python.append(Line(_python_requirement(spec, line), line.where))
            notes += _unused_parts(spec, line)
        elif line.is_locked and _follows_torch(spec.name, recipes):
            dropped.append(spec.name)
        elif recipes.python_name(spec.name) in recipes.family or spec.name in selectors:
            family.append(line)
            notes += _unused_channel(spec, line)
        elif spec.name in _METAPACKAGES:
            family += [Line(f"pytorch{spec.version}", line.where), Line(_METAPACKAGES[spec.name], line.where)]
        elif recipes.is_listed("conda_torch_parts", spec.name) or spec.name in spare_selectors:
            dropped.append(spec.name)
        else:
            others.append(line.text)
    request, disagreements = _family_request(family, recipes)
    requirements = (*_family_requirements(family, recipes), *python)
    return CondaRequest(request, requirements, tuple(others), (*notes, *disagreements, *_left_out(dropped)))


def _follows_torch(name: str, recipes: Recipes) -> bool:
    lists = ("conda_cuda_selectors", "conda_torch_parts", "torch_runtime")
    return any(recipes.is_listed(each, name) for each in lists)


def _left_out(names: Sequence[str]) -> Iterator[str]:
    if names:
        yield f"Left out, because the chosen torch build decides their versions: {join_words(names)}."


def _family_request(family: Sequence[Line], recipes: Recipes) -> tuple[Request, list[str]]:
    """An export shows what conda installed, which may be a mix of variants. Return the request for one, and notes."""
    parts = {line: read_spec(line.text, recipes) for line in family}
    naming = [line for line in family if parts[line].variant]
    deciding = min(naming, key=lambda line: _authority(parts[line]), default=None)
    specs = ["torch"]
    notes = []
    for line, part in parts.items():
        if deciding is None or part.variant in (None, parts[deciding].variant):
            specs.append(line.text)
        else:
            notes.append(f"{line.text} is for {part.variant} ({line.where}), but {deciding.text} decides the variant.")
    return request_from(specs, recipes), notes


def _authority(part: Request) -> tuple[bool, bool, bool]:
    """A GPU variant comes before the CPU's. Then torch's build string comes first, and a companion's last."""
    return part.variant == CPU, "torch" not in part.names, bool(part.specs)


def _parsed(lines: Sequence[Line]) -> list[tuple[Line, CondaSpec]]:
    return [(line, spec) for line in lines if (spec := parse_conda_spec(line.text))]


def _variant_selectors(names: set[str], recipes: Recipes, pip_has_torch: bool) -> tuple[list[str], list[str]]:
    """Return the packages that choose the variant, and the CUDA selectors that the first one makes needless."""
    if pip_has_torch and names.isdisjoint({"pytorch", *_METAPACKAGES}):
        return [], []
    cuda_selectors = [name for name in recipes.lists["conda_cuda_selectors"] if name in names]
    return ["cpuonly", *cuda_selectors[:1]], cuda_selectors[1:]


def _family_requirements(family: Sequence[Line], recipes: Recipes) -> list[Line]:
    requirements = []
    for line in family:
        requirements += [
            Line(spec, line.where, is_locked=line.is_locked) for spec in read_spec(line.text, recipes).specs
        ]
    if family and "torch" not in (name_of(line.text) for line in requirements):
        requirements.insert(0, Line("torch", family[0].where))
    return requirements


def _python_requirement(spec: CondaSpec, line: Line) -> str:
    if exact := re.fullmatch(r"=*(\d+\.\d+(?:\.\d+)?)(?:\.?\*)?", spec.version):
        return f"python=={exact[1]}"
    # `python=3` is a range, and must not be read as a pin.
    return "python" + re.sub(r"^==(\d+)\.\*$", r"~=\1.0", conda_range(line.text) or "")


def _unused_parts(spec: CondaSpec, line: Line) -> Iterator[str]:
    if conda_range(line.text) is None:
        yield f"{line.text} is ignored ({line.where}). Use --python to choose a version."
    elif spec.build:
        yield f"The build string of {line.text} is ignored ({line.where})."
    yield from _unused_channel(spec, line)


def _unused_channel(spec: CondaSpec, line: Line) -> Iterator[str]:
    if spec.channel:
        yield f"The channel of {redact(line.text)} is ignored: torchfix chooses it ({line.where})."
