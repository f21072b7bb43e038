"""The ways of meeting a request: from empty, by changing an environment, by rebuilding it, or from a lock."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from torchfix.backends.tools.installed import without_tools_in
from torchfix.lockfiles.locks import NAMES, LockFile
from torchfix.model.environment import Environment, Layout
from torchfix.model.finding import Constraint, Refetch, Relocate
from torchfix.model.request import Request
from torchfix.operations.change.job import Job, Outcome, require_changeable
from torchfix.operations.change.lock import amended_record, asked_lock, replace_record
from torchfix.operations.change.retry import install_locked, install_with_retries, left_alone
from torchfix.operations.failures import partial_result
from torchfix.options import Options
from torchfix.planner.goal import Goal, Setting
from torchfix.planner.planner import Planner
from torchfix.results import ChangeResult
from torchfix.revisions import existing
from torchfix.revisions.exact import as_changes
from torchfix.revisions.kept import on_top, with_only_kept_packages
from torchfix.revisions.replay import plan_from_lock
from torchfix.transaction.salvage import own_files
from torchfix.verification.verify import Verdict, inspect


def planner_for(job: Job, options: Options, base: Environment | None = None, freed: Collection[str] = ()) -> Planner:
    """Return a planner that changes `base`, or that starts from empty but for a torch that must stay."""
    if base is None and job.base and job.keeps_torch:
        base = with_only_kept_packages(job.base.environment, job.backends.platform, freed)
    return Planner(Setting(job.backends, job.targets.machines, base), job.workspace.live, relax=options.relax)


def create(job: Job, goal: Goal, options: Options) -> Outcome:
    """Build a new environment."""
    require_changeable(job)
    return install_with_retries(job, planner_for(job, options), goal, Outcome(goal.request))


def create_on(job: Job, beneath: Layout, goal: Goal, options: Options) -> Outcome:
    """Build a new environment that imports torch, and all else that it lacks, from another Python."""
    require_changeable(job)
    base, goal = on_top(job.context, beneath, goal, job.workspace.live)
    job = replace(job, beneath=beneath, keeps_torch=goal.keeps_torch)
    return install_with_retries(job, planner_for(job, options, base), goal, Outcome(goal.request))


def change(
    job: Job,
    base: Verdict,
    request: Request,
    options: Options,
    *,
    also: Sequence[Constraint] = (),
    notes: tuple[str, ...] = (),
) -> Outcome:
    """Make the smallest change that meets a request, and fixes whatever is wrong."""
    require_changeable(job)
    if not job.options.dry_run:
        job.reporter.diagnosed(job.to_fix(base))
    goal = existing.goal_for(job.context, request, base, job.to_fix(base)).with_constraints(also)
    planner = planner_for(job, options, base.environment)
    return install_with_retries(job, planner, replace(goal, notes=notes), Outcome(request, tuple(base.errors)))


def as_rebuild(job: Job, layout: Layout) -> Job:
    """Return the job of building an environment again from empty, with the user's settings and files."""
    inventory, environment = inspect(job.context, layout)
    settings = job.backends.for_route(layout.route).settings_files(layout.prefix)
    return replace(job, base=None, replaced=environment, settings=tuple(settings), carried=tuple(own_files(inventory)))


def replay(job: Job, lock: LockFile, request: Request, options: Options, *, removes: bool) -> Outcome:
    """Install a lock as it is. With `removes`, the packages that it lacks are removed."""
    machines = job.targets.machines
    if request.cpu:
        machines = tuple(replace(machine, gpus=()) for machine in machines)
    base = job.base
    if base is None:
        plan = plan_from_lock(job.backends, lock, machines, options.python, None)
        plan = replace(plan, variables=request.variables)
        plan = job.backends.pip.overlaps.in_lock(plan, lock, request, machines[0], None)
        require_changeable(job)
        return install_locked(job, plan, Goal(request), Outcome(request))
    # A lock fixes the versions. So of all that a diagnosis asks for, only these two can be done.
    asked = (*existing.first_constraints(base, base.errors), *job.reinstalls)
    repairs = tuple(constraint for constraint in asked if isinstance(constraint, Refetch | Relocate))
    plan = plan_from_lock(job.backends, lock, machines, options.python, base.environment)
    plan = as_changes(replace(plan, variables=request.variables), base.environment, repairs, removes=removes)
    plan = job.backends.pip.overlaps.in_lock(plan, lock, request, machines[0], base.environment)
    plan = without_tools_in(base.environment.prefix, plan)
    if not (plan.changes or plan.tools or repairs):
        return left_alone(job, base, request)
    require_changeable(job)
    return install_locked(job, plan, Goal(request, repairs), Outcome(request, tuple(base.errors)))


def finish(job: Job, outcome: Outcome) -> ChangeResult:
    """Return the result. A change has stored its lock and its request with its swap. With none, that is done here."""
    result = outcome.as_result(job)
    folder = job.options.lock_dir
    if outcome.changed and outcome.plan:
        return replace(result, lock=folder and folder / NAMES[outcome.plan.route])
    installed = outcome.verdict.environment if outcome.verdict else None
    with partial_result(result):
        record = amended_record(job, outcome.request, installed) if installed else None
        if edit := asked_lock(job, outcome.plan, outcome.request, installed):
            edit.settle(is_made=True)
        # This comes last, so that a failure has changed nothing.
        if installed and record:
            replace_record(job, record, installed)
    if folder and edit:
        return replace(result, lock=folder / Path(edit.path).name)
    if folder:
        job.reporter.note("No lock was written: for this plan, that takes a run without --dry-run.")
    return result
