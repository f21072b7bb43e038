"""One provider for a module."""

import subprocess
import sys

import pytest
from uv import find_uv_bin

from tests.support.wheels import LINUX, sdist, wheel


def build(kind, version="1.0", *more):
    """The files of one build of the library `rt`."""
    files = {"rt/__init__.py": "from rt.core import KIND", "rt/core.py": f"KIND = '{kind} {version}'"}
    return files | {f"rt/{name}.py": "" for name in more}


@pytest.fixture
def tiny(tiny):
    """`rt` and `rt-gpu` are builds of one library, and `app` needs `rt`."""
    tiny.add_package("rt", "1.0", build("cpu"))
    tiny.add_package("rt-gpu", "1.0", build("gpu"))
    tiny.add_package("app", "1.0", requires=["rt>=1"])
    tiny.variables["TORCHFIX_CPU"] = "1"
    return tiny


def state(tiny):
    """The build that Python imports, and the packages beside torch."""
    kind = subprocess.check_output([tiny.prefix / "bin/python", "-Bc", "import rt; print(rt.KIND)"], text=True)
    return kind.strip(), sorted(tiny.installed().keys() - {"torch"})


def planned(tiny, *specs, **settings):
    packages = tiny("plan", *specs, **settings).packages
    return {name: version for name, version in packages.items() if name != "torch"}


def test_a_dependency_is_served_until_its_provider_goes(tiny):
    tiny("install", "rt-gpu")
    assert "rt-gpu 1.0 serves for rt" in " ".join(tiny("install", "app").data["plan"]["reasons"])
    assert state(tiny) == ("gpu 1.0", ["app", "rt_gpu"])
    assert not tiny("doctor", "env", "--hashes").codes
    tiny.add_package("other", "1.0")
    tiny("install", "other")
    tiny("remove", "rt-gpu")
    assert state(tiny) == ("cpu 1.0", ["app", "other", "rt"])


@pytest.mark.long
def test_the_better_build_takes_over_and_the_served_one_can_be_removed(tiny):
    tiny("install", "rt")
    tiny("install", "rt-gpu")
    assert state(tiny) == ("gpu 1.0", ["rt_gpu"])
    tiny("remove", "rt")
    assert state(tiny) == ("gpu 1.0", ["rt_gpu"])
    tiny("remove", "rt-gpu")
    assert tiny.installed().keys() == {"torch"}


@pytest.mark.long
def test_a_needed_provider_can_give_way_to_the_one_that_was_asked_for(tiny):
    tiny.add_package("needs-gpu", "1.0", requires=["rt-gpu"])
    tiny("install", "needs-gpu", "rt")
    tiny("remove", "rt-gpu")
    assert state(tiny) == ("cpu 1.0", ["needs_gpu", "rt"])
    assert not tiny("doctor", "env").codes


@pytest.mark.parametrize(
    ("command", "after"),
    [
        (("repair", "env"), ("gpu 1.0", ["app", "rt_gpu"])),
        pytest.param(("remove", "rt"), ("gpu 1.0", ["app", "rt_gpu"]), marks=pytest.mark.long),
        pytest.param(("remove", "rt-gpu"), ("cpu 1.0", ["app", "rt"]), marks=pytest.mark.long),
        pytest.param(("sync", "-f", "gpu.txt"), ("gpu 1.0", ["rt_gpu"]), marks=pytest.mark.long),
    ],
)
def test_an_overlap_that_another_installer_made_is_found_and_mended(tiny, command, after):
    (tiny.folder / "gpu.txt").write_text("torch\nrt-gpu\n")
    tiny("install", "rt-gpu")
    tiny.pip_install("app")
    assert state(tiny)[0] == "cpu 1.0"
    (error,) = tiny("doctor", "env", "--quick", status=1).errors
    assert error["code"] == "packages-overlap" and "rt-gpu 1.0 have been overwritten" in error["evidence"][0]
    tiny(*command)
    assert state(tiny) == after
    assert not tiny("doctor", "env", "--hashes").codes


def test_the_provider_suits_the_limits_of_all_who_ask(tiny):
    for version in ("2.0", "3.0"):
        tiny.add_package("rt", version, build("cpu", version))
        tiny.add_package("rt-gpu", version, build("gpu", version))
    tiny.add_package("old", "1.0", requires=["rt<3"])
    assert planned(tiny, "old", "rt-gpu") == {"old": "1.0", "rt-gpu": "2.0"}
    refusal = tiny("plan", "rt==1.0", "rt-gpu==3.0", status=1).data["error"]
    assert "same modules" in refusal["message"]


