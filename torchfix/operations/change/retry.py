"""The loop that install and repair share: plan, confirm, attempt, learn from the failure, and plan again."""

from collections.abc import Sequence
from dataclasses import replace

from packaging.utils import canonicalize_name

from torchfix.backends.pruning import note_plan
from torchfix.environment.projects import find_project
from torchfix.model.errors import BuildFailedError, NoPlanError, StepFailedError, TorchfixError
from torchfix.model.finding import AsOf, Finding, LeaveOut, Refetch, of_kind, ordered
from torchfix.model.plan import Plan
from torchfix.model.project import Use
from torchfix.model.request import Request
from torchfix.model.text import join_words
from torchfix.operations.change.adding import only_adds
from torchfix.operations.change.attempt import attempt_plan, require_checks_pass
from torchfix.operations.change.job import Attempt, Job, Outcome, require_changeable, require_unused
from torchfix.operations.consent import require_consent
from torchfix.operations.failures import partial_result
from torchfix.operations.kernel import restart_advice
from torchfix.operations.managed import check_change
from torchfix.planner.goal import Goal, Resolution
from torchfix.planner.planner import Planner, Strategy
from torchfix.project.patch import with_patch
from torchfix.rules.learning import describe, learn
from torchfix.rules.requirements import check_replacement
from torchfix.system.files import short_path
from torchfix.verification.verify import Verdict


def install_with_retries(
    job: Job, planner: Planner, goal: Goal, outcome: Outcome, strategy: Strategy | None = None
) -> Outcome:
    """Try the best plan, and after each failure the best plan that avoids it. Raises if none works."""
    strategy = strategy or planner
    goal = replace(goal.with_constraints(job.reinstalls), may_build=job.options.yes, keeps_torch=job.keeps_torch)
    with partial_result(outcome.as_result(job)):
        resolution = strategy.resolve(goal)
        outcome = _proposed(job, planner, resolution, outcome)
    if job.base and resolution.plan.changes == () and not (resolution.plan.tools or job.base.errors):
        unchanged = left_alone(job, job.base, resolution.goal.request, _plan_warnings(job, planner, resolution))
        return replace(unchanged, plan=resolution.plan)
    warnings = [*_plan_warnings(job, planner, resolution), *_change_warnings(job, resolution.plan)]
    if job.options.dry_run:
        note_plan(job.backends.cache, resolution.plan)
        return _with_findings(outcome, warnings)
    with partial_result(outcome.as_result(job)):
        require_changeable(job)
        _require_way_clear(job, resolution.plan)
    job.reporter.warned(with_patch(job.project, warnings, job.context.recipes))
    outcome = _confirmed(job, outcome)
    resolution = replace(resolution, plan=outcome.plan or resolution.plan)

    while True:
        job = replace(job, is_last_attempt=job.is_last_attempt or len(outcome.attempts) + 1 == job.options.attempts)
        outcome = _attempted(job, planner, resolution, outcome)
        if outcome.changed:
            # What the planner foresaw about names has now been tried.
            warnings = [each for each in _plan_warnings(job, planner, resolution) if not (job.project and each.uses)]
            return _with_findings(outcome, warnings)
        with partial_result(outcome.as_result(job)):
            job, resolution = _next_or_best(job, strategy, resolution, outcome)
        job.reporter.warned(job.managed.findings(resolution.plan) if job.managed else ())
        others = tuple(plan for plan in outcome.alternates if plan.candidate.torch != resolution.plan.candidate.torch)
        outcome = replace(outcome, alternates=others, request=resolution.goal.request)


def install_locked(job: Job, plan: Plan, goal: Goal, outcome: Outcome) -> Outcome:
    """Try the one plan of a lock. Only a damaged cache is worth a second attempt."""
    plan = job.backends.with_cached_size(plan)
    outcome = replace(outcome, plan=plan)
    if job.keeps_torch and any(change.name == "torch" for change in plan.changes or ()):
        message = f"The lock has {plan.candidate.torch}. {job.keeps_torch.reason.rstrip('.')}"
        raise NoPlanError("no-plan", message, "To take the lock's, add `--reinstall torch`.")
    if job.options.dry_run:
        return replace(outcome, findings=(*plan.candidate.warnings, *_change_warnings(job, plan)))
    _require_way_clear(job, plan)
    job.reporter.warned(_change_warnings(job, plan))
    outcome = _try(job, plan, goal, _confirmed(job, outcome))
    failures = outcome.attempts[-1].findings
    damage = [finding for finding in failures if finding.code == "files-damaged"]
    refetch = of_kind([constraint for finding in damage for constraint in finding.constraints], Refetch)
    if not outcome.changed and refetch and job.options.attempts > 1:
        job.reporter.attempt_failed(failures, list(map(describe, refetch)))
        outcome = _try(job, plan, goal.with_constraints(refetch), outcome)
    if outcome.changed:
        return outcome
    with partial_result(outcome.as_result(job)):
        raise _gave_up(outcome, "no-plan", "A lock has no alternates. Make a new one with `torchfix plan --lock DIR`.")


