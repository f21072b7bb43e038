"""What the user wants, settled before any work: the request and the machines."""

import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torchfix.context import Context
from torchfix.inputs.dependency_files import read_files
from torchfix.inputs.pip_config import lists_torch
from torchfix.inputs.request_builder import RequestBuilder
from torchfix.inputs.specs import is_location, parse_variant, request_from
from torchfix.machine.described import TargetSpec
from torchfix.machine.host import require_supported
from torchfix.model.declared import merge
from torchfix.model.errors import BadInputError, HostError
from torchfix.model.evidence import CAPABILITY_PACKAGES
from torchfix.model.finding import Finding
from torchfix.model.request import Request, Sources, name_of
from torchfix.model.specs import conda_range, parse_conda_spec, parsed, pinned_variant
from torchfix.model.variant import CPU, version_tuple
from torchfix.options import Options
from torchfix.planner.ranking import wanted_backend
from torchfix.rules.declared import check_declared
from torchfix.targets import Targets, find_targets


@dataclass(frozen=True)
class LoadedRequest:
    """A request, with what else its dependency files said."""

    request: Request
    sources: Sources
    files: RequestBuilder | None = None
    name: str | None = None
    """The name that a conda file gives its environment."""
    notes: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()


def sources_of(options: Options) -> Sources:
    """Return where a call may get packages from."""
    for channel in options.channel:
        if os.path.isfile(channel) or channel.endswith((".txt", ".in")):
            hint = f"For pip's constraints, write `-c {channel}` in a requirements file, and name that with -r."
            raise BadInputError("bad-usage", f"-c names a conda channel, and {channel} is a file", hint)
    return Sources(
        index_url=options.index_url,
        torch_index=options.torch_index,
        extension_indexes=options.extension_index,
        channels=tuple(" ".join(options.channel).split()),
        has_projects_channels="channel" in options.from_project,
        offline=options.offline,
        fetch_tools=not (options.no_fetch_tools or options.system),
        installer=options.installer,
        exclude_newer=options.exclude_newer,
    )


def load_request(context: Context, options: Options, platform: str) -> LoadedRequest:
    """Read the SPECs and the dependency files, and apply the options that outrank them."""
    options = _with_pyproject(options)
    if options.file or any(map(is_location, options.specs)):
        loaded = _from_files(context, options, platform)
    else:
        loaded = LoadedRequest(request_from(options.specs, context.recipes), sources_of(options))
    request = _with_variant(loaded.request, options)
    request = replace(
        request, python=options.python or request.python, route=_route(request, options), require=options.require
    )
    files = tuple(map(os.path.realpath, options.file))
    return replace(loaded, request=replace(request, specs=(*request.specs, *_providers(request)), files=files))


def _providers(request: Request) -> list[str]:
    """A required capability that torch lacks brings the package that has it."""
    if not request.require:
        return []

    names = [CAPABILITY_PACKAGES[name] for name in request.require if name in CAPABILITY_PACKAGES]
    return [name for name in names if name not in request.names]


def _with_pyproject(options: Options) -> Options:
    """--extra and --group choose from the project in this folder, unless a file is named."""
    if options.file or any(map(is_location, options.specs)) or not (options.extra or options.group):
        return options
    if not Path("pyproject.toml").is_file():
        message = "--extra and --group need a pyproject.toml, and this folder has none"
        raise BadInputError("bad-usage", message, "Name one with -f.")
    return replace(options, file=(Path("pyproject.toml"),))


def _from_files(context: Context, options: Options, platform: str) -> LoadedRequest:
    folders = [path for path in options.file if os.path.isdir(path)]
    if folders:
        return _from_folder(context, options, platform, folders)
    declared = read_files(options.file, extras=options.extra, groups=options.group, specs=options.specs)
    probe = partial(lists_torch, sources_of(options))
    builder = RequestBuilder(declared, context.recipes, platform, relax=options.relax, lists_torch=probe)
    request = builder.request(options.specs)
    if options.route == "pip" and declared.is_conda:
        request = _as_wheels(context, request)
    findings = tuple(check_declared(declared, context.recipes))
    return LoadedRequest(
        request, builder.sources(sources_of(options)), builder, declared.name, tuple(builder.notes), findings
    )


