"""An application with plug-ins: `add -f`, `list` and `remove -f`."""

import subprocess
import sys

import pytest


def plugin(tiny, name, text):
    file = tiny.folder / name / "requirements.txt"
    file.parent.mkdir()
    file.write_text(text)
    return f"{name}/requirements.txt"


def listed(tiny):
    return {package["name"]: package for package in tiny("list").data["packages"]}


def test_a_file_takes_away_only_what_it_brought(stocked):
    """The application was installed by pip. It needs `shared` itself, which no package's metadata says."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", stocked.prefix], check=True)
    for name in ("torch", "shared"):
        stocked.pip_install(name)
    stocked.add_package("lib", "2.0")
    stocked.add_package("capped", "1.0", requires=["lib<3"])
    archive = stocked.add_package("fetched", "1.0")
    assert not listed(stocked)["shared"]["requested"]

    first = plugin(stocked, "first", f"app\nlib<2\ncapped\ntool\n{archive}\n")
    second = plugin(stocked, "second", "# Another one.\ncapped\n")
    stocked("add", "tool", "-r", first)
    stocked("add", "-r", second)
    packages = listed(stocked)
    assert packages["lib"]["held_by"] == [
        {"requirement": "lib<2", "file": str(stocked.folder / first), "line": 2},
        {"requirement": "lib<3", "package": "capped"},
    ]
    assert packages["shared"]["needed_by"] == ["app", "tool"]
    row = next(line for line in stocked.text("list").stdout.splitlines() if line.startswith("  capped"))
    assert "./first/requirements.txt:3 and ./second/requirements.txt:2" in row

    (stocked.folder / first).unlink()
    assert "These stay" in stocked.text("remove", "-f", first).stderr
    assert stocked.installed().keys() == {"torch", "shared", "tool", "capped", "lib"}
    assert [need["requirement"] for need in listed(stocked)["lib"]["held_by"]] == ["lib<3"]
    assert "second/requirements.txt" in stocked("remove", "-f", first, status=2).data["error"]["hint"]

    stocked("remove", "tool", TORCHFIX_FILE=second)
    assert stocked.installed().keys() == {"torch", "shared", "capped", "lib"}


@pytest.mark.long
def test_a_pin_that_gave_way_holds_again(stocked):
    stocked.add_package("lib", "2.0")
    stocked("install", "-f", plugin(stocked, "main", "torch\nlib<2\n"))
    later = plugin(stocked, "later", "lib>=2\ntorch\n")
    stocked("add", "-f", later, status=1)
    stocked("add", "-f", later, "--relax")
    assert stocked.installed()["lib"] == "2.0" and not listed(stocked)["lib"]["held_by"]
    assert "lib 2.0 does not meet lib<2 (./main/requirements.txt:2)" in stocked.text("list").stdout
    stocked("remove", "-f", "later")
    assert stocked.installed()["lib"] == "1.0" and not listed(stocked)["lib"]["unmet"]

    stocked("remove", "-f", "main")
    assert stocked.installed().keys() == {"torch"}
    empty = plugin(stocked, "empty", "# It needs nothing.\n")
    assert not stocked("remove", "-f", empty).data["changed"]
