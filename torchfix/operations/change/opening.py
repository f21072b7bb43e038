"""Opens the environment that a command is going to change: where it is, what it holds, and what is asked of it."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from torchfix.backends.registry import Backends
from torchfix.context import Context
from torchfix.environment.inventory import read_inventory
from torchfix.environment.layout import layout_at, read_layout, real
from torchfix.environment.places import default_prefix, place_for_install
from torchfix.environment.record import record_in
from torchfix.lockfiles.locks import BUNDLED_CHANNEL, LockFile
from torchfix.model.environment import Environment, EnvironmentRecord, Layout
from torchfix.model.errors import BadInputError
from torchfix.model.finding import Refetch
from torchfix.model.redaction import redact
from torchfix.model.request import Request
from torchfix.operations.change.adding import import_early
from torchfix.operations.change.job import Job, open_cache, open_workspace
from torchfix.operations.consent import require_leave_to_change, require_trust
from torchfix.operations.doctor import for_request
from torchfix.operations.failures import partial_result
from torchfix.operations.request import LoadedRequest, confirm_gpu, load_request, require_runnable
from torchfix.options import Options
from torchfix.results import ChangeResult, MachineInfo
from torchfix.revisions import memory
from torchfix.revisions.kept import AS_ASKED, why_torch_stays
from torchfix.revisions.team import lock_for_machine
from torchfix.system.files import short_path
from torchfix.targets import Targets, find_targets, target_spec
from torchfix.transaction.workspace import Workspace
from torchfix.verification.case import VerifyOptions
from torchfix.verification.verify import Verdict, inspect, verify


@dataclass(frozen=True)
class Opened:
    """A job, with the request as the environment or the lock completes it."""

    job: Job
    request: Request
    layout: Layout | None
    """The environment that is there, unless it is to be replaced."""


@contextlib.contextmanager
def open_environment(
    context: Context, live: Path, options: Options, loaded: LoadedRequest, lock: LockFile | None = None
) -> Iterator[Opened]:
    """Lock the environment and the cache, and settle the machines. Errors in the block say how far it got."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(partial_result(ChangeResult(prefix=live)))
        targets = find_targets(context, target_spec(options))
        workspace = stack.enter_context(
            open_workspace(live, context.reporter, read_only=options.dry_run, yes=options.yes)
        )
        found = existing_layout(live, options)
        layout = None if options.replace else found
        with partial_result(_unchanged(live, targets)):
            request, targets = _settle_targets(context, options, loaded.request, targets, layout, lock)
        stack.enter_context(partial_result(_unchanged(live, targets)))
        cache = stack.enter_context(open_cache(workspace, options, context.reporter))
        backends = Backends(
            context,
            context.host.platform,
            loaded.sources,
            cache,
            loaded.files,
            _bundled_channel(lock),
            loaded.request,
            found.prefix if found else None,
        )
        stack.callback(backends.close)
        job = Job(
            backends,
            workspace,
            require_runnable(context, targets),
            options,
            file_findings=loaded.findings,
            project=request.project,
        )
        stack.callback(job.early.close)
        if found and options.replace:
            job = replace(job, replaced=inspect(context, found)[1])
        yield Opened(job, request, layout)


def examined(
    job: Job, layout: Layout, request: Request, *, will_change: bool = False, will_add: bool = False
) -> tuple[Job, Verdict]:
    """Verify the existing environment for a request. Returns the job of changing it, and the verdict.

    One that is sure to change, and is as torchfix proved it, is only read. The changed copy is then run in full.
    """
    require_trust(job.reporter, layout.prefix, yes=job.options.yes)
    job.reporter.phase("examine", f"Checking {short_path(layout.prefix)}")
    if will_add:
        import_early(job, layout)
    inventory = read_inventory(layout)
    options = for_request(job.verify_options, request, inventory, job.targets)
    if will_change or will_add:
        verdict = verify(job.context, inventory, job.targets.machines, _files_only(options))
        if _is_as_proven(verdict, request):
            return based_on(job, verdict, request), verdict
    verdict = verify(job.context, inventory, job.targets.machines, options)
    return based_on(job, verdict, request), verdict


def based_on(job: Job, verdict: Verdict, request: Request) -> Job:
    """Return the job of changing the environment that a verdict is about."""
    job = replace(job, base=verdict, reinstalls=reinstalls(job.context, job.options, verdict.environment))
    if job.options.keep_torch and verdict.environment.torch is None:
        message = f"{job.workspace.live} is an environment already, and has no torch to keep"
        raise BadInputError("needs-replace", message, "Add --replace to lay it on top of another Python's torch.")
    if job.options.keep_torch:
        return replace(job, keeps_torch=AS_ASKED)
    if Refetch("torch") in job.reinstalls:
        return job
    is_sound = all(error.package not in job.context.recipes.family for error in verdict.errors)
    return replace(job, keeps_torch=why_torch_stays(job.context, verdict.environment, request, is_sound=is_sound))


def _files_only(options: VerifyOptions) -> VerifyOptions:
    return replace(options, quick=True, need_device=False)


def _is_as_proven(verdict: Verdict, request: Request) -> bool:
    record = verdict.environment.record
    if record is None or any(finding.is_error for finding in verdict.findings):
        return False
    return record.packages == verdict.environment.package_lines() and {*request.require} <= {*record.request.require}


