"""When no plan fits: the nearest request that has one. Nothing here does I/O."""

import re
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations

from packaging.utils import canonicalize_name
from packaging.version import Version

from torchfix.model.build import Build
from torchfix.model.errors import ConflictError
from torchfix.model.finding import Code, Finding
from torchfix.model.machine import Python
from torchfix.model.plan import Candidate, Plan, Rejection
from torchfix.model.recipes import Recipes
from torchfix.model.request import Request, name_of
from torchfix.model.specs import (
    CondaSpec,
    bounds,
    on,
    parse_conda_spec,
    parsed,
    pinned_variant,
    pinned_variants,
    valid_requirements,
)
from torchfix.model.text import join_words
from torchfix.model.variant import VersionTuple, dotted, version_tuple
from torchfix.planner.ranking import Ranking, RankingContext, pythons_of, rank

# These are relaxed as a package's pin is, and no package can have their names.
_VARIANT = "--variant"
_PYTHON = "--python"
# The build that came closest explains most: one that only lacks a companion is closer than one with no kernels.
_CLOSEST_FIRST = ("numpy-abi", "companion-mismatch", "constrained", "driver-too-old", "arch-unsupported")


@dataclass(frozen=True)
class Relaxation:
    """A changed request that has a plan, to offer in place of one that has none."""

    request: Request
    candidate: Candidate
    moves: tuple[str, ...]
    """The changes, such as 'torchvision==0.9.0 to torchvision==0.9.1'."""


def nearest(context: RankingContext, other_pythons: tuple[Python, ...]) -> Relaxation | None:
    """Return the request that fits with the fewest pins changed. The pin on torch is changed only as a last resort."""
    near = _pinned_torch(context.request) or context.near
    for freed in _subsets_by_cost(list(_movable(context, other_pythons))):
        relaxed = replace(context, request=_free(context.request, freed), near=near)
        if _PYTHON in freed:
            relaxed = replace(relaxed, pythons=other_pythons)
        if candidates := rank(relaxed).candidates:
            # A wheel that has not been read may still turn out not to fit.
            certain = (candidate for candidate in candidates if _is_known(candidate.torch))
            return _pinned_at(context.request, relaxed.request, next(certain, candidates[0]), freed)
    return None


def _pinned_torch(request: Request) -> Version | None:
    versions = []
    for pin in on("torch", map(parsed, request.specs)):
        versions += bounds(pin.specifier)
    return max(versions, default=None)


def _subsets_by_cost(names: list[str]) -> list[set[str]]:
    subsets: list[set[str]] = []
    for size in range(1, len(names) + 1):
        subsets += map(set, combinations(names, size))
    return sorted(subsets, key=lambda subset: ("torch" in subset, _PYTHON in subset, len(subset)))


def _is_known(torch: Build) -> bool:
    return torch.variant is not None and (torch.archs is not None or not torch.variant.is_cuda)


def _movable(context: RankingContext, other_pythons: tuple[Python, ...]) -> Iterator[str]:
    request = context.request
    yield from _pins_that_affect_ranking(context)
    if request.variant or request.cuda_range or pinned_variants(request.specs):
        yield _VARIANT
    if (request.python or request.python_range) and other_pythons:
        yield _PYTHON


def _pins_that_affect_ranking(context: RankingContext) -> list[str]:
    involved = {*context.recipes.family, *(name_of(pair.pin) for pair in context.recipes.pair)}
    pinned = [name_of(spec) for spec in context.request.specs if parsed(spec).specifier]
    return [name for name in dict.fromkeys(pinned) if name in involved]


def _free(request: Request, freed: set[str]) -> Request:
    specs = [name_of(spec) if name_of(spec) in freed else spec for spec in request.specs]
    if _VARIANT not in freed:
        return replace(request, specs=tuple(specs))
    specs = [spec.replace(f"+{pinned_variant(parsed(spec))}", "") for spec in specs]
    # An empty range still asks for CUDA, in any version.
    return replace(request, specs=tuple(specs), variant=None, cuda_range=request.cuda_range and "")


