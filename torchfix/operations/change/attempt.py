"""One attempt: build a plan beside the live environment, prove it, and swap it in."""

import functools
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from torchfix.backends.bytecode import was_installed_before
from torchfix.backends.links import write_links
from torchfix.backends.namesakes import without_namesakes
from torchfix.backends.protocol import StageContext
from torchfix.backends.removal import keep_last_copies
from torchfix.environment.inventory import Inventory, lost_packages, read_environment, read_inventory
from torchfix.environment.layout import layout_at, read_layout
from torchfix.environment.probe import activated, search_path
from torchfix.model.environment import Layout
from torchfix.model.errors import StepFailedError, TorchfixError, TryAgainError
from torchfix.model.finding import Finding, Refetch, Relocate, of_kind
from torchfix.model.plan import Plan
from torchfix.model.specs import valid_requirements
from torchfix.model.text import join_words, last_lines
from torchfix.operations.change import adding, system
from torchfix.operations.change.job import Attempt, Job, require_unused
from torchfix.operations.change.lock import asked_lock, remember
from torchfix.operations.doctor import for_request
from torchfix.planner.goal import Goal
from torchfix.rules.requirements import foundation
from torchfix.system.delete import delete_scratch
from torchfix.system.files import replace_file
from torchfix.system.process import Task, clean_shell, run, shell_variables
from torchfix.transaction import relocate, swap
from torchfix.transaction.clone import Original, give_to_owner
from torchfix.transaction.moves import is_moves
from torchfix.transaction.salvage import carry
from torchfix.transaction.space import require_disk_space
from torchfix.transaction.swap import flush
from torchfix.transaction.workspace import Edit, Workspace, ignore_in_git
from torchfix.verification.uses import wanted_by
from torchfix.verification.verify import Verdict, VerifyOptions, imports_working_before, inspect, recheck, verify


def attempt_plan(job: Job, plan: Plan, goal: Goal) -> Attempt:
    """Make the plan live if it passes every check. Otherwise the live environment stays as it was."""
    backend = job.backends.for_route(plan.route)
    plan = _with_installed_builds(job, plan, goal)
    project_edits = job.managed.edits(plan) if job.managed else []
    plan = backend.prepare(plan)
    attempt = None
    if job.base and not project_edits and adding.fits_on_top(job, plan):
        attempt = _attempt_on_top(job, job.base, plan, goal)
    job.early.close()
    if job.base and job.base.environment.layout.kind == "system":
        return attempt or _attempt_in_system(job, job.base, plan, goal)
    attempt = attempt or _attempt_beside(job, plan, goal, project_edits)
    if attempt.verdict is None:
        return attempt
    backend.register(job.workspace.live)
    return replace(attempt, edited=tuple(Path(edit.path) for edit in project_edits))


def _with_installed_builds(job: Job, plan: Plan, goal: Goal) -> Plan:
    """A lock or a hash names its file. Otherwise a build gives way only if it is named together with an index."""
    environment = job.base.environment if job.base else job.replaced
    if environment is None or job.options.from_lock:
        return plan
    moving = {line.split()[0] for line in goal.request.hashes}
    if job.options.index_url:
        moving.update(each.name for each in job.reinstalls)
        moving.update(need.name for need in valid_requirements(job.options.specs))
    return without_namesakes(plan, environment, job.backends.pip.downloads, set(map(canonicalize_name, moving)))


def _attempt_on_top(job: Job, base: Verdict, plan: Plan, goal: Goal) -> Attempt | None:
    """Prove new packages on top of the live environment, and move them in. None means that it takes a clone.

    A package may fail only because it does not lie beside the others yet, so a clone has the last word on any fault.
    """
    workspace = job.workspace
    _clear(workspace)
    cached = _cached_packages(job, plan, goal)
    require_disk_space(plan, workspace, cached, 0, job.backends.cache)
    records = adding.package_records(base.environment.layout)
    inventory = adding.build_on_top(job, base.inventory, plan, _refetched(goal))
    if inventory is None:
        return None
    flushing = Task(lambda: flush(workspace.root))
    verdict = _verify_stage(job, plan, goal, inventory, cached)
    new = {dist.name for dist in inventory.dists if not base.environment.dist(dist.name)}
    if verdict.errors or any(finding.package in new for finding in verdict.findings):
        return None

    keep_last_copies([workspace.previous], [workspace.stage, workspace.live], workspace, job.backends)
    job.reporter.phase("swap", "Moving it in")
    edits = _record(job, plan, goal, verdict)
    give_to_owner(workspace.stage, workspace.live)
    flushing.result()
    if adding.package_records(base.environment.layout) != records:
        raise _changed_meanwhile(workspace.live)
    if not adding.prepare_moves(job, base.environment, verdict):
        return None
    return swap_in(job, plan, verdict, edits)


