"""Turns dependency files into a request. torchfix chooses the torch family, and keeps the rest as written."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain, filterfalse

from packaging.markers import Marker
from packaging.requirements import Requirement

from torchfix.inputs.specs import conda_request, python_of, request_from, with_torch, with_typed
from torchfix.inputs.values import bad_line, checked_requirement
from torchfix.model.build import Artifact
from torchfix.model.declared import Declared, Line, Marked
from torchfix.model.environment import Origin
from torchfix.model.recipes import Recipes
from torchfix.model.redaction import redact
from torchfix.model.request import Request, Sources, Stated, name_of
from torchfix.model.settings import Index
from torchfix.model.specs import (
    all_markers,
    any_marker,
    as_requirement,
    contradict,
    holds,
    parsed,
    pinned_variants,
    with_marker,
)
from torchfix.model.text import join_words
from torchfix.model.variant import Variant, VersionTuple, dotted
from torchfix.rules.declared import TORCH_INDEX

_MOST_COMPARED = 20
"""How many lines for one package a new line is compared with, so that a huge file is still read quickly."""
_NAMES_TORCH = re.compile(r"/torch\w*(\.html)?/?$")
_NAMES_A_VARIANT = re.compile(r"\b(cu\d+|cpu|xpu|rocm[\d.]*)\b")
IndexProbe = Callable[[Index, Declared], bool | None]
"""Says whether an index has torch, or None if it cannot be asked."""

_OLDEST_PYTHON = (3, 7, 0)


class RequestBuilder:
    """Builds the request and the sources for one platform. `notes` then lists what was changed or not used."""

    def __init__(
        self, declared: Declared, recipes: Recipes, platform: str, *, relax: bool, lists_torch: IndexProbe | None = None
    ) -> None:
        """`lists_torch` asks an index whether it has torch. Without it, an index is judged by its address."""
        self.recipes = recipes
        self.platform = platform
        self.relax = relax
        self.notes = list(declared.notes)
        self.declared = _with_implied(for_platform(declared, platform), recipes)
        self._official_index = recipes.lists["torch_index"][-1]
        self._lists_torch = lists_torch

    def sources(self, sources: Sources) -> Sources:
        """Add the files' PyTorch mirror and channels, unless the command line gives its own."""
        roots = [match["root"] for url, match in self._torch_indexes.items() if not self._is_page(url)]
        mirror = next((root for root in roots if not root.startswith(self._official_index)), None)
        if any("torch" in index.packages and index.url for index in self.general.sources):
            mirror = "none"
        return replace(
            sources,
            torch_index=sources.torch_index or mirror,
            channels=sources.channels or self.declared.channels,
            also_default_channels=bool(self.declared.channels and not sources.channels),
        )

    @cached_property
    def general(self) -> Declared:
        """What the files say, without PyTorch's own index. The torch family is not tied to any mirror of that."""
        declared = self.declared
        main = declared.index_url
        extras = declared.extra_index_urls
        if main and (main.text in self._torch_indexes or self._is_official(main.text)):
            extras = (main, *extras)
            main = None
        return replace(
            declared,
            index_url=main,
            extra_index_urls=tuple(line for line in extras if not self._is_official(line.text)),
            find_links=tuple(line for line in declared.find_links if not self._is_official(line.text)),
            sources=tuple(filter(None, map(self._as_general, declared.sources))),
            origins=tuple(filter(self._outlasts_the_stack, declared.origins)),
        )

    def _as_general(self, index: Index) -> Index | None:
        if not (index.url in self._torch_indexes or self._is_official(index.url)):
            return index
        packages = tuple(filterfalse(self._comes_with_torch, index.packages))
        if self._is_official(index.url) or index.kind == "explicit":
            return replace(index, kind="explicit", packages=packages) if packages else None
        return replace(index, kind="pooled" if index.kind == "main" else index.kind, packages=packages, may_deny=True)

    def _outlasts_the_stack(self, origin: Origin) -> bool:
        """A lock's source for one variant of torch may be the wrong one for this machine."""
        place = origin.index or (origin.file and origin.file.url) or ""
        if self._is_official(place) or (origin.name in self.recipes.family and not origin.index):
            return False
        is_extension = any(origin.name in row.names for row in self.recipes.extension)
        return not ((is_extension or self._comes_with_torch(origin.name)) and _NAMES_A_VARIANT.search(place))

    def _comes_with_torch(self, name: str) -> bool:
        return name in self.recipes.family or self.recipes.is_listed("torch_runtime", name)

    def _is_official(self, url: str) -> bool:
        return url.startswith(self._official_index)

    def _is_page(self, url: str) -> bool:
        """Say whether this is a folder of links for one variant, and not a part of an index like PyTorch's."""
        pages = [line.text for line in self.declared.find_links]
        pages += [index.url for index in self.declared.sources if index.is_flat]
        return url in pages and not _NAMES_TORCH.search(url)

    @cached_property
    def _torch_indexes(self) -> dict[str, re.Match[str]]:
        """Find PyTorch's index and its mirrors. Other projects also name their folders after variants."""
        matches = {line.text: TORCH_INDEX.fullmatch(line.text) for line in self.declared.indexes}
        return {url: match for url, match in matches.items() if match and self._has_torch(url)}

    def _has_torch(self, url: str) -> bool:
        if self._is_official(url) or _NAMES_TORCH.search(url):
            return True
        answer = self._lists_torch and self._lists_torch(Index(url, is_flat=self._is_page(url)), self.declared)
        if answer is None:
            return "torch" in url
        return bool(answer)

    def request(self, typed: Sequence[str]) -> Request:
        """Build the request. A SPEC in `typed`, from the command line, outranks the files on the same package."""
        request = self._request_of_files()
        if typed:
            request = with_typed(request, request_from(typed, self.recipes))
        return self._with_variant(request)

    def _request_of_files(self) -> Request:
        declared = self.declared
        pip = self._pip_requirements()
        conda = conda_request(declared.conda, self.recipes, pip_has_torch="torch" in _names(pip))
        self.notes += conda.notes
        overrides = self._usable_overrides()
        all_lines = self._overridden([*conda.requirements, *pip], overrides)
        lines = self._without_contradictions(all_lines)
        python, python_range = python_of(line.text for line in lines)
        specs = [line.text for line in lines if name_of(line.text) != "python"]
        for_conda = _as_requirements(line for line in declared.conda if line.text in conda.other_specs)
        return Request(
            with_torch(specs),
            python=python,
            python_range=python_range or declared.python,
            variant=None if pinned_variants(specs) else conda.family.variant,
            cuda_range=conda.family.cuda_range,
            route="conda" if declared.is_conda else "auto",
            constraints=_texts(declared.constraints),
            overrides=_texts(overrides),
            conda_specs=(*conda.other_specs, *conda.family.conda_specs),
            conda_builds=conda.family.conda_builds,
            wheels=self._wheels(pip, conda.requirements),
            direct=_texts(declared.direct),
            hashes=self._hashes(),
            variables=tuple(f"{name}={value}" for name, value in declared.variables.items()),
            movable=_movable([*lines, *declared.constraints]),
            stated=(*_stated([*all_lines, *for_conda]), *_stated(declared.constraints, is_constraint=True)),
        )

    def _pip_requirements(self) -> list[Line]:
        kept = []
        runtime = []
        for line in map(self._link_as_pin, self.declared.pip):
            if self.recipes.is_listed("torch_runtime", name_of(line.text)):
                runtime.append(name_of(line.text))
            elif self.recipes.is_listed("phantom_pins", line.text):
                self.notes.append(f"{line.text} is left out: no such release exists ({line.where}).")
            else:
                kept.append(line)
        if runtime:
            self.notes.append(f"Left out, because torch pins its own versions: {join_words(runtime)}.")
        return kept

    def _link_as_pin(self, line: Line) -> Line:
        """A link to a wheel on PyTorch's index fits one Python and one platform, so only its version is kept."""
        requirement = parsed(line.text)
        if not (requirement.url or "").startswith(self._official_index):
            return line
        version = re.fullmatch(r"[^-]+-(\d+(?:\.\w+)*(?:\+[\w.]+)?)-.*\.whl", Artifact(requirement.url or "").filename)
        if version is None:
            return line
        pin = f"{requirement.name}=={version[1]}"
        self.notes.append(f"{pin} is used in place of the link at {line.where}.")
        return replace(line, text=str(checked_requirement(with_marker(pin, requirement.marker), line.where)))

    def _usable_overrides(self) -> list[Line]:
        """An override for another platform removes its package here. The torch family cannot be removed."""
        overrides = [self._link_as_pin(line) for line in self.declared.overrides]
        applying = _names(filter(self._requirement_applies, overrides))
        usable = []
        for line in overrides:
            name = name_of(line.text)
            if name not in self.recipes.family or self._requirement_applies(line):
                usable.append(line)
            elif name not in applying:
                self.notes.append(f"The override {line.text} is ignored: it would remove {name} ({line.where}).")
        return usable

    def _overridden(self, lines: Sequence[Line], overrides: Sequence[Line]) -> list[Line]:
        """Put each override in place of the requirements for its package. torch is always required."""
        if "torch" in _names(overrides) - _names(lines):
            lines = [Line("torch", ""), *lines]
        result = []
        for line in lines:
            replacements = [override for override in overrides if name_of(override.text) == name_of(line.text)]
            # A locked version already meets the overrides.
            if line.is_locked or not replacements:
                result.append(line)
                continue
            for override in filter(self._requirement_applies, replacements):
                self.notes.append(f"The override {redact(override.text)} is used ({override.where}).")
                result.append(replace(override, text=_apply_override(line.text, override.text)))
        return result

    def _without_contradictions(self, lines: Iterable[Line]) -> list[Line]:
        """A package may be listed several times, as long as one version can satisfy every line."""
        kept: dict[str, list[Line]] = {}
        for line in lines:
            earlier = kept.setdefault(name_of(line.text), [])
            for other in earlier[:_MOST_COMPARED]:
                if contradict(other.text, line.text):
                    self._drop_for(other, line)
                    earlier.remove(other)
            if all(other.text != line.text for other in earlier[:_MOST_COMPARED]):
                earlier.append(line)
        return list(chain.from_iterable(kept.values()))

    def _drop_for(self, earlier: Line, later: Line) -> None:
        if not self.relax:
            problem = f"{later.text} contradicts {earlier.text} ({earlier.where})"
            raise bad_line(later.where, problem, "Remove one of them, or add --relax to keep the later one.")
        self.notes.append(f"{earlier.text} is replaced by the later {later.text} ({later.where}).")

    def _wheels(self, pip: Sequence[Line], conda: Sequence[Line]) -> tuple[str, ...]:
        """Name the packages that pip installs. One that both lists have comes from conda, unless a pin has a +tag."""
        if not self.declared.is_conda:
            return ()
        excluded = {"python"}
        if not pinned_variants(line.text for line in pip):
            excluded |= _names(conda)
        names = dict.fromkeys(name_of(line.text) for line in pip)
        return tuple(name for name in names if name not in excluded)

    def _hashes(self) -> tuple[str, ...]:
        """A package that is pinned on several lines may have any of their hashes."""
        allowed: dict[str, list[str]] = {}
        for line in (*self.declared.pip, *self.declared.constraints):
            if line.hashes:
                allowed.setdefault(name_of(line.text), []).extend(line.hashes)
        family = [name for name in allowed if name in self.recipes.family]
        if family and not self.declared.requires_hashes:
            self.notes.append(f"The hashes of {join_words(family)} are ignored, because torchfix chooses the build.")
        return tuple(" ".join([name, *dict.fromkeys(allowed[name])]) for name in allowed if name not in family)

    def _with_variant(self, request: Request) -> Request:
        if request.variant or pinned_variants(request.specs) or "torch" in request.movable:
            return request
        return replace(request, variant=self._variant_of_indexes())

    def _variant_of_indexes(self) -> Variant | None:
        indexes = {match["variant"]: url for url, match in self._torch_indexes.items() if match["variant"]}
        if len(indexes) > 1:
            self.notes.append(f"The file names indexes for {join_words(indexes)}, so the machine decides the variant.")
        if len(indexes) != 1:
            return None
        tag, url = indexes.popitem()
        if self._is_official(url):
            self.notes.append(f"The variant is {tag}, and only torch's own packages come from {redact(url)}.")
        else:
            self.notes.append(f"The variant is {tag}, because torch is on {redact(url)}.")
        return Variant.parse(tag)

    def _requirement_applies(self, line: Line) -> bool:
        return may_apply(line, self.platform)