def _pinned_at(original: Request, relaxed: Request, candidate: Candidate, freed: set[str]) -> Relaxation:
    """Pin what was freed at the versions that the candidate has."""
    specs = _specs_at(candidate, relaxed.specs, freed)
    request = replace(relaxed, specs=specs)
    moves = [f"{old} to {new}" for old, new in zip(original.specs, specs, strict=True) if old != new]
    if _VARIANT in freed and original.variant:
        moves.append(f"--variant {original.variant} to {candidate.torch.variant}")
    if _VARIANT in freed and original.cuda_range:
        moves.append(f"CUDA {original.cuda_range} to {candidate.torch.variant}")
    if _PYTHON in freed:
        moves.append(f"Python {original.python or original.python_range} to {candidate.python.minor}")
        request = replace(request, python=candidate.python.minor, python_range=None)
    return Relaxation(request, candidate, tuple(moves))


def _specs_at(candidate: Candidate, specs: tuple[str, ...], freed: set[str]) -> tuple[str, ...]:
    chosen = {name_of(pin): pin for pin in candidate.pins}
    chosen |= {build.name: f"{build.name}=={build.version}" for build in candidate.builds}
    new_pins = {name: pin for name, pin in chosen.items() if name in freed}
    return tuple(new_pins.get(spec, spec) for spec in specs)


def explain_tiers(
    contexts: Sequence[RankingContext], everywhere: tuple[Build, ...], *, is_change: bool
) -> tuple[Finding, Relaxation | None]:
    """Say why no tier has a build that fits. `everywhere` has the builds that the recipes know on any source."""
    accounts = []
    # For a change, the last tier is the widest: it has the sources' builds beside the installed ones.
    for context in reversed(contexts) if is_change else contexts:
        ranking = rank(context)
        relaxation = nearest(context, () if is_change else pythons_of(context.builds, None))
        accounts.append((not ranking.rejections, explain_conflict(context, ranking, relaxation), relaxation))
    has_no_build, finding, best = min(accounts, key=lambda account: (account[0], not account[2]))
    # The tier that explains most need not be the one that has a way out.
    relaxation = least_change(contexts, [best, *(account[2] for account in accounts)])
    known = replace(contexts[0], builds=everywhere, pythons=pythons_of(everywhere, contexts[0].request.python))
    if has_no_build and not (ranking := rank(known)).candidates:
        # No source here has that torch, but the recipes may show that the pins would not work anywhere.
        mismatch = explain_conflict(known, ranking, nearest(known, ()))
        if mismatch.code == "companion-mismatch":
            finding = replace(mismatch, evidence=(*mismatch.evidence, f"Besides: {finding.summary}."))
    return finding, relaxation


def explain_conflict(context: RankingContext, ranking: Ranking, relaxation: Relaxation | None) -> Finding:
    """Return the finding that says why a ranking has no candidate."""
    if not ranking.rejections:
        return _nothing_published(context)
    closest = min(ranking.rejections, key=_distance_from_fitting)
    code: Code = "no-plan" if closest.code in ("constrained", "ruled-out") else closest.code
    if code == "companion-mismatch" and relaxation and _only_changes_variant(relaxation, closest.build):
        return _no_companion_in_variant(closest, relaxation.candidate)
    finding = Finding(code, _conflict_summary(closest, ranking, relaxation))
    if closest.finding:
        return replace(finding, evidence=closest.finding.evidence)
    return finding


def _only_changes_variant(relaxation: Relaxation, torch: Build) -> bool:
    other = relaxation.candidate.torch
    return other.version == torch.version and other.variant != torch.variant


def _no_companion_in_variant(closest: Rejection, working: Candidate) -> Finding:
    torch = closest.build
    label = torch.variant.label if torch.variant else "matching"
    names = join_words((build.name for build in working.companions), "or")
    summary = f"These sources have no {label} build of {names} for {torch}"
    evidence = (
        f"{join_words(working.builds)} would work together.",
        f"PyTorch's own index and conda-forge may have a {label} build: see --torch-index and --route conda.",
    )
    return Finding("companion-mismatch", summary, evidence)


def _distance_from_fitting(rejection: Rejection) -> int:
    if rejection.code in _CLOSEST_FIRST:
        return _CLOSEST_FIRST.index(rejection.code)
    return len(_CLOSEST_FIRST)


