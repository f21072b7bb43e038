"""Runs pip. It installs only from local files, so it needs no credentials for that."""

import json
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from torchfix.backends.failures import NeedsConsentError, NeedsNetworkError, classify
from torchfix.backends.pip import guard
from torchfix.backends.pip.direct import direct_lines
from torchfix.backends.pip.gateway import Gateway
from torchfix.backends.pip.installer import (
    TIMEOUT,
    BuildPins,
    Installation,
    Problem,
    builds_in_isolation,
    without_secrets,
    write_lines,
)
from torchfix.backends.pip.stubs import write_as_installed
from torchfix.backends.pip.variables import pip_sources, pip_variables
from torchfix.environment.inventory import origin_from
from torchfix.environment.layout import interpreter_in
from torchfix.lockfiles.locks import direct_requirement
from torchfix.machine.host import bare_host
from torchfix.model.build import Artifact
from torchfix.model.errors import BadInputError, TorchfixError
from torchfix.model.events import Reporter
from torchfix.model.machine import Python
from torchfix.model.plan import LockedPackage
from torchfix.model.settings import ALL_PACKAGES
from torchfix.model.text import join_words, sanitize
from torchfix.model.variant import version_tuple
from torchfix.system.process import Finished, run

_ONLY_WHEELS = ("--only-binary", ":all:")
_INDEX_KINDS = ("wheel", "sdist")


