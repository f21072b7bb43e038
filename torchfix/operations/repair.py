"""`repair`: make the smallest change that fixes an environment's findings."""

import contextlib
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from torchfix.backends.registry import Backends
from torchfix.context import Context
from torchfix.environment.layout import kind_of, layout_at, real
from torchfix.environment.places import locate, named_place
from torchfix.environment.projects import find_project
from torchfix.inputs.pip_config import lists_torch
from torchfix.inputs.projects import read_project_indexes
from torchfix.inputs.request_builder import RequestBuilder
from torchfix.inputs.tool_indexes import uv_settings_around
from torchfix.inputs.values import NOTHING
from torchfix.model.declared import merge
from torchfix.model.environment import Environment, ManagedProject
from torchfix.model.errors import BadInputError, contradiction
from torchfix.model.finding import Finding, Refetch
from torchfix.model.request import Request
from torchfix.operations.change.attempt import require_checks_pass
from torchfix.operations.change.job import Job, Outcome, open_cache, open_workspace, require_changeable
from torchfix.operations.change.opening import based_on
from torchfix.operations.change.retry import install_locked, install_with_retries
from torchfix.operations.consent import require_a_way_to_ask, require_trust
from torchfix.operations.doctor import examine, public_torch_root, with_project_findings
from torchfix.operations.failures import partial_result
from torchfix.operations.managed import Managed
from torchfix.operations.request import load_request, require_runnable, sources_of
from torchfix.options import Options
from torchfix.planner.goal import Goal, Setting
from torchfix.planner.planner import Planner
from torchfix.results import ChangeResult
from torchfix.revisions import existing, memory
from torchfix.revisions.exact import Rebuilder
from torchfix.revisions.replay import as_installed
from torchfix.system.cache import Cache
from torchfix.system.files import short_path
from torchfix.targets import target_spec
from torchfix.transaction.relocate import write_hook
from torchfix.transaction.workspace import Workspace
from torchfix.verification.case import VerifyOptions
from torchfix.verification.verify import Verdict


def repair(context: Context, options: Options, known: tuple[Finding, ...] = ()) -> ChangeResult:
    """Diagnose an environment, and fix it on a clone that is proven before it is swapped in.

    `known` are faults that a job has shown, and that the checks may not.
    """
    if options.into and (options.in_place or options.system):
        raise contradiction("--into", "--system" if options.system else "--in-place")
    source, interpreter = locate(context, options.place)
    with contextlib.ExitStack() as stack:
        stack.enter_context(partial_result(ChangeResult(prefix=source)))
        live = _destination(context, source, interpreter, options.into)
        read_only = options.dry_run or (kind_of(live) == "system" and not options.system)
        workspace = stack.enter_context(open_workspace(live, context.reporter, read_only=read_only, yes=options.yes))
        layout = layout_at(source, interpreter)
        require_trust(context.reporter, source, yes=options.yes)
        verify_options = VerifyOptions(
            hashes=options.hashes,
            need_device=options.need_device,
            require=options.require,
            fetch_tools=sources_of(options).fetch_tools,
        )
        found = examine(context, layout, target_spec(options), verify_options, sources_of(options))

        cache = stack.enter_context(open_cache(workspace, options, context.reporter))
        project = None if options.into else find_project(layout)
        backends = _backends(context, options, cache, source, project)
        stack.callback(backends.close)
        job = Job(backends, workspace, require_runnable(context, found.targets), options, found.verdict)
        if project:
            root = public_torch_root(context, backends.sources)
            managed = Managed(context, project, found.verdict.environment, root, backends, not options.no_edit)
            job = replace(job, managed=managed)
        outcome = Outcome(_request_for(context, options, found.verdict.environment), found.findings, found.verdict)
        job = based_on(job, found.verdict, outcome.request)

        with partial_result(outcome.as_result(job)):
            if options.into or known or job.reinstalls or _needs_change(job, found.verdict, outcome.request):
                outcome = _fix(job, found.verdict, outcome, options, known)
            else:
                outcome = _keep(job, found.verdict, outcome)
        with partial_result(outcome.as_result(job)):
            return _with_hook(job, outcome, asked=options.hook).as_result(job)


def _backends(
    context: Context, options: Options, cache: Cache, prefix: Path, project: ManagedProject | None
) -> Backends:
    """A project's packages come from the indexes that its own tool would ask."""
    platform = context.host.platform
    sources = sources_of(options)
    if project is None:
        return Backends(context, platform, sources, cache, prefix=prefix)
    declared = merge([read_project_indexes(project.file.parent, NOTHING), uv_settings_around(project.file)])
    declared = replace(declared, requires_hashes=None)  # That is a setting of `uv pip`. The project has its lock.
    files = RequestBuilder(declared, context.recipes, platform, relax=False, lists_torch=partial(lists_torch, sources))
    return Backends(context, platform, files.sources(sources), cache, files, prefix=prefix)