def test_a_limit_on_one_requested_build_moves_the_others_and_not_itself(tiny):
    for version in ("2.0", "3.0", "4.0", "5.0", "6.0"):
        for name, kind in (("rt", "cpu"), ("rt-lite", "lite"), ("rt-gpu", "gpu")):
            tiny.add_package(name, version, build(kind, version))
    run = tiny("plan", "rt", "rt-lite<4", "rt-gpu", "-v")
    assert run.packages == {"torch": "2.6.0+cpu", "rt-gpu": "3.0"}
    assert 0 < run.stderr.count("uv pip compile") < 20  # One release after the other would take 87.


def test_a_source_release_is_known_by_its_wheel_for_another_python(tiny):
    tiny.add(sdist("rt", "2.0"))
    tiny.add_package("rt", "2.0", build("cpu", "2.0"), tag="cp36-cp36m-manylinux2014_x86_64")
    tiny.add_package("rt-gpu", "2.0", build("gpu", "2.0"))
    assert planned(tiny, "rt==2.0", "rt-gpu") == {"rt-gpu": "2.0"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("needs", "kind", "codes"), [("rt-gpu", "gpu 1.0", []), ("rt-gpu>1", "gpu 2.0", ["packages-overlap"])]
)
def test_a_repair_moves_the_provider_to_the_others_limits_if_it_can(tiny, needs, kind, codes):
    tiny.add_package("rt-gpu", "2.0", build("gpu", "2.0"))
    tiny.add_package("new", "1.0", requires=[needs])
    tiny.add_package("old", "1.0", requires=["rt<2"])
    tiny("install", "new")
    tiny.pip_install("old")
    assert tiny("repair", "env").codes == codes
    assert state(tiny) == (kind, ["new", "old", "rt_gpu"])


@pytest.mark.long
def test_upgrade_and_sync_keep_one_provider(tiny):
    tiny("install", "app", "rt-gpu")
    tiny.add_package("rt", "2.0", build("cpu", "2.0"))
    tiny.add_package("rt-gpu", "2.0", build("gpu", "2.0"))
    tiny("upgrade")
    assert state(tiny) == ("gpu 2.0", ["app", "rt_gpu"])
    tiny("install", "rt<2")
    assert state(tiny) == ("gpu 1.0", ["app", "rt_gpu"])
    file = tiny.folder / "requirements.txt"
    file.write_text("torch\napp\nrt-gpu\n")
    tiny("sync")
    assert not tiny("sync").data["changed"]
    file.write_text("torch\napp\n")
    tiny("sync")
    assert state(tiny) == ("cpu 2.0", ["app", "rt"])


@pytest.mark.long
def test_a_source_package_is_known_at_the_second_attempt(tiny):
    tiny.add_package("setuptools", "80.0")
    tiny.add(sdist("plain", "1.0"))
    tiny.add_package("plain-gpu", "1.0", {"plain/__init__.py": "VERSION = 'gpu'"})
    assert len(tiny("install", "plain", "plain-gpu").data["attempts"]) == 2
    assert tiny.installed().keys() == {"torch", "plain_gpu"}


def test_the_gpu_comes_first_where_there_is_one_and_else_the_modules(tiny):
    tiny.add_torch("2.6.0", "cu126", "90")
    tiny.add_package("rt-contrib", "7.0", build("contrib", "7.0", "extra"))
    asked = ("rt", "rt-contrib", "rt-gpu")
    assert planned(tiny, *asked) == {"rt-contrib": "7.0"}
    assert planned(tiny, *asked, "--gpu", "H100", TORCHFIX_CPU=None) == {"rt-gpu": "1.0"}


def test_a_few_shared_files_are_no_overlap_and_are_restored(tiny):
    for name in ("left", "right"):
        shared = ("ns/__init__.py", "ns/sub/__init__.py", "tests/__init__.py", "tests/test_all.py")
        tiny.add_package(name, "1.0", dict.fromkeys((*shared, f"ns/sub/{name}/__init__.py"), f"BY = '{name}'"))
    tiny("install", "left")
    tiny("install", "right")
    assert tiny.installed().keys() == {"torch", "left", "right"}
    tiny("remove", "right")
    assert "left" in (tiny.site / "ns/__init__.py").read_text()