def _with_implied(declared: Declared, recipes: Recipes) -> Declared:
    """Request what only a lock's other packages or a local project need, if it must be known before resolving."""
    locked = [line for line in (*declared.pip, *declared.constraints) if line.is_locked]
    locked_names = _names(locked)
    pip = [*declared.pip, *(line for line in locked if name_of(line.text) in recipes.family)]
    for line in declared.indirect:
        name = name_of(line.text)
        if name not in locked_names and (name in recipes.family or parsed(line.text).url):
            pip.append(line)

    def is_chosen_anew(line: Line) -> bool:
        name = name_of(line.text)
        return line.is_locked and (name in recipes.family or recipes.is_listed("torch_runtime", name))

    return replace(declared, pip=tuple(pip), constraints=tuple(filterfalse(is_chosen_anew, declared.constraints)))


def _movable(lines: Sequence[Line]) -> tuple[str, ...]:
    """Name the packages that only a lock limits."""
    limited = [line for line in lines if parsed(line.text).specifier]
    by_user = _names(line for line in limited if not line.is_locked)
    return tuple(sorted(_names(limited) - by_user))


def _as_requirements(conda_lines: Iterable[Line]) -> list[Line]:
    return [replace(line, text=text) for line in conda_lines if (text := as_requirement(line.text))]


