"""A Python that has torch already, as on Colab or in an image: lying on top of it, and changing it in place."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support.tiny import tiny_torch

NGC = "2.6.0a0+df5bbc09d1.nv24.11"


def throwaway_python(prefix):
    """This machine's Python under another prefix, with a site-packages of its own."""
    library = Path(sysconfig.get_path("stdlib"))
    own = prefix / "lib" / library.name
    (own / "site-packages").mkdir(parents=True)
    for path in library.iterdir():
        if path.name not in ("site-packages", "EXTERNALLY-MANAGED", "__pycache__"):
            (own / path.name).symlink_to(path)
    (prefix / "bin").mkdir()
    shutil.copy(os.path.realpath(sys.executable), prefix / "bin" / library.name)
    for name in ("python", "python3"):
        (prefix / "bin" / name).symlink_to(library.name)
    return prefix / "bin/python"


class Image:
    def __init__(self, tiny, prefix):
        self.tiny, self.prefix = tiny, prefix
        self.python = throwaway_python(prefix)
        assert output(self.python, "import sys; print(sys.prefix)") == str(prefix)
        tiny.variables |= {"PATH": f"{prefix / 'bin'}:{os.defpath}", "TORCHFIX_PYTHON": None}

    def pip_install(self, *specs, python=None):
        options = ["-q", "--no-cache", "--no-index", "--break-system-packages", "-f", self.tiny.wheels]
        subprocess.run([find_uv_bin(), "pip", "install", *options, "-p", python or self.python, *specs], check=True)


def output(python, code):
    return subprocess.run([python, "-B", "-c", code], capture_output=True, text=True).stdout.strip()


def versions(python, *names):
    return output(python, f"import {', '.join(names)}; print({', '.join(f'{name}.VERSION' for name in names)})")


@pytest.fixture
def image(tiny, tmp_path):
    for version in ("1.0", "2.0"):
        tiny.add_package("arrays", version, scripts="arrays = arrays:main")
    tiny.add_package("models", "1.0", requires=["torch>=2.5", "arrays"], scripts="models = sys:exit")
    tiny.add_package("models", "2.0", requires=["torch>=2.6.0", "arrays"], scripts="models = sys:exit")
    where = {"unrelated.py": "import sys\ndef main(): print(sys.prefix)"}
    tiny.add_package("unrelated", "1.0", where, requires=["arrays>=2"], scripts="where = unrelated:main")
    return Image(tiny, tmp_path / "image")


@pytest.mark.long
def test_a_new_environment_keeps_the_torch_on_path(tiny, image):
    image.pip_install("torch==2.5.1", "unrelated")
    assert tiny("doctor").data["interpreter"] == str(image.python)
    assert "--keep-torch" in tiny("install", "models", "--dry-run").stderr
    assert [change["name"] for change in tiny("plan", "models", "--keep-torch").data["plan"]["changes"]] == ["models"]

    installed = tiny("install", "models", "--keep-torch")
    assert (installed.data["verified"], tiny.installed()) == ("import", {"models": "1.0"})
    assert subprocess.check_output([tiny.prefix / "bin/where"], text=True).strip() == str(tiny.prefix)

    tiny("add", "arrays<2")
    assert versions(tiny.prefix / "bin/python", "arrays") == "1.0" and versions(image.python, "arrays") == "2.0"
    tiny("upgrade")
    assert tiny.installed() == {"models": "1.0", "arrays": "1.0"}
    assert not (tiny.folder / ".torchfix/env/kept").exists()
    tiny.add_package("unrelated", "2.0")
    tiny("upgrade", "unrelated")
    assert tiny.installed()["unrelated"] == "2.0"
    tiny("add", "torch==2.6.0")
    assert "torch" in tiny.installed()


@pytest.mark.long
def test_it_can_lie_on_another_environment(tiny, image):
    tiny("install", "torch==2.5.1", "-p", "shared")
    tiny("install", "models", "--keep-torch", "--python", "shared/bin/python")
    assert tiny.installed() == {"models": "1.0", "arrays": "2.0"}
    assert tiny("install", "--keep-torch", "-p", "other", status=2).data["error"]["code"] == "bad-python"


def test_a_package_of_the_base_python_can_be_overridden(tiny, image):
    image.pip_install("torch==2.5.1", "unrelated")
    subprocess.run([image.python, "-m", "venv", "--without-pip", "--system-site-packages", tiny.prefix], check=True)
    tiny("add", "arrays<2", "-p", "env")
    assert tiny.installed() == {"arrays": "1.0"}


@pytest.mark.long
def test_a_vendors_torch_is_replaced_only_when_the_command_line_says_so(tiny, image):
    subprocess.run([image.python, "-m", "venv", "--without-pip", tiny.prefix], check=True)
    version, _, tag = NGC.partition("+")
    wheel = tiny.add(tiny_torch(version, tag))
    image.pip_install(wheel, python=tiny.prefix)
    wheel.unlink()
    (tiny.folder / "requirements.txt").write_text("torch==2.6.0\nmodels\n")
    refusal = tiny("add", "-f", "requirements.txt", status=1)
    assert "vendor" in refusal.stdout and "--relax" in refusal.data["error"]["hint"]
    assert "vendor" in tiny("add", "models>=2", status=1).stdout
    assert tiny("add", "-f", "requirements.txt", "--relax").packages["torch"] == NGC
    assert tiny.installed()["models"] == "1.0"

    (tiny.site / "torch/__init__.py").write_text("raise ImportError")
    assert "vendor" in tiny("repair", status=1).stdout
    assert tiny("add", "torch==2.6.0").packages["torch"] == "2.6.0+cpu"


