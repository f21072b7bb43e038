"""Problems outside any environment, in the driver or the shell, and the commands that cure them."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePath

from torchfix.model.evidence import DriverReport, Shell
from torchfix.model.finding import Drop, Finding
from torchfix.model.machine import Gpu
from torchfix.model.recipes import Recipes
from torchfix.model.text import counted, join_words
from torchfix.rules.messages import match_error_code

_NO_DEVICE = 100
_INVALID_DEVICE = 101
_NVML_UNKNOWN = 999
_NVML_ABSENT = 12
_NVML_LACKS_CALL = 13
_ASK_FOR_GPU = "Ask for one when you submit the job, for example `srun --gres=gpu:1`."


def check_host(report: DriverReport, recipes: Recipes) -> list[Finding]:
    """Report the first problem with the driver. Later ones are usually its effects, so they are left out."""
    finding = (
        _container_lost_gpus(report)
        or _invalid_device(report, recipes)
        or _cuda_fault(report, recipes)
        or _nvml_fault(report, recipes)
        or _hidden(report, recipes)
        or _libcuda_missing(report)
    )
    return [finding] if finding else []


def _invalid_device(report: DriverReport, recipes: Recipes) -> Finding | None:
    """CUDA gives this error when CUDA_VISIBLE_DEVICES names a GPU twice, which is not the driver's fault."""
    if report.cuda_error != _INVALID_DEVICE:
        return None
    return _hidden(report, recipes)


def _libcuda_missing(report: DriverReport) -> Finding | None:
    if not report.gpus or report.libcuda:
        return None
    return Finding(
        "driver-missing",
        "The driver lists the GPUs, but its libcuda cannot be loaded",
        (),
        "Install the driver's compute libraries. In a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility.",
        severity="warning",
        scope="host",
    )


def _container_lost_gpus(report: DriverReport) -> Finding | None:
    if not (report.in_container and report.nvml_error == _NVML_UNKNOWN and report.cuda_error and not report.gpus):
        return None
    return Finding(
        "driver-missing",
        "This container has lost access to its GPUs",
        (f"NVML failed with error {_NVML_UNKNOWN}, as it does after `systemctl daemon-reload` on the host.",),
        "Create the container again. To prevent this, give it the GPUs through CDI or with --device.",
        scope="host",
        confidence="likely",
    )


def _cuda_fault(report: DriverReport, recipes: Recipes) -> Finding | None:
    if report.breakdown:
        remedy = "Look for Xid errors in `dmesg`, then reload the driver or reboot."
        summary = "The NVIDIA driver does not respond"
        return Finding("driver-mismatch", summary, (report.breakdown,), remedy, scope="host", confidence="likely")
    if not report.cuda_error or report.cuda_error == _NO_DEVICE:
        return None
    finding = match_error_code("CUDA", report.cuda_error, recipes) or Finding(
        "driver-mismatch",
        "The NVIDIA driver cannot start CUDA",
        (f"CUDA failed to start, with error {report.cuda_error}.",),
        "Run `nvidia-smi`, and show the administrator this error.",
        scope="host",
        confidence="possible",
    )
    finding = _blame_library_path(finding, report)
    loaded = f"The library loaded is {report.libcuda}"
    if report.module:
        loaded += f"; the kernel module is {report.module}"
    return replace(finding, evidence=(*finding.evidence, f"{loaded}."))


def _blame_library_path(finding: Finding, report: DriverReport) -> Finding:
    """If LD_LIBRARY_PATH supplied a stub or cuda-compat libcuda, the remedy is to remove that entry."""
    folder = PurePath(report.libcuda or "").parent
    entries = dict(report.shell.variables).get("LD_LIBRARY_PATH", "").split(":")
    is_compat = finding.code == "driver-mismatch" and "compat" in folder.parts
    if folder in map(PurePath, entries) and (finding.code == "stub-driver" or is_compat):
        return cured_by(finding, [Drop("LD_LIBRARY_PATH", str(folder))], report.shell)
    return finding


