"""`install` and `add`: make an environment that meets a request, or add the request to one that exists."""

import contextlib
import os
import sys
from dataclasses import replace
from pathlib import Path

from torchfix.context import Context
from torchfix.environment.layout import has_torch, kind_of, layout_at, real
from torchfix.environment.notebook import notebook_kernel
from torchfix.environment.places import default_prefix, place_for_install, places_to_offer
from torchfix.inputs.dependency_files import find_project_file
from torchfix.lockfiles.locks import LockFile
from torchfix.model.environment import Environment, Layout
from torchfix.model.errors import BadInputError, NoPlanError, TorchfixError
from torchfix.model.request import DEFAULT_SPECS, Request, Stated
from torchfix.model.text import join_words
from torchfix.operations.change import ways
from torchfix.operations.change.job import Job, Outcome
from torchfix.operations.change.opening import (
    Opened,
    destination,
    examined,
    existing_layout,
    existing_place,
    load_source,
    open_environment,
)
from torchfix.operations.change.retry import left_alone
from torchfix.operations.consent import require_trust
from torchfix.options import Options
from torchfix.planner.goal import Goal
from torchfix.results import ChangeResult
from torchfix.revisions import existing, memory
from torchfix.revisions.existing import with_torchs_manager, with_unrequested
from torchfix.revisions.kept import python_beneath, torch_at_hand
from torchfix.revisions.team import own_locks
from torchfix.rules.host import command_line
from torchfix.system.files import short_path

_REPLACE = "Add --replace to build it again from empty. Its present state is kept for `torchfix undo`."


def install(context: Context, options: Options) -> ChangeResult:
    """Plan, build, prove and swap in. An environment that already meets the request is only verified."""
    context.start_detecting()
    options = _ask_what_is_open(context, _offer_project_file(context, options))
    loaded, lock = load_source(context, options)
    live = destination(context, options, loaded)
    _point_to_add(context, options, live)
    with open_environment(context, live, options, loaded, lock) as opened:
        return ways.finish(opened.job, meet(opened, Goal(opened.request, notes=loaded.notes), options, lock))


def add(context: Context, options: Options) -> ChangeResult:
    """Install into an environment that exists."""
    if not (options.specs or options.file or options.extra or options.group or options.reinstall or options.require):
        raise BadInputError("bad-usage", "Nothing to add was named", "Name packages, or a file with -f.")
    context.start_detecting()
    live = existing_place(context, options)
    if not (options.specs or options.file or options.extra or options.group):
        options = replace(options, specs=("torch",))
    loaded, _ = load_source(context, options)
    with open_environment(context, live, options, loaded) as opened:
        opened = replace(opened, layout=opened.layout or layout_at(live))
        outcome = meet(opened, Goal(opened.request, notes=loaded.notes), options, None)
        _point_to_project(context, live, outcome)
        return ways.finish(opened.job, outcome)


def _point_to_project(context: Context, live: Path, outcome: Outcome) -> None:
    """`add` edits no file, and a project with a lock is synced to its file."""
    file = find_project_file(live.parent)
    if file and outcome.plan and outcome.plan.changes:
        with contextlib.suppress(TorchfixError):
            locked = [lock.record.request.names for lock in own_locks(live.parent) if lock.record]
            new = {package.name for package in outcome.plan.incoming}.intersection(outcome.request.names)
            if locked and (names := sorted(new.difference(*locked))):
                context.reporter.note(
                    f"The next `torchfix sync` takes {join_words(names)} out again. "
                    f"To keep that, list it in {short_path(file)} and run `torchfix lock`."
                )


def meet(opened: Opened, goal: Goal, options: Options, lock: LockFile | None) -> Outcome:
    """Meet a goal in the way that suits what is at the destination."""
    job = opened.job
    if opened.layout:
        _require_same_kind(opened.layout, opened.request, options)
    if lock:
        if opened.layout:
            job, _ = examined(job, opened.layout, opened.request)
        return ways.replay(job, lock, opened.request, options, removes=False)
    if opened.layout is None:
        return _create(job, goal, options)
    if existing.needs_another_python(opened.request, opened.layout):
        return _change_python(job, opened.layout, goal, options)
    return _add_to(job, opened.layout, goal, options)


def _create(job: Job, goal: Goal, options: Options) -> Outcome:
    if not (options.keep_torch or _takes_offer_to_keep(job, goal.request, options)):
        return ways.create(job, goal, options)
    beneath = python_beneath(options.python)
    require_trust(job.reporter, beneath.prefix, yes=options.yes)
    return ways.create_on(job, beneath, goal, options)


def _takes_offer_to_keep(job: Job, request: Request, options: Options) -> bool:
    """An image or a hosted notebook has a torch that fits, and the same again would take gigabytes."""
    if job.replaced or options.lock_dir:
        return False
    torch = torch_at_hand(job.context, options.python, request, job.targets.machines)
    if torch and job.reporter.interactive:
        return job.reporter.confirm(f"{torch}, which fits. Use it, and download no other?", "--keep-torch")
    if torch:
        job.reporter.note(f"{torch}, which fits. To use it, and download no other, add --keep-torch.")
    return False