def existing_place(context: Context, options: Options) -> Path:
    """Return the environment that --prefix or --name gives, or else the default one. It must exist."""
    prefix = options.prefix
    if not (prefix or options.name):
        prefix = default_prefix()
        if prefix is None and not Workspace(real(Path("env"))).root.exists():
            hint = "Name one with -p, or make one with `torchfix install`. `add --system` changes the Python on PATH."
            raise BadInputError("not-an-environment", "No environment is active, and ./env is not one", hint)
    live = place_for_install(context, prefix, options.name)
    if not Workspace(live).root.exists():
        layout_at(live)
    return live


def existing_layout(live: Path, options: Options) -> Layout | None:
    """Return the environment at a path, or None if the path is free. Raises if it holds anything else."""
    if not os.path.lexists(live):
        return None
    if not live.is_dir():
        raise BadInputError("not-an-environment", f"{live} is a file, not an environment", "Choose another --prefix.")
    if not any(live.iterdir()):
        return None
    layout = read_layout(live)
    if layout is None:
        message = f"{live} holds other files, and is not an environment"
        raise BadInputError("not-an-environment", message, "Choose another --prefix.")
    require_leave_to_change(layout, options)
    return layout


def _unchanged(live: Path, targets: Targets) -> ChangeResult:
    return ChangeResult(prefix=live, machines=MachineInfo.of_all(targets.machines))


def _bundled_channel(lock: LockFile | None) -> Path | None:
    if lock and (lock.bundle / BUNDLED_CHANNEL).is_dir():
        return (lock.bundle / BUNDLED_CHANNEL).resolve()
    return None


def _settle_targets(
    context: Context,
    options: Options,
    request: Request,
    targets: Targets,
    layout: Layout | None,
    lock: LockFile | None,
) -> tuple[Request, Targets]:
    """What the command line leaves open about the machines comes from the lock or the environment."""
    spec = target_spec(options)
    if layout is None and lock is None:
        return confirm_gpu(context, spec, request, targets)
    record = _remembered(layout, lock)
    if record is None:
        return request, targets
    if record.request.cpu and not spec and not options.variant:
        request = replace(request, cpu=True)
    return request, targets.or_remembered(spec, record.targets)


def _remembered(layout: Layout | None, lock: LockFile | None) -> EnvironmentRecord | None:
    if lock and lock.record:
        return lock.record
    if layout:
        return record_in(layout)
    return None


def load_source(context: Context, options: Options) -> tuple[LoadedRequest, LockFile | None]:
    """Read the SPECs and files, or the lock. A lock brings the request that it was made from."""
    if options.name and options.route == "auto":
        options = replace(options, route="conda")
    if options.from_lock and (options.specs or options.variant or options.file):
        message = "--from-lock takes no SPEC, --file or --variant"
        raise BadInputError("bad-usage", message, "A lock is installed as it is.")
    loaded = load_request(context, options, context.host.platform)
    if options.from_lock is None:
        return loaded, None
    spec = target_spec(options)
    lock = lock_for_machine(options.from_lock, lambda: find_targets(context, spec).machines, context.recipes)
    if lock.record is None:
        return loaded, lock
    locked = lock.record.request
    cpu = spec.cpu or (locked.cpu and not spec)
    require = tuple(dict.fromkeys((*locked.require, *options.require)))
    return replace(loaded, request=replace(locked, cpu=cpu, require=require)), lock


def destination(context: Context, options: Options, loaded: LoadedRequest) -> Path:
    """Return where --prefix or --name says, or else a conda file's `name:`, or else ./env."""
    if options.prefix or options.name:
        return place_for_install(context, options.prefix, options.name)
    if loaded.name == "base":
        hint = "Choose a place with --name or --prefix."
        raise BadInputError("bad-usage", "The file is an export of conda's base", hint)
    return place_for_install(context, None, loaded.name)


def remembered_request(context: Context, layout: Layout, typed: Request) -> Request:
    """Return the environment's own request, under the options that were given with this command."""
    _, environment = inspect(context, layout)
    request = memory.remembered(environment)
    require = tuple(dict.fromkeys((*request.require, *typed.require)))
    return replace(request, cpu=typed.cpu, variant=typed.variant or request.variant, require=require)


def installed_names(context: Context, names: tuple[str, ...], environment: Environment) -> tuple[str, ...]:
    """Return packages' names as Python's index spells them. Raises for one that is not installed."""
    installed = {
        *(dist.name for dist in environment.dists),
        *(canonicalize_name(each.name) for each in environment.conda),
    }
    found = []
    for name in names:
        if not re.fullmatch(r"[\w.-]+", name):
            hint = "Give only the name. To change a version, use `torchfix install`."
            raise BadInputError("bad-spec", f"{redact(name)!r} is not the name of a package", hint)
        spelled = canonicalize_name(context.recipes.python_name(name.lower()))
        if spelled not in installed:
            close = difflib.get_close_matches(spelled, sorted(installed), n=1)
            hint = "".join(f"Did you mean {other}? " for other in close) + "`torchfix list` shows the packages."
            raise BadInputError("not-installed", f"{name} is not installed in {environment.prefix}", hint)
        found.append(str(spelled))
    return tuple(found)


def reinstalls(context: Context, options: Options, environment: Environment) -> tuple[Refetch, ...]:
    """Return a constraint for each package of --reinstall, under the name that its own manager has for it."""
    names = installed_names(context, options.reinstall, environment)
    owners = {dist.name: dist.conda_owner for dist in reversed(environment.dists)}
    return tuple(Refetch(owners.get(name) or name) for name in names)
