"""Which builds of torch fit, best first, and why the others do not. Nothing here does I/O."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from packaging.requirements import Requirement
from packaging.version import Version

from torchfix.model.build import Build
from torchfix.model.finding import Code, Constraint, Finding, Pin, Refetch, RuleOut, of_kind
from torchfix.model.machine import Machine, Python, gpus_of
from torchfix.model.plan import Candidate, Rejection
from torchfix.model.recipes import Architecture, Recipes
from torchfix.model.request import Request, name_of
from torchfix.model.specs import (
    allows,
    allows_variant,
    applying,
    can_hold_together,
    device_packages,
    on,
    parsed,
    pinned_variant,
    pinned_variants,
)
from torchfix.model.text import join_words
from torchfix.model.variant import CPU, MPS, VersionTuple, version_tuple
from torchfix.rules.fit import (
    accepts_variant,
    accepts_version,
    check_fit,
    check_system,
    floor_of,
    native_cuda,
    pairs_for,
)


@dataclass(frozen=True)
class RankingContext:
    """A request, the machines, the available builds and Pythons, and what failed attempts have ruled out."""

    request: Request
    machines: tuple[Machine, ...]
    builds: tuple[Build, ...]
    pythons: tuple[Python, ...]
    """In order of preference."""
    recipes: Recipes
    constraints: tuple[Constraint, ...] = ()
    near: Version | None = None
    """If set, prefer the torch version nearest to this one instead of the newest."""
    meant: str | None = None
    """The backend that an existing environment was made for."""

    @property
    def backend(self) -> str | None:
        """The backend that the plan must support, or None if there is no sign of a GPU."""
        return wanted_backend(self.request, self.machines) or self.meant


def wanted_backend(request: Request, machines: tuple[Machine, ...]) -> str | None:
    """Return the backend that the GPUs need or the request names, or None if there is no sign of a GPU."""
    if request.cpu:
        return "cpu"
    backends = [gpu.backend for gpu in gpus_of(machines)]
    if "cuda" in backends:
        # With an NVIDIA card and an integrated GPU, the user wants the card.
        return "cuda"
    if backends:
        return backends[0]
    if request.variant:
        return request.variant.backend
    if pinned := pinned_variants(request.specs):
        return pinned[0].backend
    if request.cuda_range is not None:
        return "cuda"
    return None


def assume_driver(machine: Machine, recipes: Recipes) -> tuple[Machine, str | None]:
    """Fill in an unknown NVIDIA driver. Return the machine, and a sentence that tells the user of the assumption."""
    if machine.driver or machine.cuda:
        return machine, None
    gpus = [gpu for gpu in machine.gpus if gpu.backend == "cuda"]
    default = recipes.branches[0].assumed.get(machine.system)
    if not default or not gpus:
        return machine, None
    driver = _nearest_supported_driver(default, [row for gpu in gpus if (row := recipes.arch(gpu.arch))])
    note = f"The {gpus[0].name}'s driver is unknown, and is assumed to be {driver}. Name it with --driver."
    return replace(machine, driver=driver), note


def _nearest_supported_driver(default: str, archs: list[Architecture]) -> str:
    driver = max([default, *(row.first_driver for row in archs if row.first_driver)], key=version_tuple)
    return min([driver, *(row.last_driver for row in archs if row.last_driver)], key=version_tuple)


@dataclass(frozen=True)
class Ranking:
    """The candidates that fit a request, best first, and the builds that were rejected."""

    candidates: tuple[Candidate, ...]
    rejections: tuple[Rejection, ...]
    """In the order that they would have had as candidates."""
    context: RankingContext
    order: "TorchOrder"

    @property
    def passed_over(self) -> tuple[Rejection, ...]:
        """The rejections that would have beaten the best candidate."""
        if not self.candidates:
            return self.rejections
        return self.before(self.candidates[0].torch)

    def before(self, torch: Build) -> tuple[Rejection, ...]:
        """Return the rejections of releases that are better than this one."""
        key = self.order.release_key(torch)
        return tuple(rejection for rejection in self.rejections if self.order.release_key(rejection.build) < key)


def rank(context: RankingContext) -> Ranking:
    """Check every torch build against the request and the machines, and sort the results."""
    screen = Screen(context)
    builds = screen.builds_of("torch")
    order = TorchOrder(context, builds, screen.native_cuda)
    verdicts = filter(None, (_check_group(group, screen, context) for group in _group_files(builds)))
    ranked = sorted(verdicts, key=order.key)
    candidates = tuple(verdict for verdict in ranked if isinstance(verdict, Candidate))
    rejections = tuple(verdict for verdict in ranked if isinstance(verdict, Rejection))
    return Ranking(candidates, rejections, context, order)


def _group_files(builds: list[Build]) -> list[list[Build]]:
    """One release can be many files: one for each Python, and the same again on another index."""
    groups = defaultdict(list)
    for build in builds:
        groups[build.version, build.variant, build.route, build.channel_style].append(build)
    return [sorted(group, key=source_key) for group in groups.values()]


def _check_group(group: list[Build], screen: "Screen", context: RankingContext) -> Candidate | Rejection | None:
    """Return the first Python and file that work, or else the first reason why one does not."""
    first_rejection = None
    for python in context.pythons:
        for build in group:
            if python.abi not in build.pythons or not screen.is_requested(build, python):
                continue
            verdict = screen.check(build, python)
            if isinstance(verdict, Candidate):
                return verdict
            first_rejection = first_rejection or verdict
    return first_rejection or _no_file_for_python(group[0], screen, context)


def _no_file_for_python(build: Build, screen: "Screen", context: RankingContext) -> Rejection | None:
    if not any(screen.is_requested(build, python) for python in context.pythons):
        # A build that the request itself excludes needs no explanation.
        return None
    names = join_words((python.abi for python in context.pythons), "or", limit=4)
    return Rejection(build, "python-unsupported", f"no build for Python {names}")


SortKey = tuple[Any, ...]
_SOURCE_ORDER = ("installed", "default", "torch-index", "channel")


def source_key(build: Build) -> int:
    """Prefer what is installed, then the default index, then PyTorch's index, then conda channels."""
    return _SOURCE_ORDER.index(build.source)


