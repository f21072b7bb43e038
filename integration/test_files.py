"""Dependency files in, and exports out, with the real tools."""

import json
import sys
from pathlib import Path

import pytest

from integration.support.tools import python, sh, uv
from tests.support.trees import mentions

CASES = Path(__file__).parent.parent / "tests/inputs/cases"
CODE = "#include <torch/library.h>\n#include <Python.h>\nstatic at::Tensor twice(at::Tensor x) { return x.mul(2); }\n"
CODE += 'TORCH_LIBRARY(tiny, m) { m.def("twice", twice); }\n'
CODE += 'static PyModuleDef module = {PyModuleDef_HEAD_INIT, "tiny_ops"};\nPyMODINIT_FUNC PyInit_tiny_ops() { return PyModule_Create(&module); }\n'
SETUP = """import os
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension
open("archs.txt", "w").write(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
setup(name="tiny-ops", version="1.0", ext_modules=[CppExtension("tiny_ops", ["ops.cpp"])], cmdclass={"build_ext": BuildExtension})
"""


def as_powershell_saves(path, text):
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    return path.read_bytes()


@pytest.mark.slow
def test_a_requirements_file_in_utf_16(wheels, env):
    (wheels.folder / "pkg").mkdir()
    (wheels.folder / "pkg/setup.py").write_text(
        "from setuptools import setup\nsetup(name='pkg', version='1', py_modules=['pkg'])\n"
    )
    (wheels.folder / "pkg/pkg.py").touch()
    saved = as_powershell_saves(
        wheels.folder / "requirements.txt", "torch==2.0.0+cpu\ntorchvision\nsix == 1.15.0\n-e ./pkg\n"
    )
    assert wheels("install", "-f", "requirements.txt").codes == ["variant-without-index"]
    assert (
        python(env, "import six, pkg, torchvision; print(six.__version__, pkg.__file__)")
        == f"1.15.0 {wheels.folder}/pkg/pkg.py"
    )
    assert wheels("install", "-f", "requirements.txt").data["changed"] is False
    assert (wheels.folder / "requirements.txt").read_bytes() == saved


@pytest.mark.slow
def test_an_environment_yml_in_utf_16_from_another_os(torchfix, micromamba, tmp_path):
    text = "name: lab\nchannels: [pytorch, defaults]\ndependencies:\n  - python=3.11\n  - pytorch=2.0.0=cpu_generic*\n  - toolz=1.0.0=win_0\n"
    text += "  - vc=14.2=h21ff451_1\n  - pip:\n    - six==1.15.0\n    - filelock==3.12.1\nvariables:\n  LAB: open\n"
    as_powershell_saves(torchfix.folder / "environment.yml", text)
    root = {"MAMBA_ROOT_PREFIX": tmp_path / "root"}
    assert (
        "toolz=1.0.0=win_0 to"
        in torchfix("install", "-f", "environment.yml", "-y", status=1, **root).data["error"]["hint"]
    )
    run = torchfix("install", "-f", "environment.yml", "-y", "--relax", **root)
    assert (run.data["prefix"], run.data["verified"], run.packages["toolz"]) == (
        str(tmp_path / "root/envs/lab"),
        "import",
        "1.0.0",
    )
    program = "import os, six, filelock; print(os.environ['LAB'], six.__version__, filelock.__version__)"
    assert micromamba("run", "-n", "lab", "python", "-c", program, **root) == "open 1.15.0 3.12.1"
    assert torchfix("doctor", "lab", **root).codes == []


def test_a_patch_of_python_that_the_channel_never_built(torchfix):
    (torchfix.folder / "e.yml").write_text("dependencies: [python=3.11.99, pytorch=2.0.0]\n")
    arguments = ("plan", "-f", "e.yml", "--cpu", "--attempts", 1)
    assert "Python 3.11.99 to 3.11" in torchfix(*arguments, status=1).data["error"]["hint"]
    assert torchfix(*arguments, "--relax").packages["python"].startswith("3.11.")


def test_a_relaxation_comes_from_whichever_source_has_one(torchfix):
    lines = "python=3.9, pytorch=1.9, torchaudio, torchvision, cudatoolkit=11.1"
    (torchfix.folder / "e.yml").write_text(f"dependencies: [{lines}]\n")
    run = torchfix("plan", "-f", "e.yml", "--gpu", "H100", "--driver", "580", "--relax", "--attempts", 1)
    assert run.chosen == "2.1.0+cu121"


def test_an_early_torchvision_keeps_to_its_own_torch(torchfix):
    run = torchfix("plan", "torchvision==0.10.1", "--route", "conda", "--cpu", "--attempts", 1)
    assert run.data["plan"]["torch"].startswith("1.9.")


def test_case_b_locks_with_what_can_be_reached(torchfix):
    run = torchfix("plan", "-f", CASES / "b.yml", "--gpu", "Standard_NC6")
    assert (run.chosen, run.data["plan"]["complete"], run.codes[0]) == ("2.0.1+cu117", True, "channel-order")
    assert (
        run.packages.items() >= {"python": "3.10.9", "numpy": "1.23.5", "tqdm": "4.65.0", "torchaudio": "2.0.2"}.items()
    )