@pytest.mark.parametrize("ranges", [True, pytest.param(False, marks=pytest.mark.long)])
def test_wheels_on_an_index_are_read_in_parts_and_once(tiny, index, ranges):
    index.ranges = ranges
    for name in ("far", "far-gpu"):
        index.add(wheel(name, "1.0", {"far/__init__.py": f"KIND = '{name}'"}, tag=LINUX))
    tiny.variables |= {"PIP_NO_INDEX": None, "PIP_INDEX_URL": index.simple}
    run = tiny("install", "far", "far-gpu")
    assert len(run.data["attempts"]) == (1 if ranges else 2)
    assert tiny.installed().keys() == {"torch", "far_gpu"}
    if ranges:
        assert planned(tiny, "far", "far-gpu", "--offline") == {"far-gpu": "1.0"}


def test_a_lock_remembers_who_serves(tiny):
    tiny("install", "rt-gpu")
    tiny("install", "app", "--lock", "locks")
    tiny("install", "--from-lock", "locks", "--replace")
    assert state(tiny) == ("gpu 1.0", ["app", "rt_gpu"])
    assert not tiny("doctor", "env").codes


@pytest.mark.long
@pytest.mark.parametrize("has_both", [False, True])
def test_of_another_tools_lock_that_has_both_one_is_installed(tiny, has_both):
    (tiny.folder / "in.txt").write_text("torch\napp\nrt-gpu\n")
    compiling = [find_uv_bin(), "pip", "compile", "-q", "--no-cache", "--no-index", "-f", tiny.wheels, "in.txt"]
    subprocess.run([*compiling, "-p", sys.executable, "-o", "pylock.toml"], cwd=tiny.folder, check=True)
    if has_both:
        tiny("install", "rt-gpu")
        tiny.pip_install("app")
    tiny("sync", "--from-lock", "pylock.toml")
    assert state(tiny) == ("gpu 1.0", ["app", "rt_gpu"])
    assert not tiny("sync", "--from-lock", "pylock.toml").data["changed"]


@pytest.mark.long
def test_the_build_that_takes_over_comes_at_the_version_that_it_counted_as(tiny):
    tiny.add_package("rt", "2.0", build("cpu", "2.0"))
    (tiny.folder / "app.txt").write_text("rt")
    (tiny.folder / "plugin.txt").write_text("rt-gpu")
    tiny("install", "-f", "app.txt")
    tiny("add", "-f", "plugin.txt")
    assert state(tiny) == ("gpu 1.0", ["rt_gpu"])
    assert "These stay" not in tiny("remove", "-f", "plugin.txt").stderr
    assert state(tiny) == ("cpu 1.0", ["rt"])
    assert not (tiny.folder / ".torchfix/env/kept").exists()


def test_a_stray_copy_gives_way_to_the_modules_own_package(tiny):
    tiny.add_package("sx", "1.0", {"sx.py": "# own"})
    for name in ("old", "older", "oldest"):
        tiny.add_package(name, "1.0", {f"{name}/__init__.py": "", "sx.py": f"# {name}"})
    for command in (("install", "sx", "old"), ("install", "older")):
        assert not tiny(*command).codes
        assert (tiny.site / "sx.py").read_text() == "# own"
    tiny.pip_install("oldest")
    assert "packages-overlap" in tiny("doctor", "env", "--quick").codes
    assert not tiny("repair", "env").codes
    assert (tiny.site / "sx.py").read_text() == "# own"
    assert tiny.installed().keys() == {"torch", "sx", "old", "older", "oldest"}


def test_an_unrelated_package_may_not_overwrite_a_module(tiny):
    for name in ("pytok", "tok"):
        modules = ("__init__", "utils", f"{name}_a", f"{name}_b")
        tiny.add_package(name, "1.0", {f"tok/{module}.py": f"# {name}" for module in modules})
    (tiny.folder / "both.txt").write_text("torch\npytok\ntok\n")
    tiny("install", "pytok")
    for command in (("add", "tok"), ("sync", "-f", "both.txt")):
        assert "tok 1.0 would overwrite files of pytok 1.0" in tiny(*command, status=1).data["error"]["message"]
    tiny.pip_install("tok")
    assert "packages-overlap" in tiny("doctor", "env", "--quick").codes


def test_a_shared_command_and_data_file_are_put_back(tiny):
    for name in ("left", "right"):
        files = {f"{name}.py": "def main(): pass", f"{name}-1.0.data/data/share/both.txt": name}
        tiny.add_package(name, "1.0", files, scripts=f"both = {name}:main")
    (tiny.folder / "left.txt").write_text("torch\nleft\n")
    tiny("install", "left")
    tiny.pip_install("right")
    tiny("sync", "-f", "left.txt")
    subprocess.run([tiny.prefix / "bin/both"], check=True)
    assert (tiny.prefix / "share/both.txt").read_text() == "left"