def _companion_merit(torch: Build, build: Build) -> SortKey:
    """The best is the installed companion, or else the newest one, preferring the variant that torch has."""
    return build.source == "installed", build.variant in (None, torch.variant), build.version, -source_key(build)


class TorchOrder:
    """Sort keys for the torch builds of one ranking."""

    def __init__(self, context: RankingContext, builds: list[Build], native_cuda: VersionTuple | None) -> None:
        self._context = context
        self._native_cuda = native_cuda
        self._wants_gpu = context.backend not in (None, "cpu")
        versions = sorted({build.version for build in builds} | {context.near or Version("0")})
        self._position = {version: position for position, version in enumerate(versions)}
        installed = {build.name: build for build in context.builds if build.source == "installed"}
        self._installed = installed.get("torch")

    def key(self, verdict: Candidate | Rejection) -> SortKey:
        """Prefer a build with no warnings, then the better release, variant and source."""
        if isinstance(verdict, Rejection):
            return False, self._build_key(verdict.build)
        degraded = bool(verdict.warnings) and verdict.torch.source != "installed"
        return degraded, self._build_key(verdict.torch)

    def _build_key(self, torch: Build) -> SortKey:
        changes_variant = self._installed is not None and torch.variant != self._installed.variant
        unconfirmed = torch.basis == "unconfirmed"
        return self.release_key(torch), changes_variant, unconfirmed, self._variant_key(torch), source_key(torch)

    def release_key(self, torch: Build) -> SortKey:
        """Prefer the installed release, then the one nearest to `context.near` or, without that, the newest."""
        is_change = torch.source != "installed"
        newest_first = -self._position[torch.version]
        if near := self._context.near:
            return is_change, self._distance(torch, near), newest_first
        is_small = torch.variant is not None and torch.variant.backend in ("cpu", "mps")
        is_oversized = not self._wants_gpu and not is_small
        return is_change, is_oversized, newest_first

    def _distance(self, torch: Build, near: Version) -> SortKey:
        """Another patch of the same series is nearer than any other series."""
        leaves_series = version_tuple(str(torch.version))[:2] != version_tuple(str(near))[:2]
        is_stopgap = leaves_series and self._context.recipes.is_listed("stopgap_variants", str(torch.variant))
        return leaves_series, is_stopgap, abs(self._position[torch.version] - self._position[near])

    def _variant_key(self, torch: Build) -> SortKey:
        """Prefer the newest CUDA major. Within it, the newest minor that the driver fully supports, else the oldest."""
        variant = torch.variant
        if variant is None or not variant.version:
            return ()
        major, minor = variant.version[:2]
        if not variant.is_cuda:
            return variant.is_amds_own, -major, -minor
        if self._native_cuda and variant.version <= self._native_cuda:
            return -major, 0, -minor
        return -major, 1, minor