def _nvml_fault(report: DriverReport, recipes: Recipes) -> Finding | None:
    if report.gpus or report.nvml_error is None or report.cuda_error == 0:
        return None
    if report.nvml_error == _NVML_ABSENT and not (report.bus_gpus or report.wsl):
        return None
    finding = match_error_code("NVML", report.nvml_error, recipes)
    if finding and finding.code == "driver-missing":
        return _driver_missing(report, finding)
    return finding or Finding(
        "driver-mismatch",
        "The NVIDIA driver cannot list its GPUs",
        (f"NVML failed with error {report.nvml_error}.",),
        "Run `nvidia-smi`. If a GPU is lost, or the driver was just changed, reboot.",
        scope="host",
        confidence="possible" if report.nvml_error == _NVML_LACKS_CALL else "likely",
    )


def _driver_missing(report: DriverReport, finding: Finding) -> Finding:
    if report.wsl and not (report.bus_gpus and report.in_container):
        remedy = "For an NVIDIA GPU, install its driver on Windows, and none inside WSL."
        return replace(finding, severity="error" if report.bus_gpus else "note", evidence=(), remedy=remedy)
    if not report.bus_gpus:
        evidence = ("The driver's libraries are installed, but this machine has no NVIDIA GPU.",)
        return replace(finding, severity="note", evidence=evidence, remedy="")
    evidence = (f"This machine has: {join_words(gpu.name for gpu in report.bus_gpus)}.",)
    if report.in_container:
        summary = "This container was started without its GPUs"
        remedy = "Start it with `docker run --gpus all` or `apptainer exec --nv`. In an image build this is harmless."
        return replace(finding, summary=summary, evidence=evidence, remedy=remedy)
    return replace(finding, evidence=evidence, remedy="Install the NVIDIA driver, then reboot.", confidence="certain")


def _hidden(report: DriverReport, recipes: Recipes) -> Finding | None:
    if finding := _mig_without_instance(report) or _hidden_by_variable(report) or _job_without_gpu(report):
        return finding
    if report.cuda_error == _NO_DEVICE and (report.gpus or report.bus_gpus):
        return match_error_code("CUDA", _NO_DEVICE, recipes)
    return None


def _mig_without_instance(report: DriverReport) -> Finding | None:
    if not report.gpus or report.mig_instances != (0,) * len(report.gpus):
        return None
    return Finding(
        "mig-no-instance",
        "The GPU is in MIG mode and has no instance, so CUDA sees no device",
        (f"MIG is enabled on the {join_words(gpu.name for gpu in report.gpus)}.",),
        "Ask the administrator to create one (`nvidia-smi mig -cgi 0 -C`) or turn MIG off (`nvidia-smi -mig 0`).",
        scope="host",
    )


def _hidden_by_variable(report: DriverReport) -> Finding | None:
    value = report.visible_devices
    count = len(report.gpus)
    if not count or value is None or shows_a_gpu(value, count + sum(report.mig_instances), report.uuids):
        return None
    evidence = f"CUDA_VISIBLE_DEVICES is {value!r}, and this machine has {counted(count, 'GPU')}, numbered from 0."
    finding = hides_every_gpu("CUDA_VISIBLE_DEVICES", evidence, windows=report.shell.is_windows)
    return replace(finding, remedy=_ASK_FOR_GPU) if report.job and not value[:1].isdigit() else finding


def hides_every_gpu(variable: str, *evidence: str, windows: bool = False) -> Finding:
    """Make the finding for a variable that leaves no GPU visible."""
    remedy = set_variable(variable, "", windows=windows)
    return Finding("gpu-hidden", f"{variable} hides every GPU", evidence, remedy, scope="shell")


def _job_without_gpu(report: DriverReport) -> Finding | None:
    if not report.job or report.gpus or not report.bus_gpus:
        return None
    evidence = (f"Job {report.job} is on a node with: {join_words(gpu.name for gpu in report.bus_gpus)}.",)
    return Finding("gpu-hidden", "This job was given no GPU", evidence, _ASK_FOR_GPU, scope="shell")


def intel_python(whose: str) -> Finding:
    """Make the warning for a Python that runs under Rosetta on Apple silicon."""
    return Finding(
        "intel-python",
        f"{whose} is built for Intel, and this Mac has Apple silicon",
        ("It runs under Rosetta, which is slow, and PyTorch's builds for Intel Macs end at 2.2.",),
        "Install an arm64 Python, and make the environment again from a terminal that does not use Rosetta.",
        severity="warning",
        scope="host",
    )


