"""Each GPU is judged apart. The probe is the real one, on a stand-in torch and a stand-in driver."""

import json
import shlex
from pathlib import Path

import pytest

from tests.support.tiny import tiny_torch
from tests.support.trees import make_venv
from tests.support.wheels import wheel
from torchfix.model.machine import APPLE_GPU, Gpu, Machine
from torchfix.subprocess_scripts.probe import select_gpus

SUPPORT = Path(__file__).parents[1] / "support/tiny_torch"
GPUS = (SUPPORT / "gpus.py").read_text()
CUDA = tiny_torch("2.9.0", "cu128", "80 120", code=GPUS)
A100 = {"name": "A100", "arch": "8.0"}
TWO_A100 = Machine("linux-x86_64", (Gpu("A100", "sm_80"),) * 2, "2.36", driver="570.1")
CUBLAS = "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"
ECC = "CUDA error: uncorrectable ECC error encountered"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"
MAC = Machine("macos-arm64", (APPLE_GPU,), macos="14.5")


def summary(verdict):
    return [(finding.code, finding.severity, finding.scope) for finding in verdict.findings]


@pytest.mark.parametrize(
    ("first", "second", "expected", "level"),
    [
        ({}, {}, [], "device"),
        ({"error": CUBLAS, "free_mb": 30}, {}, [("gpu-hidden", "warning", "host")], "device"),
        ({"error": ECC}, {}, [("gpu-faulty", "error", "host")], "device"),
        ({"error": "crash"}, {}, [("gpu-faulty", "error", "host")], "device"),
        ({}, {"error": "odd"}, [("gpu-faulty", "error", "host")], "device"),
        ({"error": ECC}, {"error": "CUDA out of memory"}, [("gpu-faulty", "error", "host"), ("gpu-hidden", "error", "host")], "import"),
        ({"error": CUBLAS}, {"error": CUBLAS}, [("unknown-failure", "error", "env")], "import"),
        ({"error": NO_KERNEL}, {"error": NO_KERNEL}, [("arch-unsupported", "error", "env")], "import"),
        ({"error": ECC}, {"error": NO_KERNEL}, [("gpu-faulty", "error", "host"), ("arch-unsupported", "error", "env")], "import"),
    ],
)  # fmt: skip
def test_only_evidence_against_the_build_blames_it(verified, monkeypatch, first, second, expected, level):
    monkeypatch.setenv("TINY_GPUS", json.dumps([A100 | first, A100 | second]))
    verdict = verified(CUDA, here=TWO_A100)
    assert (summary(verdict), verdict.level) == (expected, level)


def test_a_cached_kernel_does_not_hide_a_broken_nvrtc(verified, monkeypatch):
    broken_unless_cached = """
multiply = Tensor.prod
def prod(tensor):
    if os.environ.get("USE_PYTORCH_KERNEL_CACHE") == "0" and started:
        raise RuntimeError("nvrtc: error: failed to open libnvrtc-builtins.so.12.8")
    return multiply(tensor)
started = []
Tensor.prod, cuda.init = prod, lambda: started.append(True)
"""
    monkeypatch.setenv("TINY_GPUS", json.dumps([A100, A100]))
    monkeypatch.setenv("USE_PYTORCH_KERNEL_CACHE", "1")
    verdict = verified(tiny_torch("2.9.0", "cu128", "80 120", code=GPUS + broken_unless_cached), here=TWO_A100)
    assert (verdict.level, len(verdict.errors)) == ("import", 1)
    assert "libnvrtc-builtins" in str(verdict.errors[0].evidence)


def test_a_gpu_of_another_kind_excuses_nothing(verified, monkeypatch):
    monkeypatch.setenv("TINY_GPUS", json.dumps([A100, {"name": "RTX 5090", "arch": "12.0", "error": "odd"}]))
    here = Machine("linux-x86_64", (Gpu("A100", "sm_80"), Gpu("RTX 5090", "sm_120")), "2.36", driver="570.1")
    verdict = verified(CUDA, here=here)
    assert (summary(verdict), verdict.level) == ([("unknown-failure", "error", "env")], "import")


def test_a_ryzens_own_gpu_is_not_tried(verified, monkeypatch):
    integrated = {"name": "AMD Radeon Graphics", "arch": "gfx1036", "error": "HIP error: invalid device function"}
    monkeypatch.setenv("TINY_GPUS", json.dumps([{"name": "Radeon RX 7900 XTX", "arch": "gfx1100"}, integrated]))
    version = "__version__ = '2.9.0+rocm6.4'\ncuda = None\nhip = '6.4.43482'\n"
    source = (SUPPORT / "__init__.py").read_text() + GPUS
    torch = wheel("torch", "2.9.0+rocm6.4", {"torch/__init__.py": source, "torch/version.py": version})
    verdict = verified(torch, here=Machine("linux-x86_64", (Gpu("AMD gfx1100", "gfx1100", "rocm"),), "2.36"))
    assert (summary(verdict), verdict.level) == ([], "device")


