"""Chooses the probe's steps, and gathers the evidence on an environment: its files, its libraries and the shell."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torchfix.context import Context
from torchfix.environment.damage import find_damage
from torchfix.environment.inventory import Inventory
from torchfix.environment.layout import shares_base_packages, user_site_of
from torchfix.environment.links import LinkChecker, read_gpu_code
from torchfix.environment.modules import find_collisions, find_overlaps, module_owners
from torchfix.environment.moved import find_moves
from torchfix.environment.probe import TIMEOUT, ProbeJob, Program, run_probe
from torchfix.model.environment import Environment
from torchfix.model.evidence import Evidence, Probe, Shadow, Step
from torchfix.system.process import Task, clean_shell, read_shell, shell_variables
from torchfix.verification.case import Case, VerifyOptions
from torchfix.verification.checks.computations import matmul
from torchfix.verification.diagnosis import chosen_capabilities
from torchfix.verification.imports import package_imports
from torchfix.verification.registry import computations


@dataclass(frozen=True)
class Gatherer:
    """Reads and runs one environment."""

    inventory: Inventory
    environment: Environment
    links: LinkChecker
    options: VerifyOptions

    def gather(self, job: ProbeJob | None) -> Evidence:
        """Gather everything. With no job, nothing in the environment is run."""
        variables = self._shell_variables()
        shadows = tuple(find_shadows(self.environment, variables))
        if job is None:
            return _with_shell(replace(self._read_files(variables), shadows=shadows))
        shell = {**os.environ, **variables}
        if shadows:
            # Only a clean shell imports the environment's own torch, and that proves nothing about the user's GPU run.
            shell = clean_shell()
            job = replace(job, backend=None)
        # The files are checked while the probe imports torch.
        running = Task(lambda: self.options.early.run(self.environment, job, shell))
        evidence = replace(self._read_files(variables), shadows=shadows)
        probe = running.result()
        has_failed = probe.failed_on_cpu or probe.failed_imports
        site = user_site(self.environment)
        if has_failed and not shadows and (variables or (site and site.is_dir())):
            clean = run_probe(self.environment, replace(job, backend=None), clean_shell())
            if len(clean.passed) > len(probe.passed):
                evidence = replace(evidence, shell_probe=probe)
                probe = clean
        return _with_shell(self._with_probe(evidence, probe, job))

    def _with_probe(self, evidence: Evidence, probe: Probe, job: ProbeJob) -> Evidence:
        """Add the probe, and what is needed to judge the imports that failed in it."""
        evidence = replace(evidence, probe=probe)
        if not probe.failed_imports:
            return evidence
        owners = tuple(module_owners(self.inventory))
        return replace(evidence, module_owners=owners, worked_before=self._worked_before(probe, job))

    def _worked_before(self, probe: Probe, job: ProbeJob) -> frozenset[Step]:
        """Try the failed imports in the live environment. Its torch may be broken, so that is not imported first."""
        before = self.options.before
        if before is None or self.options.worked_before is not None:
            return self.options.worked_before or frozenset()
        failed = [failure.step for failure in probe.failed_imports if before.dist(failure.step.package or "")]
        trials = tuple(trial for trial in job.trials if trial.step in failed)
        if not trials:
            return frozenset()
        return frozenset(run_probe(before, ProbeJob((), trials=trials, forks=job.forks), os.environ).passed)

    def _shell_variables(self) -> dict[str, str]:
        if self.options.live:
            return shell_variables((self.options.live, self.environment.prefix))
        return shell_variables()

    def _read_files(self, variables: Mapping[str, str]) -> Evidence:
        links = self.links.check(variables)
        clean_links = links
        if links.problems and variables:
            clean_links = self.links.check({})
        hashed: set[str] = set()
        if self.options.hashes:
            hashed = {owner.name for owner in self.inventory.files}
        return Evidence(
            damage=tuple(find_damage(self.inventory, self.environment, hashed)),
            links=links,
            clean_links=clean_links,
            moves=tuple(find_moves(self.inventory, self.options.live)),
            overlaps=tuple(find_overlaps(self.inventory, self.links.recipes)),
            collisions=tuple(find_collisions(self.inventory, self.links.recipes)),
            gpu_code=read_gpu_code(self.links, variables),
        )


def _with_shell(evidence: Evidence) -> Evidence:
    """Read the shell's settings if a finding may need them. That runs `module show`, which is slow."""
    if evidence.shadows or evidence.shell_probe or evidence.links.displaced or evidence.links.problems:
        return replace(evidence, shell=read_shell())
    return evidence


_IMPORT_TORCH = Step.importing("torch", "torch")
_TRIAL_TIMEOUT = 120.0