def _attempt_in_system(job: Job, base: Verdict, plan: Plan, goal: Goal) -> Attempt:
    """Move a change into a system's Python, prove it there, and move it out again if it fails."""
    workspace = job.workspace
    live = base.environment.layout
    _clear(workspace)
    cached = _cached_packages(job, plan, goal)
    require_disk_space(plan, workspace, cached, 0, job.backends.cache)
    coming = system.build_apart(job, base.inventory, plan, _refetched(goal))
    options = _verify_options(job, plan, goal, coming, cached)
    options = replace(options, worked_before=imports_working_before(job.context, coming, job.targets.machines, options))
    expected = read_environment(coming, job.context.recipes, job.backends.platform)
    edits = _record(job, plan, goal, replace(base, environment=expected, inventory=coming))
    keep_last_copies([workspace.previous], [workspace.stage, workspace.live], workspace, job.backends)
    system.prepare_moves(workspace.stage, base.inventory, plan)
    require_unused(workspace.live, job.options, workspace.stage)
    if inspect(job.context, live)[1].package_lines() != base.environment.package_lines():
        raise _changed_meanwhile(workspace.live)

    @functools.cache
    def verdict() -> Verdict:
        return verify(job.context, read_inventory(live), job.targets.machines, options)

    def check() -> list[Finding]:
        return verdict().errors or list(filter(None, [run_checks(job, live)[0]]))

    job.reporter.phase("swap", "Moving it in, and verifying it there")
    if failures := swap.commit_in_place(workspace, check, job.reporter, keep_undo=True, edits=edits, is_proven=False):
        return Attempt(plan, tuple(failures))
    if job.options.no_undo:
        keep_last_copies([workspace.previous], [workspace.live], workspace, job.backends)
        swap.discard_previous(workspace, job.reporter)
    return Attempt(plan, verdict().findings, verdict())


def _attempt_beside(job: Job, plan: Plan, goal: Goal, project_edits: Sequence[Edit]) -> Attempt:
    """Build and prove a whole environment, from empty or from a clone, and let it take the live one's place."""
    workspace = job.workspace
    _clear(workspace)
    original = _list_original(job, plan)
    cached = _cached_packages(job, plan, goal)
    require_disk_space(plan, workspace, cached, original.copied_size if original else 0, job.backends.cache)

    generated = job.backends.for_route(plan.route).apply(plan, _new_stage(job, plan, goal, original))
    if job.project:
        write_links(job.project.links, _layout_of(workspace.stage))
    if job.replaced:
        carry(job.carried, job.replaced.layout, _layout_of(workspace.stage))
    if job.base is None:
        ignore_in_git(workspace.stage)
    layout = _isolated_stage(job)
    flushing = Task(lambda: flush(workspace.root))
    counting = Task(lambda: _lost_packages(job, layout, plan))
    verdict = _verify_stage(job, plan, goal, read_inventory(layout), cached)
    if not verdict.errors and (lost := counting.result()):
        message = f"By pip's own count, this change would lose {join_words(lost)}"
        raise TorchfixError("package-lost", message, "Use `repair --into PATH`.")
    if failures := verdict.errors or _run_checks_in_stage(job, verdict, goal):
        return Attempt(plan, tuple(failures))

    _keep_last_copies(job)
    job.reporter.phase("swap", "Swapping it in")
    edits = _record(job, plan, goal, verdict)
    relocate.settle(layout, workspace.live, generated)
    if job.base:
        give_to_owner(workspace.stage, workspace.live)
    flushing.result()
    flush(workspace.root)
    _make_way(job, plan, verdict)
    if original and original.has_changed():
        raise _changed_meanwhile(workspace.live)
    if overtaken := next((edit for edit in project_edits if edit.is_overtaken), None):
        raise _changed_meanwhile(Path(overtaken.path))
    return swap_in(job, plan, verdict, [*project_edits, *edits])


def _clear(workspace: Workspace) -> None:
    delete_scratch(workspace.stage)
    delete_scratch(workspace.scratch)
    workspace.scratch.mkdir()


def _record(job: Job, plan: Plan, goal: Goal, staged: Verdict) -> list[Edit]:
    """Write the stage's record, and return the edits to other files that go with it."""
    remember(job, plan, goal.request, staged.environment)
    return list(filter(None, [asked_lock(job, plan, goal.request, staged.environment)]))


def _make_way(job: Job, plan: Plan, staged: Verdict) -> None:
    """A running program blocks a swap. If the clone has only gained files, those are moved in instead."""
    try:
        require_unused(job.workspace.live, job.options)
    except TryAgainError:
        if not (job.base and adding.only_adds(job, plan) and adding.prepare_moves(job, job.base.environment, staged)):
            raise


