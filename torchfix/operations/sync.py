"""`sync`: make an environment match a dependency file or a lock exactly."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from torchfix.context import Context
from torchfix.environment.layout import read_layout
from torchfix.environment.places import place_for_install
from torchfix.environment.projects import environment_of, find_project, locked_versions
from torchfix.inputs.dependency_files import read_files
from torchfix.inputs.values import Selection
from torchfix.lockfiles.locks import LockFile
from torchfix.model.environment import Layout, ManagedProject, Origin
from torchfix.model.finding import Refetch, Relocate
from torchfix.model.request import Request, name_of
from torchfix.model.specs import with_marker
from torchfix.operations.change import ways
from torchfix.operations.change.job import Job, Outcome
from torchfix.operations.change.opening import destination, examined, load_source, open_environment
from torchfix.operations.change.retry import install_with_retries
from torchfix.operations.consent import in_this_folder
from torchfix.operations.lock import releases_in, require_up_to_date, with_project_file
from torchfix.operations.request import LoadedRequest
from torchfix.options import Options
from torchfix.planner.goal import Goal
from torchfix.results import ChangeResult
from torchfix.revisions import existing
from torchfix.revisions.exact import Exact
from torchfix.revisions.team import (
    best_lock,
    changes_since,
    closeness,
    other_tools_lock,
    own_locks,
    require_fresh,
    unmet_by,
    with_options_of,
)
from torchfix.system.files import read_toml, short_path
from torchfix.system.urls import local_path
from torchfix.targets import find_targets, target_spec
from torchfix.verification.verify import Verdict, inspect


def sync(context: Context, options: Options) -> ChangeResult:
    """Install what the file or lock lists, and remove everything else. The user's own files stay."""
    is_bare = not (options.file or options.from_lock)
    options = in_this_folder(context, "sync", options if options.from_lock else with_project_file(options, "sync to"))
    context.start_detecting()
    layout = read_layout(place_for_install(context, options.prefix, options.name))
    project = layout and find_project(layout)
    if layout and project and {project.file, project.lock} & {file.resolve() for file in options.file}:
        options = _as_its_tool_would(context, options, project, layout)
    if is_bare and not (layout or options.place):
        _point_to_own_environment(context)
    if is_bare:
        options, loaded, lock = _load_project(context, options, is_managed=bool(project))
    else:
        loaded, lock = load_source(context, options)
        if lock:
            require_fresh(lock.path, changes_since(lock, options), options)
    with open_environment(context, destination(context, options, loaded), options, loaded, lock) as opened:
        job = opened.job
        if opened.layout and _needs_rebuild(opened.layout, opened.request, lock):
            job = ways.as_rebuild(job, opened.layout)
        elif opened.layout:
            job, _ = examined(job, opened.layout, opened.request)
        goal = Goal(opened.request, notes=loaded.notes)
        if lock:
            outcome = ways.replay(job, lock, opened.request, options, removes=True)
        elif job.base:
            outcome = _match(job, job.base, goal, options)
        else:
            outcome = ways.create(job, _keeping_kind(goal, opened.layout), options)
        return ways.finish(job, outcome)


def _point_to_own_environment(context: Context) -> None:
    if other := environment_of(Path.cwd()):
        place = short_path(other)
        context.reporter.note(f"This makes ./env, beside the project's {place}. To sync that one, add `-p {place}`.")


def _as_its_tool_would(context: Context, options: Options, project: ManagedProject, layout: Layout) -> Options:
    """uv and Poetry also install some dependency groups, and the project itself."""
    offered = read_files([project.file]).groups
    tool = read_toml(project.file).get("tool", {}).get(project.tool, {})
    if project.tool == "uv":
        defaults = tool.get("default-groups", ["dev"])
        groups = [name for name in offered if defaults == "all" or name in Selection.of((), defaults).groups]
    else:
        optional = [canonicalize_name(name) for name, group in tool.get("group", {}).items() if group.get("optional")]
        groups = [name for name in offered if name not in optional]
    origins = [dist.origin for dist in inspect(context, layout)[1].dists if dist.origin and dist.is_editable]
    itself = [f"-e {project.file.parent}" for origin in origins if local_path(origin.url) == project.file.parent]
    return replace(options, group=tuple(dict.fromkeys((*options.group, *groups))), specs=tuple(itself))


