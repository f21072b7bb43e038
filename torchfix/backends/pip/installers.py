"""Chooses the installer: uv by default, and pip if uv itself fails."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from torchfix.backends.downloads import Downloads
from torchfix.backends.failures import InstallerBrokeError
from torchfix.backends.pip.direct import DirectLine
from torchfix.backends.pip.gateway import Gateway
from torchfix.backends.pip.installer import BuildPins, Installer, Problem
from torchfix.backends.pip.pip import Pip
from torchfix.backends.pip.uv import Uv
from torchfix.backends.pip.variables import git_variables, public_repository
from torchfix.catalog.indexes import Indexes
from torchfix.catalog.wheels import best_wheel
from torchfix.model.build import Artifact
from torchfix.model.errors import BadInputError, BuildFailedError, ConflictError
from torchfix.model.events import Reporter
from torchfix.model.plan import LockedPackage
from torchfix.system.delete import temporary_folder
from torchfix.system.urls import expand_variables, local_path, require_variables, without_login, without_variables

R = TypeVar("R")


class Installers:
    """Runs each step with the first installer that works."""

    def __init__(self, indexes: Indexes, reporter: Reporter) -> None:
        self.indexes = indexes
        self.reporter = reporter
        self._downloads = Downloads(indexes, reporter)
        self._build_pins = BuildPins()
        gateway = Gateway(indexes)
        both: list[Installer] = [Uv(gateway, reporter, self._build_pins), Pip(gateway, reporter, self._build_pins)]
        self._usable = [installer for installer in both if indexes.sources.installer in (None, installer.name)]

    def resolve(self, problem: Problem) -> list[LockedPackage]:
        """Return every package that the problem needs."""
        real_lines: dict[DirectLine, DirectLine] = {}

        def public(text: str) -> str:
            text = expand_variables(text)
            line = DirectLine.parse(text)
            require_variables(text)
            if line is None or not line.applies(problem.machine.platform, problem.python.version):
                return text
            real = self._with_login(line)
            given = self._without_secret(real)
            real_lines[given] = real
            return text.replace(line.address, given.address)

        requirements = tuple(map(public, problem.requirements))
        constraints = tuple(map(public, problem.constraints))
        overrides = tuple(map(public, problem.overrides))
        variables = git_variables(line.address for line in real_lines.values() if line.is_repository)
        packages = self._resolve(
            replace(
                problem, requirements=requirements, constraints=constraints, overrides=overrides, variables=variables
            )
        )
        return [self._as_installed(_as_requested(package, real_lines), problem) for package in packages]

    def _resolve(self, problem: Problem) -> list[LockedPackage]:
        def attempt(installer: Installer) -> list[LockedPackage]:
            with temporary_folder() as folder:
                return installer.resolve(problem, folder)

        try:
            return self.use(attempt)
        except ConflictError as error:
            self.indexes.raise_failure(error.packages)
            raise

    def _with_login(self, line: DirectLine) -> DirectLine:
        """A package's direct_url.json lacks the secrets of its address. The environment's record has them."""
        for origins in self.indexes.origins.values():
            file = origins[0].file
            if file and line.is_source_of(file) and "@" not in line.address and not local_path(file.url):
                return line.at(file.url)
        return line

    def _without_secret(self, line: DirectLine) -> DirectLine:
        """An installer would put a secret into its cache, and into the arguments of git."""
        if line.is_repository:
            return line.at(public_repository(line.address))
        path = local_path(line.address)
        if path and not path.exists():
            hint = "Correct the path. To take the package from an index, give only its name."
            raise BadInputError("missing-file", f"{path} does not exist", hint)
        if path or not self.indexes.http().is_private(line.address):
            return line
        [copy] = self._downloads.fetch([Artifact(line.address, line.option("sha256"), kind="archive")])
        return line.at(copy.url)

    def _as_installed(self, package: LockedPackage, problem: Problem) -> LockedPackage:
        """`name===version` asks for the very file that the environment has."""
        if f"{package.name}==={package.version}" not in problem.requirements:
            return package
        file = self.indexes.file_again(package.name, package.version)
        if file is None or (
            file.kind == "wheel" and not best_wheel([file.filename], problem.machine, problem.python.abi)
        ):
            return package
        return replace(package, artifact=file)

    def use(self, action: Callable[[Installer], R]) -> R:
        """Run an action. Repeat it with older build tools where the recipes say that this fixes a failed build."""
        try:
            return self._with_fallback(action)
        except BuildFailedError as error:
            if not error.pin or error.pin in self._build_pins.pins:
                raise
            self.reporter.note(f"{error.message}. Trying it again with {error.pin} as a build tool.")
            self._build_pins.pins.append(error.pin)
        return self.use(action)

    def _with_fallback(self, action: Callable[[Installer], R]) -> R:
        try:
            return action(self._usable[0])
        except InstallerBrokeError as error:
            if len(self._usable) == 1:
                raise
            self.reporter.note(f"{error.message}. Trying pip in its place.")
            try:
                result = action(self._usable[1])
            except BadInputError:
                # pip cannot do this job at all, so uv's failure is the one to report.
                raise error from None
            del self._usable[0]
            return result


def _as_requested(package: LockedPackage, real_lines: Mapping[DirectLine, DirectLine]) -> LockedPackage:
    """Restore what a resolver's report leaves out of a direct requirement: its real address, and `-e`."""
    file = package.artifact
    if file is None:
        return package
    for given, real in real_lines.items():
        if given.is_source_of(file) and file.kind == "directory":
            return replace(package, artifact=replace(file, editable=real.editable))
        if given.is_source_of(file) and (given != real or without_login(real.address) != real.address):
            return replace(package, artifact=replace(file, url=real.address))
    return replace(package, artifact=replace(file, url=without_variables(file.url)))
