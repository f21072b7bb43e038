"""`doctor`: diagnose an environment. Nothing is written to it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchfix.backends.pip.direct import requested_packages
from torchfix.context import Context
from torchfix.environment.inventory import Inventory, read_inventory
from torchfix.environment.layout import layout_at
from torchfix.environment.places import locate
from torchfix.environment.projects import find_project
from torchfix.environment.record import record_in
from torchfix.machine.described import TargetSpec
from torchfix.model.environment import Environment, Layout
from torchfix.model.errors import BadInputError, contradiction
from torchfix.model.evidence import Level
from torchfix.model.finding import Finding, ordered
from torchfix.model.machine import Machine
from torchfix.model.redaction import redact
from torchfix.model.request import Request, Sources, name_of
from torchfix.operations.consent import require_trust, why_not_in_place
from torchfix.operations.failures import partial_result
from torchfix.operations.shadowing import remember_shadowing
from torchfix.options import Options
from torchfix.results import DoctorResult, EnvironmentInfo, FindingInfo, MachineInfo
from torchfix.rules.host import command_line
from torchfix.rules.requirements import check_drift
from torchfix.system.files import short_path
from torchfix.targets import Targets, find_targets, target_spec
from torchfix.verification.case import VerifyOptions
from torchfix.verification.verify import Verdict, verify


@dataclass(frozen=True)
class Examination:
    """The verdict on a live environment, and the machines that it was checked for."""

    targets: Targets
    verdict: Verdict
    findings: tuple[Finding, ...]
    """The verdict's findings, each with a command that fixes it."""


def doctor(context: Context, options: Options) -> DoctorResult:
    """Verify the environment at a path, with a conda name, or around an interpreter."""
    checks = _checks(options)
    prefix, interpreter = locate(context, options.place)
    with partial_result(DoctorResult(prefix=prefix)):
        layout = layout_at(prefix, interpreter)
        if not options.quick:
            require_trust(context.reporter, prefix, yes=options.yes)
        found = examine(context, layout, target_spec(options), checks, Sources())
    remember_shadowing(found.verdict)
    # In a project of uv or Poetry, that tool is meant to change the packages.
    drift = () if find_project(layout) or layout.kind == "system" else check_drift(found.verdict.environment)
    return describe(found.verdict, found.targets, ordered([*found.findings, *drift]))


def _checks(options: Options) -> VerifyOptions:
    if options.quick and options.require_level in ("import", "device"):
        raise BadInputError("bad-usage", f"--quick cannot reach the {options.require_level} level", "Give one of them.")
    if options.quick and (options.full or (options.require and "require" in options.given)):
        raise contradiction("--quick", "--full or --require")
    require = () if options.quick else options.require
    return VerifyOptions(
        quick=options.quick, full=options.full, require=require, hashes=options.hashes, need_device=options.need_device
    )


def examine(
    context: Context, layout: Layout, spec: TargetSpec, options: VerifyOptions, sources: Sources
) -> Examination:
    """Verify a live environment against the request and the targets that it remembers."""
    context.start_detecting()
    record = record_in(layout)
    inventory = read_inventory(layout)
    targets = find_targets(context, spec)
    request = Request(())
    if record:
        targets = targets.or_remembered(spec, record.targets)
        request = record.request
    context.reporter.phase("examine", f"Checking {short_path(layout.prefix)}")
    request = replace(request, cpu=spec.cpu or (request.cpu and not spec))
    verdict = verify(context, inventory, targets.machines, for_request(options, request, inventory, targets))
    findings = [with_repair_command(finding, layout, spec) for finding in verdict.findings]
    return Examination(targets, verdict, with_project_findings(context, verdict.environment, findings, sources))


def describe(verdict: Verdict, targets: Targets, findings: Sequence[Finding]) -> DoctorResult:
    """Return a verdict as a result."""
    environment = verdict.environment
    return DoctorResult(
        machines=tuple(MachineInfo.of(machine, _level_on(machine, verdict)) for machine in targets.machines),
        findings=FindingInfo.of_all(findings),
        prefix=environment.prefix,
        interpreter=environment.layout.interpreter,
        environment=EnvironmentInfo.of(environment),
        verified=verdict.level,
        capabilities=verdict.capabilities or None,
        capability_notes=verdict.capability_notes or None,
    )


def with_project_findings(
    context: Context, environment: Environment, findings: Sequence[Finding], sources: Sources
) -> tuple[Finding, ...]:
    """Add a warning if uv or Poetry manages a sound environment, and would put another torch back."""
    project = find_project(environment.layout)
    if project is None or environment.torch is None or any(finding.is_env_error for finding in findings):
        return tuple(findings)
    from torchfix.operations.managed import Managed  # It loads the installers, which nothing else here needs.
    from torchfix.revisions.replay import as_installed

    managed = Managed(context, project, environment, public_torch_root(context, sources))
    return tuple(ordered([*findings, *managed.findings(as_installed(environment, context.host.platform))]))


def public_torch_root(context: Context, sources: Sources) -> str:
    """Return PyTorch's index as it should be written into the user's own files."""
    if sources.torch_index in (None, "none"):
        return context.recipes.lists["torch_index"][0]
    return redact(sources.torch_index or "")


def _level_on(machine: Machine, verdict: Verdict) -> Level | None:
    if any(proven.gpus == machine.gpus and proven.node == machine.node for proven in verdict.proven_on):
        return "device"
    if verdict.level == "device":
        return "import"
    return verdict.level


def with_repair_command(finding: Finding, layout: Layout, spec: TargetSpec) -> Finding:
    """Give a finding the command that repairs it, unless it has a remedy of its own."""
    is_repairable = finding.scope == "env" and (finding.is_error or finding.constraints)
    if finding.remedy or not is_repairable:
        return finding
    words = [short_path(layout.prefix)]
    if layout.kind == "system":
        words = [str(layout.interpreter), *(["--into", "./env"] if why_not_in_place(layout) else ["--system"])]
    elif (layout.prefix / "pkgs").is_dir():
        words.append("--in-place")
    command = command_line(["torchfix", "repair", *words, *spec.flags()], windows=os.name == "nt")
    return replace(finding, remedy=command)


def for_request(options: VerifyOptions, request: Request, inventory: Inventory, targets: Targets) -> VerifyOptions:
    """Return the options with the packages and capabilities that must work for a request."""
    return replace(
        options,
        cpu_only=request.cpu,
        requested=requested_packages(request, inventory.dists),
        overridden=tuple(map(name_of, request.overrides)),
        require=tuple(dict.fromkeys((*request.require, *options.require))),
        launched=targets.launched,
        project=request.project,
    )