def _load_project(
    context: Context, options: Options, *, is_managed: bool
) -> tuple[Options, LoadedRequest, LockFile | None]:
    """Read this folder's project at the versions of its lock, which must not be stale."""
    (file,) = options.file
    locks = [] if is_managed else own_locks(file.parent)
    if not locks:
        return options, _at_other_tools_versions(context, options), None
    spec = target_spec(options)
    machines = find_targets(context, spec).machines
    nearest = max(locks, key=lambda lock: closeness(lock, machines))
    require_up_to_date(context, nearest, options)
    project, _ = load_source(context, with_options_of(nearest, options))
    lock = best_lock(locks, machines, context.recipes)
    if lock is None:
        context.reporter.note(f"No lock here fits this machine, so only the versions in {nearest.path.name} are kept.")
        return options, _with_versions(context, project, releases_in(nearest, context.recipes)), None
    options = replace(options, from_lock=lock.path, file=(), extra=(), group=(), variant=None)
    request = load_source(context, options)[0].request
    asked = project.request
    request = replace(request, direct=asked.direct, stated=asked.stated, variables=asked.variables)
    return options, replace(project, request=request), lock


def _at_other_tools_versions(context: Context, options: Options) -> LoadedRequest:
    lock = other_tools_lock(options.file[0])
    if lock is None:
        return load_source(context, options)[0]
    require_fresh(lock, unmet_by(lock, options, context.host.platform))
    if lock.name == "uv.lock":
        return load_source(context, replace(options, file=(lock,)))[0]
    loaded = replace(load_source(context, options)[0], notes=(f"The versions in {lock} are kept.",))
    return _with_versions(context, loaded, locked_versions(lock) or ())


def _with_versions(context: Context, loaded: LoadedRequest, releases: Iterable[Origin]) -> LoadedRequest:
    """The libraries that come with torch are left to the build that is chosen for this machine."""
    pins = [
        with_marker(f"{release.name}=={release.version.partition('+')[0]}", release.marker)
        for release in releases
        if not context.recipes.is_listed("torch_runtime", release.name)
    ]
    request = loaded.request
    movable = set(map(name_of, pins)).difference(map(name_of, request.constraints))
    request = replace(request, constraints=(*request.constraints, *pins), movable=tuple(sorted(movable)))
    return replace(loaded, request=request)


def _needs_rebuild(layout: Layout, request: Request, lock: LockFile | None) -> bool:
    """Packages cannot be changed one by one across Pythons, or from a virtual environment to conda."""
    if lock is None:
        changes_kind = request.route not in ("auto", layout.route)
        return changes_kind or existing.needs_another_python(request, layout)
    wanted = Request(python_range=str(lock.python))
    if lock.metadata:
        wanted = Request(python=lock.metadata.python.removesuffix("t"))
    return lock.route != layout.route or existing.needs_another_python(wanted, layout)


def _keeping_kind(goal: Goal, layout: Layout | None) -> Goal:
    if layout is None or goal.request.route != "auto":
        return goal
    return replace(goal, request=replace(goal.request, route=layout.route))


def _match(job: Job, base: Verdict, goal: Goal, options: Options) -> Outcome:
    """Only the environment's Python, its kind and its machines count. Its packages make no difference to the plan."""
    environment = base.environment
    layout = environment.layout
    request = _keeping_kind(goal, layout).request
    if layout.python:
        request = replace(request, python=layout.python.minor)
    diagnosed = existing.goal_for(job.context, request, base, base.errors)
    repairs = tuple(constraint for constraint in diagnosed.constraints if isinstance(constraint, Refetch | Relocate))
    planner = ways.planner_for(job, options)
    goal = replace(goal, request=request, constraints=repairs, intended_backend=diagnosed.intended_backend)
    return install_with_retries(job, planner, goal, Outcome(request, tuple(base.errors)), Exact(planner, environment))
