"""`plan`: show the best plan and its alternates, or write a lock for each machine of a team. Nothing is installed."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torchfix.backends.bundle import write_bundle
from torchfix.backends.pruning import note_plan
from torchfix.backends.registry import Backends
from torchfix.context import Context
from torchfix.environment.projects import environment_of
from torchfix.inputs.dependency_files import find_project_file
from torchfix.lockfiles.locks import lock_text
from torchfix.machine.pythons import is_version
from torchfix.model.environment import Origin
from torchfix.model.errors import NoPlanError
from torchfix.model.finding import Finding
from torchfix.model.request import name_of
from torchfix.model.specs import parsed, within
from torchfix.operations.change.lock import record_for
from torchfix.operations.consent import in_this_folder
from torchfix.operations.failures import partial_result
from torchfix.operations.request import confirm_gpu, load_request
from torchfix.options import Options
from torchfix.planner.facts import Versions
from torchfix.planner.goal import Goal, Resolution, Setting
from torchfix.planner.planner import Planner
from torchfix.planner.resolver import versions_in
from torchfix.results import FindingInfo, LockInfo, MachineInfo, PlanInfo, PlanResult
from torchfix.revisions.kept import on_top, python_beneath
from torchfix.revisions.team import common_limits, member_name, source_of
from torchfix.system.cache import Cache
from torchfix.system.files import cache_dir, text_if_any
from torchfix.targets import Targets, find_target_groups, find_targets, target_spec
from torchfix.transaction.workspace import Edit

_MOST_ROUNDS = 3


@dataclass(frozen=True)
class Member:
    """The plan for one group of machines."""

    targets: Targets
    planner: Planner
    start: Goal
    resolution: Resolution
    file_findings: tuple[Finding, ...]
    kept: tuple[str, ...] = ()
    """The pins of an earlier lock that can still hold."""

    @property
    def versions(self) -> Versions:
        """The version of each package in the plan."""
        return versions_in(self.resolution.plan.packages, self.planner.setting.recipes)

    @property
    def findings(self) -> list[Finding]:
        """The warnings about the machines, the files and the plan."""
        warnings = self.resolution.plan.candidate.warnings
        return [
            *self.targets.findings,
            *warnings,
            *self.file_findings,
            *self.planner.source_warnings(self.resolution.goal, self.resolution.plan),
        ]


@dataclass(frozen=True)
class Planning:
    """Plans for one group of machines after another. The backends live until `resources` is closed."""

    context: Context
    options: Options
    resources: contextlib.ExitStack
    prefix: Path | None = None
    """The environment of the project that is being locked."""
    locked: tuple[Origin, ...] = ()
    """Where the packages of its earlier locks came from."""

    def plan_for(self, targets: Targets) -> Member:
        """Find the best plan for a group of machines."""
        options = self.options
        with partial_result(PlanResult(machines=MachineInfo.of_all(targets.machines))):
            loaded = load_request(self.context, options, targets.platform)
            request, targets = confirm_gpu(self.context, target_spec(options), loaded.request, targets)
        with partial_result(PlanResult(machines=MachineInfo.of_all(targets.machines))):
            backends = Backends(
                self.context,
                targets.platform,
                loaded.sources,
                Cache(cache_dir()),
                loaded.files,
                request=request,
                prefix=self.prefix,
                locked=self.locked,
            )
            self.resources.callback(backends.close)
            setting = Setting(backends, targets.machines, from_recipes=loaded.sources.offline)
            start = Goal(request, notes=loaded.notes, may_build=options.yes)
            if options.keep_torch:
                base, start = on_top(self.context, python_beneath(options.python), start, Path(os.devnull))
                setting = replace(setting, base=base, from_recipes=False)
            planner = Planner(setting, relax=options.relax)
            resolution = planner.resolve(start)
            return Member(targets, planner, resolution.goal, resolution, loaded.findings)

    def members_for(self, groups: Sequence[Targets]) -> Iterator[Member]:
        """A group that no single build serves is split into its machines."""
        for targets in groups:
            try:
                yield self.plan_for(targets)
            except NoPlanError:
                if len(targets.machines) == 1:
                    raise
                yield from (self.plan_for(replace(targets, machines=(machine,))) for machine in targets.machines)


def plan(context: Context, options: Options) -> PlanResult:
    """Lock the best plans. With --yes, source packages may be run to learn their requirements."""
    options = _with_project(context, options)
    if options.route != "conda" and is_version(options.python or "3"):
        context.start_finding_pythons(options.python)
    with Cache(cache_dir()).in_use(), contextlib.ExitStack() as resources:
        planning = Planning(context, options, resources, options.lock_dir and environment_of(options.lock_dir))
        if options.lock_dir is None:
            return _describe(planning.plan_for(find_targets(context, target_spec(options))), options.attempts)
        members = agreeing(context, list(planning.members_for(find_target_groups(context, target_spec(options)))))
        result = describe_team(members)
        if len(members) == 1:
            result = _describe(members[0], options.attempts)
        with partial_result(result):
            locks = locks_for(members, options, options.lock_dir)
            for edit in locks.values():
                edit.settle(is_made=True)
    first, *others = locks
    if others:
        return replace(result, plan=first.plan, lock=options.lock_dir, locks=tuple(locks))
    return replace(result, plan=first.plan, lock=first.path)


def _with_project(context: Context, options: Options) -> Options:
    """A lock that takes a project's options takes its dependencies too. Otherwise they are never taken unasked."""
    is_bare = not (options.specs or options.file or options.extra or options.group)
    file = find_project_file(Path()) if is_bare else None
    if file and options.lock_dir and "[tool.torchfix]" in text_if_any(Path("pyproject.toml")):
        context.reporter.note(f"This locks what {file} lists.")
        options = replace(options, file=(file,))
    elif file:
        context.reporter.note(f"{file} was not used. For what it lists, add `-f {file}`, or run `torchfix lock`.")
    return in_this_folder(context, "plan", options)