def test_only_torch_and_its_needs_pass_the_date_for_a_newer_gpu(torchfix):
    arguments = ("plan", "torch", "tqdm", "--gpu", "RTX 4090", "--exclude-newer", "2021-07-31", "--python", "3.9")
    assert "--relax" in torchfix(*arguments, status=1).data["error"]["hint"]
    run = torchfix(*arguments, "--relax")
    assert (run.chosen, run.packages["tqdm"]) == ("2.1.0+cu121", "4.62.0") and run.packages["typing-extensions"][
        0
    ] != "3"


@pytest.mark.slow
def test_an_old_project_gets_a_python_that_has_its_wheels(torchfix):
    (torchfix.folder / "requirements.txt").write_text("torch==1.9.0\npillow==8.2.0\n")
    run = torchfix("install", "-f", "requirements.txt", "--gpu", "RTX 4090", "--relax", "--dry-run", "--yes")
    assert (run.chosen, run.packages["pillow"]) == ("2.1.0+cu121", "8.2.0")
    assert run.data["plan"]["python"] in ("3.8", "3.9")


def test_an_old_project_gets_the_packages_of_its_day(torchfix):
    run = torchfix(
        "plan", "torchvision", "transformers", "--exclude-newer", "2021-06-01", "--gpu", "V100", "--python", "3.8"
    )
    assert (run.chosen, run.packages["transformers"], run.packages["numpy"]) == ("1.8.1+cu102", "4.6.1", "1.20.3")


@pytest.mark.parametrize("installer", ["uv", "pip"])
@pytest.mark.slow
def test_an_extension_is_built_against_the_staged_torch(wheels, env, index, real, installer):
    index.add(real.torch(variant="cu118", archs="70 80", headers=True), "cu118")
    source = wheels.folder / "ext"
    source.mkdir()
    (source / "ops.cpp").write_text(
        CODE.replace("<torch/library.h>", "<torch/library.h>\n#include <ATen/core/Tensor.h>")
    )
    (source / "setup.py").write_text(SETUP)
    run = wheels("install", "torch==2.0.0", "./ext", "--gpu", "A100", "--gpu", "V100", "--installer", installer)
    assert (run.codes, len(run.data["attempts"]), (source / "archs.txt").read_text()) == ([], 1, "7.0;8.0")
    assert python(env, "import torch, tiny_ops; print(torch.ops.tiny.twice(torch.ones(1)).item())") == "2.0"
    assert mentions(env / "bin", ".torchfix/") == []


@pytest.mark.slow
def test_exports_of_wheels_install_with_pip_and_uv(wheels, real):
    wheels("install", "torchvision", "six==1.15.0", "--lock", "locks")
    folder = wheels.folder
    assert wheels.text("export", "locks").stdout == wheels.text("export", "env").stdout
    (folder / "requirements.txt").write_text(wheels.text("export", "env", "--format", "requirements").stdout)
    uv("venv", "-p", real.python, folder / "by-pip")
    sh(
        sys.executable,
        "-m",
        "pip",
        "--python",
        "by-pip/bin/python",
        "install",
        "--no-compile",
        "-r",
        "requirements.txt",
        cwd=folder,
    )
    (folder / "pyproject.toml").write_text(wheels.text("export", "env", "--format", "uv").stdout)
    uv("sync", "-p", real.python, cwd=folder)
    dockerfile = wheels.text("export", "env", "--format", "dockerfile").stdout
    uv("venv", "--seed", "-p", real.python, folder / "image")
    steps = "\n".join(line.removeprefix("RUN ") for line in dockerfile.splitlines()[1:])
    sh("sh", "-ec", steps, env={"PATH": f"{folder}/image/bin:/usr/bin:/bin", "PIP_NO_COMPILE": "0"})
    for prefix in ("by-pip", ".venv", "image"):
        assert (
            python(folder / prefix, "import torchvision, six; print(torchvision.__version__, six.__version__)")
            == "0.15.1+cpu 1.15.0"
        )
    assert "%post" in wheels.text("export", "env", "--format", "apptainer").stdout
    assert 'priority = "explicit"' in wheels.text("export", "env", "--format", "poetry").stdout


@pytest.mark.parametrize(("form", "name"), [("environment", "environment.yml"), ("explicit", "explicit.txt")])
@pytest.mark.slow
def test_exports_of_conda_install_with_micromamba(torchfix, micromamba, tmp_path, form, name):
    run = torchfix(
        "install", "pytorch=2.0.0=cpu_generic*", "pip-api", "--route", "conda", "--cpu", "--python", "3.11", "-y"
    )
    (tmp_path / name).write_text(torchfix.text("export", "env", "--format", form).stdout)
    micromamba("create", "-y", "-p", tmp_path / "again", "-f", tmp_path / name)
    again = {json.loads(path.read_text())["build"] for path in tmp_path.glob("again/conda-meta/*.json")}
    assert again == {package["build"] for package in run.data["plan"]["packages"] if "build" in package}
    assert python(tmp_path / "again", "import torch; print(torch.ones(1).item())") == "1.0"
