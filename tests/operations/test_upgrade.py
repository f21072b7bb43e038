"""`upgrade`."""

import pytest

from tests.support.trees import fingerprint

pytestmark = pytest.mark.long


def release(tiny):
    tiny.add_torch("2.7.0")
    tiny.add_package("shared", "2.0")
    tiny.add_package("lib", "2.0")
    tiny.add_package("app", "2.0", requires=["lib>=2", "shared"])
    tiny.add_package("tool", "2.0", requires=["shared"])


def test_one_package_moves_with_only_what_it_needs(stocked):
    stocked("install", "app", "tool")
    release(stocked)
    assert "~ app 1.0 -> 2.0" in stocked.text("upgrade", "app").stderr
    assert stocked.installed() == {"torch": "2.6.0+cpu", "app": "2.0", "lib": "2.0", "shared": "1.0", "tool": "1.0"}


def test_all_move_within_the_pins_and_no_pin_is_added(stocked):
    stocked("install", "app<2")
    stocked.pip_install("tool")
    release(stocked)
    before = fingerprint(stocked.prefix)
    report = stocked("upgrade", "--dry-run").data["plan"]["changes"]
    assert {change["name"] for change in report} == {"torch", "lib", "shared", "tool"}
    assert fingerprint(stocked.prefix) == before
    stocked("upgrade")
    assert stocked.installed() == {"torch": "2.7.0+cpu", "app": "1.0", "lib": "2.0", "shared": "2.0", "tool": "2.0"}
    again = stocked("upgrade").data
    assert not again["changed"] and again["findings"][0]["evidence"] == ["app 2.0 is ruled out by app<2 (you)."]
    stocked.add_torch("2.8.0")
    stocked("upgrade", "torch")
    assert stocked.installed()["torch"] == "2.8.0+cpu"


def test_torch_moves_only_as_far_as_the_remembered_gpu_allows(tiny):
    tiny.add_torch("2.6.0", "cu126", "sm_70 sm_80")
    tiny("install", "torch", "--gpu", "V100", "--driver", "570")
    tiny.add_torch("2.7.0", "cu126", "sm_70 sm_80")
    tiny.add_torch("2.8.0", "cu128", "sm_80")
    run = tiny("upgrade")
    assert tiny.installed()["torch"] == "2.7.0+cu126"
    assert any("2.8.0" in reason and "V100" in reason for reason in run.data["plan"]["reasons"])


def test_the_newest_that_works_is_taken(stocked):
    stocked("install", "torch")
    stocked.add_torch("2.7.0")
    stocked.add_torch("2.8.0", code="Tensor.prod = Tensor.sum")
    assert [attempt["ok"] for attempt in stocked("upgrade", "-v").data["attempts"]] == [False, True]
    assert stocked.installed()["torch"] == "2.7.0+cpu"


def test_all_the_pins_on_what_holds_a_package_back_are_named(tiny):
    for version in ("1.0", "2.0"):
        tiny.add_package("arrays", version)
        tiny.add_package("vision", version, requires=[f"arrays>={version}"])
    (held,) = tiny("plan", "arrays>=1", "vision", "arrays<2", "--cpu").data["findings"]
    assert "by arrays<2,>=1;" in held["summary"] and "the plan needs vision" not in held["evidence"][0]