def left_alone(job: Job, base: Verdict, request: Request, warnings: Sequence[Finding] = ()) -> Outcome:
    """Return the outcome for an environment that needs no change. The user's checks must still pass in it."""
    outcome = Outcome(request, tuple(ordered([*base.findings, *warnings])), base)
    with partial_result(outcome.as_result(job)):
        require_checks_pass(job, base.environment.layout)
    return outcome


def _require_way_clear(job: Job, plan: Plan) -> None:
    if job.base and not only_adds(job, plan):
        job.early.close()
        require_unused(job.workspace.live, job.options)


def _plan_warnings(job: Job, planner: Planner, resolution: Resolution) -> list[Finding]:
    return [
        *resolution.plan.candidate.warnings,
        *job.file_findings,
        *planner.source_warnings(resolution.goal, resolution.plan),
    ]


def _change_warnings(job: Job, plan: Plan) -> list[Finding]:
    if job.replaced and job.replaced.prefix == job.workspace.live:
        return list(check_replacement(job.replaced, plan))
    return [*_stranded_extensions(job, plan), *_project_warnings(job, plan)]


def _project_warnings(job: Job, plan: Plan) -> list[Finding]:
    if job.managed and (findings := job.managed.findings(plan)):
        return findings
    project = job.base and find_project(job.base.environment.layout)
    return list(check_change(project, plan)) if project else []


def _proposed(job: Job, planner: Planner, resolution: Resolution, outcome: Outcome) -> Outcome:
    """Alternates are locked only when somebody will read them."""
    outcome = replace(outcome, plan=job.backends.with_cached_size(resolution.plan), request=resolution.goal.request)
    if job.base or job.project or planner.setting.base:
        return outcome
    is_shown = job.options.dry_run or not job.options.yes
    alternates = planner.alternates(resolution, job.options.attempts - 1, locked=is_shown)
    return replace(outcome, alternates=tuple(map(job.backends.with_cached_size, alternates)))


def _confirmed(job: Job, outcome: Outcome) -> Outcome:
    """Let the user pick one of the plans, and agree to it."""
    if job.options.yes or outcome.plan is None:
        return outcome
    plans = [outcome.plan, *outcome.alternates]
    with partial_result(outcome.as_result(job)):
        chosen = plans.pop(job.reporter.choose(job.targets.machines, plans, outcome.request))
        places = [job.workspace.live]
        if job.managed and job.managed.will_edit(chosen):
            places += [job.managed.project.file, job.managed.project.lock]
        require_consent(job.reporter, f"{_verb(job)} {join_words(map(short_path, places))}", yes=False)
    return replace(outcome, plan=chosen, alternates=tuple(plans))


def _verb(job: Job) -> str:
    live = job.workspace.live
    if job.base:
        return "Change"
    if live.exists() and any(live.iterdir()):
        return "Replace"
    return "Install into"


def _attempted(job: Job, planner: Planner, resolution: Resolution, outcome: Outcome) -> Outcome:
    with partial_result(replace(outcome, plan=resolution.plan).as_result(job)):
        try:
            plan = planner.complete(resolution.goal, resolution.plan)
        except StepFailedError as error:
            return outcome.after(Attempt(resolution.plan, (error.finding,)))
    return _try(job, job.backends.with_cached_size(plan), resolution.goal, outcome)


def _try(job: Job, plan: Plan, goal: Goal, outcome: Outcome) -> Outcome:
    job.reporter.attempt_started(len(outcome.attempts) + 1, plan, goal.request)
    note_plan(job.backends.cache, plan)
    with partial_result(replace(outcome, plan=plan).as_result(job)):
        try:
            attempt = attempt_plan(job, plan, goal)
            note_plan(job.backends.cache, plan, is_built=True)
            return outcome.after(_with_restart(job, attempt))
        except StepFailedError as error:
            return outcome.after(Attempt(plan, (error.finding,)))
        except TorchfixError as error:
            if finding := _without_the_build(job, plan, goal, error):
                return outcome.after(Attempt(plan, (finding,)))
            # No other plan would help, but this one still counts as attempted.
            with partial_result(outcome.after(Attempt(plan, error.findings)).as_result(job)):
                raise


