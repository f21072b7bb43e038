"""`install` on the pip route, with a real torch, uv and pip."""

import os
import re
import subprocess
import sys

import pytest

from integration.support.tools import add_belongings, has_belongings, python, sh, site_of, uv
from tests.support.trees import fingerprint, mentions
from tests.support.wheels import torch_wheel, wheel

ABORTS = "import os; os.abort()"
CUDA = {"variant": "cu118", "archs": "70 80"}


@pytest.mark.parametrize("installer", [pytest.param("uv", marks=pytest.mark.essential), "pip"])
def test_an_environment_that_works_at_its_final_path(wheels, installer):
    env = wheels.folder / "it's my énv"
    arguments = ("install", "-p", env, "--installer", installer)
    run = wheels(*arguments)
    assert (run.chosen, run.data["verified"], run.data["changed"], run.packages["numpy"][0]) == (
        "2.0.0+cpu",
        "import",
        True,
        "1",
    )
    assert sh("bash", "-c", '. "$0/bin/activate"; command -v python pip', env).split("\n") == [
        f"{env}/bin/python",
        f"{env}/bin/pip",
    ]
    assert "--nproc" in sh(env / "bin/torchrun", "--help")
    assert "torch==2.0.0+cpu" in sh(env / "bin/pip", "freeze")
    assert mentions(env, ".torchfix/") == []
    before = fingerprint(wheels.folder)
    assert wheels(*arguments).data["changed"] is False
    assert fingerprint(wheels.folder) == before


@pytest.mark.essential
def test_a_torch_that_aborts_is_rolled_back_and_the_next_installed(wheels, index, env):
    index.add(torch_wheel("2.0.1", "cpu", code=ABORTS), "cpu")
    run = wheels("install", "torch")
    assert [(each["plan"]["torch"], each["ok"]) for each in run.data["attempts"]] == [("2.0.1", False), ("2.0.0", True)]
    assert "SIGABRT" in run.data["attempts"][0]["findings"][0]["summary"]
    assert python(env, "import torch; print(torch.__version__)") == "2.0.0+cpu"


def test_when_every_attempt_fails_nothing_has_changed(wheels, index):
    wheels("install", "torch")
    for version in ("2.0.1", "2.0.2"):
        index.add(torch_wheel(version, "cpu", code=ABORTS), "cpu")
    before = fingerprint(wheels.folder)
    for flags, code, count in ((["--replace"], "no-plan", 2), (["--attempts", "1"], "out-of-attempts", 1)):
        run = wheels("install", "torch>2.0.0", "--variant", "cpu", *flags, status=1)
        assert (run.data["error"]["code"], len(run.data["attempts"]), run.data["changed"]) == (code, count, False)
        assert fingerprint(wheels.folder) == before


def test_a_failure_at_the_real_path_swaps_back(wheels, index, real, env):
    wheels("install", "torch")
    index.add(real.torch("2.0.1", code="assert '.torchfix' in __file__"), "cpu")
    before = fingerprint(wheels.folder)
    assert wheels("install", "torch==2.0.1+cpu", status=1).codes == ["unknown-failure"]
    assert fingerprint(wheels.folder) == before


def test_a_failure_teaches_a_pin(wheels, index, real):
    """The recipes say that torch 2.3 takes NumPy 2. These binaries do not."""
    index.add(real.torch("2.3.0"), "cpu")
    run = wheels("install", "torch", "numpy")
    assert [f["code"] for f in run.data["attempts"][0]["findings"]] == ["numpy-abi"]
    assert (run.chosen, run.packages["numpy"][0]) == ("2.3.0+cpu", "1")


def test_adding_to_an_environment_keeps_the_rest(wheels, env):
    wheels("install", "torch")
    add_belongings(env)
    before = fingerprint(env)
    assert wheels("install", "torchvision", "--dry-run").data["changed"] is False
    assert fingerprint(env) == before
    run = wheels("install", "torchvision", "--lock", "locks")
    assert "torch" not in [change["name"] for change in run.data["plan"]["changes"]]
    assert has_belongings(env) and python(env, "import torchvision; print(torchvision.__version__)") == "0.15.1+cpu"
    wheels("undo", "env")
    assert fingerprint(env) == before
    wheels("install", "--from-lock", "locks", "-p", "copy")
    assert sh(wheels.folder / "copy/bin/mine") == "1.15.0"


@pytest.mark.slow
def test_replacing_never_loses_a_users_file(wheels, env):
    wheels("install", "torch")
    (env / "thesis.txt").write_text("years")
    wheels("install", "torch", "--replace")
    assert not (env / "thesis.txt").exists()
    assert "kept" in wheels("install", "torch", "--replace", "--no-undo").stderr
    assert [
        path.name
        for path in (wheels.folder / ".torchfix/env").rglob("*")
        if path.is_file() and path.name not in ("lock", "origin")
    ] == ["thesis.txt"]


