"""Windows' Python, uv and torch under Wine, in paths with spaces. Wine is laxer than Windows about open files."""

import io
import os
import re
import shutil
import zipfile
from functools import partial
from pathlib import Path

import pytest

from integration.support.mirror import conda_forge_mirror
from integration.support.tools import remove, shorten
from integration.support.wine import Wine, windows_path
from tests.support.tiny import tiny_torch
from tests.support.wheels import wheel

pytestmark = [pytest.mark.wine, pytest.mark.xdist_group("wine")]
TORCH = ("torch==2.5.1", "numpy<2", "--cpu")


@pytest.fixture(scope="module")
def wine(pytestconfig, shared, micromamba):
    if os.geteuid() != 0 or not shutil.which("debootstrap"):
        pytest.fail("--wine needs root and debootstrap")
    wine = Wine(Path(pytestconfig.getoption("--wine-folder") or shared / "wine").absolute())
    wine.folder.mkdir(parents=True, exist_ok=True)
    wine.set_up(micromamba)
    yield wine
    wine.stop()


@pytest.fixture
def work(wine):
    folder = wine.folder / "files/My Projects"
    remove(folder)
    folder.mkdir()
    yield folder
    remove(folder)


@pytest.fixture
def torchfix(wine, work):
    return partial(wine.torchfix, cwd=work)


def assert_scripts_work(wine, env):
    assert windows_path(env) in wine.run(env / "Scripts/pip.exe", "--version", cwd=env.parent).stdout
    assert "--nproc-per-node" in wine.run(env / "Scripts/torchrun.exe", "--help", cwd=env.parent).stdout


def printed(label, run):
    return re.search(rf"{label}:\s+(.+)", run.stdout)[1].strip()


def test_install_add_doctor_repair_undo_and_run(wine, work, torchfix):
    env = work / "my env"
    check = 'python -c "import torch; assert torch.ones(2).sum() == 2" && pip --version'
    installed = torchfix("install", *TORCH, "-p", "my env", "--check", check)
    assert_scripts_work(wine, env)
    assert not re.search(r"\b0 kB", installed.stderr)
    activated = wine.cmd(f'call {printed("Activate", installed)}\r\npython -c "import sys; print(sys.prefix)"', work)
    assert activated.stdout.strip() == windows_path(env)

    (env / "notes.txt").write_text("mine")
    assert torchfix("install", "tqdm", "-p", "my env", "--json").data["verified"] == "import"
    assert wine.run(env / "Scripts/tqdm.exe", "--version", cwd=work).stdout.startswith("4.")
    assert torchfix("doctor", "my env", "--json").data["findings"] == []

    library = env / "Lib/site-packages/torch/lib/torch_cpu.dll"
    shorten(library, 100_000)
    fix = printed("Fix", torchfix("doctor", "my env", status=1))
    wine.cmd(f"{windows_path(wine.python)} -m {fix}", work)
    assert library.stat().st_size > 100_000 and (env / "notes.txt").read_text() == "mine"
    assert_scripts_work(wine, env)

    torchfix("undo", "my env")
    assert library.stat().st_size == 100_000
    assert windows_path(env) in wine.run(env / "Scripts/pip.exe", "--version", cwd=work).stdout
    torchfix("undo", "my env")
    assert_scripts_work(wine, env)

    job = "import sys, torch; print(torch.ones(3).sum().item()); sys.exit(7)"
    assert torchfix("run", "-p", "my env", "--", "python", "-c", job, status=7).stdout.strip() == "3.0"
    assert not (work / ".torchfix/my env/kept").exists()


def test_a_timeout_keeps_the_output(wine, work):
    slow = "print('started', flush=True); import time; time.sleep(600)"
    code = (
        f"import sys; from torchfix.system.process import run; print(run([sys.executable, '-c', {slow!r}], timeout=10))"
    )
    answer = wine.run(wine.python, "-c", code, cwd=work).stdout
    assert "stdout='started" in answer and "timed_out=True" in answer


def test_a_rename_outlasts_a_scanner_and_long_paths_are_on(wine, work):
    """Wine has no limit on paths, so only the flag can be seen."""
    (work / "check.py").write_text("""
import contextlib, ctypes, os, threading, torchfix
from torchfix.system.files import rename
scanned = open("new.dll", "w")
with contextlib.suppress(PermissionError):
    os.rename("new.dll", "at once")
threading.Timer(1, scanned.close).start()
rename("new.dll", "later")
torchfix.cache_info()
peb = ctypes.WinDLL("ntdll").RtlGetCurrentPeb
peb.restype = ctypes.c_void_p
print(ctypes.string_at(peb(), 4)[3] & 0x80)
""")
    assert wine.run(wine.python, "check.py", cwd=work).stdout.strip() == "128"
    assert (work / "later").exists()


