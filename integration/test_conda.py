"""The conda route, with the real libmambapy: against conda-forge, and against local channels."""

import json
import os
import shutil
import subprocess
from unittest.mock import ANY

import pytest

from integration.support.channels import Channel, early_2023
from integration.support.tools import python, sh, site_of
from tests.support.tiny import tiny_torch
from tests.support.tls import private_index
from tests.support.trees import fingerprint, mentions
from torchfix.system.cache import Cache
from torchfix.transaction.workspace import SEAL

SMALL = ("pytorch=2.0.0=cpu_generic*", "--route", "conda", "--cpu", "--python", "3.11", "-y")
V100 = ("--gpu", "V100", "--driver", "530.30.02")
CASE_D = ("anaconda", "pytorch", "torchvision", "torchaudio", "pytorch-cuda=11.7")


def builds(run):
    return {package["name"]: package.get("build") for package in run.data["plan"]["packages"]}


@pytest.fixture
def old_channels(torchfix, tmp_path):
    torchfix("plan", *SMALL)  # The engine itself comes from conda-forge.
    channels = early_2023(tmp_path / "channels")
    torchfix.variables |= {"TORCHFIX_CHANNEL": ",".join(channels), "TORCHFIX_ROUTE": "conda"}
    return channels


@pytest.mark.essential
def test_with_no_conda_tool_an_environment_that_micromamba_knows(torchfix, micromamba, tmp_path):
    root = {"MAMBA_ROOT_PREFIX": tmp_path / "root", "HOME": torchfix.variables["HOME"]}
    bare = {**root, "PATH": "/usr/bin:/bin"}
    run = torchfix("install", *SMALL, "-n", "ml", "numpy", "iniconfig", "pip-api==0.0.34", "--lock", "locks", **bare)
    env = tmp_path / "root/envs/ml"
    assert (run.data["prefix"], run.data["verified"]) == (str(env), "import")
    assert builds(run)["numpy"] and builds(run)["pip-api"] is None
    assert str(env) in json.loads(micromamba("env", "list", "--json", **root))["envs"]
    assert (
        micromamba(
            "run", "-n", "ml", "python", "-B", "-c", "import torch, pip_api; print(torch.__version__[:5])", **root
        )
        == "2.0.0"
    )
    assert mentions(env, ".torchfix/") == []
    assert "numpy<2" in micromamba("install", "--dry-run", "-p", env, "-c", "conda-forge", "six", **root)
    request = (env / "conda-meta/history").read_text().splitlines()[-1]
    assert '"pytorch"' in request and "libgcc" not in request
    assert torchfix("install", *SMALL, "-n", "ml", **bare).data["changed"] is False
    assert torchfix("doctor", "ml", **bare).codes == []

    assert builds(torchfix("install", "--from-lock", "locks", "-p", "again", "-y")) == builds(run)
    micromamba("create", "-y", "-p", tmp_path / "by-mamba", "-f", torchfix.folder / "locks/conda-lock.yml", **root)
    assert python(tmp_path / "by-mamba", "import torch, pip_api; print(torch.ones(1).item())") == "1.0"


@pytest.mark.slow
def test_condas_python_with_torch_from_wheels(wheels, env):
    run = wheels("install", "torch==2.0.0+cpu", "torchvision==0.15.1", "--route", "conda", "--python", "3.11")
    assert (builds(run)["torch"], "pytorch" in builds(run), bool(builds(run)["python"])) == (None, False, True)
    assert "--nproc" in sh(env / "bin/torchrun", "--help")


@pytest.mark.slow
def test_conda_packages_are_added_under_a_running_program(torchfix, tmp_path, env):
    """A pure Python package is proven on top of the environment, and a compiled one in a clone."""
    name, content = tiny_torch()
    (tmp_path / name).write_bytes(content)
    torchfix.variables |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path, "TORCHFIX_YES": "1"}
    torchfix("install", "torch==2.6.0+cpu", "--route", "conda", "--python", "3.11")
    with subprocess.Popen([env / "bin/python", "-Bc", "input()"], stdin=subprocess.PIPE) as kernel:
        assert "Cloning" not in torchfix.text("add", "conda-forge::tabulate").stderr
        before = fingerprint(env)
        assert "Cloning" in torchfix.text("add", "conda-forge::ujson").stderr
        kernel.communicate(b"\n")
    assert "--format" in sh(env / "bin/tabulate", "--help") and list(site_of(env).glob("tabulate/__pycache__/*"))
    assert sh(env / "bin/python", "-Bc", "import ujson; print(ujson.dumps([1]))") == "[1]"
    assert "::ujson-" in (env / "conda-meta/history").read_text() and mentions(env, ".torchfix/") == []
    assert torchfix("undo").codes == []
    assert fingerprint(env) == before