def full_job(case: Case, inventory: Inventory, extensions: Sequence[tuple[str, str]], context: Context) -> ProbeJob:
    """Import torch and its family, run every computation that applies, and try the packages and the capabilities.

    `extensions` are the files that are linked to torch, each after the name of its distribution.
    """
    timeout = context.probe_timeout
    applicable = [found for found in computations() if found.applies(case)]
    imports = _family_imports([found.step for found in applicable], case)
    imported = {step.modules for step in imports}
    packages = [step for step in package_imports(case, inventory, extensions) if step.modules not in imported]
    trials = [Program(step, timeout=timeout or _TRIAL_TIMEOUT) for step in packages]
    return ProbeJob(
        imports=imports,
        computations=tuple(found.program() for found in applicable),
        trials=(*trials, *_capabilities(case, timeout)),
        timeout=timeout or TIMEOUT,
        forks=context.host.system == "linux",
    )


def imports_passing(before: Environment, case: Case, inventory: Inventory, context: Context) -> frozenset[Step]:
    """Try in an environment, before it is changed, those imports of the coming check that it has the packages for."""
    steps = [step for step in package_imports(case, inventory, ()) if before.dist(step.package or "")]
    trials = tuple(Program(step, timeout=context.probe_timeout or _TRIAL_TIMEOUT) for step in steps)
    job = ProbeJob((), trials=trials, forks=context.host.system == "linux")
    return frozenset(run_probe(before, job, os.environ).passed if trials else ())


def short_job(timeout: float | None) -> ProbeJob:
    """Import torch and multiply two matrices."""
    return ProbeJob((_IMPORT_TORCH,), (matmul.program(),), timeout=timeout or TIMEOUT)


def _family_imports(computing: Sequence[Step], case: Case) -> tuple[Step, ...]:
    """List torch, then what the computations use, then the other companions."""
    steps = [_IMPORT_TORCH]
    for step in computing:
        steps += _imports_for(step, case)
    steps += [Step.importing(build.name, build.name) for build in case.environment.builds]
    imports: dict[tuple[str, ...], Step] = {}
    for step in steps:
        imports.setdefault(step.modules, step)
    return tuple(imports.values())


def _imports_for(step: Step, case: Case) -> Iterator[Step]:
    for module in step.modules:
        # A computation may use another package's module, and a failure to import that is the other package's.
        top = module.partition(".")[0]
        if case.has(top):
            yield Step.importing(module, top)
        else:
            yield Step.importing(module, step.package or top)


def _capabilities(case: Case, timeout: float | None) -> Iterator[Program]:
    for found in chosen_capabilities(case):
        if case.options.full or found.step.name in case.options.require:
            yield replace(found.program(), thorough=True)
        else:
            yield replace(found.program(), timeout=timeout or _TRIAL_TIMEOUT)


def user_site(environment: Environment) -> Path | None:
    """Return the folder that `pip install --user` fills, if this environment's Python reads it."""
    layout = environment.layout
    if layout.python is None or (layout.kind == "venv" and not shares_base_packages(layout.prefix)):
        return None
    return user_site_of(layout.python)


def find_shadows(environment: Environment, variables: Mapping[str, str]) -> Iterator[Shadow]:
    """List the first copy of torch, and of each companion, that comes before the environment's own."""
    places = list(_earlier_places(environment, variables))
    for build in environment.builds:
        dist = environment.dist(build.name)
        if dist and dist.is_editable:
            continue
        for place in places:
            if path := _module_in(Path(place.path), build.name):
                yield replace(place, name=build.name, path=str(path))
                break


def _earlier_places(environment: Environment, variables: Mapping[str, str]) -> Iterator[Shadow]:
    """List the folders that come before the environment's own on sys.path, each as a shadow with no name yet."""
    if environment.layout.kind == "embedded":
        return  # Its ._pth file makes it ignore the working folder and the variables.
    entries = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    places = [Shadow("", os.curdir, "working folder"), *(Shadow("", entry, "PYTHONPATH") for entry in entries)]
    if site := user_site(environment):
        places.append(Shadow("", str(site), "user site"))
    own = {folder.resolve() for folder in environment.layout.site_dirs}
    for place in places:
        try:
            folder = Path(os.path.realpath(place.path))
        except FileNotFoundError:
            continue  # The working folder has been deleted.
        if folder in own:
            return
        yield replace(place, path=str(folder))


def _module_in(folder: Path, name: str) -> Path | None:
    if os.path.isfile(folder / name / "__init__.py"):
        return folder / name
    if os.path.isfile(folder / f"{name}.py"):
        return folder / f"{name}.py"
    return None