def _stated(lines: Iterable[Line], *, is_constraint: bool = False) -> tuple[Stated, ...]:
    stated = (Stated(redact(line.text), line.file, line.where, is_constraint) for line in lines if line.file)
    return tuple(dict.fromkeys(stated))


def _apply_override(spec: str, override: str) -> str:
    """The override gives the versions. The requirement keeps its extras and its marker."""
    original = parsed(spec)
    result = Requirement(override)
    result.extras |= original.extras
    if original.marker:
        result.marker = Marker(all_markers(original.marker, result.marker))
    return str(result)


def _texts(lines: Iterable[Line]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(line.text for line in lines))


def _names(lines: Iterable[Line]) -> set[str]:
    return {name_of(line.text) for line in lines}


def for_platform(declared: Declared, platform: str) -> Declared:
    """Leave out the lines for other platforms. A marker that depends on Python is written into its line."""
    return replace(
        declared,
        pip=_requirements(declared.pip, platform),
        indirect=_requirements(declared.indirect, platform),
        constraints=_requirements(declared.constraints, platform),
        direct=tuple(_direct(line, platform) for line in _possible(declared.direct, platform)),
        conda=_possible(declared.conda, platform),
        extra_index_urls=_possible(declared.extra_index_urls, platform),
        find_links=_possible(declared.find_links, platform),
        sources=_possible(declared.sources, platform),
        origins=_possible(declared.origins, platform),
    )


