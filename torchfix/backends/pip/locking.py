"""Locks the wheels of a plan. torchfix chooses the torch family and its extensions, and a resolver chooses the rest."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchfix.backends.downloads import Downloads
from torchfix.backends.pip.chosen import Chosen, ChosenWheels
from torchfix.backends.pip.chosen import NeedsDownloadError as NeedsDownloadError
from torchfix.backends.pip.direct import DirectLine, asks_for_installed, direct_lines, installed_from
from torchfix.backends.pip.extensions import Compilable, Extensions
from torchfix.backends.pip.installed_pins import (
    InstalledPins,
    Requested,
    bystanders,
    installed_pins,
    own_dists,
    runtime_of_torch,
    with_bystanders,
)
from torchfix.backends.pip.installer import Problem
from torchfix.backends.pip.installers import Installers
from torchfix.backends.pip.solving.dates import DatedResolver
from torchfix.backends.pip.solving.releases import Releases
from torchfix.backends.pip.solving.source_packages import SourcePolicy
from torchfix.backends.pip.solving.survey import TorchChoices, with_choices
from torchfix.backends.pip.stubs import Stub
from torchfix.backends.protocol import LockRequest
from torchfix.catalog.gpu_code import GpuCodeReader
from torchfix.catalog.indexes import Indexes
from torchfix.model.environment import Dist, Environment
from torchfix.model.errors import ConflictError, StepFailedError
from torchfix.model.finding import Compile, Constraint, of_kind
from torchfix.model.plan import Change, LockedPackage
from torchfix.model.recipes import allows
from torchfix.model.request import Request, name_of
from torchfix.model.specs import applying, valid_requirements
from torchfix.rules.fit import pairs_for

R = TypeVar("R")


class WheelLocker:
    """Turns a candidate and a request into an exact list of wheels."""

    def __init__(self, indexes: Indexes, installers: Installers, downloads: Downloads) -> None:
        self.installers = installers
        self.downloads = downloads
        self.recipes = indexes.recipes
        self.releases = Releases(indexes)
        self.gpu_code = GpuCodeReader(indexes.http, indexes.cache, indexes.recipes, offline=indexes.sources.offline)
        self.extensions = Extensions(indexes, self.releases, self.gpu_code)
        self._resolver = SourcePolicy(installers, self.releases, downloads)
        self._dated = DatedResolver(self._resolver.resolve, self.releases)
        self._wheels = ChosenWheels(indexes, downloads)
        # Each entry costs a failed build to find, and holds for every candidate.
        self._built_with_torch: set[str] = set()

    def lock(
        self, request: LockRequest, specs: Sequence[str], by_conda: Iterable[Stub] = (), *, may_cover: bool = False
    ) -> list[LockedPackage]:
        """Return the wheels for `specs`.

        No wheel replaces a package in `by_conda`, unless `may_cover` is set and it is not of the torch family.
        """
        provided = _by_name(by_conda)
        self._built_with_torch |= _to_compile(request.constraints)
        packages = self._learning_extensions(lambda: self._lock(request, specs, provided, may_cover))
        packages = self.downloads.with_sizes(packages)
        if request.may_download:
            return self.downloads.with_hashes(packages)
        return packages

    def survey(self, request: LockRequest, specs: Sequence[str], choices: TorchChoices) -> list[LockedPackage]:
        """Resolve `specs` with the torch family still open, and without its dependencies.

        Without this, the newest torch would drag a package that pins torch back to a release from years ago.
        """
        return self._learning_extensions(
            lambda: self._resolver.resolve(with_choices(self._survey_problem(request, specs), choices))
        )

    def is_compiled(self, line: str, request: LockRequest) -> bool:
        """Say whether torchfix chooses the file for this requirement, because it is built for one torch."""
        need = _index_requirement(line)
        if need and self.extensions.row(need.name):
            return self.extensions.is_compiled(need, request)
        return self._source(line, request) is not None

    def changes(
        self, request: LockRequest, packages: Sequence[LockedPackage], to_conda: Iterable[str] = ()
    ) -> list[Change]:
        """Compare the locked wheels with the installed ones. `to_conda` names those that conda will supply instead."""
        assert request.base is not None
        before = {name: dist.version for name, dist in own_dists(request.base).items()}
        unwanted = request.removed("pip") | set(to_conda)
        if request.candidate.torch.source != "installed":
            unwanted |= runtime_of_torch(request.base, request.machine.platform, self.recipes)
        removed = (unwanted & before.keys()) - {package.name for package in packages}
        removals = [Change(name, "pip", before[name], None) for name in sorted(removed)]
        incoming = [package for package in packages if package.artifact]
        # A package of the Python beneath is hidden by a new one.
        before = {dist.name: dist.version for dist in request.base.dists if not dist.conda_owner} | before
        return removals + [Change(package.name, "pip", before.get(package.name), package) for package in incoming]

    def _learning_extensions(self, resolve: Callable[[], R]) -> R:
        """Resolve again each time a failed build shows that another package needs torch to be built."""
        while True:
            try:
                return resolve()
            except StepFailedError as error:
                learned = _to_compile(error.finding.constraints)
                if learned <= self._built_with_torch:
                    raise
                self._built_with_torch |= learned

    def _lock(
        self, request: LockRequest, specs: Sequence[str], provided: Mapping[str, Stub], may_cover: bool
    ) -> list[LockedPackage]:
        family = self._wheels.torch_family(request)
        requested = self._requested(request, specs)

        def solve(lines: Sequence[str], installed: InstalledPins, unfit: Sequence[str] = ()) -> list[LockedPackage]:
            staying = _by_name([*installed.fixed, *installed.preferred, *provided.values()])
            requirements, extensions = self._choose_extensions(lines, request, staying, unfit)
            chosen = {choice.stub.name: choice for choice in (*family, *extensions)}
            firm, coverable = self._split_conda(provided, requested, may_cover)
            fixed = [*installed.fixed, *firm, *(choice.stub for choice in chosen.values())]
            problem = self._problem(request, requirements, fixed, [*installed.preferred, *coverable])
            try:
                packages = self._planned(problem, self._resolve(problem, request.request), chosen, provided)
            except ConflictError as error:
                # The resolver saw one release of each prebuilt extension, and an older one may suit the rest.
                if not (blamed := _prebuilt_files(extensions, error.packages)):
                    raise
                with suppress(ConflictError):
                    return solve(lines, installed, [*unfit, blamed[0]])
                raise
            if reached := self._prebuilt_dependencies(packages, chosen, request, unfit):
                with suppress(ConflictError):
                    return solve([*lines, *reached], installed, unfit)
            return packages

        installed = installed_pins(request, requested, self.recipes)
        if installed.incomplete:
            # Only a resolver can say which of these a package that is not yet installed leads to.
            with suppress(ConflictError):
                reached = solve(requested.lines, replace(installed, fixed=installed.fixed + installed.incomplete))
                installed = installed_pins(request, requested, self.recipes, [package.name for package in reached])
        staying = [line for line in installed.requirements if line not in provided]
        left_out = {name: dist for name, dist in bystanders(request, installed).items() if name not in provided}
        packages = solve([*requested.lines, *(line for line in staying if line not in left_out)], installed)
        if not left_out:
            return packages
        return with_bystanders(packages, left_out, request) or solve([*requested.lines, *staying], installed)

    def _requested(self, request: LockRequest, specs: Sequence[str]) -> Requested:
        """List what is asked for, and decide for each direct requirement whether the installed package stays."""
        lines = [*map(self._without_torch_pin, (*specs, *request.added)), *request.request.direct]
        if request.candidate.torch.is_wheel:
            lines.append("torch")
        lines = _applying(lines, request)
        if request.base is None:
            return Requested(tuple(lines))
        kept = set()
        replaced = set()
        for line in direct_lines(lines):
            if dist := self._unchanged(line, request, request.base):
                lines[lines.index(str(line))] = dist.name + line.extras
                kept.add(dist.name)
            else:
                replaced.add(self._name_of(line, request))
        lines += _earlier_extras(request, request.base)
        return Requested(tuple(lines), frozenset(replaced), frozenset(kept))

    def _unchanged(self, line: DirectLine, request: LockRequest, base: Environment) -> Dist | None:
        """Return the installed distribution that already is what a direct requirement asks for."""
        dist = installed_from(line, base)
        if dist is None or dist.origin is None or dist.name in request.removed("pip"):
            return None
        # A repository is fetched again at its installed commit, and anything else as the line says.
        if dist.name in request.refetched and not line.is_repository:
            return None
        if request.candidate.torch.source != "installed" and self._source(str(line), request):
            return None
        if asks_for_installed(line, dist.origin, base):
            return dist
        if not line.is_repository:
            return None
        latest = self._look_up(line, request).artifact
        if latest and latest.commit == dist.origin.commit:
            return dist
        return None

    def _name_of(self, line: DirectLine, request: LockRequest) -> str:
        return line.name or self._look_up(line, request).name

    def _look_up(self, line: DirectLine, request: LockRequest) -> LockedPackage:
        """Return the package that a direct requirement installs."""
        if source := self._source(str(line), request):
            return source.package
        python = request.candidate.python
        problem = Problem((str(line),), request.machine, python, may_build=request.may_build, with_dependencies=False)
        return self.installers.resolve(problem)[0]

    def _source(self, line: str, request: LockRequest) -> Compilable | None:
        return self.extensions.source(line, request.candidate, request.machine, self._built_with_torch)

    def _choose_extensions(
        self, lines: Sequence[str], request: LockRequest, staying: Mapping[str, Stub], unfit: Sequence[str]
    ) -> tuple[list[str], list[Chosen]]:
        """Choose a file for each extension. Return the lines for the resolver, and those choices."""
        requirements = []
        extensions = []
        due = [need for need in map(_index_requirement, lines) if need and _must_be_installed(need, request, staying)]
        for line in lines:
            need = _index_requirement(line)
            if need and need not in due:
                requirements.append(line)
            elif need and (prebuilt := self._prebuilt(canonicalize_name(need.name), due, request, unfit)):
                requirements.append(f"{need.name}[{','.join(sorted(need.extras))}]".removesuffix("[]"))
                extensions.append(prebuilt)
            elif source := self._source(self._narrowed(line, due, request), request):
                requirements.append(source.package.name)
                if need or source.package.name not in staying or request.candidate.torch.source != "installed":
                    requirements += self._build_requirements(request)
                    extensions.append(Chosen.to_compile(source))
            else:
                requirements.append(line)
        return requirements, extensions

    def _narrowed(self, line: str, due: Sequence[Requirement], request: LockRequest) -> str:
        need = _index_requirement(line)
        return str(self.extensions.narrowed(canonicalize_name(need.name), due, request)) if need else line

    def _prebuilt(
        self, name: str, due: Sequence[Requirement], request: LockRequest, unfit: Sequence[str]
    ) -> Chosen | None:
        if name in self.recipes.family:
            return None
        if link := self.extensions.prebuilt(self.extensions.narrowed(name, due, request), request, unfit):
            is_on_index = self.extensions.is_on_index(name, link, request.candidate)
            return self._wheels.prebuilt(name, link, request, is_on_index=is_on_index)
        return None

    def _prebuilt_dependencies(
        self,
        packages: Sequence[LockedPackage],
        chosen: Mapping[str, Chosen],
        request: LockRequest,
        unfit: Sequence[str],
    ) -> list[str]:
        """Name the source packages that only other packages ask for, and that are prebuilt for this torch."""
        sources = [each for each in packages if each.artifact and each.artifact.kind == "sdist"]
        return [
            each.name for each in sources if each.name not in chosen and self._prebuilt(each.name, (), request, unfit)
        ]

    def _build_requirements(self, request: LockRequest) -> list[str]:
        pairs = pairs_for(request.candidate.torch, [request.machine], self.recipes, compiling=True)
        return [*self.recipes.lists["build_requirements"], *(pair.pin for pair in pairs)]

    def _split_conda(
        self, provided: Mapping[str, Stub], requested: Requested, may_cover: bool
    ) -> tuple[list[Stub], list[Stub]]:
        """Return the conda packages that must stay, and those that a wheel may replace."""
        firm = []
        coverable = []
        for name, stub in provided.items():
            if not may_cover or name in self.recipes.family:
                firm.append(stub)
            elif name not in requested.replaced:
                coverable.append(stub)
        return firm, coverable

    def _problem(
        self, request: LockRequest, lines: Sequence[str], fixed: Sequence[Stub], preferred: Sequence[Stub]
    ) -> Problem:
        """State the problem for the resolver. Of two stubs with one name, the later one counts."""
        fixed_by_name = _by_name(fixed)
        # The planner has met the limits on the builds that it chose, and knows variants that a resolver does not.
        decided = {*fixed_by_name, *(build.name for build in request.candidate.builds)}
        limits = (*request.request.constraints, *request.candidate.pins)
        return Problem(
            tuple(dict.fromkeys(lines)),
            request.machine,
            request.candidate.python,
            constraints=tuple(limit for limit in limits if name_of(limit) not in decided),
            overrides=self._overrides(request),
            fixed=tuple(fixed_by_name.values()),
            preferred=tuple(stub for name, stub in _by_name(preferred).items() if name not in fixed_by_name),
            may_build=request.may_build,
        )

    def _overrides(self, request: LockRequest) -> tuple[str, ...]:
        """The planner has applied an override of the torch family, so other packages must accept any version."""
        planned = {build.name for build in request.candidate.builds}
        overrides = []
        for line in request.request.overrides:
            if name_of(line) in planned:
                overrides.append(name_of(line))
            else:
                overrides.append(self._without_torch_pin(line))
        return tuple(dict.fromkeys(overrides))

    def _resolve(self, problem: Problem, request: Request) -> list[LockedPackage]:
        if request.project and request.project.date:
            return self._dated.resolve(problem, request.project.date, {*request.names, "numpy"})
        return self._resolver.resolve(problem)

    def _planned(
        self,
        problem: Problem,
        resolved: Iterable[LockedPackage],
        chosen: Mapping[str, Chosen],
        provided: Mapping[str, Stub],
    ) -> list[LockedPackage]:
        """Put the real packages in the place of their stubs. One that stays has no artifact."""
        fixed = {stub.name for stub in problem.fixed}
        preferred = {(stub.name, stub.version) for stub in problem.preferred}
        packages = []
        for package in resolved:
            stays = package.name in fixed or (package.name, package.version) in preferred
            if package.name in chosen:
                packages.append(chosen[package.name].package)
            elif not stays:
                packages.append(replace(package, against_torch=self._is_extension_source(package)))
            elif package.name not in provided:
                packages.append(replace(package, artifact=None))
        return packages

    def _is_extension_source(self, package: LockedPackage) -> bool:
        if package.artifact is None or package.artifact.kind != "sdist":
            return False
        row = self.extensions.row(package.name)
        return package.name in self._built_with_torch or (row is not None and allows(row.versions, package.version))

    def _survey_problem(self, request: LockRequest, specs: Sequence[str]) -> Problem:
        requested = self._requested(request, specs)
        # An extension that is compiled here accepts any torch, and its source cannot be read without one.
        lines = [line for line in requested.lines if not self.is_compiled(line, request)]
        # The resolver decides in the order of the lines, so torch must not be among them.
        lines = [line for line in lines if line not in self.recipes.family]
        installed = installed_pins(request, requested, self.recipes)
        return replace(self._problem(request, lines, installed.fixed, installed.preferred), is_survey=True)

    def _without_torch_pin(self, spec: str) -> str:
        """The planner has already met a pin on the torch family, and knows variants that a resolver does not."""
        need = Requirement(spec)
        if canonicalize_name(need.name) not in self.recipes.family:
            return spec
        need.url = None
        need.specifier = SpecifierSet()
        return str(need)


def _by_name(stubs: Iterable[Stub]) -> dict[str, Stub]:
    return {stub.name: stub for stub in stubs}


def _earlier_extras(request: LockRequest, base: Environment) -> Iterator[str]:
    """A package from a folder, a repository or a URL is named only once, but what its extras require still holds."""
    for name, dist in own_dists(base).items():
        if dist.origin and name not in request.removed("pip") and (extras := request.request.extras_of(name)):
            yield f"{name}[{','.join(sorted(extras))}]"


def _prebuilt_files(extensions: Iterable[Chosen], names: Collection[str]) -> list[str]:
    packages = [choice.package for choice in extensions if choice.package.is_prebuilt and choice.package.name in names]
    return [package.artifact.filename for package in packages if package.artifact]


def _to_compile(constraints: Iterable[Constraint]) -> set[str]:
    return {constraint.name for constraint in of_kind(constraints, Compile)}


def _applying(lines: Iterable[str], request: LockRequest) -> list[str]:
    """Drop the direct requirements whose marker is false. Of those that name one place, the last counts."""
    ordinary = []
    direct: dict[str, DirectLine] = {}
    for text in lines:
        line = DirectLine.parse(text)
        if line is None:
            ordinary.append(text)
        elif line.applies(request.machine.platform, request.candidate.python.version):
            direct[line.location + line.extras] = line
    return [*ordinary, *map(str, direct.values())]


def _index_requirement(line: str) -> Requirement | None:
    if DirectLine.parse(line):
        return None
    return next(iter(valid_requirements([line])), None)


def _must_be_installed(need: Requirement, request: LockRequest, staying: Mapping[str, Stub]) -> bool:
    if not applying([str(need)], request.machine.platform, request.candidate.python.version):
        return False
    stub = staying.get(canonicalize_name(need.name))
    return stub is None or not need.specifier.contains(stub.version, prereleases=True)