def _conflict_summary(closest: Rejection, ranking: Ranking, relaxation: Relaxation | None) -> str:
    torch = closest.build
    if closest.code == "companion-mismatch" and relaxation and relaxation.candidate.torch.version == torch.version:
        matched = join_words(f"{build.name} {build.version}" for build in relaxation.candidate.companions)
        return f"torch {torch.version} goes with {matched}"
    if len({rejection.build.version for rejection in ranking.rejections}) > 1:
        return f"No torch fits this request. The closest is {torch}: {closest.why}"
    return f"{torch} cannot be used: {closest.why}"


def _nothing_published(context: RankingContext) -> Finding:
    request = context.request
    wanted = join_words(spec for spec in request.specs if name_of(spec) == "torch")
    if request.variant:
        wanted += f" as {request.variant}"
    if request.cuda_range:
        wanted += f" for CUDA {request.cuda_range}"
    code: Code = "no-plan"
    if request.variant or pinned_variants(request.specs):
        code = "variant-without-index"
    summary = f"No source has {wanted} for {context.machines[0].platform}"
    return Finding(code, summary, (_what_is_offered(context),), package="torch")


def _what_is_offered(context: RankingContext) -> str:
    versions = [build.version for build in context.builds if build.name == "torch"]
    if not versions:
        return "The sources offer no torch."
    return f"The sources offer torch {min(versions)} to {max(versions)}."


_MOST_TRIALS = 400
_SMALLEST_EXPORT = 20
_STRIDES = {8: 2, 20: 1}
"""A conda solve takes seconds, and an export from other channels may need hundreds of single steps. So at the first of
these trials every pin goes to its minor version, and at the second to its major."""
_PRERELEASE = re.compile(r"\.\d+(a|b|rc|\.dev)\d+$")


@dataclass(frozen=True)
class _Ladder:
    """One spec of a request, and the ever looser forms that it has not yet taken."""

    name: str
    current: str
    """Empty if the package has been dropped from the request."""
    looser: tuple[str, ...]
    is_conda: bool = False

    def step(self) -> "_Ladder":
        return replace(self, current=self.looser[0], looser=self.looser[1:])

    def stride(self, steps_left: int) -> "_Ladder":
        """Loosen a conda spec until only so many forms of it are left."""
        ladder = self
        while ladder.is_conda and len(list(filter(None, ladder.looser))) > steps_left:
            ladder = ladder.step()
        return ladder


def loosen(
    request: Request,
    conflict: ConflictError,
    lock: Callable[[Request], Plan],
    recipes: Recipes,
) -> Relaxation | None:
    """Loosen the pins that the conflict involves, one step at a time, until `lock` succeeds.

    Raises the conflict that remains, if there was something to loosen and that did not help.
    """
    ladders = _ladders(request, recipes)
    for trial in range(_MOST_TRIALS):
        specs = _next_to_loosen(ladders, conflict, recipes)
        if not specs and trial:
            raise conflict
        if not specs:
            return None
        ladders |= {spec: ladders[spec].step() for spec in specs}
        if trial in _STRIDES and len(request.conda_specs) >= _SMALLEST_EXPORT:
            ladders = {text: ladder.stride(_STRIDES[trial]) for text, ladder in ladders.items()}
        try:
            plan = lock(_with_specs(request, {spec: ladder.current for spec, ladder in ladders.items()}))
        except ConflictError as next_conflict:
            conflict = next_conflict
            continue
        prereleases = _moved_to_prereleases(ladders, plan, recipes)
        if not prereleases:
            return _relaxation(request, ladders, plan, recipes)
        conflict = ConflictError("a pre-release is no substitute for a release", packages=prereleases)
    return None


def nearest_version(pinned: Version, versions: Sequence[Version]) -> Version | None:
    """Return the first later version, or else the last earlier one."""
    return min((each for each in versions if each > pinned), default=None) or max(versions, default=None)


def repinned(request: Request, versions: Mapping[str, Version | None]) -> tuple[Request, list[str]]:
    """Move the limits on some packages to these versions. Return the request, and the moves."""
    moved = {}
    for spec in (*request.specs, *request.constraints):
        if (
            (version := versions.get(name_of(spec)))
            and parsed(spec).specifier
            and version not in parsed(spec).specifier
        ):
            moved[spec] = _pin_again(spec, _looser_requirements(spec)[-1], str(version))
    return _with_specs(request, moved), [f"{old} to {new}" for old, new in moved.items()]


