"""`lock`: lock a folder's project for its machines, and keep the versions that its lock already has."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from torchfix.context import Context
from torchfix.environment.projects import environment_of, locked_versions, project_folders
from torchfix.environment.record import read_record
from torchfix.inputs.dependency_files import find_project_file, read_files
from torchfix.inputs.values import Selection
from torchfix.lockfiles.locks import LockFile
from torchfix.machine.described import TargetSpec
from torchfix.machine.pythons import is_version
from torchfix.model.environment import Origin
from torchfix.model.errors import BadInputError, TorchfixError, contradiction
from torchfix.model.machine import Machine, Python
from torchfix.model.plan import LockedPackage
from torchfix.model.recipes import Recipes
from torchfix.model.specs import holds, public_version, valid_requirements
from torchfix.model.text import join_words
from torchfix.operations.consent import in_this_folder, require_consent
from torchfix.operations.plan import Member, Planning, agreeing, describe_team, holding, locks_for, on_python
from torchfix.options import FALSE, TRUE, Options
from torchfix.results import ChangeInfo, LockInfo, LockResult
from torchfix.revisions.team import (
    changes_since,
    closeness,
    other_tools_lock,
    own_locks,
    require_fresh,
    unmet_by,
    with_options_of,
)
from torchfix.system.cache import Cache
from torchfix.system.files import cache_dir
from torchfix.targets import Targets, find_target_groups, find_targets, target_spec
from torchfix.transaction.workspace import Edit


def lock(context: Context, options: Options) -> LockResult:
    """Write a lock for each kind of machine beside the project's file. One that is up to date is left as it is."""
    options = in_this_folder(context, "lock", with_project_file(options, "lock"))
    options = replace(options, upgrade=tuple(name for name in options.upgrade if name.lower() not in FALSE))
    if options.check_lock and options.upgrade:
        raise contradiction("--check", "--upgrade")
    folder = options.file[0].parent
    earlier = own_locks(folder)
    if options.check_lock and not earlier:
        return _check_other_tools(context, options)
    groups = _target_groups(context, options, earlier)
    if earlier and not options.upgrade:
        try:
            require_up_to_date(context, earlier[0], options)
            require_fresh(earlier[0].path, _other_machines(context, groups, earlier))
        except TorchfixError as error:
            if options.check_lock or error.code != "lock-stale":
                raise
        else:
            return LockResult(lock=earlier[0].path if len(earlier) == 1 else folder.absolute())
    if earlier:
        options = with_options_of(earlier[0], options)
    else:
        _introduce(context, options)
    with Cache(cache_dir()).in_use(), contextlib.ExitStack() as resources:
        planning = Planning(context, options, resources, environment_of(folder), _indexes_in(earlier))
        members = list(planning.members_for(groups))
        upgraded = {str(canonicalize_name(name)) for name in options.upgrade}
        if unknown := upgraded.difference(TRUE, *(member.versions for member in members)):
            raise BadInputError(
                "bad-usage", f"The project does not use {min(unknown)}", "Check the name after --upgrade."
            )
        kept = [_keeping_versions(member, earlier, options, upgraded) for member in members]
        return _write(context, agreeing(context, kept), earlier, options)


def _introduce(context: Context, options: Options) -> None:
    """Say what a project's first lock leaves out, and that it is no other tool's."""
    declared = read_files(options.file, extras=options.extra, groups=options.group)
    asked = Selection.of(options.extra, options.group)
    flags = [f"--extra {name}" for name in declared.extras if name not in asked.extras]
    flags += [f"--group {name}" for name in declared.groups if name not in asked.groups]
    if flags:
        context.reporter.note(f"Not locked unless you add them: {join_words(flags, limit=6)}.")
    other = other_tools_lock(options.file[0])
    if other and other.suffix == ".lock":
        context.reporter.note(
            f"This writes a second lock, for `torchfix sync`, from the versions in {other.name}. "
            f"To make {other.name} itself fit a GPU, run `torchfix repair`."
        )


def with_project_file(options: Options, verb: str) -> Options:
    """Return the options with this folder's dependency file, unless they name one."""
    file = next(iter(options.file), None) or find_project_file(Path())
    if file is None:
        message = f"This folder has no pyproject.toml, environment.yml or requirements.txt to {verb}"
        above = next(filter(find_project_file, project_folders()), None)
        raise BadInputError("bad-usage", message, f"Run this in {above}." if above else "Name a file with -f.")
    return replace(options, file=options.file or (file,))


def require_up_to_date(context: Context, lock: LockFile, options: Options) -> None:
    """Raise unless one of torchfix's locks is of the project's files as they are now."""
    assert lock.metadata
    changes = changes_since(lock, options)
    if lock.metadata.source is None and lock.route == "pip":
        changes += unmet_by(lock.path, options, lock.metadata.platform)
    python = options.python or ""
    if is_version(python) and not f"{python}.".startswith(f"{lock.metadata.python}."):
        changes.append(f"it is not for Python {python}")
    require_fresh(lock.path, changes, options)


def releases_in(lock: LockFile, recipes: Recipes) -> list[Origin]:
    """List the packages that one of torchfix's locks takes from an index or a channel, by their names for pip."""
    releases = [Origin(recipes.python_name(package.name), package.version) for package in _packages_in(lock)]
    return [each for each in releases if valid_requirements([f"{each.name}=={each.version}"]) and each.version != "0"]


def _packages_in(lock: LockFile) -> Sequence[LockedPackage]:
    assert lock.metadata
    return lock.packages(Machine(lock.metadata.platform), Python(lock.metadata.python.rstrip("t")))