def test_a_capability_that_fails_on_the_gpu_leaves_the_next_one_a_clean_process(verified, monkeypatch):
    code = """
def _rfft(signal):
    _sticky_errors.append("CUDA error: an illegal memory access was encountered")
    raise RuntimeError(_sticky_errors[0])
fft = SimpleNamespace(rfft=_rfft)
linalg = SimpleNamespace(
    solve=lambda a, b: tensor([1.0, 2.0]),
    cholesky=lambda a: tensor([5**0.5, 0.0, 4 / 5**0.5, 3 / 5**0.5]),
    svd=lambda a: (None, tensor([9.0, 1.0])),
)
"""
    monkeypatch.setenv("TINY_GPUS", json.dumps([A100, A100]))
    verdict = verified(tiny_torch("2.9.0", "cu128", "80", code=GPUS + code), here=TWO_A100)
    assert (verdict.capabilities["fft"], verdict.capabilities["linalg"], verdict.level) == (
        "failed",
        "passed",
        "device",
    )


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ([("sm_80", "b")], [1]),
        ([("sm_80", None)], [0, 1]),
        ([("sm_80", "not listed")], [0, 1]),
        ([("sm_80", "a"), ("sm_61", None)], [0, 2]),
        ([(None, None)], [0, 1, 2]),
        ([("sm_90", None)], []),
    ],
)
def test_targets_are_matched_by_id_and_else_by_architecture(targets, expected):
    def gpus(pairs):
        return [{"arch": arch, "device_id": device_id} for arch, device_id in pairs]

    listed = gpus([("sm_80", "a"), ("sm_80", "b"), ("sm_61", "c")])
    assert select_gpus(listed, gpus(targets)) == [listed[index] for index in expected]


def test_a_hidden_gpu_does_not_count(torchfix, driver):
    make_venv(torchfix.folder / "env", CUDA)
    machine = driver("Quadro P620=6.1;NVIDIA GeForce RTX 5090=12.0", "575.57", cuda_devices="1")
    rtx = json.dumps([{"name": "RTX 5090", "arch": "12.0"}])
    run = torchfix("doctor", "env", CUDA_VISIBLE_DEVICES="0", TINY_GPUS=rtx, **machine)
    assert (run.codes, run.data["verified"]) == ([], "device")


def test_a_faulty_gpu_is_named_by_its_uuid_and_costs_no_second_download(tiny, driver):
    for version in ("2.8.0", "2.9.0"):
        tiny.add_torch(version, "cu128", "80", code=GPUS)
    machine = driver("A100=8.0;A100=8.0", "575.57", cuda_devices="1,0")
    run = tiny(
        "install", "torch", "-p", "env", status=3, TINY_GPUS=json.dumps([A100 | {"error": ECC}, A100]), **machine
    )
    assert (run.codes, len(run.data["attempts"]), run.data["changed"]) == (["gpu-faulty"], 1, True)
    assert "Its id is GPU-2234abcd-0000-0000-0000-000000000000." in run.errors[0]["evidence"]


def test_a_launcher_judges_each_gpu_and_its_capabilities(torchfix, driver):
    failing = "def _rfft(signal):\n    raise RuntimeError('odd' if _GPUS else 'ATen not compiled with MKL support')"
    make_venv(
        torchfix.folder / "env",
        tiny_torch("2.9.0", "cu128", "80", code=f"{GPUS}\n{failing}\nfft = SimpleNamespace(rfft=_rfft)"),
    )
    node = driver("A100=8.0;A100=8.0", "575.57") | {
        "TINY_GPUS": json.dumps([A100 | {"error": CUBLAS, "free_mb": 9}, A100])
    }
    launcher = shlex.join(["env", *(f"{name}={value}" for name, value in node.items())])
    run = torchfix("doctor", "env", "--via", launcher, "-v")
    assert (run.codes, run.data["verified"]) == (["gpu-hidden", "capability-failed"], "device")


def mac_torch(built=True, available=True, more=""):
    mps = f"backends = SimpleNamespace(mps=SimpleNamespace(is_built=lambda: {built}, is_available=lambda: {available}))"
    return tiny_torch(code=f"{mps}\n_require_cpu = lambda device: None\n{more}")


def on_a_mac(verified, *wheels):
    verdict = verified(*wheels, here=MAC, host=MAC)
    # The interpreter here is built for x86_64 or for aarch64, and never for a Mac.
    return verdict, [finding for finding in verdict.findings if finding.code != "intel-python"]


@pytest.mark.parametrize(
    ("torch", "code", "scope"),
    [
        (mac_torch(available=False), "mps-unavailable", "host"),
        (mac_torch(built=False), "cpu-build", "env"),
        (mac_torch(more="def _require_cpu(device):\n    assert device == 'cpu', 'MPS backend out of memory'"), "mps-unavailable", "host"),
    ],
)  # fmt: skip
def test_a_mac_gets_its_own_advice(verified, torch, code, scope):
    _, (finding,) = on_a_mac(verified, torch)
    assert (finding.code, finding.scope) == (code, scope)
    assert not any(word in str(finding).lower() for word in ("nvidia", "driver", "kernel module"))


def test_an_operator_that_mps_lacks_is_a_note(verified):
    more = """
_on_mps = []
_require_cpu = lambda device: _on_mps.append(device == "mps")
_prod = Tensor.prod
def prod(self):
    if _on_mps[-1]:
        raise NotImplementedError("The operator 'torchvision::nms' is not currently implemented for the MPS device. If")
    return _prod(self)
Tensor.prod = prod
"""
    verdict, (finding,) = on_a_mac(verified, mac_torch(more=more))
    assert (verdict.level, finding.severity) == ("device", "note")
    assert "PYTORCH_ENABLE_MPS_FALLBACK" in finding.remedy