def is_ruled_out(rule: RuleOut, build: Build, python: Python) -> bool:
    """Return whether a build, on this Python, matches every field that the rule sets."""
    return (
        rule.name == build.name
        and rule.version in (None, str(build.version))
        and rule.variant in (None, str(build.variant))
        and rule.cuda_major in (None, _cuda_major(build))
        and rule.route in (None, build.route)
        and rule.python in (None, python.minor)
    )


def _cuda_major(build: Build) -> int | None:
    if build.variant and build.variant.is_cuda:
        return build.variant.version[0]
    return None


def _machines_to_fit(context: RankingContext) -> list[Machine]:
    if context.backend == "cpu":
        return [replace(machine, gpus=()) for machine in context.machines]
    return [assume_driver(machine, context.recipes)[0] for machine in context.machines]


def _builds_by_name(context: RankingContext) -> dict[str, list[Build]]:
    """An installed wheel that must be fetched again is left out, so that the index's copy is chosen."""
    refetched = {refetch.name for refetch in of_kind(context.constraints, Refetch)}
    builds = defaultdict(list)
    for build in context.builds:
        if not (build.source == "installed" and build.is_wheel and build.name in refetched):
            builds[build.name].append(build)
    return builds


class Screen:
    """Checks torch builds against one context. It keeps what every check shares, as there are thousands."""

    def __init__(self, context: RankingContext) -> None:
        self._context = context
        self._recipes = context.recipes
        self._backend = context.backend
        self._machines = _machines_to_fit(context)
        self._builds = _builds_by_name(context)
        self._installed = {(build.name, build.version) for build in context.builds if build.source == "installed"}
        self._rule_outs = of_kind(context.constraints, RuleOut)
        self._learned_pins = [pin.requirement for pin in of_kind(context.constraints, Pin)]
        self._requested = self._for_each_python(list(context.request.specs))
        self._limits = self._for_each_python([*context.request.constraints, *self._learned_pins])
        self._companions: dict[tuple[str, str, Python], list[Build]] = {}

    def _for_each_python(self, specs: list[str]) -> dict[Python, list[Requirement]]:
        platform = self._machines[0].platform
        return {python: applying(specs, platform, python.version) for python in self._context.pythons}

    @property
    def native_cuda(self) -> VersionTuple | None:
        """The newest CUDA that the drivers of all the machines support in full."""
        versions = (native_cuda(machine, self._recipes) for machine in self._machines if machine.gpus)
        return min(filter(None, versions), default=None)

    def builds_of(self, name: str) -> list[Build]:
        """Return the available builds of a package."""
        return self._builds.get(name, [])

    def fits(self, torch: Build) -> bool:
        """Return whether a build would run on the machines, whatever the request and the Python."""
        return not (_misfit(torch, self._check_fit(torch)) or self._wrong_backend(torch))

    def is_requested(self, torch: Build, python: Python) -> bool:
        """Return whether the request covers this build, whether or not it would work."""
        if torch.variant and not allows_variant(self._context.request, torch.variant):
            return False
        requested = on("torch", self._requested[python])
        if torch.source != "installed" and self._must_be_asked_for(torch, requested):
            return False
        return self._allows(requested, torch)

    def _allows(self, requirements: list[Requirement], build: Build) -> bool:
        """A pre-release that is installed need not be asked for, also when it is damaged and is fetched again."""
        is_installed = (build.name, build.version) in self._installed
        return allows(requirements, replace(build, source="installed") if is_installed else build)

    def _must_be_asked_for(self, torch: Build, requested: list[Requirement]) -> bool:
        """A release older than the recipes, or one for another vendor's GPUs, is used only if the request names it."""
        if torch.version < self._recipes.oldest_torch and not any(need.specifier or need.url for need in requested):
            return True
        if torch.variant is None or self._is_usual_backend(torch.variant.backend):
            return False
        return not (self._context.request.variant or any(map(pinned_variant, requested)))

    def _is_usual_backend(self, backend: str) -> bool:
        if backend == "cuda" and self._backend in (None, "cpu"):
            # A CUDA build also runs on the CPU, and some indexes have no other.
            return True
        return backend in (self._backend, "cpu", "mps")

    def check(self, torch: Build, python: Python) -> Candidate | Rejection:
        """Return the candidate that this build makes on this Python, or the first reason why it cannot be used."""
        findings = self._check_fit(torch)
        rejection = (
            _misfit(torch, findings)
            or self._ruled_out(torch, python)
            or self._wrong_backend(torch)
            or self._outside_limits(torch, python)
        )
        if rejection:
            return rejection
        companions = self._choose_companions(torch, python)
        if isinstance(companions, Rejection):
            return companions
        return self._with_pins(Candidate(torch, python, companions, warnings=tuple(findings)))

    def companions(self, name: str, torch: Build, python: Python) -> tuple[Build, ...]:
        """Return the builds of a companion that work with a torch, best first."""
        matching = [build for build in self._usable(name, torch.route, python) if self._matches(build, torch)]
        return tuple(sorted(matching, key=partial(_companion_merit, torch), reverse=True))

    def as_if_it_fitted(self, torch: Build, python: Python) -> Candidate:
        """Return the candidate that a rejected build would have made, with its pins and no companions."""
        return Candidate(
            torch, python, pins=tuple(pair.pin for pair in pairs_for(torch, self._machines, self._recipes))
        )

    def grade(self, candidate: Candidate) -> tuple[bool, ...]:
        """Return what sets a candidate apart beyond its version: a warning, being installed, or being for the CPU."""
        torch = candidate.torch
        return bool(candidate.warnings), torch.source == "installed", torch.variant in (CPU, MPS)

    def _check_fit(self, torch: Build) -> list[Finding]:
        if torch.source == "installed" and self._backend != "cpu":
            # An installed build is not rejected because of a driver that is only assumed, or kernels that can be added.
            torch = replace(torch, archs=tuple(device_packages(torch.requires or ())) or torch.archs)
            return check_fit(torch, self._context.machines, self._recipes)
        return check_fit(torch, self._machines, self._recipes)

    def _ruled_out(self, build: Build, python: Python) -> Rejection | None:
        for rule in self._rule_outs:
            if is_ruled_out(rule, build, python):
                return Rejection(build, "ruled-out", rule.why)
        return None

    def _wrong_backend(self, torch: Build) -> Rejection | None:
        if self._backend and torch.variant and self._backend not in ("cpu", torch.variant.backend):
            return Rejection(torch, "cpu-build", f"not a {self._backend.upper()} build")
        return None

    def _outside_limits(self, torch: Build, python: Python) -> Rejection | None:
        for limit in on("torch", self._limits[python]):
            if not self._allows([limit, *on("torch", self._requested[python])], torch):
                return Rejection(torch, "constrained", f"outside the constraint {limit}")
        return None

    def _choose_companions(self, torch: Build, python: Python) -> tuple[Build, ...] | Rejection:
        companions = []
        for name in self._recipes.family[1:]:
            requested = on(name, self._requested[python])
            if not requested:
                continue
            matching = self.companions(name, torch, python)
            if not matching:
                wanted = join_words(f"{name}{need.specifier}" for need in requested)
                return Rejection(torch, "companion-mismatch", f"no {wanted} that works with it")
            companions.append(matching[0])
        return tuple(companions)

    def _usable(self, name: str, route: str, python: Python) -> list[Build]:
        """Return the builds of a companion that could be used with some torch."""
        key = (name, route, python)
        if key not in self._companions:
            requirements = on(name, [*self._requested[python], *self._limits[python]])
            on_route = (build for build in self.builds_of(name) if build.route == route or build.source == "installed")
            self._companions[key] = [build for build in on_route if self._is_usable(build, requirements, python)]
        return self._companions[key]

    def _is_usable(self, companion: Build, requirements: list[Requirement], python: Python) -> bool:
        return (
            python.abi in companion.pythons
            and self._allows(requirements, companion)
            and not any(check_system(companion, machine) for machine in self._machines)
            and not self._ruled_out(companion, python)
        )

    def _matches(self, companion: Build, torch: Build) -> bool:
        return (
            accepts_version(companion, torch, self._recipes)
            and accepts_variant(companion, torch.variant, self._recipes)
            and (companion.channel_style == torch.channel_style or torch.source == companion.source == "installed")
        )

    def _with_pins(self, candidate: Candidate) -> Candidate | Rejection:
        """Add the pins that known-bad pairs need. Reject the candidate if another requirement excludes one."""
        needed = []
        for build in candidate.builds:
            for pair in pairs_for(build, self._machines, self._recipes):
                if other := self._requirement_against(pair.pin, build, candidate.python):
                    why = f"needs {pair.pin} ({pair.why}), which excludes {name_of(pair.pin)}{other.specifier}"
                    return Rejection(candidate.torch, cast(Code, pair.code), why)
                needed.append(pair.pin)
        needed += [pin for pin in self._learned_pins if name_of(pin) not in self._recipes.family]
        floor = floor_of(candidate.torch.variant, self._machines[0].system, self._recipes)
        return replace(candidate, pins=tuple(dict.fromkeys(needed)), min_driver=floor)

    def _requirement_against(self, pin: str, build: Build, python: Python) -> Requirement | None:
        others = [*self._requested[python], *self._limits[python], *map(parsed, build.requires or ())]
        for other in on(name_of(pin), others):
            if not can_hold_together(other.specifier, parsed(pin).specifier):
                return other
        return None