def _with_restart(job: Job, attempt: Attempt) -> Attempt:
    if attempt.verdict is None:
        return attempt
    advice = restart_advice(job.base.inventory if job.base else None, attempt.verdict.inventory, attempt.plan.changes)
    return replace(attempt, findings=(*attempt.findings, *advice))


def _without_the_build(job: Job, plan: Plan, goal: Goal, error: TorchfixError) -> Finding | None:
    """A project goes on without a release that cannot be built."""
    if not (job.project and isinstance(error, BuildFailedError)):
        return None
    for package in plan.incoming:
        failed = LeaveOut(f"{package.name}=={package.version}", f"{package.name} {package.version} could not be built")
        if package.name == canonicalize_name(error.package) and failed not in goal.constraints:
            return replace(error.findings[0], constraints=(failed,))
    return None


def _next_or_best(job: Job, strategy: Strategy, failed: Resolution, outcome: Outcome) -> tuple[Job, Resolution]:
    """If only a project's names failed, and nothing would mend them, that plan is still the best that there is."""
    try:
        return job, _next_plan(job, strategy, failed.goal, outcome)
    except TorchfixError as error:
        if (
            error.code != "no-plan"
            or job.is_last_attempt
            or not all(each.uses for each in outcome.attempts[-1].findings)
        ):
            raise
    return replace(job, is_last_attempt=True), failed


def _next_plan(job: Job, strategy: Strategy, goal: Goal, outcome: Outcome) -> Resolution:
    failed = outcome.attempts[-1]
    if len(outcome.attempts) == job.options.attempts:
        job.reporter.attempt_failed(failed.findings, [])
        raise _gave_up(outcome, "out-of-attempts", "Allow more with --attempts, or ask for another version.")
    learned = learn(failed.findings, failed.plan.candidate, goal.constraints, failed.plan.incoming)
    job.reporter.attempt_failed(failed.findings, list(map(describe, learned)))
    hint = "Another torch would not help. Fix the package that the findings name, or ask for another version of it."
    if not learned:
        raise _gave_up(outcome, "no-plan", hint)
    try:
        resolution = strategy.resolve(goal.with_constraints(learned), may_download=True)
    except NoPlanError as error:
        raise _gave_up(outcome, "no-plan", "No other build fits. The findings say why each one failed.") from error
    # A date limits nothing if the package is already older than that.
    if all(isinstance(each, AsOf | Use) for each in learned) and _versions(resolution.plan) == _versions(failed.plan):
        raise _gave_up(outcome, "no-plan", hint)
    return resolution


def _versions(plan: Plan) -> set[tuple[str, str]]:
    return {(package.name, package.label) for package in plan.packages}


def _gave_up(outcome: Outcome, code: str, hint: str) -> TorchfixError:
    tried = join_words(attempt.plan.candidate.torch for attempt in outcome.attempts)
    findings = [finding for attempt in outcome.attempts for finding in attempt.findings]
    message = f"No plan worked, and nothing was changed. Tried: {tried}"
    return TorchfixError(code, message, hint, [*outcome.findings, *findings])


def _with_findings(outcome: Outcome, findings: list[Finding]) -> Outcome:
    return replace(outcome, findings=tuple(ordered([*outcome.findings, *findings])))


def _stranded_extensions(job: Job, plan: Plan) -> list[Finding]:
    """Warn of extensions that stay as they are while torch moves to another series."""
    if job.base is None or job.base.environment.torch is None:
        return []
    old = job.base.environment.torch
    new = plan.candidate.torch
    if old.version.release[:2] == new.version.release[:2] and old.variant == new.variant:
        return []
    moved = {job.context.recipes.python_name(change.name) for change in plan.changes or ()}
    stranded = [name for name in job.base.extensions if name not in moved]
    if not stranded:
        return []
    summary = f"{join_words(stranded)} was compiled against {old}"
    evidence = f"If it does not load under {new}, it is built or fetched again. If that fails, nothing is changed."
    return [Finding("extension-mismatch", summary, (evidence,), severity="warning", confidence="possible")]