def visible_gpus(report: DriverReport) -> tuple[Gpu, ...]:
    """Return the GPUs that a job would see. If it would see none, that is a finding, and all of them are returned."""
    # CUDA numbers the fastest GPU first and NVML goes by the bus, so libcuda's own list comes before the variable.
    listed = tuple(gpu for gpu in report.gpus if gpu.device_id in report.cuda_uuids)
    return listed or _named_by_variable(report) or report.gpus


def _named_by_variable(report: DriverReport) -> tuple[Gpu, ...]:
    # With MIG, the numbers are those of instances.
    if report.visible_devices is None or report.mig_instances:
        return ()
    shown = _shown_devices(report.visible_devices, len(report.gpus), report.uuids)
    return tuple(gpu for index, gpu in enumerate(report.gpus) if str(index) in shown or gpu.device_id in shown)


def shows_a_gpu(variable: str, count: int, uuids: tuple[str, ...]) -> bool:
    """Return whether this value of CUDA_VISIBLE_DEVICES leaves any GPU visible."""
    return bool(_shown_devices(variable, count, uuids))


def _shown_devices(variable: str, count: int, uuids: tuple[str, ...]) -> list[str]:
    """CUDA reads the list up to its first invalid entry. If an entry is repeated, it shows no GPU at all."""
    visible: list[str] = []
    for entry in variable.split(","):
        device = _device_named(entry.strip().removeprefix("+"), count, uuids)
        if device is None:
            break
        if device in visible:
            return []
        visible.append(device)
    return visible


def _device_named(entry: str, count: int, uuids: tuple[str, ...]) -> str | None:
    # The limit keeps a very long number from reaching int(), which refuses it.
    if number := re.match(r"0*([0-9]{1,9})", entry):
        return number[1] if int(number[1]) < count else None
    if entry.startswith("MIG-") or (entry.startswith("GPU-") and not uuids):
        return entry
    matches = [uuid for uuid in uuids if uuid.startswith(entry)]
    if entry.startswith("GPU-") and len(matches) == 1:
        return matches[0]
    return None


def cured_by(finding: Finding, drops: Iterable[Drop], shell: Shell) -> Finding:
    """Give a finding the commands that make these drops. An entry that a module added goes by unloading the module."""
    drops = tuple(dict.fromkeys(drops))
    module_of = {PurePath(folder): module for folder, module in shell.modules}
    modules = []
    variables = []
    for drop in drops:
        if drop.entry and PurePath(drop.entry) in module_of:
            modules.append(module_of[PurePath(drop.entry)])
        else:
            variables.append(drop.variable)
    commands = [_edit_command(variable, drops, shell) for variable in dict.fromkeys(variables)]
    if modules:
        commands.insert(0, shlex.join(["module", "unload", *dict.fromkeys(modules)]))
    return replace(finding, remedy="; ".join(commands), drops=drops)


def _edit_command(variable: str, drops: Sequence[Drop], shell: Shell) -> str:
    unwanted = {PurePath(drop.entry) for drop in drops if drop.variable == variable and drop.entry}
    entries = list(filter(None, dict(shell.variables).get(variable, "").split(shell.separator)))
    kept = [entry for entry in entries if PurePath(entry) not in unwanted]
    if 0 < len(kept) < len(entries):
        return set_variable(variable, shell.separator.join(kept), windows=shell.is_windows)
    return set_variable(variable, "", windows=shell.is_windows)


_PLAIN_ON_WINDOWS = re.compile(r"[\w.:\\/=+~\[\]-]+")


def command_line(words: Iterable[str], *, windows: bool) -> str:
    """Join words into a command. On Windows, double quotes mean the same to cmd and to PowerShell."""
    if windows:
        return " ".join(map(_quoted_for_windows, words))
    return shlex.join(words)


def _quoted_for_windows(word: str) -> str:
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    # A backslash at the end would escape the closing quote. Markers may use either kind of quote.
    return '"' + re.sub(r"\\+$", r"\g<0>\g<0>", word).replace('"', "'") + '"'


def set_variable(name: str, value: str, *, windows: bool) -> str:
    """Return the command that sets a variable, or unsets it if the value is empty. Windows' shells need one each."""
    if windows:
        literal = value.replace("'", "''")
        return f"In PowerShell, run `$env:{name} = '{literal}'`. In cmd, run `set \"{name}={value}\"`."
    if value:
        return f"export {name}={shlex.quote(value)}"
    return f"unset {name}"