class Pip:
    """The installer that is used with `--installer pip`, or when uv fails."""

    name = "pip"
    links_from_cache = False

    def __init__(self, gateway: Gateway, reporter: Reporter, build_pins: BuildPins) -> None:
        self.gateway = gateway
        self.indexes = gateway.indexes
        self.reporter = reporter
        self.build_pins = build_pins

    def resolve(self, problem: Problem, folder: Path) -> list[LockedPackage]:
        """Return every package that is needed, from the report of a dry run."""
        _check_supported(problem)
        if names := self.indexes.settings.cutoffs.keys() - {ALL_PACKAGES}:
            message = f"pip cannot apply uv's exclude-newer-package to {join_words(sorted(names))}"
            raise BadInputError("bad-usage", message, "Use --installer uv.")
        self._check_reachable(problem.requirements)
        # pip evaluates markers for the interpreter that runs it, and prefers what is installed there.
        self.create(problem.python, folder / "venv", "resolve")
        write_as_installed(problem.preferred, next((folder / "venv").glob("[Ll]ib/**/site-packages")))
        packages = self._dry_run(problem, folder)
        moved = {package.name for package in packages}
        staying = [stub for stub in problem.preferred if stub.name not in moved]
        return packages + [LockedPackage(stub.name, stub.version) for stub in staying]

    def create(self, python: Python, stage: Path, prompt: str) -> None:
        """Make an empty virtual environment with the venv module."""
        command = [str(python.path), "-I", "-m", "venv", "--without-pip", "--prompt", prompt, str(stage)]
        self._check(self._run(command, stage.parent))

    def fetches(self, package: LockedPackage) -> bool:
        """Return False, because pip is always given local files."""
        return False

    def install(self, packages: Sequence[LockedPackage], installation: Installation) -> None:
        """Install exactly these packages, without their dependencies."""
        folder = installation.target.parent
        packages, variables = without_secrets(packages)
        variables |= installation.build_variables or installation.variables or {}
        hashed = []
        links = ["<!DOCTYPE html>"]
        direct = []
        for package in packages:
            if (artifact := package.artifact) is None:
                continue
            if artifact.kind in _INDEX_KINDS:
                hashed.append(f"{package.name}=={package.version} --hash=sha256:{artifact.sha256}")
                links.append(f'<a href="{artifact.url}">{artifact.filename}</a>')
            else:
                direct.append(_install_line(package.name, artifact))
        self._check_reachable(direct)
        write_lines(folder / "files.html", links)
        arguments = ["install", "--no-deps", "--no-compile", "--ignore-installed", "--no-warn-script-location"]
        arguments += ["--prefix", str(installation.target), "--find-links", "files.html", "-r", "requirements.txt"]
        arguments += self._build_options(packages, installation)
        command = [*self._command(installation.interpreter, installation.python, may_build=True), *arguments]
        # pip cannot mix requirements that have hashes with those that cannot have any.
        for lines in filter(None, (hashed, direct)):
            write_lines(folder / "requirements.txt", lines)
            if builds_in_isolation(packages, installation):
                finished = self._run_with_indexes(command, folder, variables, installation.tick)
            else:
                finished = self._run(command, folder, installation.tick, {**variables, "PIP_NO_INDEX": "1"})
            self._check(finished, against_torch=bool(installation.build_variables))

    def forget(self, names: Collection[str]) -> None:
        """Do nothing: pip copies files out of wheels that were just checked, so its cache cannot pass damage on."""

    def _check_reachable(self, requirements: Sequence[str]) -> None:
        for line in direct_lines(requirements):
            if self.indexes.sources.offline and line.is_remote_repository:
                raise NeedsNetworkError(line.address)

    def _dry_run(self, problem: Problem, folder: Path) -> list[LockedPackage]:
        interpreter = interpreter_in(folder / "venv", "venv")
        command = self._command(interpreter, problem.python, may_build=problem.may_build)
        command += ["install", "--dry-run", "--progress-bar", "off", "--report", "report.json"]
        command += ["-r", write_lines(folder / "requirements.in", problem.requirements).name]
        command += ["-c", problem.write_constraints(folder).name]
        command += _glibc_options(problem) + self._build_constraints(problem.python, folder)
        for stub in problem.offered:
            stub.write_wheel(folder / "offered")
        if problem.offered:
            command += ["--find-links", "offered"]
        if not problem.with_dependencies:
            command.append("--no-deps")
        if cutoff := self.indexes.sources.exclude_newer:
            command += ["--uploaded-prior-to", cutoff.isoformat()]
        with self.gateway.serving(problem.hidden, leaks_logins=problem.may_build) as gateway:
            finished = self._run(command, folder, None, {**problem.variables, **pip_sources(self.indexes, gateway)})
        if not finished.ok:
            # The rest of stdout is progress, which names packages that have nothing to do with the failure.
            causes = re.findall(r"The conflict is caused by:\s(?:.+\s)+", finished.stdout)
            output = "".join([*causes, finished.stderr])
            raise _refusal(finished) or classify("pip", finished.ending, output, self.indexes.recipes)
        report = json.loads((folder / "report.json").read_text(encoding="utf-8"))
        packages = [_reported(item) for item in report["install"]]
        if gateway:
            return list(map(gateway.real_package, packages))
        return packages

    def _build_options(self, packages: Sequence[LockedPackage], installation: Installation) -> list[str]:
        if installation.build_variables:
            return ["--no-build-isolation", "--no-cache-dir"]
        if not builds_in_isolation(packages, installation):
            return []
        options = self._build_constraints(installation.python, installation.target.parent)
        if cutoff := self.indexes.settings.cutoffs.get(ALL_PACKAGES):
            options += ["--uploaded-prior-to", cutoff.isoformat()]
        return options

    def _build_constraints(self, python: Python, folder: Path) -> list[str]:
        pins = self.build_pins.write(folder)
        # pip has this option from 25.3, which needs Python 3.9.
        if pins and version_tuple(python.version) >= (3, 9):
            return ["--build-constraint", pins.name]
        return []

    def _command(self, interpreter: Path, python: Python, *, may_build: bool) -> list[str]:
        limits = []
        if not may_build:
            limits.append("--no-build")
        if self.indexes.sources.offline:
            limits.append("--offline")
        program = [str(self._program(python))]
        if limits:
            program = [guard.__file__, *program, *limits, "--"]
        return [str(interpreter), "-I", "-B", *program]

    def _program(self, python: Python) -> Path:
        """Return torchfix's own pip if it runs on that Python, or else the newest pip that does."""
        from importlib.metadata import metadata

        import pip
        from packaging.specifiers import SpecifierSet

        if python.version in SpecifierSet(metadata("pip")["Requires-Python"]):
            return Path(pip.__file__).with_name("__pip-runner__.py")
        folder = self.indexes.cache.part("pip-runners") / python.minor
        if not any(folder.glob("pip-*.whl")):
            folder.mkdir(parents=True, exist_ok=True)
            options = ["--no-deps", *_ONLY_WHEELS, "--python-version", python.minor, "--dest", str(folder)]
            self._check(self._run_with_indexes([sys.executable, "-m", "pip", "download", *options, "pip"], folder, {}))
        return max(folder.glob("pip-*.whl")) / "pip"

    def _run_with_indexes(
        self,
        command: list[str],
        folder: Path | None,
        variables: Mapping[str, str],
        tick: Callable[[int], None] | None = None,
    ) -> Finished:
        with self.gateway.serving(leaks_logins=True) as gateway:
            return self._run(command, folder, tick, {**variables, **pip_sources(self.indexes, gateway)})

    def _run(
        self,
        command: list[str],
        folder: Path | None,
        tick: Callable[[int], None] | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> Finished:
        self.reporter.detail(" ".join(command))
        finished = run(
            command, timeout=TIMEOUT, env={**pip_variables(self.indexes), **(variables or {})}, cwd=folder, tick=tick
        )
        self.reporter.detail(finished.stdout + finished.stderr)
        return finished

    def _check(self, finished: Finished, *, against_torch: bool = False) -> None:
        if finished.ok:
            return
        output = finished.stdout + finished.stderr
        recipes = self.indexes.recipes
        raise _refusal(finished) or classify("pip", finished.ending, output, recipes, against_torch=against_torch)


def _install_line(name: str, artifact: Artifact) -> str:
    line = direct_requirement(name, artifact)
    if not artifact.sha256:
        return line
    # pip caches the wheel that it builds by the archive's URL, so the URL must change when the archive does.
    line, _, fragment = line.partition("#")
    return f"{line}#sha256={artifact.sha256}&{fragment}".rstrip("&")


def _check_supported(problem: Problem) -> None:
    python = problem.python
    if problem.machine.platform != bare_host().platform or not python.path:
        message = f"pip can lock only for a Python on this machine, not {python.minor} on {problem.machine.platform}"
        raise BadInputError("bad-usage", message, "Use --installer uv.")
    if problem.overrides:
        message = f"pip cannot apply the project's override-dependencies: {join_words(problem.overrides)}"
        raise BadInputError("bad-usage", message, "Use --installer uv, or remove the overrides.")


def _glibc_options(problem: Problem) -> list[str]:
    """Return the options that select wheels for a machine whose glibc differs from this one's."""
    glibc = problem.machine.glibc
    if not glibc or glibc == bare_host().glibc:
        return []
    processor = problem.machine.platform.removeprefix("linux-")
    levels = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(version_tuple(glibc)[1], 4, -1))]
    return [*_ONLY_WHEELS, *(f"--platform={level}_{processor}" for level in levels)]


def _refusal(finished: Finished) -> TorchfixError | None:
    """Return the error for a run that the guard stopped, naming the requirement that pip was working on."""
    started = re.findall(r"^(?:Collecting|Processing|Obtaining) (.+?)(?: \(from .*)?$", finished.stdout, re.MULTILINE)
    requirement = sanitize(["A requirement", *started][-1].strip())
    if guard.REFUSED_NETWORK in finished.stderr:
        return NeedsNetworkError(requirement)
    if guard.REFUSED_BUILD in finished.stderr:
        return NeedsConsentError(requirement)
    return None


def _reported(item: Mapping[str, Any]) -> LockedPackage:
    artifact = origin_from(item["download_info"])
    if artifact and not item.get("is_direct"):
        artifact = Artifact(item["download_info"]["url"], artifact.sha256, kind="sdist")
        if artifact.filename.endswith(".whl"):
            artifact = Artifact(artifact.url, artifact.sha256, kind="wheel")
    return LockedPackage(canonicalize_name(item["metadata"]["name"]), item["metadata"]["version"], artifact)