def _refetched(goal: Goal) -> frozenset[str]:
    return frozenset(constraint.name for constraint in of_kind(goal.constraints, Refetch))


def _cached_packages(job: Job, plan: Plan, goal: Goal) -> frozenset[str]:
    python = plan.candidate.python
    names = {package.name for package in plan.incoming if was_installed_before(package, python, job.backends.cache)}
    return frozenset(names) - _refetched(goal)


def _list_original(job: Job, plan: Plan) -> Original | None:
    """A data set is shared with the clone only if no script is going to run in it, since one could write there."""
    if job.base is None:
        return None
    job.reporter.phase("clone", "Cloning the environment")
    original = Original.read(job.base.inventory, job.workspace.scratch, may_share_data=not _runs_scripts(job, plan))
    if original.data_set and not (job.options.no_undo or job.options.in_place):
        job.reporter.note(
            f"{len(original.data_set):,} files that no package lists, such as {min(original.data_set)}, are too large "
            "a data set to copy. They are hard-linked, so `undo` will not take back a later edit to one."
        )
    return original


def _runs_scripts(job: Job, plan: Plan) -> bool:
    return bool(job.options.check) or any(package.is_source or package.is_conda for package in plan.incoming)


def _new_stage(job: Job, plan: Plan, goal: Goal, original: Original | None) -> StageContext:
    """An empty stage for a new environment, and a clone for a change."""
    workspace = job.workspace
    inventory = None
    if original:
        original.clone(workspace.stage, outgoing=None if _runs_scripts(job, plan) else workspace.previous)
        for moved in of_kind(goal.constraints, Relocate):
            relocate.repoint(_layout_of(workspace.stage), Path(moved.old_prefix), workspace.live)
        inventory = read_inventory(_isolated_stage(job))
    if job.replaced:
        for name in job.settings:
            replace_file(workspace.stage / name, (job.replaced.prefix / name).read_bytes())
    return StageContext(
        stage=workspace.stage,
        live=workspace.live,
        scratch=workspace.scratch,
        isolate=lambda: _isolated_stage(job),
        base=inventory,
        refetch=_refetched(goal),
        archs=job.archs,
        beneath=job.beneath,
    )


def _layout_of(prefix: Path) -> Layout:
    layout = read_layout(prefix)
    if layout is None:
        raise StepFailedError(Finding("unknown-failure", f"The installer left no environment in {prefix}"))
    return layout


def _isolated_stage(job: Job) -> Layout:
    """No installer runs and no verdict counts until the stage is shown to import nothing from the live tree."""
    live = job.workspace.live
    layout = _layout_of(job.workspace.stage)
    relocate.isolate(layout, live)
    for entry in search_path(layout, clean_shell()) or ():
        if entry and Path(entry).resolve().is_relative_to(live):
            message = f"The staged environment would import from the live one ({entry})"
            hint = "Remove the .pth or sitecustomize file that adds that path, or use `repair --into`."
            raise TorchfixError("stage-not-isolated", message, hint)
    return layout


def _verify_stage(job: Job, plan: Plan, goal: Goal, inventory: Inventory, cached: frozenset[str]) -> Verdict:
    job.reporter.phase("verify", "Verifying")
    verdict = verify(job.context, inventory, job.targets.machines, _verify_options(job, plan, goal, inventory, cached))
    return replace(verdict, findings=tuple(_at_live_path(job, finding) for finding in verdict.findings))


def _verify_options(job: Job, plan: Plan, goal: Goal, inventory: Inventory, cached: frozenset[str]) -> VerifyOptions:
    return replace(
        for_request(job.verify_options, goal.request, inventory, job.targets),
        incoming=tuple(package.name for package in plan.incoming),
        cached=cached,
        live=job.workspace.live,
        before=job.base.environment if job.base else None,
        early=job.early,
        # A name that the plan warns of has been looked for already.
        learned=(*goal.constraints, *(use for warning in plan.candidate.warnings for use in warning.uses)),
    )


def _lost_packages(job: Job, layout: Layout, plan: Plan) -> Sequence[str]:
    if job.base is None:
        return ()
    return lost_packages(job.base.environment, layout, plan)


def _at_live_path(job: Job, finding: Finding) -> Finding:
    """The stage's path means nothing to the user, and is gone when they read it."""
    evidence = (line.replace(str(job.workspace.stage), str(job.workspace.live)) for line in finding.evidence)
    return replace(finding, evidence=tuple(evidence))