def _misfit(torch: Build, findings: list[Finding]) -> Rejection | None:
    errors = [finding for finding in findings if finding.is_error]
    if not errors:
        return None
    why = ", and ".join(dict.fromkeys(error.reason for error in errors))
    return Rejection(torch, errors[0].code, why, errors[0])


# A wheel that claims more Pythons than this is not tied to any, and says nothing about which ones exist.
_MOST_PYTHONS = 14
OLDEST_PYTHON = (3, 7)


def pythons_of(builds: Iterable[Build], wanted: str | None) -> tuple[Python, ...]:
    """List the Pythons to try for these builds, best first. `wanted` is the value of --python."""
    if wanted and re.fullmatch(r"\d+(\.\d+){1,2}", wanted):
        return (Python(wanted),)
    minors = sorted(_supported_minors(builds), key=version_tuple, reverse=True)
    # The very newest comes second, because other packages are slow to reach it.
    minors[:2] = reversed(minors[:2])
    return tuple(map(Python, minors or ["3.12"]))


def _supported_minors(builds: Iterable[Build]) -> set[str]:
    abis: set[str] = set()
    for build in builds:
        if build.name == "torch" and len(build.pythons) <= _MOST_PYTHONS:
            abis |= build.pythons
    return {abi for abi in abis if not abi.endswith("t") and version_tuple(abi) >= OLDEST_PYTHON}
