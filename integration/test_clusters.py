"""A real Slurm, a real Lmod, an air gap, and the examples in docs/provisioning.md."""

import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from integration.support import broken
from integration.support.slurm import cluster
from integration.support.tools import python, sh, uv
from tests.support.driver import compile_library

LMOD = Path("/usr/share/lmod/lmod/init/bash")
DOC = (Path(__file__).parent.parent / "docs/provisioning.md").read_text()
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for a network namespace")


@pytest.fixture
def slurm(driver):
    if os.geteuid() != 0 or not shutil.which("srun"):
        pytest.skip("needs root and Debian's slurmctld, slurmd, slurm-client and munge")
    # A socket's path must be short.
    with (
        tempfile.TemporaryDirectory() as folder,
        cluster(Path(folder), driver("Tesla V100-SXM2-16GB=7.0", "530.30.02", cuda_version=12010)) as prefix,
    ):
        yield shlex.join(prefix)


@pytest.fixture
def on_path(tmp_path, wheels, index, real):
    """The variables under which `torchfix` is a command, with a build for the examples' A100."""
    index.add(real.torch(variant="cu118", archs="70 80"), "cu118")
    index.add(real.torchvision(variant="cu118"), "cu118")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/torchfix").write_text(f'#!/bin/sh\nexec {shlex.join(wheels.command())} "$@"\n')
    (tmp_path / "bin/torchfix").chmod(0o755)
    (tmp_path / "limit.txt").write_text("torch<2.0.1\n")
    return wheels.env(
        PATH=f"{tmp_path}/bin:{os.environ['PATH']}", TORCHFIX_YES=None, PIP_CONSTRAINT=tmp_path / "limit.txt"
    )


def example(title, env):
    return re.search(rf"## {title}\n.*?```\w*\n(.*?)```", DOC, re.DOTALL)[1].replace("/opt/env", str(env))


def test_a_login_node_plans_for_the_jobs_gpu(torchfix, slurm):
    run = torchfix("plan", "--python", "3.11", "--via", f"{slurm} srun -p gpu --label")
    assert (run.data["machines"][0]["gpus"][0]["arch"], run.chosen) == ("sm_70", "2.10.0+cu128")
    assert torchfix("plan", "--via", f"{slurm} srun -p cpu", status=3).codes == ["gpu-hidden"]
    assert "invalid partition" in torchfix("plan", "--via", f"{slurm} srun -p none", status=4).data["error"]["message"]


@pytest.mark.cuda
def test_a_gpu_that_cannot_run_a_kernel_is_a_cause_outside(torchfix, slurm):
    run = torchfix("install", "--python", "3.11", "-y", "--via", f"{slurm} srun -p gpu", status=3)
    assert (run.chosen, len(run.data["attempts"]), run.data["machines"][0]["verified"]) == ("2.10.0+cu128", 1, "import")
    assert [finding["scope"] for finding in run.errors] == ["host"]


@pytest.mark.skipif(not LMOD.exists(), reason="needs Debian's lmod")
def test_case_e_the_module_to_unload_is_named(wheels, env, real, micromamba, index, tmp_path):
    broken.Workshop(env, real, micromamba, index).venv_with_cpu_torch()
    shadow = compile_library(tmp_path / "old/lib/libsleef.so.3", "int nothing;")
    for name, body in (
        ("sleef/0.1", f'prepend_path("LD_PRELOAD", pathJoin("{shadow.parent}", "libsleef.so.3"))'),
        ("git/2", 'prepend_path("LD_LIBRARY_PATH", "/nowhere")'),
    ):
        (tmp_path / "modules" / name).parent.mkdir(parents=True)
        (tmp_path / "modules" / f"{name}.lua").write_text(body)
    through = ["bash", "-c", f'. {LMOD}; module use {tmp_path}/modules; module load git sleef; "$@"', "-"]
    (finding,) = wheels("doctor", "env", status=3, through=through).errors
    assert (finding["code"], finding["remedy"]) == ("library-shadowed", "module unload sleef/0.1")


@as_root
@pytest.mark.parametrize("route", ["pip", "conda"])
@pytest.mark.slow
def test_a_bundle_installs_with_no_network(wheels, tmp_path, env, route):
    wheels.variables["TORCHFIX_PYTHON"] = None
    request = (
        ("torch", "--python", "3.11")
        if route == "pip"
        else ("pytorch=2.0.0=cpu_generic*", "pip-api", "--python", "3.11")
    )
    wheels("plan", *request, "--route", route, "--cpu", "--lock", "made/lock", "--download", "made/files")
    (wheels.folder / "made").rename(wheels.folder / "carried")
    empty = {"TORCHFIX_CACHE_DIR": tmp_path / "cache", "TORCHFIX_DATA_DIR": tmp_path / "data"}
    run = wheels("install", "--from-lock", "carried/lock", "--offline", through=["unshare", "-n"], **empty)
    assert (run.data["verified"], run.data["plan"]["route"]) == ("import", route)
    shutil.rmtree(wheels.folder / "carried"), shutil.rmtree(tmp_path / "cache")
    assert python(env, "import torch; print(torch.ones(1).item())") == "1.0"


@pytest.mark.slow
def test_the_dockerfile_step(on_path, env):
    step = re.search(r"RUN (torchfix(?:.*\\\n)*.*)", example("Dockerfile", env))[1]
    sh("sh", "-ec", step, env=on_path)
    assert os.listdir(env.parent) == ["env"] and python(env, "import torch; print(torch.version.cuda)") == "11.8"


@pytest.mark.slow
def test_the_cloud_init_command(on_path, env):
    sh("sh", "-ec", YAML(typ="safe").load(example("cloud-init", env))["runcmd"][-1], env=on_path)
    assert (env / "bin/torchrun").exists()


@pytest.mark.slow
def test_the_ansible_task_reports_changed_once(on_path, env, tmp_path):
    (tmp_path / "play.yml").write_text(
        "- hosts: localhost\n  gather_facts: false\n  tasks:\n" + re.sub("(?m)^", "    ", example("Ansible", env))
    )
    play = (
        "tool",
        "run",
        "--python",
        sys.executable,
        "--from",
        "ansible-core",
        "ansible-playbook",
        tmp_path / "play.yml",
    )
    assert [re.search(r"changed=(\d)", uv(*play, env=on_path, input=""))[1] for _ in range(2)] == ["1", "0"]


def test_the_slurm_job(wheels, on_path, env, slurm):
    """The job is given no GPU, so its check must stop it before it trains."""
    sh("torchfix", "install", "--gpu", "A100", "-p", env, "-y", env=on_path)
    (wheels.folder / "job.sh").write_text(re.sub("#SBATCH.*\n", "", example("A Slurm job", env)))
    with pytest.raises(AssertionError):
        sh(*shlex.split(slurm), "sbatch", "--wait", "-o", "job.out", "job.sh", env=on_path, cwd=wheels.folder)
    output = (wheels.folder / "job.out").read_text()
    assert "The device level was required" in output and "train.py" not in output


@pytest.mark.slow
def test_the_github_actions_job(wheels, on_path, env):
    (wheels.folder / "requirements.txt").write_text("torch\npytest\n")
    (wheels.folder / "test_it.py").write_text("def test_it():\n    import torch\n    assert torch.version.cuda\n")
    steps = YAML(typ="safe").load(example("GitHub Actions", env))["jobs"]["test"]["steps"]
    commands = [step["run"] for step in steps if step.get("run", "").startswith("torchfix")]
    assert "1 passed" in sh("sh", "-ec", "\n".join(commands), env=on_path, cwd=wheels.folder)