def _indexes_in(locks: Sequence[LockFile]) -> tuple[Origin, ...]:
    """Whoever locks again may have no environment, and must not move a private package to a public namesake."""
    return tuple(origin for lock in locks for origin in lock.origins(_packages_in(lock)) if origin.index)


def _check_other_tools(context: Context, options: Options) -> LockResult:
    path = other_tools_lock(options.file[0])
    if path is None:
        raise TorchfixError("lock-stale", f"{options.file[0]} has no lock", "Run `torchfix lock`.")
    require_fresh(path, unmet_by(path, options, context.host.platform))
    return LockResult(lock=path.absolute())


def _target_groups(context: Context, options: Options, earlier: Sequence[LockFile]) -> list[Targets]:
    """Whoever locks again must not drop the machines of the others."""
    spec = target_spec(options)
    if earlier and not spec:
        return [_targets_of(context, lock) for lock in earlier]
    prefix = environment_of(options.file[0].parent)
    record = read_record(prefix) if prefix else None
    return [group.or_remembered(spec, record.targets if record else ()) for group in find_target_groups(context, spec)]


def _targets_of(context: Context, lock: LockFile) -> Targets:
    assert lock.metadata and lock.record
    if lock.record.targets:
        return Targets(lock.record.targets)
    return find_targets(context, TargetSpec(platform=lock.metadata.platform, cpu=True))


def _other_machines(context: Context, groups: Sequence[Targets], earlier: Sequence[LockFile]) -> Iterator[str]:
    def kinds(groups: Sequence[Targets]) -> set[tuple[str, str | None, frozenset[str | None]]]:
        machines = [machine for group in groups for machine in group.machines]
        return {
            (machine.platform, machine.driver if machine.gpus else None, frozenset(gpu.arch for gpu in machine.gpus))
            for machine in machines
        }

    if kinds(groups) != kinds([_targets_of(context, lock) for lock in earlier]):
        yield "it is for other machines"


def _earlier_versions(member: Member, earlier: Sequence[LockFile], options: Options) -> dict[str, str]:
    """Of several locks the one for the most similar machine counts. With none, another tool's does."""
    setting = member.planner.setting
    releases: Sequence[Origin] = ()
    if earlier:
        releases = releases_in(max(earlier, key=lambda lock: closeness(lock, setting.machines)), setting.recipes)
    elif other := other_tools_lock(options.file[0]):
        releases = locked_versions(other) or ()
    python = member.resolution.plan.candidate.python.version
    return {each.name: each.version for each in releases if holds(each.marker, setting.platform, python)}


def _keeping_versions(
    member: Member, earlier: Sequence[LockFile], options: Options, upgraded: Collection[str]
) -> Member:
    """Move a plan of the newest versions back to the earlier ones, as far as they can still hold."""
    if earlier and earlier[0].metadata:
        member = on_python(member, earlier[0].metadata.python)
    if any(name in TRUE for name in upgraded):
        return member
    recipes = member.planner.setting.recipes
    before = {name: public_version(text) for name, text in _earlier_versions(member, earlier, options).items()}
    newest = {name: f"{name}=={version}" for name, version in member.versions.items() if name in upgraded}
    pins = {name: f"{name}=={version}" for name, version in before.items() if version and name not in newest}
    pins.pop("python", None)
    family = [pins.pop(name) for name in recipes.family if name in pins]
    member, held = holding(member, [*newest.values(), *family])
    if member.versions["torch"] != before.get("torch"):
        pins = {name: pin for name, pin in pins.items() if not recipes.is_listed("torch_runtime", name)}
    member, held = holding(member, list(pins.values()), held)
    return replace(member, kept=held)


def _write(context: Context, members: Sequence[Member], earlier: Sequence[LockFile], options: Options) -> LockResult:
    folder = options.file[0].parent.absolute()
    locks = locks_for(members, options, folder)
    paths = {described.path for described in locks}
    for path in paths.difference(lock.path for lock in earlier):
        if path.exists():
            require_consent(context.reporter, f"replace {path.name}, which another tool wrote", yes=options.yes)
    described = [
        _with_moves(lock, _earlier_versions(member, earlier, options), context.recipes, is_first=not earlier)
        for lock, member in zip(locks, members, strict=True)
    ]
    edits = [*locks.values(), *(Edit.of(lock.path, None) for lock in earlier if lock.path not in paths)]
    for edit in edits:
        edit.settle(is_made=True)
    team = describe_team(members)
    return LockResult(
        machines=team.machines,
        findings=team.findings,
        plan=described[0].plan,
        lock=described[0].path if len(described) == 1 else folder,
        locks=tuple(described),
        changed=any(edit.before != edit.after for edit in edits),
    )


def _with_moves(lock: LockInfo, before: dict[str, str], recipes: Recipes, *, is_first: bool) -> LockInfo:
    """Another tool's lock also has every group and the project itself, which a first lock does not remove."""
    if not before:
        return lock
    after = {recipes.python_name(package.name): package.version for package in lock.plan.packages}
    after = {
        name: version
        for name, version in after.items()
        if valid_requirements([f"{name}=={version}"]) and version != "0"
    }
    names = before.keys() & after.keys() if is_first else before.keys() | after.keys()
    moved = sorted(name for name in names if before.get(name) != after.get(name))
    changes = tuple(ChangeInfo(name, lock.plan.route, before.get(name), after.get(name)) for name in moved)
    return replace(lock, plan=replace(lock.plan, changes=changes))