def _run_checks_in_stage(job: Job, verdict: Verdict, goal: Goal) -> list[Finding]:
    """For a project, a check that fails for want of a name asks for it, and any other failure is final."""
    layout = verdict.environment.layout
    if job.options.check:
        relocate.isolate(layout, job.workspace.live, scripts=True)
    failure, output = run_checks(job, layout)
    if failure is None or job.project is None:
        return [failure] if failure else []
    wanted = wanted_by(output, verdict.inventory, job.context.recipes, goal.constraints)
    if not wanted:
        raise TorchfixError(
            "check-failed", "The --check command fails, and no other package would change that", "", [failure]
        )
    return [replace(failure, constraints=wanted)]


def _keep_last_copies(job: Job) -> None:
    """The swap deletes the undo tree and, with --no-undo, the live one."""
    workspace = job.workspace
    if job.options.no_undo:
        keep_last_copies([workspace.previous, workspace.live], [workspace.stage], workspace, job.backends)
    else:
        keep_last_copies([workspace.previous], [workspace.stage, workspace.live], workspace, job.backends)


def _changed_meanwhile(path: Path) -> TryAgainError:
    message = f"{path} was changed by something else while torchfix prepared its own change"
    return TryAgainError("changed-meanwhile", message, "Try again. The downloads are kept.")


def swap_in(job: Job, plan: Plan, staged: Verdict, edits: Sequence[Edit]) -> Attempt:
    """Swap the stage in, and make the edits that go with it. A failure at the real path swaps it out again."""
    workspace = job.workspace
    interpreter = staged.environment.layout.interpreter  # Of a system's several Pythons, the one that is changed.
    shell = clean_shell() if staged.is_shadowed else dict(os.environ)

    @functools.cache
    def live_verdict() -> Verdict:
        inventory, environment = inspect(job.context, layout_at(workspace.live, interpreter))
        return replace(staged, environment=environment, inventory=inventory)

    def check_at_real_path() -> list[Finding]:
        if _leaves_torch_in_place(job, plan, staged) and _finds_own_packages(
            layout_at(workspace.live, interpreter), shell
        ):
            return []
        return recheck(job.context, live_verdict().environment, job.targets.machines, shell)

    commit = swap.commit
    if is_moves(workspace.stage) or ((job.options.in_place or job.options.system) and workspace.live.exists()):
        commit = swap.commit_in_place
    if failures := commit(workspace, check_at_real_path, job.reporter, keep_undo=not job.options.no_undo, edits=edits):
        return Attempt(plan, tuple(failures))
    return Attempt(plan, staged.findings, live_verdict())


def _leaves_torch_in_place(job: Job, plan: Plan, staged: Verdict) -> bool:
    """Whether all that torch loads was at the real path before. Then the move can break only how Python starts.

    Conda's packages, packages that were built here and the shell's search paths can all name the environment's path.
    """
    if job.base is None or job.base.errors or plan.tools or shell_variables():
        return False
    of_torch = foundation(staged.environment, plan.platform)
    is_plain = all(change.is_wheel and change.name not in of_torch for change in plan.changes or ())
    return is_plain and not any(package.is_source for package in plan.incoming)


def _finds_own_packages(layout: Layout, shell: Mapping[str, str]) -> bool:
    return layout.site_dirs[0] in map(Path, search_path(layout, shell) or ())


_NOT_RUNNABLE = (126, 127, 9009)  # The last is cmd's.


def run_checks(job: Job, layout: Layout) -> tuple[Finding | None, str]:
    """Run each command with the environment activated, and return the first failure with its output."""
    variables = {**activated(layout, os.environ), "PYTHONDONTWRITEBYTECODE": "1"}
    for command in job.options.check:
        job.reporter.phase("check", "Running your check")
        finished = run(
            _in_shell(command), timeout=None, env=variables, cwd=Path(job.project.folder) if job.project else None
        )
        output = finished.stdout + finished.stderr
        job.reporter.detail(output)
        failure = Finding("unknown-failure", f"The --check command {finished.ending}", last_lines(output, 8))
        if finished.status in _NOT_RUNNABLE:
            message = "The --check command could not be run"
            raise TorchfixError("check-failed", message, "Check its name and path.", [failure])
        if not finished.ok:
            return failure, output
    return None, ""


def require_checks_pass(job: Job, layout: Layout) -> None:
    """Run the checks in an environment that needs no change. It works only if they pass."""
    if job.options.dry_run:
        return
    if failure := run_checks(job, layout)[0]:
        message = f"{layout.prefix} has what was asked for, but the --check command fails in it"
        hint = "Add the packages that the check needs to the request, or build from empty with `install --replace`."
        raise TorchfixError("check-failed", message, hint, [failure])


def _in_shell(command: str) -> str | list[str]:
    """cmd reads its own command line, and does not understand the escapes that a list of arguments would get."""
    if sys.platform == "win32":
        return f'"{os.environ.get("COMSPEC", "cmd")}" /d /s /c "{command}"'
    return ["/bin/sh", "-c", command]