def test_the_torch_of_an_installed_python(wine, work, torchfix):
    home = shutil.copytree(wine.python.parent, work / "Python 3.11", symlinks=True)
    _, content = tiny_torch(tag="py3-none-any", scripts="torchrun = sys:exit")
    zipfile.ZipFile(io.BytesIO(content)).extractall(home / "Lib/site-packages")
    for name, content in (wheel("arrays", version, scripts="arrays = sys:exit") for version in ("1.0", "2.0")):
        (work / name).write_bytes(content)
    local = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ".", "WINEPATH": windows_path(home)}

    torchfix("install", "arrays", "--keep-torch", **local)
    wine.cmd(r"env\Scripts\torchrun", work)
    assert not (work / "env/Lib/site-packages/torch").exists()

    torchfix("add", "arrays", "--system", **local)
    torchfix("add", "arrays<2", "--system", **local)
    wine.run(home / "Scripts/arrays.exe", cwd=work)
    torchfix("undo", "--system", **local)
    assert [path.name for path in home.glob("Lib/site-packages/arrays-*")] == ["arrays-2.0.dist-info"]


def test_pips_launchers_a_missing_dll_and_a_move(wine, work, torchfix):
    torchfix("install", *TORCH, "--installer", "pip")
    assert_scripts_work(wine, work / "env")

    env = (work / "env").rename(work / "moved env")
    assert "env-moved" in torchfix("doctor", "moved env", "--quick", "--json", status=1).codes
    torchfix("repair", "moved env")
    assert_scripts_work(wine, env)

    # torch 2.4.0 shipped like this: it needed a DLL that no package had.
    site = env / "Lib/site-packages"
    (site / "torch/lib/libiomp5md.dll").unlink()
    record = site / "torch-2.5.1.dist-info/RECORD"
    record.write_text(re.sub(r".*libiomp5md\.dll.*\n", "", record.read_text()))
    assert "libiomp5md.dll" in torchfix("doctor", "moved env", "--quick", "--json", status=1).errors[0]["summary"]


def test_the_embedded_python_of_a_portable_application(wine, work, torchfix):
    env = work / "ComfyUI portable/python_embeded"
    wine.embed_python(env)
    installed = torchfix("install", *TORCH, "pip", "-p", env, "--json")
    assert (installed.data["environment"]["kind"], installed.data["verified"]) == ("embedded", "import")
    assert_scripts_work(wine, env)

    (env / "Lib/site-packages/torch/lib/c10.dll").unlink()
    assert torchfix("repair", "ComfyUI portable", "--json").data["changed"]
    assert (
        wine.run(env / "python.exe", "-s", "-c", "import torch; print(torch.ones(1).item())", cwd=work).stdout.strip()
        == "1.0"
    )
    assert "embedded Python" in torchfix("install", *TORCH, "-p", env, "--replace", status=2).stderr


def test_the_conda_route(wine, work, torchfix):
    env = work / "conda env"
    with conda_forge_mirror() as alias:
        request = (*TORCH, "--route", "conda", "--python", "3.11", "-p", env, "--json")
        installed = torchfix("install", *request, status=None, CONDA_CHANNEL_ALIAS=alias)
    if "No channel has the conda engine" in installed.stdout:
        pytest.skip("this mirror of conda-forge has no libmambapy 2.6 for Windows")
    assert installed.status == 0, installed.summary
    assert (installed.data["environment"]["kind"], installed.data["verified"]) == ("conda", "import")
    job = "import torch; print(torch.ones(3).sum().item())"
    assert torchfix("run", "-p", env, "--", "python", "-c", job).stdout.strip() == "3.0"


@pytest.mark.parametrize(
    ("devices", "archs", "variant"),
    [
        (["VEN_1002&DEV_164E", "VEN_1002&DEV_744C"], ["gfx1100"], "rocm10.1.0"),
        (["VEN_8086&DEV_A780", "VEN_8086&DEV_E20B"], ["xpu"], "xpu"),
        (["VEN_10DE&DEV_2684"], ["sm_89"], "cu126"),
    ],
)
def test_gpus_are_found_among_windows_devices(wine, work, torchfix, devices, archs, variant):
    keys = [rf"HKLM\System\CurrentControlSet\Enum\PCI\{device}&SUBSYS_00000000&REV_00" for device in devices]
    display = "{4D36E968-E325-11CE-BFC1-08002BE10318}"
    try:
        for key in keys:
            wine.run("reg", "add", rf"{key}\00000000", "/v", "ClassGUID", "/d", display, "/f", cwd=work)
        # With an index that is named and not asked, the builds are those of the recipes.
        planned = torchfix(
            "plan", "torch", "--offline", "--json", "--torch-index", "http://127.0.0.1:1", status=None
        ).data
    finally:
        for key in keys:
            wine.run("reg", "delete", key, "/f", cwd=work)
    assert [gpu["arch"] for gpu in planned["machines"][0]["gpus"]] == archs
    assert planned["plan"]["variant"] == variant
