"""What a lock and an environment remember of the run that made them."""

import contextlib
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from torchfix.backends.bundle import write_bundle
from torchfix.backends.pip.direct import direct_lines, installed_from
from torchfix.backends.pip.installed_pins import own_dists
from torchfix.backends.registry import Backends
from torchfix.catalog.pages import default_index
from torchfix.environment.record import FOLDER, contents_of, is_installed_from, write_record
from torchfix.inputs.specs import direct_line, is_location
from torchfix.lockfiles.conda_lock import locked, record_of
from torchfix.lockfiles.locks import NAMES, lock_text, read_lock, write_lock
from torchfix.model.environment import Environment, EnvironmentRecord, Origin, UsedIndexes
from torchfix.model.errors import TorchfixError
from torchfix.model.plan import LockedPackage, Plan
from torchfix.model.redaction import redact
from torchfix.model.request import Request, Stated, unpinned
from torchfix.operations.change.job import Job
from torchfix.operations.consent import require_leave_to_remember
from torchfix.revisions.existing import fingerprints
from torchfix.revisions.memory import with_relaxed_pins_stated, without_implied
from torchfix.revisions.replay import freeze
from torchfix.revisions.team import source_of
from torchfix.system.delete import delete_scratch
from torchfix.system.process import map_concurrently
from torchfix.targets import Targets
from torchfix.transaction.salvage import accept_record
from torchfix.transaction.workspace import Edit


def record_for(backends: Backends, plan: Plan, request: Request, targets: Targets) -> EnvironmentRecord:
    """Return the record of a request. It names the plan's Python and route, however they were asked for."""
    request = replace(request, python=plan.candidate.python.minor, route=plan.route)
    origins = tuple(map_concurrently(partial(_origin, backends), filter(lambda each: each.is_wheel, plan.packages)))
    return EnvironmentRecord("", request, targets.to_remember(), _used_indexes(backends), origins=origins)


def _used_indexes(backends: Backends) -> UsedIndexes | None:
    """List the pool of indexes, which is all that an export for pip can name."""
    pool = [index for index in backends.indexes.in_use if index.kind in ("main", "pooled", "everywhere")]
    pool = [index for index in pool if not (index.packages or index.excluded or index.url == default_index())]
    main = [redact(index.url) for index in pool if index.kind == "main" and not index.is_flat]
    extras = [redact(index.url) for index in pool if index.kind != "main" and not index.is_flat]
    links = [redact(index.url) for index in pool if index.is_flat]
    if not pool:
        return None
    return UsedIndexes(next(iter(main), None), tuple(extras), tuple(links))


def _origin(backends: Backends, package: LockedPackage) -> Origin:
    if package.artifact:
        return backends.indexes.origin_of(package.name, package.version, package.artifact)
    return Origin(package.name, package.version)


def _installed_origins(job: Job, record: EnvironmentRecord, staged: Environment) -> Iterator[Origin]:
    """A package that stays keeps its origin. If another tool has replaced it, only its index is still known."""
    planned = {origin.name: origin for origin in record.origins or () if origin.file}
    earlier = {origin.name: origin for origin in job.backends.installed_origins}
    for name, dist in sorted(own_dists(staged).items()):
        origin = planned.get(name) or earlier.get(name)
        if origin is None:
            continue
        if name not in planned and not is_installed_from(origin, staged):
            origin = replace(origin, file=dist.origin)
        if origin.file or origin.index:
            yield replace(origin, version=dist.version, contents=contents_of(dist))


def with_earlier_indexes(record: EnvironmentRecord, base: Environment | None) -> EnvironmentRecord:
    """Add the indexes that the packages which stay came from."""
    if base is None or base.record is None or base.record.indexes is None:
        return record
    old = base.record.indexes
    new = record.indexes or UsedIndexes()
    index_url = new.index_url or old.index_url
    extras = dict.fromkeys([*new.extra_index_urls, *old.extra_index_urls, old.index_url])
    indexes = UsedIndexes(
        index_url,
        tuple(url for url in extras if url and url != index_url),
        tuple(dict.fromkeys([*new.find_links, *old.find_links])),
    )
    return replace(record, indexes=indexes)


def asked_lock(job: Job, plan: Plan | None, request: Request, installed: Environment | None) -> Edit | None:
    """Prepare the lock of --lock, and download what --download asks for.

    The lock is of the plan or, where that names only what changes, of the installed packages.
    """
    folder = job.options.lock_dir
    if folder is None:
        return None
    if plan and is_whole(plan):
        installed = None
    elif installed:
        plan = freeze(job.backends, installed)
    else:
        return None
    plan = replace(plan, packages=tuple(job.backends.pip.downloads.with_hashes(plan.packages)))
    record = with_earlier_indexes(record_for(job.backends, plan, request, job.targets), installed)
    if job.options.download:
        write_bundle(job.backends, plan, job.options.download)
    source = source_of(job.options, folder)
    edit = Edit.of(*lock_text(plan, record, folder, job.options.download, source=source))
    return replace(edit, outlasts_undo=True)