def any_patch_of_python(request: Request, candidate: Candidate, conflict: ConflictError) -> Relaxation | None:
    """Relax an exact Python version to its minor version, since channels do not all build the same patch releases."""
    asked = request.python or ""
    minor = candidate.python.minor
    if not (asked.startswith(f"{minor}.") and "python" in conflict.packages):
        return None
    return Relaxation(replace(request, python=minor), candidate, (f"Python {asked} to {minor}",))


def least_change(contexts: Sequence[RankingContext], relaxations: Iterable[Relaxation | None]) -> Relaxation | None:
    """Of the relaxations that several sources allow, return the one that keeps torch nearest to its pin."""
    request = contexts[0].request
    needs = on("torch", map(parsed, request.specs))
    pinned = max(chain.from_iterable(bounds(need.specifier) for need in needs), default=None)
    builds = chain.from_iterable(context.builds for context in contexts)
    series = sorted({build.version.release[:2] for build in builds if build.name == "torch"})

    def cost(relaxation: Relaxation) -> tuple[int, bool, bool]:
        torch = relaxation.candidate.torch.version
        changes_python = relaxation.request.python != request.python
        if pinned is None or all(need.specifier.contains(torch) for need in needs):
            return -1, False, changes_python
        distance = abs(bisect(series, torch.release[:2]) - bisect(series, pinned.release[:2]))
        return distance, torch < pinned, changes_python

    return min(filter(None, relaxations), key=cost, default=None)


def moves_only_torchs_stack(request: Request, relaxation: Relaxation, recipes: Recipes) -> bool:
    """Tell whether a relaxation changes nothing but a lock's pins on the torch family and on what that requires."""
    relaxed = relaxation.request
    if replace(relaxed, specs=request.specs, constraints=request.constraints) != request:
        return False
    stack = set(recipes.family)
    for build in relaxation.candidate.builds:
        stack.update(canonicalize_name(need.name) for need in valid_requirements(build.requires or ()))
    moved = {*request.specs, *request.constraints} - {*relaxed.specs, *relaxed.constraints}
    # Where a lock's version stands beside a requirement, that requirement is the project's own.
    locked = {name_of(line) for line in request.constraints if "==" in line}
    own = {spec for spec in request.specs if name_of(spec) in locked}
    return bool(moved) and moved.isdisjoint(own) and set(map(name_of, moved)) <= stack.intersection(request.movable)


def _ladders(request: Request, recipes: Recipes) -> dict[str, _Ladder]:
    ladders = {}
    is_freeze = _is_export([bool(parsed(spec).specifier) for spec in request.specs])
    for spec in request.specs:
        if name_of(spec) not in recipes.family:
            ladders[spec] = _Ladder(name_of(spec), spec, _ending(_looser_requirements(spec), may_drop=is_freeze))
    for spec in request.constraints:
        if name_of(spec) in request.movable:
            ladders.setdefault(spec, _Ladder(name_of(spec), spec, _looser_requirements(spec)))
    return ladders | _conda_ladders(request.conda_specs)


def _conda_ladders(texts: Sequence[str]) -> dict[str, _Ladder]:
    specs = {text: spec for text in texts if (spec := parse_conda_spec(text))}
    is_export = _is_export([bool(spec.version) for spec in specs.values()])
    ladders = {}
    for text, spec in specs.items():
        looser = _ending(_looser_conda_specs(spec), may_drop=is_export or bool(spec.build))
        ladders[text] = _Ladder(canonicalize_name(spec.name), text, looser, is_conda=True)
    return ladders


def _is_export(pinned: Sequence[bool]) -> bool:
    """An export lists all that one machine had, and some of that exists only for its system, such as pywin32."""
    return len(pinned) >= _SMALLEST_EXPORT and sum(pinned) >= 0.9 * len(pinned)


def _ending(steps: tuple[str, ...], *, may_drop: bool) -> tuple[str, ...]:
    if may_drop:
        return (*steps, "")
    return steps


def _next_to_loosen(ladders: Mapping[str, _Ladder], conflict: ConflictError, recipes: Recipes) -> list[str]:
    involved = {
        spec: ladder
        for spec, ladder in ladders.items()
        if conflict.packages & {ladder.name, canonicalize_name(recipes.conda_name(ladder.name))}
    }
    # A Python package is dropped only if it cannot be installed at all, and not because it disagrees with another.
    is_alone = len(involved) == 1 and conflict.packages.isdisjoint(recipes.family)

    def can_step(spec: str) -> bool:
        ladder = ladders[spec]
        if ladder.looser == ("",):
            return ladder.is_conda or is_alone
        return bool(ladder.looser)

    # The pin that has moved least goes next, so that none ends far from where it was.
    specs = sorted(filter(can_step, involved), key=lambda spec: -len(ladders[spec].looser))
    return specs if conflict.is_each_enough else specs[:1]


