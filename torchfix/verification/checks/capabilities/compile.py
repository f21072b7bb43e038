"""The capability `compile`: torch.compile builds and runs a kernel."""

from typing import Any

from torchfix.model.evidence import StepFailure
from torchfix.model.finding import Finding
from torchfix.subprocess_scripts.probe import Trial, UnsupportedDeviceError, UnsupportedError, expect, feature
from torchfix.verification.case import Case
from torchfix.verification.checks.capabilities.causes import no_compiler, space_in_path
from torchfix.verification.registry import capability


def _cause(failure: StepFailure, case: Case) -> Finding | None:
    return space_in_path(failure, case) or no_compiler(failure, case)


@capability("compile", by_default=lambda case: False, cause=_cause)
def compile_kernel(torch: Any, device: str, trial: Trial) -> None:
    """Compile a small function: with a C++ compiler for the CPU, and with Triton for a GPU."""
    import os

    compile_function = feature(torch, "compile")
    _require_code_generator(torch, device)
    _use_own_headers()
    # One kernel needs no pool of compiling processes, each of which would import torch.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    try:
        compiled = compile_function(_scaled_relu, fullgraph=True)
    except RuntimeError as error:
        # As in 'Dynamo is not supported on Python 3.12+' and 'Windows not yet supported for torch.compile'.
        if "supported" in str(error):
            raise UnsupportedError(str(error)) from error
        raise
    if compiled is _scaled_relu:
        raise UnsupportedError("torch.compile is turned off, or does not support this Python")
    torch._dynamo.config.suppress_errors = False
    expect(compiled(torch.tensor([-1.0, 2.0, 3.0], device=device)), [1.0, 5.0, 7.0])
    if not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
        raise UnsupportedError("torch.compile is turned off")


def _scaled_relu(tensor: Any) -> Any:
    return tensor.relu() * 2 + 1


def _use_own_headers() -> None:
    """Conda writes the live path into Python's build settings, so a stage would compile against another tree."""
    import os
    import sys
    import sysconfig

    if not os.path.isdir(os.path.join(sys.prefix, "conda-meta")):
        return
    settings = sysconfig.get_config_vars()
    live = settings["prefix"]
    settings.update({name: text.replace(live, sys.prefix) for name, text in settings.items() if isinstance(text, str)})


def _require_code_generator(torch: Any, device: str) -> None:
    import importlib.util
    import sys

    if device == "mps" and not hasattr(torch.mps, "compile_shader"):
        raise UnsupportedDeviceError("torch.compile supports MPS from torch 2.7")
    if not device.startswith("cuda"):
        return
    if torch.cuda.get_device_capability(device)[0] < 7:
        raise UnsupportedDeviceError("Triton needs a GPU of compute capability 7.0 or later")
    if sys.platform == "win32" and importlib.util.find_spec("triton") is None:
        raise UnsupportedDeviceError("PyTorch for Windows does not include Triton")