@pytest.mark.slow
def test_replacing_a_python_3_14_environment_leaves_it_untouched(torchfix, env):
    """Its conda-site.pth has the live path written into it."""
    request = ("torch==2.10.0", "pip-api", "--route", "conda", "--cpu", "--python", "3.14", "-y")
    torchfix("install", *request)
    (site_of(env) / "trap.pth").write_text(
        f"import os; os.path.isdir({str(env)!r} + '/../.torchfix/env/stage/bin') and open({str(env / 'ran')!r}, 'w')\n"
    )
    before = fingerprint(env)
    check = f"python -c \"import sys; assert not [p for p in sys.path if p.startswith('{env}/')]\""
    torchfix("install", *request, "--replace", "--check", check)
    assert fingerprint(torchfix.folder / ".torchfix/env/previous") == before | {SEAL: ANY}
    assert mentions(env, ".torchfix/") == []


def test_a_plain_solve_picks_the_cpu_build_and_torchfix_does_not(torchfix, micromamba, old_channels, tmp_path):
    channels = [word for channel in old_channels for word in ("-c", channel)]
    plain = micromamba("create", "--dry-run", "--json", "-p", tmp_path / "p", "--override-channels", *channels, *CASE_D)
    assert {p["name"]: p["build"] for p in json.loads(plain)["actions"]["LINK"]}["pytorch"].startswith("cpu_")

    run = torchfix("plan", *CASE_D, *V100)
    chosen = builds(run)
    assert [chosen[name] for name in ("pytorch", "torchvision", "torchaudio", "pytorch-mutex")] == [
        "py3.10_cuda11.7_cudnn8.5.0_0",
        "py310_cu117",
        "py310_cu117",
        "cuda",
    ]
    assert "pandas" in chosen and not {"anaconda", "cudatoolkit", "cpuonly"} & chosen.keys()
    assert (run.packages["mkl"], run.packages["numpy"]) == ("2023.1", "1.23.5")


def test_an_older_era_takes_cudatoolkit(torchfix, old_channels):
    run = torchfix("plan", "pytorch=1.12", *V100)
    assert (run.packages["cudatoolkit"], "pytorch-cuda" in run.packages) == ("11.3.1", False)


def test_case_a_gets_one_sentence(torchfix, old_channels):
    request = (
        "pytorch==1.8.1",
        "torchvision==0.9.0",
        "torchaudio==0.8.0",
        "cudatoolkit=11.1",
        "--gpu",
        "Standard_ND96asr_v4",
    )
    for channel in (",".join(old_channels), "conda-forge"):
        run = torchfix("plan", *request, status=1, TORCHFIX_CHANNEL=channel)
        assert (run.codes, run.data["error"]["message"]) == (
            ["companion-mismatch"],
            "torch 1.8.1 goes with torchvision 0.9.1 and torchaudio 0.8.1",
        )
    assert torchfix("plan", *request, "--relax").packages["torchaudio"] == "0.8.1"


def test_another_conflict_is_a_sentence_with_the_nearest_versions(torchfix, old_channels, tmp_path):
    lab = Channel(tmp_path / "lab")
    for version in ("1.0.0", "2.0.0"):
        lab.add("engine", version), lab.add("viewer", version, depends=[f"engine {version}"])
    channels = ",".join([*old_channels, str(lab.folder)])
    error = torchfix("plan", "viewer==2.0.0", "engine==1.0.0", *V100, status=1, TORCHFIX_CHANNEL=channels).data["error"]
    assert "viewer 2.0.0 needs engine 2.0.0" in error["message"] and "engine 1.0.0 is asked for" in error["message"]
    assert "--relax" in error["hint"]


@pytest.mark.parametrize(("machine", "cuda"), [(V100, "cu118"), (("--gpu", "K80", "--driver", "470"), "cu11")])
def test_a_real_cuda_solve_with_no_gpu_here(torchfix, machine, cuda):
    run = torchfix("plan", "--route", "conda", *machine)
    assert run.data["plan"]["variant"].startswith(cuda)
    assert "cuda" in builds(run)["pytorch"] and "cuda" in builds(run)["torchvision"]