@pytest.mark.parametrize("version", ["2.5.0+cpu.vendor", NGC])
def test_a_damaged_vendors_torch_is_put_back_from_its_file(tiny, image, version):
    subprocess.run([image.python, "-m", "venv", "--without-pip", tiny.prefix], check=True)
    image.pip_install(tiny.add(tiny_torch(*version.split("+"))), "models<2", python=tiny.prefix)
    (tiny.site / "torch/__init__.py").unlink()
    (change,) = tiny("repair", "--dry-run", status=1).data["plan"]["changes"]
    assert (change["name"], change["after"]) == ("torch", version)


def test_setup_keeps_the_torch_whatever_the_project_pins(tiny, image):
    image.pip_install("torch==2.5.1")
    (tiny.folder / "train.py").write_text("import torch, models")
    (tiny.folder / "requirements.txt").write_text("torch==2.6.0\nmodels\n")
    (tiny.folder / ".python-version").write_text("3.8")
    assert tiny("setup", "--keep-torch").data["verified"] == "import"
    assert tiny.installed() == {"models": "1.0", "arrays": "2.0"}


@pytest.mark.long
def test_a_system_python_is_changed_in_place_and_back(tiny, image):
    image.pip_install("torch==2.5.1", "arrays")
    before = listing(image.prefix)
    for command in (("add", "models"), ("remove", "arrays"), ("undo",)):
        assert "--system" in tiny(*command, status=2).data["error"]["hint"]

    assert tiny("add", "models<2", "--system").data["verified"] == "import"
    subprocess.run([image.prefix / "bin/models"], check=True)
    tiny("undo", "--system")
    assert listing(image.prefix) == before
    tiny("undo", "--system")

    tiny("add", "arrays<2", "--system")
    assert versions(image.python, "models", "arrays") == "1.0 1.0"
    tiny("remove", "models", "--system")
    assert not list(image.prefix.glob("*/models")) and not list(image.prefix.glob("lib/*/site-packages/models*"))
    tiny("undo", "--system")
    assert versions(image.python, "models") == "1.0"

    next(image.prefix.glob("lib/*/site-packages/torch/version.py")).unlink()
    assert "--system" in tiny("doctor", status=1).errors[0]["remedy"]
    assert tiny("repair", "--system").data["verified"] == "import"
    assert tiny("add", "arrays", "--system", "--python", "3.8", status=2).data["error"]["code"] == "system-python"
    assert not (image.prefix.parent / ".torchfix/image/kept").exists()


def test_a_system_pythons_packages_are_upgraded_around_its_torch(tiny, image):
    image.pip_install("torch==2.5.1", "arrays==1.0", "models==1.0")
    assert "came with this Python" in tiny("add", "models>=2", "--system", status=1).stdout
    assert tiny("upgrade", "--system", status=2).data["error"]["code"] == "bad-usage"
    assert tiny("upgrade", "arrays", "models", "--system").codes == ["package-held-back"]
    assert versions(image.python, "arrays", "models") == "2.0 1.0"
    image.pip_install("unrelated")
    assert not tiny("doctor", "--quick").codes
    assert "Check that the torch in" in tiny.text().stdout


def test_a_change_that_fails_in_a_system_python_is_taken_back(tiny, image):
    tiny.add_package("plots", "1.0", {"plots.py": "from arrays import VERSION"}, requires=["arrays"])
    image.pip_install("torch==2.5.1", "plots")
    before = listing(image.prefix)
    tiny.add_package("arrays", "3.0", {"arrays/__init__.py": "", "arrays/more.py": ""})
    refusal = tiny("add", "arrays>=3", "--system", "--attempts", "1", status=1)
    assert "It could be imported before this change" in refusal.stdout
    assert listing(image.prefix) == before


@pytest.mark.long
def test_a_change_that_is_killed_before_it_is_proven_is_taken_back(tiny, image):
    image.pip_install("torch==2.5.1", "arrays")
    before = listing(image.prefix)
    tiny.text("add", "arrays<2", "--system", "--check", "kill -9 $PPID", status=-9)
    assert versions(image.python, "arrays") == "1.0"
    assert "taken back" in tiny("undo", "--system", status=1).stderr
    assert listing(image.prefix) == before

    tiny("add", "arrays<2", "--system")
    image.pip_install("arrays==2.0")
    assert tiny("undo", "--system", status=1).data["error"]["code"] == "changed-meanwhile"


def test_an_externally_managed_python_is_left_alone_unless_pip_is_told_otherwise(tiny, image):
    image.pip_install("torch==2.5.1")
    (next(image.prefix.glob("lib/python3*")) / "EXTERNALLY-MANAGED").write_text("[externally-managed]\n")
    error = tiny("add", "arrays", "--system", status=2).data["error"]
    assert error["code"] == "system-python" and "--keep-torch" in error["hint"]
    assert tiny("add", "arrays", "--system", PIP_BREAK_SYSTEM_PACKAGES="1").data["changed"]


def listing(tree):
    return {path: path.read_bytes() if path.is_file() and not path.is_symlink() else None for path in tree.rglob("*")}