def _keep(job: Job, verdict: Verdict, outcome: Outcome) -> Outcome:
    """An environment that is sound may still have a project that would break it again."""
    if job.managed and verdict.environment.torch:
        plan = replace(as_installed(verdict.environment, job.backends.platform), changes=())
        if job.managed.will_edit(plan):
            require_changeable(job)
            return install_locked(job, plan, Goal(outcome.request), replace(outcome, findings=()))
    require_checks_pass(job, verdict.environment.layout)
    return outcome


def _destination(context: Context, source: Path, interpreter: Path | None, into: str | None) -> Path:
    if into is None:
        # After a kill the environment may be absent until the swap is finished.
        if not Workspace(source).root.exists():
            layout_at(source, interpreter)
        return source
    is_path = os.sep in into or "/" in into or into.startswith(".")
    target = Path(into)
    if not is_path and (source / "conda-meta").is_dir():
        target = named_place(context, into)
    target = real(target)
    is_empty_folder = target.is_dir() and not any(target.iterdir())
    if os.path.lexists(target) and not is_empty_folder:
        raise BadInputError("bad-usage", f"{target} already exists", "Give --into a new path or name.")
    return target


def _request_for(context: Context, options: Options, environment: Environment) -> Request:
    request = load_request(context, replace(options, specs=("torch",)), context.host.platform).request
    if record := environment.record:
        remembers_cpu = record.request.cpu and not target_spec(options) and not options.variant
        request = replace(request, cpu=request.cpu or remembers_cpu)
    return memory.merged(request, environment)


def _fixable(job: Job, verdict: Verdict) -> list[Finding]:
    """Damage to a package that nothing depends on is only a warning. Without --hashes, errors come first."""
    codes = ("files-damaged", "packages-overlap")
    damage = [finding for finding in verdict.findings if finding.code in codes and finding.constraints]
    if job.options.hashes:
        return list(dict.fromkeys([*job.to_fix(verdict), *damage]))
    return job.to_fix(verdict) or damage


def _needs_change(job: Job, verdict: Verdict, request: Request) -> bool:
    has_wanted_torch = existing.meets(replace(request, specs=("torch",)), verdict.environment, job.backends.platform)
    return bool(_fixable(job, verdict)) or not has_wanted_torch


def _fix(job: Job, verdict: Verdict, outcome: Outcome, options: Options, known: tuple[Finding, ...]) -> Outcome:
    environment = verdict.environment
    findings = list(dict.fromkeys([*_fixable(job, verdict), *known]))
    request = outcome.request
    if job.managed:
        request, environment = job.managed.without_own_limits(request)
    goal = existing.goal_for(job.context, request, replace(verdict, environment=environment), findings)
    if options.into:
        goal = goal.with_constraints(Refetch(build.name) for build in environment.builds if build.is_wheel)
        settings = job.backends.for_route(environment.layout.route).settings_files(environment.prefix)
        job = replace(job, base=None, keeps_torch=None, replaced=environment, settings=tuple(settings))
    require_changeable(job)
    if not job.options.dry_run:
        job.reporter.diagnosed(findings)
    setting = Setting(job.backends, job.targets.machines, environment)
    planner = (Rebuilder if options.into else Planner)(setting, relax=options.relax)
    outcome = install_with_retries(job, planner, goal, outcome)
    if not outcome.changed or outcome.verdict is None:
        return outcome
    remaining = with_project_findings(job.context, outcome.verdict.environment, outcome.findings, job.backends.sources)
    return replace(outcome, findings=remaining, mended=tuple(findings))


def _with_hook(job: Job, outcome: Outcome, *, asked: bool) -> Outcome:
    """A cause in the shell is fixed by a script that runs when the environment is activated."""
    causes = [finding for finding in outcome.findings if finding.is_error and finding.drops]
    if not causes or outcome.verdict is None or job.options.dry_run or os.name == "nt":
        return outcome
    layout = outcome.verdict.environment.layout
    if layout.kind == "system" or not _wants_hook(job, causes, asked):
        return outcome
    job.workspace.require_writable()
    path = write_hook(layout, [drop for finding in causes for drop in finding.drops])
    job.reporter.note(f"The hook is in {short_path(path)}. Activate the environment again.")
    return replace(outcome, changed=True)


def _wants_hook(job: Job, causes: list[Finding], asked: bool) -> bool:
    reporter = job.reporter
    if asked:
        require_a_way_to_ask(reporter, f"change {job.workspace.live}", yes=job.options.yes)
        return True
    if reporter.interactive:
        reporter.diagnosed(causes)
        if reporter.confirm("Apply that fix whenever this environment is activated?", "--hook"):
            return True
    reporter.note("To apply the fix whenever this environment is activated, run `torchfix repair` with --hook.")
    return False
