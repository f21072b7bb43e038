"""`doctor`, `repair` and `undo` on really broken environments."""

import os
import shutil

import pytest

from integration.support import broken
from integration.support.tools import add_belongings, has_belongings, python, sh, site_of
from tests.support.trees import fingerprint, mentions
from tests.support.wheels import torch_wheel


def essential(*values):
    return pytest.param(*values, marks=pytest.mark.essential)


def cuda(*values):
    return pytest.param(*values, marks=pytest.mark.cuda)


@pytest.fixture
def shop(wheels, env, real, micromamba, index):
    return broken.Workshop(env, real, micromamba, index)


@pytest.mark.parametrize(
    ("build", "code", "changes"),
    [
        essential(broken.truncated_library, "files-damaged", {"torch"}),
        pytest.param(broken.deleted_conda_library, "files-damaged", {"sleef"}, marks=pytest.mark.slow),
        pytest.param(broken.removed_conda_dependency, "library-missing", None, marks=pytest.mark.slow),
        essential(broken.numpy_2_over_conda, "numpy-abi", {"numpy"}),
        pytest.param(
            broken.pip_over_conda, "duplicate-install", {"torch", "pytorch", "libtorch"}, marks=pytest.mark.slow
        ),
        pytest.param(broken.foreign_torchvision, "companion-mismatch", {"torchvision"}, marks=pytest.mark.slow),
        (broken.cpu_wheel_for_a_gpu, "cpu-build", {"torch"}),
        pytest.param(broken.base_python_gone, "interpreter-broken", {"python"}, marks=pytest.mark.slow),
        pytest.param(broken.extension_for_another_torch, "extension-mismatch", {"fast-ops"}, marks=pytest.mark.slow),
        cuda(broken.old_arch, "arch-unsupported", None),
        cuda(broken.old_cudart_in_the_environment, "library-mismatch", {"nvidia-cuda-runtime-cu11"}),
        cuda(broken.deleted_cudnn, "files-damaged", {"nvidia-cudnn-cu11"}),
        cuda(broken.cu12_over_cu13, "library-mismatch", {"nvidia-nccl-cu12", "nvidia-nccl-cu13"}),
        cuda(broken.anaconda_metapackage, "cpu-build", None),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_found_mended_and_undone_with_nothing_lost(wheels, shop, env, build, code, changes):
    variables = build(shop) or {}
    if build is not broken.base_python_gone:
        add_belongings(env)
    before = fingerprint(env)
    for depth in ((), ("--quick",)):
        found = wheels("doctor", "env", *depth, status=1, **variables)
        assert [finding["code"] for finding in found.errors] == [code]

    run = wheels("repair", "env", **variables)
    assert (run.data["verified"], len(run.data["attempts"])) == ("import", 1)
    assert changes is None or {change["name"] for change in run.data["plan"]["changes"]} == changes
    assert wheels("doctor", "env", **variables).errors == []
    assert build is broken.base_python_gone or has_belongings(env)
    assert mentions(env, ".torchfix/") == []
    if build is broken.anaconda_metapackage:
        assert "anaconda metapackage" in found.errors[0]["summary"]
        assert python(
            env, "import torch, torchvision, toolz; print(torch.version.cuda, torchvision.version.cuda)"
        ).startswith("11.8 110")
    wheels("undo", "env")
    assert fingerprint(env) == before


@pytest.mark.parametrize(
    ("build", "code", "variable"),
    [
        (broken.torch_on_pythonpath, "torch-shadowed", "PYTHONPATH"),
        cuda(broken.old_nvjitlink_on_the_path, "library-shadowed", "LD_LIBRARY_PATH"),
        cuda(broken.stub_libcuda, "stub-driver", "LD_LIBRARY_PATH"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_cause_in_the_shell_changes_no_package(wheels, shop, env, build, code, variable):
    variables = build(shop)
    before = fingerprint(wheels.folder)
    run = wheels("repair", "env", status=3, **variables)
    assert (run.codes, run.errors[0]["remedy"], run.data["verified"]) == ([code], f"unset {variable}", "import")
    assert fingerprint(wheels.folder) == before
    wheels("repair", "env", "--hook", status=3, **variables)
    activated = sh(
        "bash", "-euc", f'. "$0/bin/activate"; echo "${variable}"', env, env={variable: f"/a:{variables[variable]}:/b"}
    )
    assert activated == "/a:/b"


@pytest.mark.slow
def test_an_unmet_requirement_is_a_cause_only_if_it_breaks_torch(wheels, shop, env, real):
    code = "from typing_extensions import TypeIs"
    shop.venv(real.torch(code=code, requires=["typing-extensions>=4.12"])[1], "numpy<2")
    shop.add("typing-extensions==4.10.0")
    assert wheels("doctor", "env").errors == []

    shop.add("typing-extensions==4.4.0")
    (finding,) = wheels("doctor", "env", status=1).errors
    assert (finding["code"], "typing-extensions 4.4.0" in finding["summary"]) == ("library-mismatch", True)
    run = wheels("repair", "env")
    assert [change["name"] for change in run.data["plan"]["changes"]] == ["typing-extensions"]


@pytest.mark.slow
def test_healthy_environments_get_no_finding(wheels, shop, env, real):
    shop.conda_with_cpu_torch("torchvision")
    add_belongings(env)
    shop.add("--upgrade", "filelock", "pillow")
    sh(env / "bin/python", "-m", "venv", "--system-site-packages", wheels.folder / "on-top")
    for place in ("env", "env/bin/python", "on-top", real.prefix):
        run = wheels("doctor", place, "--hashes", LD_LIBRARY_PATH="/usr/local/cuda/lib64")
        assert (run.codes, run.data["verified"]) == ([], "import")
    assert wheels("repair", "env").data["changed"] is False


@pytest.mark.slow
def test_a_repair_that_always_fails_changes_nothing(wheels, shop, env, index, shared):
    shop.venv_with_cpu_torch()
    index.add(torch_wheel("2.0.0", "cu118", "80", code="import os; os.abort()"), "cu118")
    index.add(torch_wheel("2.0.1", "cu118", "80", code="raise OSError"), "cu118")
    before = fingerprint(wheels.folder)
    run = wheels("repair", "env", "--gpu", "A100", "--variant", "cu118", status=1)
    assert (len(run.data["attempts"]), run.data["changed"]) == (2, False)
    assert fingerprint(wheels.folder) == before


@pytest.mark.slow
def test_condas_own_files_survive(wheels, shop, env, micromamba):
    broken.numpy_2_over_conda(shop)
    (env / "conda-meta/pinned").write_text("sympy >=1\n")
    (env / "etc/conda/activate.d").mkdir(parents=True, exist_ok=True)
    (env / "etc/conda/activate.d/mine.sh").write_text(f"export DATA={env}/data\n")
    history = (env / "conda-meta/history").read_text()
    (env / "conda-meta/frozen").touch()
    assert wheels("repair", "env", status=2).data["error"]["code"] == "frozen"
    wheels("repair", "env", "--into", "./copy")
    (env / "conda-meta/frozen").unlink()
    wheels("repair", "env")
    assert (env / "conda-meta/history").read_text().startswith(history)
    for prefix in (env, wheels.folder / "copy"):
        assert (prefix / "conda-meta/pinned").read_text().startswith("sympy >=1\n")
        assert micromamba("run", "-p", prefix, "sh", "-c", "echo $DATA") == f"{env}/data"


@pytest.mark.slow
def test_condas_base_is_repaired_in_place(wheels, shop, env):
    broken.numpy_2_over_conda(shop)
    (env / "envs/other").mkdir(parents=True)
    (env / "envs/other/file").write_text("stays")
    before, inode = fingerprint(env), env.stat().st_ino
    assert "--in-place" in wheels("repair", "env", status=2).data["error"]["hint"]
    assert wheels("repair", "env", "--in-place").data["verified"] == "import"
    assert (env.stat().st_ino, (env / "envs/other/file").read_text()) == (inode, "stays")
    assert python(env, "import torch; print(torch.ones(1).numpy())") == "[1.]"
    wheels("undo", "env")
    assert fingerprint(env) == before


@pytest.mark.slow
def test_a_system_python_is_rebuilt_elsewhere(wheels, shop, env):
    shop.conda("python=3.11")
    shutil.rmtree(env / "conda-meta")
    shop.add("--system", "torch==2.0.0+cpu", "numpy>=2", "six==1.15.0", "--find-links", shop.real.torch()[1].parent)
    before = fingerprint(wheels.folder)
    assert "--system" in wheels("doctor", "env/bin/python", status=1).errors[0]["remedy"]
    assert wheels("repair", "env/bin/python", status=2).data["error"]["code"] == "system-python"
    assert fingerprint(wheels.folder) == before
    wheels("repair", "env/bin/python", "--into", "new")
    assert (
        python(wheels.folder / "new", "import six, numpy; print(six.__version__, numpy.__version__[0])") == "1.15.0 1"
    )


@pytest.mark.slow
def test_a_project_that_uv_would_change_back(wheels, shop):
    shop.env = wheels.folder / ".venv"
    shop.venv_with_cpu_torch()
    shop.add("numpy==2.0.2")
    (wheels.folder / "pyproject.toml").write_text('[project]\ndependencies = ["torch", "numpy>=2"]\n')
    (wheels.folder / "uv.lock").write_text(
        '[[package]]\nname = "numpy"\nversion = "2.0.2"\n[[package]]\nname = "torch"\nversion = "2.0.0+cpu"\n'
    )
    assert wheels("doctor", ".", status=1).codes == ["numpy-abi"]
    (finding,) = wheels("repair", ".", "--no-edit").data["findings"]
    assert "will put numpy 2.0.2 back" in finding["summary"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give files away")
@pytest.mark.slow
def test_a_repair_by_root_leaves_the_environment_its_users(wheels, shop, env):
    broken.truncated_library(shop)
    sh("cp", "-a", env, wheels.folder / "copy"), shutil.rmtree(env), (wheels.folder / "copy").rename(env)
    sh("chown", "-hR", "12345:12345", env)
    wheels("repair", "env")
    assert {path.stat().st_uid for path in (env, site_of(env), site_of(env) / "torch", site_of(env) / "torch/lib")} == {
        12345
    }
