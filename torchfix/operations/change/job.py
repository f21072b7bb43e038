"""One change to one environment: what it works with, what must hold before it starts, and what it has come to."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchfix.backends.pruning import drop_long_unused
from torchfix.backends.registry import Backends
from torchfix.context import Context
from torchfix.environment import known
from torchfix.environment.layout import kind_of
from torchfix.environment.probe import EarlyProbe
from torchfix.model.environment import Environment, Layout
from torchfix.model.errors import BadInputError, TryAgainError
from torchfix.model.events import Reporter
from torchfix.model.finding import Finding, NeedTool, Refetch, of_kind
from torchfix.model.machine import gpus_of
from torchfix.model.plan import Plan
from torchfix.model.project import Project
from torchfix.model.request import Request
from torchfix.model.text import join_words, sanitize
from torchfix.operations.consent import require_a_way_to_ask, require_consent, require_leave_to_change
from torchfix.operations.doctor import describe
from torchfix.operations.managed import Managed
from torchfix.options import Options
from torchfix.planner.goal import KeptTorch
from torchfix.results import AttemptInfo, ChangeResult, FindingInfo, MachineInfo, PlanInfo
from torchfix.system.cache import Cache
from torchfix.system.delete import temporary_folder
from torchfix.system.files import cache_dir, short_path
from torchfix.targets import Targets
from torchfix.transaction.moves import listed_in
from torchfix.transaction.swap import recover
from torchfix.transaction.workspace import Workspace, processes_using, require_swappable
from torchfix.verification.case import VerifyOptions
from torchfix.verification.verify import Verdict


@dataclass(frozen=True)
class Job:
    """Everything that stays the same from one attempt to the next."""

    backends: Backends
    workspace: Workspace
    targets: Targets
    options: Options
    base: Verdict | None = None
    """The live environment, when it is changed and not replaced."""
    replaced: Environment | None = None
    """The environment that a new one is built in place of, or from."""
    settings: tuple[str, ...] = ()
    """Its settings, which the new environment has from the start."""
    carried: tuple[str, ...] = ()
    """The user's files in it, which the new environment gets once its packages are there."""
    reinstalls: tuple[Refetch, ...] = ()
    """What --reinstall asks for."""
    file_findings: tuple[Finding, ...] = ()
    """What is wrong with the user's dependency files."""
    project: Project | None = None
    is_last_attempt: bool = False
    early: EarlyProbe = field(default_factory=EarlyProbe)
    beneath: Layout | None = None
    """For --keep-torch: the Python that a new environment lies on top of."""
    keeps_torch: KeptTorch | None = None
    managed: Managed | None = None
    """The project of uv or Poetry that has to keep the change."""

    @property
    def context(self) -> Context:
        """The facts of this run."""
        return self.backends.context

    @property
    def reporter(self) -> Reporter:
        """Where events go."""
        return self.backends.context.reporter

    @property
    def archs(self) -> tuple[str, ...]:
        """The architectures of the targets' GPUs."""
        return tuple(sorted({gpu.arch for gpu in gpus_of(self.targets.machines) if gpu.arch}))

    @property
    def verify_options(self) -> VerifyOptions:
        """What every verification of this job has in common."""
        return VerifyOptions(
            need_device=self.options.need_device,
            fetch_tools=self.backends.sources.fetch_tools,
            is_last_attempt=self.is_last_attempt,
        )

    def to_fix(self, verdict: Verdict) -> list[Finding]:
        """Return a verdict's errors, and its warnings about a tool that a change could bring."""
        if not self.backends.sources.fetch_tools:
            return verdict.errors
        return [
            finding for finding in verdict.findings if finding.is_env_error or of_kind(finding.constraints, NeedTool)
        ]


@contextlib.contextmanager
def open_workspace(
    live: Path, reporter: Reporter, *, read_only: bool = False, yes: bool = False
) -> Iterator[Workspace]:
    """Lock an environment against other runs, and finish any swap that an earlier run left half done."""
    reporter.opened(live)
    workspace = Workspace(live)
    with workspace.held(dry_run=read_only):
        if workspace.is_held:
            _require_own_journal(workspace, reporter, yes=yes)
            known.add(live)
            recover(workspace, reporter)
        yield workspace


def _require_own_journal(workspace: Workspace, reporter: Reporter, *, yes: bool) -> None:
    """A journal can name any file and any text for it, and a clone or an archive can bring one."""
    entry = workspace.journal.read()
    if entry is None or workspace.origin.has_stamped(workspace.journal.path):
        return
    paths = [workspace.live, *(Path(edit.path) for edit in entry.edits)]
    places = join_words(sanitize(short_path(path)) for path in paths)
    journal = f"{short_path(workspace.journal.path)}, which may have come with this folder"
    if yes:
        reporter.note(f"Writing to {places}, to finish the change in {journal}.")
    hint = f"If a run of yours was cut off, add --yes. Otherwise move {short_path(workspace.root)} somewhere else."
    require_consent(reporter, f"write to {places}, to finish the change in {journal}", yes=yes, hint=hint)