@pytest.mark.cuda
def test_a_real_cuda_install_that_conda_cannot_spoil_later(torchfix, micromamba, env):
    run = torchfix("install", "--route", "conda", *V100, "-y")
    assert (run.data["verified"], run.codes) == ("import", [])
    assert python(env, "import torch, torchvision; print(torch.version.cuda, torchvision.version.cuda)").startswith(
        "11.8 110"
    )
    with pytest.raises(AssertionError, match=r"(?s)[Pp]in.*pytorch.*cuda118"):
        micromamba("install", "--dry-run", "-p", env, "-c", "conda-forge", "pytorch=*=cpu*", CONDA_OVERRIDE_CUDA="12.1")


@pytest.mark.slow
def test_post_link_scripts(torchfix, tmp_path, env):
    lab = Channel(tmp_path / "lab")
    lab.add("good", "1", files={"bin/.good-post-link.sh": 'echo "$PREFIX/data" > "$PREFIX/share/good.conf"\n'})
    lab.add("bad", "1", files={"bin/.bad-post-link.sh": "echo no licence >&2\nexit 7\n"})
    channels = ("-c", "conda-forge", "-c", lab.folder)
    torchfix("install", *SMALL, "good", *channels)
    assert (env / "share/good.conf").read_text() == f"{env}/data\n"
    before = fingerprint(env)
    assert (
        "bad exited with status 7"
        in torchfix("install", *SMALL, "bad", *channels, "--attempts", "1", status=1).errors[0]["summary"]
    )
    assert fingerprint(env) == before


def test_a_private_channel_by_condarc_and_the_users_cache(torchfix, index, tmp_path, env):
    lab = Channel(tmp_path / "lab")
    archives = {name: lab.add(name, "1") for name in ("private", "cached", "forged")}
    index.serve_folder(lab.folder, "/t/s3cr3t/lab")
    index.login = "me:s3cr3t"
    (tmp_path / "pkgs").mkdir()
    shutil.copy(archives["cached"], tmp_path / "pkgs")
    shutil.copy(archives["cached"], tmp_path / "pkgs" / archives["forged"].name)
    condarc = tmp_path.with_suffix(".condarc")
    address = index.url.replace("//", "//me:s3cr3t@")
    condarc.write_text(f"custom_channels:\n  lab: {address}/t/s3cr3t\npkgs_dirs: [{tmp_path}/pkgs]\n")
    run = torchfix("install", *SMALL, *archives, "-c", "conda-forge", "-c", "lab", "--lock", ".", "-v", CONDARC=condarc)
    assert [bool(index.bytes_of(f"/{name}-1")) for name in archives] == [True, False, True]
    assert (env / "share/forged.txt").exists()
    assert "s3cr3t" not in run.stdout + run.stderr
    conda_cache = Cache(torchfix.variables["TORCHFIX_CACHE_DIR"]).part_to_read("conda")
    assert (conda_cache / "pkgs/cache").is_dir()
    assert mentions(tmp_path, "s3cr3t") + mentions(conda_cache / "pkgs/cache", "s3cr3t") == []


def test_a_subdir_that_cannot_be_read_is_noticed(torchfix, index, tmp_path):
    index.serve_folder(Channel(tmp_path / "lab").folder, "/lab")
    index.fault = lambda path, handler, body: "linux-64" in path and not handler.answer(500)
    error = torchfix("plan", *SMALL, "-c", "conda-forge", "-c", f"{index.url}/lab", status=4).data["error"]
    assert "lab/linux-64" in error["message"]


@pytest.mark.slow
def test_two_runs_make_the_engine_once(torchfix, tmp_path):
    runs = [torchfix.start("plan", *SMALL, TORCHFIX_CACHE_DIR=tmp_path / "cache") for _ in range(3)]
    while not (Cache(tmp_path / "cache").part_to_read("conda") / ".runtime-v1.part").exists():
        assert runs[0].poll() is None
    os.killpg(runs[0].pid, 9)
    assert [(run.communicate() and run.returncode) for run in runs] == [-9, 0, 0]


def test_a_channel_behind_a_private_authority(torchfix, old_channels, tmp_path):
    with private_index(tmp_path / "certificates") as server:
        server.serve_folder(tmp_path / "channels", "/channels")
        named = ",".join(f"{server.url}/channels/{os.path.basename(channel)}" for channel in old_channels)
        torchfix("plan", *V100, TORCHFIX_CHANNEL=named, status=4)
        (tmp_path / "home/.condarc").write_text(f"ssl_verify: {tmp_path / 'certificates'}\n")
        assert torchfix("plan", *V100, "--attempts", 1, TORCHFIX_CHANNEL=named).data["plan"]["variant"].startswith("cu")