def amended_record(job: Job, request: Request, environment: Environment) -> EnvironmentRecord | None:
    """Return the record for an environment that already meets a request. None means that it stays as it is."""
    old = environment.record
    if job.options.dry_run or (old is None and not (job.options.specs or job.options.file)):
        return None
    python = environment.layout.python
    request = _with_askers(job, request, environment)
    request = replace(request, python=python.minor if python else None, route=environment.layout.route)
    new = replace(old or EnvironmentRecord("", request, job.targets.to_remember()), request=request)
    if old and _asked_for(old.request) == _asked_for(request):
        return None
    require_leave_to_remember(job.reporter, environment.prefix, job.options)
    return new


def replace_record(job: Job, record: EnvironmentRecord, environment: Environment) -> None:
    """Store a record in a live environment. No package's file is touched."""
    try:
        write_record(environment.prefix, record)
        accept_record(environment.prefix)
    except OSError as error:
        job.reporter.note(f"{environment.prefix} has what was asked for, but cannot remember that: {error.strerror}.")


def _asked_for(request: Request) -> list[set[object]]:
    parts = (request.specs, request.conda_specs, request.lasting_constraints, request.overrides, request.require)
    return list(map(set, (*parts, request.stated, (*request.typed, *request.without_files))))


def _with_askers(job: Job, request: Request, environment: Environment) -> Request:
    """Note who asked for what. A repository or a folder has a name only now that it is installed."""
    stated = list(request.stated)
    for line in job.backends.files.declared.direct if job.backends.files else ():
        stated += [Stated(need, line.file, line.where) for need in _named([line.text], environment) if line.file]
    places = [direct_line(spec) for spec in job.options.specs if is_location(spec)]
    typed = [*request.typed, *(spec for spec in job.options.specs if spec in request.specs)]
    typed += map(unpinned, _named(places, environment))
    request = replace(request, stated=tuple(dict.fromkeys(stated)), typed=tuple(dict.fromkeys(typed)))
    return _over(job.base.environment, request, is_locked=bool(job.options.from_lock)) if job.base else request


def _over(base: Environment, request: Request, *, is_locked: bool) -> Request:
    """A lock does not say who asked. The environment does, if it was made for the same request."""
    if not is_locked:
        request = without_implied(request, base)
        return with_relaxed_pins_stated(request, base.record.request) if base.record else request
    if base.record and not request.stated and base.record.request.specs == request.specs:
        return replace(request, stated=base.record.request.stated, typed=base.record.request.typed)
    return request


def _named(places: Iterable[str], environment: Environment) -> Iterator[str]:
    """Write folders, archives and repositories as `name[extras] @ URL`."""
    for line in direct_lines(places):
        if dist := installed_from(line, environment):
            yield f"{dist.name}{line.extras} @ {redact(line.url).replace(' ', '%20')}"


def remember(job: Job, plan: Plan, request: Request, staged: Environment) -> None:
    """Write the stage's record and its own lock."""
    base = job.base.environment if job.base else None
    record = record_for(job.backends, plan, _with_askers(job, request, staged), job.targets)
    if not is_whole(plan):
        record = with_earlier_indexes(record, base)
    record = replace(record, origins=tuple(_installed_origins(job, record, staged)))
    write_record(
        job.workspace.stage,
        replace(
            record,
            generation=uuid.uuid4().hex,
            local_sources=fingerprints(request, base) or None,
            packages=staged.package_lines(),
            foreign=tuple(sorted(base.foreign_names())) if base else None,
        ),
    )
    folder = job.workspace.stage / FOLDER
    plan = _with_earlier_files(plan, record, folder)
    for name in NAMES.values():
        delete_scratch(folder / name)
    if is_whole(plan):
        write_lock(plan, record, folder)


def is_whole(plan: Plan) -> bool:
    """Whether a plan names a file for every package, so that it can be written as a lock."""
    return plan.complete and all(package.artifact for package in plan.packages)


def _with_earlier_files(plan: Plan, record: EnvironmentRecord, folder: Path) -> Plan:
    """A change names no file for a package that stays. Its origin does, unless it has drifted."""
    if is_whole(plan):
        return plan
    files = {origin.name: origin.file for origin in record.origins or ()}
    compiled: tuple[str, ...] = ()
    with contextlib.suppress(TorchfixError):
        metadata = read_lock(folder).metadata
        compiled = metadata.against_torch if metadata else ()

    def with_file(package: LockedPackage) -> LockedPackage:
        if package.artifact:
            return package
        if package.is_conda:
            return locked(record_of(package))
        return replace(package, artifact=files.get(package.name), against_torch=package.name in compiled)

    return replace(plan, packages=tuple(map(with_file, plan.packages)))