def may_apply(requirement: Line, platform: str) -> bool:
    """Tell whether the marker in a requirement is true on a platform, with any Python."""
    return bool(_pythons(str(parsed(requirement.text).marker or ""), platform))


def _possible(lines: Iterable[Marked], platform: str) -> tuple[Marked, ...]:
    return tuple(line for line in lines if _pythons(line.marker, platform))


def _requirements(lines: Iterable[Line], platform: str) -> tuple[Line, ...]:
    return tuple(_requirement(line, platform) for line in _possible(lines, platform) if may_apply(line, platform))


def _requirement(line: Line, platform: str) -> Line:
    pythons = any_marker(*_pythons(line.marker, platform))
    if not pythons:
        return replace(line, marker=None)
    requirement = Requirement(line.text)
    requirement.marker = Marker(all_markers(requirement.marker, pythons))
    return replace(line, text=str(requirement), marker=None)


def _direct(line: Line, platform: str) -> Line:
    if not any_marker(*_pythons(line.marker, platform)):
        return replace(line, marker=None)
    return replace(line, text=with_marker(line.text, line.marker), marker=None)


@cache
def _pythons(marker: str | None, platform: str) -> tuple[str, ...]:
    """Return a marker for each range of Pythons in which this one is true. A lock's own may be a page long.

    There is no range if it is never true, and one empty marker if it always is.
    """
    if not marker:
        return ("",)
    ranges: list[list[str]] = []
    was_true = False
    for version in _turning_points(marker):
        is_true = holds(marker, platform, dotted(version))
        if is_true and version == _OLDEST_PYTHON:
            ranges.append([])
        elif is_true and not was_true:
            ranges.append([f"python_full_version >= '{dotted(version)}'"])
        elif was_true and not is_true:
            ranges[-1].append(f"python_full_version < '{dotted(version)}'")
        was_true = is_true
    return tuple(" and ".join(bounds) for bounds in ranges)


def _turning_points(marker: str) -> list[VersionTuple]:
    """List the versions of Python at which a marker may change its value."""
    points = {_OLDEST_PYTHON}
    for minor, patch in re.findall(r"\b3\.(\d{1,3})(?:\.(\d{1,3}))?", marker):
        points |= {(3, int(minor), 0), (3, int(minor) + 1, 0), (3, int(minor), int(patch or 0))}
        points.add((3, int(minor), int(patch or 0) + 1))
    return sorted(point for point in points if point >= _OLDEST_PYTHON)
