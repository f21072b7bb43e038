"""What a release left on disk, at rest or after a kill, is recovered and undone by today's code."""

import json

import pytest

from tests.formats import snapshots
from tests.formats.scenes import SAMPLES
from tests.support.trees import fingerprint


def restore(tiny, name):
    snapshots.restore(SAMPLES / "trees" / f"{name}.json", tiny.folder)


def assert_works(tiny, version):
    report = tiny("doctor", "env").data
    assert (report["environment"]["torch"], report["verified"]) == (version, "import")
    assert [path.name for path in tiny.site.glob("torch-*")] == [f"torch-{version}+cpu.dist-info"]
    assert (tiny.prefix / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["swapped", "moved"])
def test_an_undo_tree_is_undone_and_redone(tiny, name):
    restore(tiny, name)
    new = fingerprint(tiny.prefix)
    tiny("undo", "env")
    assert_works(tiny, "2.5.1")
    tiny("undo", "env")
    assert fingerprint(tiny.prefix) == new


@pytest.mark.parametrize("name", ["killed-after-the-swap", "killed-among-the-moves"])
def test_a_journal_is_finished_and_can_then_be_undone(tiny, name):
    restore(tiny, name)
    assert tiny("repair", "env").data["attempts"] == []
    assert_works(tiny, "2.6.0")
    assert {path.name for path in tiny.folder.glob(".torchfix/env/*")} <= {"lock", "origin", "previous"}
    tiny("undo", "env")
    assert_works(tiny, "2.5.1")


@pytest.mark.parametrize("name", ["swapped", "moved"])
def test_a_new_change_replaces_the_undo_tree_and_keeps_the_request(tiny, name):
    restore(tiny, name)
    tiny.add_package("extra", "1.0")
    tiny("install", "extra", "-p", "env")
    record = json.loads((tiny.prefix / "torchfix-meta/record.json").read_text())
    assert {"torch==2.6.0", "extra"} <= set(record["request"]["specs"])
    tiny("undo", "env")
    assert_works(tiny, "2.6.0")
    assert not (tiny.site / "extra").exists()