def test_a_lock_installs_with_uv_with_pip_and_with_torchfix(wheels, real, index, env):
    locked = wheels("plan", "torch", "--lock", "locks").packages
    for name in ("by-uv", "by-pip"):
        uv("venv", "-p", real.python, wheels.folder / name)
    uv("pip", "install", "-p", "by-uv/bin/python", "-r", "locks/pylock.toml", cwd=wheels.folder)
    sh(
        sys.executable,
        "-m",
        "pip",
        "--python",
        "by-pip/bin/python",
        "install",
        "--no-compile",
        "-r",
        "locks/pylock.toml",
        cwd=wheels.folder,
    )
    index.add(torch_wheel("2.0.1", "cpu", code=ABORTS), "cpu")
    assert wheels("install", "--from-lock", "locks").packages == locked
    assert wheels("install", "--from-lock", "locks").data["changed"] is False
    for prefix in (env, wheels.folder / "by-uv", wheels.folder / "by-pip"):
        assert python(prefix, "import torch; print(torch.__version__)") == "2.0.0+cpu"
    assert wheels("install", "--from-lock", "locks", "-p", "gpu", "--gpu", "A100", status=1).codes == ["cpu-build"]


@pytest.mark.parametrize("installer", ["uv", "pip"])
@pytest.mark.parametrize("tampered", ["lock", "download"])
def test_a_tampered_lock_or_download_is_refused(wheels, index, tmp_path, installer, tampered):
    index.add(torch_wheel("2.0.1", "cpu", code="x = 1"), "cpu")
    wheels("plan", "torch", "--lock", tmp_path)
    lock = tmp_path / "pylock.toml"
    if tampered == "lock":
        # Once with the true hash, so that the file is in the cache.
        wheels("install", "--from-lock", lock, "--installer", installer, status=1)
        lock.write_text(re.sub(r'sha256 = "(.)', lambda found: f'sha256 = "{int(found[1] == "0")}', lock.read_text()))
    else:
        index.add(torch_wheel("2.0.1", "cpu", code="x = 2"), "cpu")
    assert (
        wheels("install", "--from-lock", lock, "--installer", installer, status=1).data["error"]["code"]
        == "hash-mismatch"
    )
    assert list(wheels.folder.iterdir()) == []


def test_the_check_runs_in_the_stage_and_can_refuse_it(wheels, env):
    run = wheels("install", "torch", "--check", "echo not good; exit 9", "--attempts", "1", status=1)
    assert run.errors[0]["evidence"] == ["not good"] and not env.exists()
    wheels("install", "torch")
    wheels("install", "six", "--check", "python -c 'import six' && pip show six")


def test_a_described_gpu_reaches_import_and_is_remembered(wheels, index, real):
    index.add(real.torch(**CUDA), "cu118")
    run = wheels.text("install", "torch==2.0.0", "--gpu", "A100", "--driver", "535")
    assert "verified: import" in run.stdout and "--require-level device" in run.stdout
    assert wheels("doctor", "env", "--quick").data["machines"][0]["gpus"][0]["arch"] == "sm_80"
    assert wheels("doctor", "env", "--require-level", "device", status=3).data["verified"] == "import"


def test_a_cause_outside_ends_the_loop_and_is_still_committed(wheels, index, real, driver, env):
    index.add(real.torch(**CUDA), "cu118")
    run = wheels("install", "torch==2.0.0", status=3, **driver(cuda_init=802))
    assert (run.codes, len(run.data["attempts"]), run.data["verified"], env.exists()) == (
        ["fabric-manager"],
        1,
        "import",
        True,
    )


@pytest.mark.slow
def test_a_poisoned_cache_is_noticed_and_passed(wheels, tmp_path, env):
    cache = {"TORCHFIX_CACHE_DIR": tmp_path / "cache"}
    wheels("install", "torch", **cache)
    (cached,) = tmp_path.glob("cache/*/uv/archive-*/*/torch/serialization.py")
    with cached.open("a") as file:
        file.write("edited = True\n")
    wheels("install", "torch", "-p", "second", **cache)
    for prefix in (env, wheels.folder / "second"):
        assert not (site_of(prefix) / "torch/serialization.py").read_text().endswith("edited = True\n")


@pytest.mark.slow
def test_no_cache_and_no_undo_leave_only_the_environment(wheels, tmp_path):
    wheels("install", "torch", "--no-cache", "--no-undo", TORCHFIX_CACHE_DIR=tmp_path / "cache")
    assert (os.listdir(wheels.folder), (tmp_path / "cache").exists()) == (["env"], False)


