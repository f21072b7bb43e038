"""`remove`."""

import pytest

from tests.support.torch_index import TINY_VISION
from tests.support.trees import fingerprint


def test_it_takes_what_only_that_package_needed_and_can_be_undone(stocked):
    stocked("install", "app", "tool")
    shown = stocked.text("remove", "App").stderr
    assert "- app 1.0" in shown and "- lib 1.0" in shown
    assert stocked.installed().keys() == {"torch", "tool", "shared"}
    assert not stocked("install", "tool").data["changed"] and "app" not in stocked.installed()
    stocked("undo")
    assert "lib" in stocked.installed()


def test_a_dependency_that_was_asked_for_stays(stocked):
    stocked("install", "app", "lib")
    stocked("remove", "app")
    assert stocked.installed().keys() == {"torch", "lib"}


def test_a_package_from_another_tool_keeps_its_dependencies_and_can_be_removed(stocked):
    stocked("install", "app")
    stocked.pip_install("tool")
    stocked("remove", "app")
    assert stocked.installed().keys() == {"torch", "tool", "shared"}
    stocked("remove", "tool")
    assert stocked.installed().keys() == {"torch"}


def test_a_broken_package_can_be_removed(stocked):
    stocked("install", "app")
    (stocked.site / "app/__init__.py").unlink()
    stocked("remove", "app")
    assert stocked.installed().keys() == {"torch"}


def test_what_cannot_be_removed_changes_nothing(stocked):
    stocked("install", "app")
    before = fingerprint(stocked.prefix)
    cases = [
        ("lib", 1, "needed by app"),
        ("torch", 2, "cannot be removed"),
        ("ap", 2, "Did you mean app?"),
        ("app==1", 2, "only the name"),
    ]
    for name, status, said in cases:
        error = stocked("remove", name, status=status).data["error"]
        assert said in f"{error['message']} {error['hint']}"
    assert fingerprint(stocked.prefix) == before


@pytest.mark.parametrize("command", [("remove", "app"), ("upgrade",)])
def test_there_must_be_an_environment(stocked, command):
    assert stocked(*command, status=2).data["error"]["code"] == "not-an-environment"


@pytest.mark.long
def test_a_companion_that_came_with_a_package_goes_with_it(tiny):
    tiny.add_package("torchvision", "0.21.0+cpu", {"torchvision/__init__.py": TINY_VISION}, requires=["torch==2.6.0"])
    tiny.add_package("models", "1.0", requires=["torchvision"])
    tiny.add_package("other", "1.0")
    tiny("install", "torch")
    for name in ("models", "other"):
        tiny("add", name)
    assert [each["name"] for each in tiny("list").data["packages"] if each["requested"]] == ["models", "other", "torch"]
    tiny("remove", "other")
    assert "torchvision" in tiny.installed()
    tiny("remove", "models")
    assert tiny.installed().keys() == {"torch"}
