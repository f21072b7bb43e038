"""Find NVIDIA GPUs: through NVML, or else nvidia-smi, or else the kernel's own lists."""

import json
import os
import re
from dataclasses import replace
from typing import Any

from torchfix.machine.names import arch_of, arch_of_device
from torchfix.machine.variables import first_set
from torchfix.machine.view import SMI_QUERIES, View
from torchfix.model.driver_report import DriverReport
from torchfix.model.evidence import Shell
from torchfix.model.machine import Gpu
from torchfix.model.recipes import Recipes
from torchfix.system.shell import read_shell

_NVIDIA = "0x10de"
_CONTAINER_MARKERS = (".dockerenv", "run/.containerenv", ".singularity.d")
_SMI_ROW = re.compile(r"^(.+?), *(\d+\.[\d.]+)(?:, *(?:(\d+)\.(\d)|.*))?\s*$", re.MULTILINE)
# These exit statuses of nvidia-smi are NVML's error codes: no driver, no permission, and a version mismatch.
_SMI_NVML_ERRORS = (9, 17, 18)


def driver_report(view: View, recipes: Recipes) -> DriverReport:
    """Collect what a view shows about the NVIDIA driver and its GPUs."""
    report = _from_libraries(view, recipes)
    if not report.gpus and not report.breakdown:
        report = _from_nvidia_smi(report, view, recipes)
    report = replace(
        report,
        bus_gpus=_on_the_bus(view, recipes),
        module=_kernel_module(view),
        visible_devices=view.environ.get("CUDA_VISIBLE_DEVICES"),
        job=first_set("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", environ=view.environ),
        in_container=any(name in view.files for name in _CONTAINER_MARKERS),
        wsl="dev/dxg" in view.files,
        shell=_shell(report, view),
    )
    board = view.text("proc/device-tree/model")
    if recipes.is_listed("jetson_boards", board):
        return _on_jetson(report, board, recipes)
    return report


def _kernel_module(view: View) -> str | None:
    version = re.search(r"\s(\d{3,}\.\d+(?:\.\d+)?)\s", view.text("proc/driver/nvidia/version") + " ")
    return version[1] if version else None


def _shell(report: DriverReport, view: View) -> Shell:
    """The whole shell is read only if CUDA failed on this machine, to find what set the library path."""
    if report.cuda_error and view.is_here:
        return read_shell()
    variables = (("LD_LIBRARY_PATH", view.environ.get("LD_LIBRARY_PATH", "")),)
    return Shell(variables, is_windows=view.is_here and os.name == "nt")


def _on_jetson(report: DriverReport, board: str, recipes: Recipes) -> DriverReport:
    """A Jetson's GPU is not on the PCI bus, its NVML may be absent, and its driver has its own version numbers."""
    family = re.sub(r".*(Orin|Xavier).*", r"Jetson \1", board)
    arch = arch_of(board, recipes) or arch_of(family, recipes) or next((gpu.arch for gpu in report.gpus), None)
    return replace(report, gpus=(Gpu(board, arch),), driver=None, module=None, nvml_error=None)


def _from_libraries(view: View, recipes: Recipes) -> DriverReport:
    fields, gpus = _read_answers(view.libraries.stdout)
    if unanswered := fields.pop("asking", "the driver"):
        fields["breakdown"] = f"A process that asked {unanswered} about the GPUs {view.libraries.ending}."
    return DriverReport(
        cuda_uuids=tuple(fields.pop("cuda_uuids", ())),
        gpus=tuple(_gpu_from_nvml(gpu, recipes) for gpu in gpus),
        uuids=tuple(gpu["uuid"] for gpu in gpus if "uuid" in gpu),
        mig_instances=tuple(gpu["mig_instances"] for gpu in gpus if "mig_instances" in gpu),
        **fields,
    )


def _read_answers(output: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the last value of each field that subprocess_scripts/nvidia.py printed, and every GPU."""
    fields: dict[str, Any] = {}
    gpus = []
    for line in output.splitlines():
        if line.startswith('{"') and line.endswith("}"):
            fields |= json.loads(line)
        if "gpu" in fields:
            gpus.append(fields.pop("gpu"))
    return fields, gpus


def _gpu_from_nvml(answer: dict[str, Any], recipes: Recipes) -> Gpu:
    name = answer["name"]
    arch = answer.get("arch") or arch_of(name, recipes)
    return Gpu(name, arch, memory_mb=answer.get("memory_mb"), device_id=answer.get("uuid"))


def _from_nvidia_smi(report: DriverReport, view: View, recipes: Recipes) -> DriverReport:
    for finished in map(view.smi, SMI_QUERIES):
        if rows := _SMI_ROW.findall(finished.stdout):
            gpus = (_gpu_from_smi(name, major + minor, recipes) for name, _, major, minor in rows)
            return replace(report, gpus=tuple(gpus), driver=rows[0][1])
        if finished.timed_out:
            return replace(report, breakdown=f"nvidia-smi {finished.ending}.")
        if finished.status in _SMI_NVML_ERRORS:
            return replace(report, nvml_error=finished.status)
    return report


def _gpu_from_smi(name: str, capability: str, recipes: Recipes) -> Gpu:
    if capability:
        return Gpu(name, f"sm_{capability}")
    return Gpu(name, arch_of(name, recipes))


def _on_the_bus(view: View, recipes: Recipes) -> tuple[Gpu, ...]:
    gpus = []
    for slot, device_id in view.display_devices(_NVIDIA):
        name = f"NVIDIA GPU 10de:{device_id}"
        model = re.search(r"Model:\s*(.+)", view.text(f"proc/driver/nvidia/gpus/{slot}/information"))
        if model and model[1] != "Unknown":
            name = model[1]
        gpus.append(Gpu(name, arch_of(name, recipes) or arch_of_device(device_id, "cuda", recipes)))
    return tuple(gpus)