def _from_folder(context: Context, options: Options, platform: str, folders: list[Path]) -> LoadedRequest:
    """A project is made of wheels unless conda is asked for, and the machine decides torch's variant."""
    from torchfix.project.reading import read_project

    if len(folders) > 1:
        raise BadInputError("bad-usage", "Only one folder can be read at a time", "Give the others' files with -f.")
    context.reporter.phase("examine", "Reading the project")
    reading = read_project(folders[0], context.recipes, extras=options.extra, groups=options.group)
    declared = merge(
        [reading.declared, read_files([path for path in options.file if path not in folders], specs=options.specs)]
    )
    builder = RequestBuilder(
        declared, context.recipes, platform, relax=True, lists_torch=partial(lists_torch, sources_of(options))
    )
    request = builder.request(options.specs)
    request = replace(
        request,
        project=reading.project,
        variant=None,
        movable=tuple(dict.fromkeys(map(name_of, request.constraints))),
    )
    return LoadedRequest(
        request, builder.sources(sources_of(options)), builder, None, tuple(builder.notes), reading.findings
    )


def _as_wheels(context: Context, request: Request) -> Request:
    """A conda file on the pip route. What is not on the Python index will not lock, and is then named."""
    specs = list(request.specs)
    for text in request.conda_specs:
        spec = parse_conda_spec(text)
        if spec and not spec.name.startswith("_"):
            specs.append(context.recipes.python_name(spec.name) + (conda_range(text) or ""))
    return replace(request, specs=tuple(specs), conda_specs=(), route="pip")


def _with_variant(request: Request, options: Options) -> Request:
    """--variant and --cpu outrank the variant that a file names."""
    cpu = options.cpu
    overrides_files = cpu and options.file and not options.variant
    variant = request.variant
    if options.variant:
        variant = parse_variant(options.variant)
    if overrides_files:
        variant = None
    named = {variant, *(pinned_variant(parsed(spec)) for spec in request.specs)} - {None, CPU}
    if cpu and named and not overrides_files:
        raise BadInputError("bad-usage", f"--cpu contradicts the variant {named.pop()}", "Give one of them.")
    if variant or cpu:
        request = replace(request, cuda_range=None)
    return replace(request, variant=variant, cpu=cpu)


def _route(request: Request, options: Options) -> str:
    if options.route == "pip" and request.conda_specs:
        raise BadInputError("bad-spec", f"Only conda can read {request.conda_specs[0]!r}", "Use --route conda.")
    if options.route == "auto" and (request.conda_specs or request.route == "conda"):
        return "conda"
    return "pip" if request.project and options.route == "auto" else options.route


def confirm_gpu(context: Context, spec: TargetSpec, request: Request, targets: Targets) -> tuple[Request, Targets]:
    """On what looks like a login node or an image build, ask which GPU to build for instead of assuming none."""
    machine = targets.machines[0]
    if not machine.described:
        require_supported(machine)
    if not machine.gpu_hint or wanted_backend(request, targets.machines):
        return request, targets
    if machine.node:
        raise HostError("gpu-hidden", machine.gpu_hint, machine.findings[0].remedy, machine.findings)
    if not context.reporter.interactive:
        message = f"{machine.gpu_hint}, and no GPU was found, so it is not clear what to build for"
        hint = "Add --gpu NAME (with --driver VERSION if you know it), or --cpu."
        raise BadInputError("gpu-unknown", message, hint, machine.findings)
    if gpu := context.reporter.ask_gpu(machine.gpu_hint):
        return request, find_targets(context, replace(spec, gpus=(gpu,)))
    return replace(request, cpu=True), find_targets(context, replace(spec, cpu=True))


def require_runnable(context: Context, targets: Targets) -> Targets:
    """An environment is built and proven here, so it must also run here. Returns the targets, held to this glibc."""
    host = context.host
    require_supported(host)
    if targets.platform != host.platform:
        message = f"An environment for {targets.platform} cannot be built on {host.platform}"
        hint = "Make a lock with `torchfix plan --lock DIR`, and run `torchfix install --from-lock DIR` there."
        raise BadInputError("bad-usage", message, hint)
    machines = []
    for machine in targets.machines:
        glibcs = filter(None, (machine.glibc, host.glibc))
        machines.append(replace(machine, glibc=min(glibcs, key=version_tuple, default=None)))
    return replace(targets, machines=tuple(machines))
