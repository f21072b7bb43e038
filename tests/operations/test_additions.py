"""A change that only adds files takes no clone, touches no file that is there, and waits for no program."""

import contextlib
import subprocess

import pytest

from tests.support.trees import fingerprint
from tests.support.wheels import sdist, wheel

CLONING = "Cloning the environment"
_KERNEL = "import sys, importlib, torch\nfor line in sys.stdin: importlib.invalidate_caches(); print(eval(line))"


@pytest.fixture
def tiny(tiny):
    tiny.add_package("base", "1.0", {"base.py": "VALUE = 1\n", "space/base/__init__.py": ""})
    tiny.add_package("low", "1.0", {"low.py": "VALUE = 2\n", "space/low/__init__.py": "import base\n"})
    top = {"top/__init__.py": "import low, space.low, space.base\ndef main(): print(low.VALUE)\n"}
    tiny.add_package("top", "1.0", top, requires=["low"], scripts="top = top:main")
    tiny("install", "torch==2.6.0", "base")
    return tiny


@contextlib.contextmanager
def kernel(tiny):
    """A program that has imported torch, and waits for expressions."""
    command = [tiny.prefix / "bin/python", "-uBc", _KERNEL]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def evaluate(expression):
            print(expression, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        assert evaluate("1") == "1"
        yield evaluate


def identities(prefix):
    files = (path for path in prefix.rglob("*") if path.is_file() and "torchfix-meta" not in path.parts)
    return {(path, path.lstat().st_ino, path.lstat().st_ctime_ns) for path in files}


def test_packages_are_added_under_a_running_program_and_undone(tiny):
    before, files = fingerprint(tiny.prefix), identities(tiny.prefix)
    with kernel(tiny) as evaluate:
        assert CLONING not in tiny.text("add", "top").stderr
        assert evaluate("importlib.import_module('top').low.VALUE") == "2"
        assert tiny("remove", "top", status=4).data["error"]["code"] == "in-use"
    assert files < identities(tiny.prefix)
    assert subprocess.check_output([tiny.prefix / "bin/top"], text=True) == "2\n"
    assert tiny("undo").codes == []
    assert fingerprint(tiny.prefix) == before
    assert not (tiny.folder / ".torchfix/env/kept").exists()


@pytest.mark.long
@pytest.mark.parametrize(
    "code",
    [
        "import importlib.util; assert not importlib.util.find_spec('wanted')",
        "import importlib.metadata as m; assert not list(m.distributions(name='the-wanted'))",
        "import importlib.metadata as m; assert not m.entry_points(group='torch.backends')",
    ],
)
def test_a_package_that_torch_looks_for_is_there_when_torch_is_proven(tiny, code):
    """torch is imported while the change is planned, and so before the package is there."""
    with (tiny.site / "torch/version.py").open("a") as file:
        file.write(f"{code}\n")
    plugin = "x = wanted:main\n[torch.backends]\nx = wanted" if "entry_points" in code else ""
    tiny.add_package("the-wanted", "1.0", {"wanted.py": ""}, scripts=plugin)
    with kernel(tiny):
        tiny("add", "the-wanted", "--attempts", "1", status=1)
    assert "the_wanted" not in tiny.installed()


@pytest.mark.long
def test_the_index_is_asked_only_about_what_the_request_leads_to(tiny, index):
    tiny.add_package("private", "1.0", requires=["base<2"])
    tiny.pip_install("private")
    index.add(wheel("new", "1.0"))
    index.add(wheel("base", "2.0"))
    index.add(wheel("greedy", "1.0", requires=["base>=2"]))
    tiny.variables |= {"PIP_NO_INDEX": None, "PIP_INDEX_URL": f"{index.url}/simple"}
    asked = []
    index.fault = lambda path, *_: asked.append(path)
    assert tiny("add", "new").packages["private"] == "1.0"
    assert "/simple/new/" in asked and "/simple/private/" not in asked
    assert tiny("add", "greedy", status=1).data["error"]["code"] == "no-plan"


@pytest.mark.long
def test_a_package_that_breaks_another_never_gets_in(tiny):
    tiny.add_package("host", "1.0", {"host.py": "try:\n import guest\nexcept ImportError:\n pass\n"})
    tiny.add_package("guest", "1.0", {"guest.py": "import sys\nassert 'host' not in sys.modules\n"})
    tiny("add", "host")
    before = fingerprint(tiny.prefix)
    with kernel(tiny):
        assert "package-broken" in tiny("add", "guest", "--attempts", "1", status=1).codes
    assert fingerprint(tiny.prefix) == before


@pytest.mark.long
def test_what_needs_a_whole_environment_is_proven_in_a_clone_and_still_added_under_a_running_program(tiny):
    beside = "import os; assert os.path.exists(os.path.dirname(__file__) + '/base.py')\n"
    tiny.add_package("neighbour", "1.0", {"neighbour.py": beside})
    tiny.add_package("setuptools", "80.0")
    tiny.add(sdist("built", "1.0"))
    files = identities(tiny.prefix)
    with kernel(tiny) as evaluate:
        for name in ("neighbour", "built"):
            assert CLONING in tiny.text("add", name).stderr
            assert evaluate(f"importlib.import_module('{name}').__name__") == name
    assert {file[:2] for file in files} < {file[:2] for file in identities(tiny.prefix)}
    assert tiny("undo").codes == []
    assert {"neighbour", "built"} & tiny.installed().keys() == {"neighbour"}


@pytest.mark.long
def test_a_package_that_would_write_over_a_file_waits_for_the_running_program(tiny):
    (tiny.site / "low.py").write_text("mine = True\n")
    with kernel(tiny):
        assert tiny("add", "low", status=4).data["error"]["code"] == "in-use"
    assert (tiny.site / "low.py").read_text() == "mine = True\n"


@pytest.mark.long
def test_undo_keeps_what_was_written_since(tiny):
    tiny("add", "top")
    (tiny.site / "top/notes.txt").write_text("inside")
    (tiny.site / "space/notes.txt").write_text("beside")
    (finding,) = tiny("undo").data["findings"]
    assert finding["code"] == "undo-incomplete" and finding["evidence"][0].endswith("space/notes.txt.")
    tiny("undo")
    assert (tiny.site / "top/notes.txt").read_text() == "inside"
    tiny("undo"), tiny("undo", "--discard")
    assert [path.name for path in tiny.folder.glob(".torchfix/env/kept/**/*.*") if path.is_file()] == ["notes.txt"]
    assert (tiny.site / "space/notes.txt").read_text() == "beside"


@pytest.mark.long
def test_undo_does_not_break_what_another_tool_has_installed_since(tiny):
    tiny("add", "low")
    tiny.pip_install("top")
    before = fingerprint(tiny.prefix)
    assert "would break top" in tiny("undo", status=1).data["error"]["message"]
    assert fingerprint(tiny.prefix) == before


def test_undo_names_what_was_deleted_since(tiny):
    tiny("add", "low")
    (tiny.site / "torch/version.py").unlink()
    (finding,) = tiny("undo").data["findings"]
    assert finding["code"] == "undo-incomplete" and finding["evidence"][0].endswith("torch/version.py.")