def _with_specs(request: Request, replacements: Mapping[str, str]) -> Request:
    def replaced(specs: Sequence[str]) -> tuple[str, ...]:
        return tuple(filter(None, (replacements.get(spec, spec) for spec in specs)))

    return replace(
        request,
        specs=replaced(request.specs),
        conda_specs=replaced(request.conda_specs),
        constraints=replaced(request.constraints),
    )


def _moved_to_prereleases(ladders: Mapping[str, _Ladder], plan: Plan, recipes: Recipes) -> list[str]:
    """A resolver takes a release candidate if nothing else in a range will do."""
    versions = _locked_versions(plan, recipes)
    moved = [ladder.name for spec, ladder in ladders.items() if ladder.current != spec and not _PRERELEASE.search(spec)]
    return [name for name in moved if _PRERELEASE.search(versions.get(name, ""))]


def _relaxation(request: Request, ladders: Mapping[str, _Ladder], plan: Plan, recipes: Recipes) -> Relaxation | None:
    versions = _locked_versions(plan, recipes)
    replacements = {}
    for spec, ladder in ladders.items():
        new = _pin_again(spec, ladder.current, versions.get(ladder.name))
        if new != spec:
            replacements[spec] = new
    if not replacements:
        return None
    moves = tuple(f"{old} to {new or 'nothing'}" for old, new in replacements.items())
    return Relaxation(_with_specs(request, replacements), plan.candidate, moves)


def _locked_versions(plan: Plan, recipes: Recipes) -> dict[str, str]:
    """Map each package to its version, under both its conda name and its Python name."""
    versions: dict[str, str] = {
        canonicalize_name(recipes.python_name(package.name)): package.version for package in plan.packages
    }
    return versions | {canonicalize_name(package.name): package.version for package in plan.packages}


def _shorter_versions(version: VersionTuple) -> list[str]:
    """Return 1.2 and 1 for 1.2.3."""
    return [dotted(version[:length]) for length in (2, 1) if len(version) > length]


def _marker_suffix(spec: str) -> str:
    marker = parsed(spec).marker
    return f"; {marker}" if marker else ""


def _looser_requirements(spec: str) -> tuple[str, ...]:
    """Return `a==1.2.*`, `a==1.*` and `a` for `a==1.2.3`."""
    requirement = parsed(spec)
    specifier = str(requirement.specifier)
    if not specifier:
        return ()
    name = requirement.name
    if requirement.extras:
        name += f"[{','.join(sorted(requirement.extras))}]"
    ranges = []
    if specifier.startswith("=="):
        ranges = [f"=={version}.*" for version in _shorter_versions(version_tuple(specifier))]
    return tuple(f"{name}{looser}{_marker_suffix(spec)}" for looser in (*ranges, ""))


def _looser_conda_specs(spec: CondaSpec) -> tuple[str, ...]:
    """The build string is dropped first, as it is often from another system."""
    steps = []
    if spec.build or spec.channel:
        steps.append(f"{spec.name}{spec.version}")
    if "!" not in spec.version:
        steps += [f"{spec.name}={version}" for version in _shorter_versions(version_tuple(spec.version))]
    if spec.version:
        steps.append(spec.name)
    return tuple(steps)


def _pin_again(original: str, loosened: str, version: str | None) -> str:
    """Pin a loosened spec at the version that was locked. If the original allows that version, keep the original."""
    if loosened in (original, "") or not version:
        return loosened
    name = re.split(r"[=<>!~; ]", loosened)[0]
    conda = parse_conda_spec(original)
    if conda and conda.build:
        return f"{name}={version}"
    try:
        still_met = parsed(original).specifier.contains(version, prereleases=True)
    except ValueError:
        # The spec or the version is in a form that only conda reads.
        return f"{name}={version}"
    if still_met:
        return original
    return f"{name}=={version}{_marker_suffix(original)}"
