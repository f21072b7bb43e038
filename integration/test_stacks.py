"""Popular stacks, planned on the real default index. Six are installed, and readelf checks what each binary needs."""

import re
import shutil
import subprocess

import pytest
from packaging.version import Version

H100 = ("--gpu", "H100", "--driver", "580")
RTX_4090 = ("--gpu", "RTX 4090", "--driver", "550")
RTX_5090 = ("--gpu", "RTX 5090", "--driver", "575")
T4 = ("--gpu", "T4", "--driver", "470")
SOURCES = ("--torch-index", "none", "--route", "pip", "--python", "3.11")

# The libraries of the CUDA toolkit, cuDNN and NCCL. Those of the driver are not the environment's to bring.
CUDA_LIBRARY = re.compile(
    r"lib(cudart|cublas(Lt)?|cudnn\w*|cufft|cufile|cupti|curand|cusolver|cusparse(Lt)?|cutensor\w*|nccl|npp\w+"
    r"|nvJitLink|nvjpeg|nvrtc|nvshmem_host|nvToolsExt)\.so[.\d]*"
)
# CuPy imports this only for those who have installed cuTENSOR themselves.
OPTIONAL_MODULES = ("cupy_backends/cuda/libs/_cutensor.",)


def held_back(run):
    return {item["package"]: item["summary"] for item in run.data["findings"] if item["code"] == "package-held-back"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "request_", "at_least", "cuda", "held"),
    [
        (H100, "vllm", {"vllm": "0.35"}, 13, ()),
        (RTX_4090, "vllm", {"vllm": "0.19.1"}, 12, ("vllm",)),
        (H100, "deepspeed", {"deepspeed": "0.20.3"}, 13, ()),
        (RTX_4090, "torchaudio torchcodec", {"torchcodec": "0.10"}, 12, ("torchcodec",)),
        (RTX_4090, "onnxruntime-gpu", {"onnxruntime-gpu": "1.26"}, 12, ("onnxruntime-gpu",)),
        (H100, "faster-whisper", {"faster-whisper": "1.2"}, 12, ()),
        (T4, "transformers accelerate", {"transformers": "4.40"}, 11, ("transformers", "accelerate")),
        (RTX_5090, "pyannote.audio==3.3.1", {"torchaudio": "2.8"}, 12, ()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_plan_has_the_newest_releases_that_work(torchfix, machine, request_, at_least, cuda, held):
    run = torchfix("plan", *request_.split(), *machine, *SOURCES, "--attempts", 1)
    assert run.data["plan"]["variant"].startswith(f"cu{cuda}")
    for name, version in at_least.items():
        assert Version(run.packages[name]) >= Version(version)
    for name in held:
        assert "by the driver" in held_back(run)[name]
    assert len([name for name in run.packages if name.startswith("nvidia-cudnn-cu")]) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("machine", "name"), [(RTX_4090, "cupy-cuda13x"), (T4, "whisperx")])
def test_a_refusal_names_the_driver(torchfix, machine, name):
    error = torchfix("plan", name, *machine, *SOURCES, status=1).data["error"]
    assert name in error["message"] and "driver" in error["message"]


def cuda_needs(prefix):
    """Map each CUDA library that a binary in the environment is linked to, to the binaries that need it."""
    needs = {}
    for path in prefix.rglob("*"):
        if path.is_symlink() or not path.is_file():
            continue
        with path.open("rb") as file:
            if file.read(4) != b"\x7fELF":
                continue
        dynamic = subprocess.run(["readelf", "-d", path], capture_output=True, text=True, check=False).stdout
        for library in re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic):
            if CUDA_LIBRARY.fullmatch(library):
                needs.setdefault(library, []).append(str(path).partition("site-packages/")[2])
    return needs


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("machine", "request_", "opened"),
    [
        (RTX_4090, "torchaudio torchcodec", ()),
        (RTX_4090, "onnxruntime-gpu", ()),
        (RTX_4090, "xformers torchao", ()),
        (H100, "faster-whisper", ("libcublas.so.12",)),
        (H100, "cupy-cuda12x", ("libnvrtc.so.12",)),
        (H100, "vllm", ()),
    ],
    ids=["torchcodec", "onnxruntime", "xformers", "whisper", "cupy", "vllm"],
)
def test_every_cuda_library_that_an_installed_binary_needs_is_there(torchfix, env, machine, request_, opened):
    if not shutil.which("readelf"):
        pytest.skip("needs readelf")
    try:
        run = torchfix("install", "-p", env, *request_.split(), *machine, *SOURCES, "--yes")
        assert (run.data["verified"], len(run.data["attempts"])) == ("import", 1)
        present = {path.name for path in env.rglob("lib*.so*")}
        needs = cuda_needs(env)
        print(f"{run.chosen}: {len(set().union(*needs.values()))} binaries need {len(needs)} CUDA libraries")
        assert any(library.startswith("libcudart") for library in needs)
        lacking = {user for library, users in needs.items() if library not in present for user in users}
        assert [user for user in lacking if not user.startswith(OPTIONAL_MODULES)] == []
        assert present.issuperset(opened)
    finally:
        shutil.rmtree(env, ignore_errors=True)