def _point_to_add(context: Context, options: Options, live: Path) -> None:
    """Whoever names packages while in another environment most likely wants them there."""
    other = default_prefix()
    if other is None or options.place or not (options.specs or options.file) or real(other) == live:
        return
    is_torchfixs_own = other == Path(sys.prefix) and "VIRTUAL_ENV" not in os.environ
    if (is_torchfixs_own and not notebook_kernel()) or (other / "condabin").exists():
        return
    words = [word for spec in options.specs for word in spec.split(" ", int(spec.startswith("-e ")))]
    words += [word for file in options.file for word in ("-f", str(file))]
    words += ["--system"] * (kind_of(other) == "system")
    command = command_line(["torchfix", "add", *words], windows=os.name == "nt")
    context.reporter.note(f"This goes into {short_path(live)}. To add it to {short_path(other)}, run `{command}`.")


def _offer_project_file(context: Context, options: Options) -> Options:
    """A bare `install` in a project offers the project's dependencies. It never takes them unasked."""
    if options.specs or options.file or options.extra or options.group or options.from_lock:
        return options
    file = find_project_file(Path())
    if file is None:
        return options
    reporter = context.reporter
    if not reporter.interactive:
        reporter.note(f"{file} was not used. To install what it lists, add `-f {file}`, or run `torchfix sync`.")
    elif reporter.confirm(f"Install what {file} lists?", f"--file={file}"):
        return replace(options, file=(file,))
    return options


def _ask_what_is_open(context: Context, options: Options) -> Options:
    """At a terminal, ask where the environment goes and what goes in it, unless the command line says."""
    reporter = context.reporter
    if not reporter.interactive or options.dry_run or options.from_lock or options.file:
        return options
    if not (options.prefix or options.name):
        options = replace(options, prefix=reporter.ask_place(places_to_offer()))
    layout = existing_layout(place_for_install(context, options.prefix, options.name), options)
    if options.specs or options.extra or options.group or (layout and has_torch(layout) and not options.replace):
        return options
    specs = reporter.ask_specs(DEFAULT_SPECS, context.recipes.family[1:])
    return replace(options, specs=specs)


def _require_same_kind(layout: Layout, request: Request, options: Options) -> None:
    if (options.route == "conda" or request.conda_specs) and not layout.is_conda:
        raise BadInputError("needs-replace", f"{layout.prefix} is not a conda environment", _REPLACE)


def _add_to(job: Job, layout: Layout, goal: Goal, options: Options) -> Outcome:
    job, base = examined(job, layout, goal.request, will_add=existing.adds_a_package(goal.request, layout))
    environment = base.environment
    goal = _past_earlier_files(job, goal, environment)
    request = memory.merged(goal.request, environment)
    if base.errors:
        return ways.change(job, base, request, options, notes=goal.notes)
    request = existing.keeping_variant(request, environment)
    if not (job.to_fix(base) or job.reinstalls) and existing.meets(goal.request, environment, job.backends.platform):
        return left_alone(job, base, request)
    return ways.change(job, base, request, options, notes=goal.notes)


def _past_earlier_files(job: Job, goal: Goal, environment: Environment) -> Goal:
    """One file's pin gives way to another's only with consent. Whatever the first file was for may then break."""
    for earlier, later in memory.contradictions(goal.request, environment):
        conflict = f"{_with_place(later)} contradicts {_with_place(earlier)}"
        needs_consent = earlier.file and later.file and not job.options.relax
        question = f"{conflict}. Take the later one?"
        if needs_consent and not (job.reporter.interactive and job.reporter.confirm(question, "--relax")):
            hint = f"Change one of the two files and give both together, or add --relax to take {later.text}."
            raise NoPlanError("no-plan", f"{conflict}, which this environment was made with", hint)
        goal = goal.with_note(f"{conflict}, and replaces it.")
    return goal


def _with_place(line: Stated) -> str:
    if line.file and line.is_included:
        return f"{line.text} ({line.where}, which {short_path(Path(line.file))} includes)"
    return f"{line.text} ({line.where})"


def _change_python(job: Job, layout: Layout, goal: Goal, options: Options) -> Outcome:
    """Compiled packages belong to one Python, so everything is installed again. torch stays as near as it can."""
    job = ways.as_rebuild(job, layout)
    old = job.replaced
    assert old is not None
    goal = _past_earlier_files(job, goal, old)
    asked = goal.request
    if not (options.specs or options.file):
        asked = replace(asked, specs=("torch",))
    request = existing.keeping_variant(memory.merged(asked, old), old)
    request = with_unrequested(replace(request, python=asked.python), old, job.backends.platform, direct=True)
    goal = existing.near_installed(job.context, replace(goal, request=with_torchs_manager(request, old)), old)
    return _create(job, goal, options)
