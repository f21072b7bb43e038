"""`export`: write an environment or a lock in another tool's format."""

import re
from dataclasses import replace
from pathlib import Path

from torchfix.backends.registry import Backends
from torchfix.backends.tools.installed import installed_tools
from torchfix.catalog.indexes import Indexes
from torchfix.catalog.pages import Link
from torchfix.catalog.torch_wheels import own_files
from torchfix.catalog.wheels import read_name, release_in
from torchfix.context import Context
from torchfix.environment.layout import layout_at
from torchfix.environment.places import locate
from torchfix.environment.record import is_installed_from
from torchfix.lockfiles.export_source import Export, direct_source, with_build_steps
from torchfix.lockfiles.exports import WRITERS, left_out
from torchfix.lockfiles.locks import NAMES, LockFile, origins_in, read_lock
from torchfix.model.environment import Environment, EnvironmentRecord, Origin, UsedIndexes
from torchfix.model.errors import BadInputError, TorchfixError
from torchfix.model.finding import Finding
from torchfix.model.machine import Machine, Python
from torchfix.model.plan import Candidate, LockedPackage, Plan
from torchfix.model.request import Sources
from torchfix.model.specs import parse_version
from torchfix.model.text import sanitize
from torchfix.operations.doctor import public_torch_root
from torchfix.operations.failures import partial_result
from torchfix.operations.request import sources_of
from torchfix.options import Options
from torchfix.results import ExportResult, FindingInfo, MachineInfo
from torchfix.revisions.replay import as_installed, builds_in, require_fit
from torchfix.rules.fit import check_fit
from torchfix.system.cache import Cache
from torchfix.system.files import cache_dir
from torchfix.system.process import map_concurrently
from torchfix.targets import find_targets, target_spec
from torchfix.verification.verify import inspect

_DEFAULT_FORMATS = {"pip": "requirements", "conda": "environment"}
_PLAN_FOR_IT = "Make a lock for that machine with `torchfix plan --lock DIR`, and export the lock."


def export(context: Context, options: Options) -> ExportResult:
    """Export an environment or a lock. If machines are given, its torch must fit them."""
    place = options.place
    sources = sources_of(options)
    machines: tuple[Machine, ...] = ()
    if spec := target_spec(options):
        machines = find_targets(context, spec).machines
    result = ExportResult(machines=MachineInfo.of_all(machines))
    if place and _is_lock(Path(place)):
        lock = read_lock(Path(place))
        plan = _plan_in(context, lock, machines, sources)
        name = "env"
        record = lock.record
        origins = lock.origins(plan.packages)
        tools = {tool.name for tool in lock.tools() if tool.in_environment}
    else:
        prefix, interpreter = locate(context, place)
        result = replace(result, prefix=prefix)
        with partial_result(result):
            inventory, environment = inspect(context, layout_at(prefix, interpreter))
            plan = with_build_steps(as_installed(environment, context.host.platform), inventory, context.recipes)
        name = prefix.name
        record = environment.record
        origins = [_as_known(origin, environment) for origin in origins_in(prefix)]
        tools = set(installed_tools(prefix))
    with partial_result(result):
        _require_valid_names(plan)
        warnings = _require_fit(context, plan, machines)
        form = options.format or _DEFAULT_FORMATS[plan.route]
        files = own_files(Backends(context, plan.platform, sources, Cache(cache_dir())).indexes, plan)
        by_name = {origin.name: origin for origin in origins}
        source = Export(
            plan, name, public_torch_root(context, sources), context.recipes, _indexes(record), files, by_name
        )
        if form in ("dockerfile", "apptainer"):
            if record and "compile" in record.request.require:
                tools.add("compiler")
            backends = Backends(context, plan.platform, sources, Cache(cache_dir()), prefix=result.prefix)
            source = replace(source, tools=tools, listed_hashes=_listed_hashes(backends.indexes, source))
        lines = WRITERS[form](source)
        warnings = (*warnings, *left_out(source, form))
    return replace(result, format=form, text=sanitize("\n".join([*lines, ""])), findings=FindingInfo.of_all(warnings))


def _listed_hashes(indexes: Indexes, source: Export) -> dict[str, list[str]]:
    """pip does not record the file that it installed, so any file of that release for this platform is allowed."""

    def of_release(package: LockedPackage) -> list[str]:
        try:
            links = [link for _, link in indexes.default_links(package.name)]
        except TorchfixError:
            return []
        version = parse_version(package.version)
        return [link.sha256 for link in links if link.sha256 and release_in(link.filename) == version and fits(link)]

    def fits(link: Link) -> bool:
        wheel = read_name(link.filename, source.plan.platform)
        return source.plan.candidate.python.abi in wheel.pythons if wheel else not link.filename.endswith(".whl")

    packages = (*source.wheels, *source.extensions)
    unknown = [package for package in packages if not (source.hashes(package) or direct_source(package))]
    return dict(zip((package.name for package in unknown), map_concurrently(of_release, unknown), strict=True))


def _as_known(origin: Origin, environment: Environment) -> Origin:
    if is_installed_from(origin, environment):
        return origin
    return replace(origin, file=None)


def _indexes(record: EnvironmentRecord | None) -> UsedIndexes:
    if record is None or record.indexes is None:
        return UsedIndexes()
    return record.indexes


def _is_lock(path: Path) -> bool:
    return path.suffix in (".toml", ".yml", ".yaml") or any((path / name).is_file() for name in NAMES.values())


def _plan_in(context: Context, lock: LockFile, machines: tuple[Machine, ...], sources: Sources) -> Plan:
    """Another tool's lock may serve several machines and Pythons, and then the oldest Python is taken."""
    if lock.metadata:
        machine = Machine(lock.metadata.platform)
        abi = lock.metadata.python
    else:
        machine = next(iter(machines), context.host)
        abi = next((f"3.{minor}" for minor in range(7, 30) if f"3.{minor}.99" in lock.python), "3.12")
    python = Python(abi.rstrip("t"), free_threaded=abi.endswith("t"))
    packages = lock.packages(machine, python)
    torch, *companions = builds_in(Backends(context, machine.platform, sources, Cache(cache_dir())), lock, packages)
    return Plan(Candidate(torch, python, tuple(companions)), lock.route, machine.platform, tuple(packages))


def _require_fit(context: Context, plan: Plan, machines: tuple[Machine, ...]) -> tuple[Finding, ...]:
    if not machines:
        return ()
    if machines[0].platform != plan.platform:
        raise TorchfixError("lock-mismatch", f"This is for {plan.platform}, not {machines[0].platform}", _PLAN_FOR_IT)
    findings = check_fit(plan.candidate.torch, machines, context.recipes)
    return require_fit(findings, "The export would not work on that machine", _PLAN_FOR_IT)


def _require_valid_names(plan: Plan) -> None:
    """These come from files that anyone may have written, and are going into scripts."""
    for package in plan.packages:
        if not re.fullmatch(r"[\w.!+-]+", f"{package.name}{package.version}{package.build or ''}"):
            message = f"{sanitize(package.name)!r} has a name or version that is not valid"
            raise BadInputError("bad-file", message, "Correct its metadata, or install it again.")