def _describe(member: Member, count: int) -> PlanResult:
    result = PlanResult(machines=MachineInfo.of_all(member.targets.machines))
    with partial_result(result):
        alternates = member.planner.alternates(member.resolution, count - 1, locked=True)
    backends = member.planner.setting.backends
    best, *others = map(backends.with_cached_size, (member.resolution.plan, *alternates))
    note_plan(backends.cache, best)
    return replace(
        result,
        plan=PlanInfo.of(best, member.start.request),
        alternates=tuple(map(PlanInfo.of, others)),
        findings=FindingInfo.of_all(member.findings),
    )


def describe_team(members: Sequence[Member]) -> PlanResult:
    """Return the machines and the warnings of all the members."""
    return PlanResult(
        machines=MachineInfo.of_all(machine for member in members for machine in member.targets.machines),
        findings=FindingInfo.of_all(finding for member in members for finding in member.findings),
    )


def agreeing(context: Context, members: list[Member]) -> list[Member]:
    """Move every member to the first one's Python, and then to the oldest version of each package that any needs."""
    python = members[0].resolution.plan.candidate.python.minor
    members = [on_python(member, python) for member in members]
    limits: list[str] = []
    for _ in range(_MOST_ROUNDS):
        plans = [member.resolution.plan for member in members]
        new = [limit for limit in common_limits(plans, context.recipes) if limit not in limits]
        if not new:
            break
        # torch settles first, since the versions of many other packages follow from it.
        limits += [limit for limit in new if name_of(limit) == "torch"] or new
        members = [holding(member, [*limits, *member.kept])[0] for member in members]
    return members


def on_python(member: Member, python: str) -> Member:
    """Return a member's plan for this Python, unless another was asked for or there is none."""
    request = replace(member.start.request, python=member.start.request.python or python)
    moved = replace(member, start=replace(member.start, request=request))
    if member.resolution.plan.candidate.python.minor == python:
        return moved
    return _planned_again(moved, member.kept) or _planned_again(moved, ()) or member


def holding(member: Member, wanted: Sequence[str], held: tuple[str, ...] = ()) -> tuple[Member, tuple[str, ...]]:
    """Return a plan within as many limits as can hold together, and those limits. Earlier ones count for more."""
    versions = member.versions
    broken = [
        limit
        for limit in wanted
        if name_of(limit) in versions and not within(versions[name_of(limit)], str(parsed(limit).specifier))
    ]
    if within_all := member if not broken else _planned_again(member, (*held, *wanted)):
        return within_all, (*held, *wanted)
    if len(wanted) == 1:
        return member, held
    half = len(wanted) // 2
    member, held = holding(member, wanted[:half], held)
    return holding(member, wanted[half:], held)


def _planned_again(member: Member, limits: Sequence[str]) -> Member | None:
    resolution = member.planner.resolve_as_is(member.start.with_limits(limits))
    return replace(member, resolution=resolution) if resolution else None


def locks_for(members: Sequence[Member], options: Options, folder: Path) -> dict[LockInfo, Edit]:
    """Prepare a lock for each member, and download what --download asks for. All can then be written at once."""
    source = source_of(options, folder)
    locks = {}
    for member in members:
        backends = member.planner.setting.backends
        goal = member.resolution.goal
        whole = backends.with_cached_size(member.planner.complete(goal, member.resolution.plan))
        note_plan(backends.cache, whole)
        if options.download:
            write_bundle(backends, whole, options.download)
        record = record_for(backends, whole, goal.request, member.targets)
        name = member_name(member.targets.machines) if len(members) > 1 else None
        path, text = lock_text(whole, record, folder, options.download, name=name, source=source)
        described = LockInfo(path, MachineInfo.of_all(member.targets.machines), PlanInfo.of(whole, goal.request))
        locks[described] = Edit.of(path, text)
    return locks