@contextlib.contextmanager
def open_cache(workspace: Workspace, options: Options, reporter: Reporter) -> Iterator[Cache]:
    """Hold the cache for a run. With --no-cache it lies beside the stage, and is deleted with it."""
    if not options.no_cache:
        cache = Cache(cache_dir())
        with cache.in_use():
            yield cache
        if not (options.dry_run or options.offline):
            drop_long_unused(cache, reporter)
    elif workspace.is_held:
        yield Cache(workspace.cache)
    else:
        with temporary_folder() as folder:
            yield Cache(folder)


def require_changeable(job: Job) -> None:
    """Raise for anything that is known to block the change, before it is planned."""
    live = job.workspace.live
    if kind_of(live) == "system":
        _require_changeable_system(job)
    if job.options.dry_run:
        return
    verb = "change" if live.exists() else "create"
    hint = "Add --yes, or see what it would do with --dry-run."
    require_a_way_to_ask(job.reporter, f"{verb} {live}", yes=job.options.yes, hint=hint)
    if (live / "conda-meta/frozen").exists():
        hint = "Use `torchfix repair --into PATH`, or remove that file if the environment is yours to change."
        raise BadInputError("frozen", f"{live} is marked as frozen by conda-meta/frozen", hint)
    if job.base is None and kind_of(live) == "embedded":
        message = f"{live} is the embedded Python of an application, which a new environment cannot replace"
        raise BadInputError("bad-usage", message, "Leave out --replace and --python, or choose another --prefix.")
    job.workspace.require_writable()
    for folder in filter(None, (job.options.lock_dir, job.options.download)):
        _require_writable(folder)
    require_swappable(job.workspace, in_place=job.options.in_place or job.options.system, cloned=job.base is not None)
    if job.base is None:
        require_unused(live, job.options)


def _require_changeable_system(job: Job) -> None:
    if job.base is None or job.base.environment.layout.interpreter_fault:
        message = f"{job.workspace.live} is a system Python, which torchfix cannot build again"
        raise BadInputError("system-python", message, "Make an environment with `torchfix install`.")
    require_leave_to_change(job.base.environment.layout, job.options)


def _require_writable(folder: Path) -> None:
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise BadInputError("bad-path", f"Cannot write to the folder {folder}", "Check that path and its permissions.")


def require_unused(live: Path, options: Options, moves: Path | None = None) -> None:
    """Raise if a program is running from the environment, unless the user has allowed that.

    Much runs from a system's prefix, so there it counts only if it has loaded a package that `moves` replace.
    """
    if options.even_if_in_use or not live.exists():
        return
    folders = [live]
    if kind_of(live) == "system":
        names = (*listed_in(moves), *listed_in(moves, "leaving")) if moves else ()
        folders = [live / name for name in names if Path(name).parent.name.endswith("-packages")]
    if users := processes_using(*folders):
        hint = "Try again when that has ended, or add --even-if-in-use: it may then import a mix of old and new."
        raise TryAgainError("in-use", f"{live} is in use by {join_words(users, limit=4)}", hint)


@dataclass(frozen=True)
class Attempt:
    """One plan that was built. It has a verdict if it is now live, and otherwise the findings say why not."""

    plan: Plan
    findings: tuple[Finding, ...]
    verdict: Verdict | None = None
    edited: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Outcome:
    """The state of a change. Each step returns a new one."""

    request: Request
    findings: tuple[Finding, ...] = ()
    verdict: Verdict | None = None
    """On the environment that is live now."""
    plan: Plan | None = None
    alternates: tuple[Plan, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    changed: bool = False
    mended: tuple[Finding, ...] = ()

    def after(self, attempt: Attempt) -> "Outcome":
        """Return the outcome with one more attempt."""
        outcome = replace(self, plan=attempt.plan, attempts=(*self.attempts, attempt))
        if attempt.verdict is None:
            return outcome
        mended = tuple(finding for finding in self.findings if finding.is_env_error)
        return replace(outcome, verdict=attempt.verdict, findings=attempt.findings, changed=True, mended=mended)

    def as_result(self, job: Job) -> ChangeResult:
        """Return the outcome as the caller sees it."""
        result = ChangeResult(
            machines=MachineInfo.of_all(job.targets.machines),
            findings=FindingInfo.of_all(self.findings),
            prefix=job.workspace.live,
            can_undo=self.changed and bool(self.attempts) and job.workspace.previous.exists(),
            plan=PlanInfo.of(self.plan, self.request) if self.plan else None,
            alternates=tuple(map(PlanInfo.of, self.alternates)),
            changed=self.changed,
            attempts=tuple(map(_describe_attempt, self.attempts)),
            mended=FindingInfo.of_all(self.mended),
            edited=tuple(path for attempt in self.attempts for path in attempt.edited) or None,
        )
        if self.verdict is None:
            return result
        live = describe(self.verdict, job.targets, ())
        return replace(
            result,
            machines=live.machines,
            prefix=live.prefix,
            interpreter=live.interpreter,
            environment=live.environment,
            verified=live.verified,
            capabilities=live.capabilities,
            capability_notes=live.capability_notes,
        )


def _describe_attempt(attempt: Attempt) -> AttemptInfo:
    return AttemptInfo(PlanInfo.of(attempt.plan), attempt.verdict is not None, FindingInfo.of_all(attempt.findings))