@pytest.mark.slow
def test_no_environment_depends_on_the_cache(wheels, tmp_path):
    wheels.variables["TORCHFIX_CACHE_DIR"] = tmp_path / "cache"
    wheels("install", "torch")
    (tmp_path / "cache/not-ours").touch()
    assert wheels("cache", "info").data["cache"]["bytes"] > 10**8
    wheels("cache", "clean")
    assert os.listdir(tmp_path / "cache") == ["not-ours"]
    assert wheels("doctor", "env").data["verified"] == "import"


@pytest.mark.slow
def test_a_python_that_the_machine_lacks_is_fetched(torchfix, index, shared):
    index.add(
        torch_wheel("2.0.1", "cpu", code="import sys; raise SystemExit(f'{sys.version} {sys.base_prefix}')"), "cpu"
    )
    run = torchfix(
        "install", "torch", "-y", "--python", "3.9.13", "--torch-index", index.whl, "--attempts", "1", status=1
    )
    assert re.search(rf"3\.9\.13 .*{shared}/data/pythons", " ".join(run.errors[0]["evidence"]))


@pytest.mark.parametrize("installer", ["uv", "pip"])
@pytest.mark.slow
def test_python_3_7(torchfix, index, installer):
    index.add(
        torch_wheel(
            "1.13.1",
            "cpu",
            code="import sys, old; raise SystemExit(sys.version)",
            requires=["old; python_version < '3.8'"],
        ),
        "cpu",
    )
    (torchfix.folder / "links").mkdir()
    name, content = wheel("old", "1")
    (torchfix.folder / "links" / name).write_bytes(content)
    arguments = (
        "torch",
        "-y",
        "--python",
        "3.7",
        "--torch-index",
        index.whl,
        "--attempts",
        "1",
        "--installer",
        installer,
    )
    assert "SystemExit: 3.7." in " ".join(
        torchfix("install", *arguments, status=1, PIP_FIND_LINKS="links").errors[0]["evidence"]
    )


def test_pip_takes_over_when_uv_breaks(wheels):
    run = wheels("install", "torch", UV_LINK_MODE="nonsense")
    assert "Trying pip" in run.stderr and run.data["verified"] == "import"


def test_an_environment_in_use_is_only_added_to(wheels, env):
    wheels("install", "torch")
    with subprocess.Popen([env / "bin/python", "-c", "input()"], stdin=subprocess.PIPE) as job:
        assert wheels("install", "six").data["changed"]
        assert str(job.pid) in wheels("remove", "six", status=4).data["error"]["message"]
        assert wheels("remove", "six", "--even-if-in-use").data["changed"]
        job.communicate(b"\n")


@pytest.mark.slow
def test_a_write_into_the_live_tree_meanwhile_stops_the_swap(wheels, env):
    wheels("install", "torch")
    assert (
        wheels("install", "six", "--check", "touch env/late.txt", status=4).data["error"]["code"] == "changed-meanwhile"
    )
    assert (env / "late.txt").exists()


@pytest.mark.slow
def test_conda_is_the_later_alternate_for_a_new_environment(wheels, index):
    index.pages.clear()
    index.add(torch_wheel("2.0.0", "cpu", code=ABORTS), "cpu")
    run = wheels("install", "pytorch=2.0.0=cpu_generic*", "--python", "3.11")
    assert [(each["plan"]["route"], each["ok"]) for each in run.data["attempts"]] == [("pip", False), ("conda", True)]


@pytest.mark.cuda
def test_the_real_cuda_build_for_a_v100(torchfix, env):
    run = torchfix("install", "--gpu", "V100", "--driver", "530.30", "--python", "3.11", "--yes")
    assert (run.chosen, run.packages["torchvision"], run.data["verified"]) == ("2.10.0+cu128", "0.25.0", "import")
    assert run.codes == [] and "Not torch 2.11.0 to" in " ".join(run.data["plan"]["reasons"])
    assert "--nproc" in sh(env / "bin/torchrun", "--help")


@pytest.mark.parametrize(
    ("machine", "wheel_tag"),
    [(("--platform", "windows-x86_64", "--cpu"), "win_amd64"), (("--platform", "macos-arm64"), "arm64")],
)
def test_a_real_lock_for_another_platform(torchfix, machine, wheel_tag):
    run = torchfix("plan", *machine, "--python", "3.12", "--lock", ".")
    lock = (torchfix.folder / "pylock.toml").read_text()
    assert re.search(rf"torch-[\d.]+-.*{wheel_tag}\.whl", lock) and "manylinux" not in lock
    assert not [name for name in run.packages if name.startswith("nvidia")]
