"""What the user asked for is remembered, and a lock changes together with its environment."""

import json
import pickle
import subprocess
import sys

import pytest

from tests.support.trees import fingerprint
from tests.support.wheels import sdist
from torchfix.model.codec import encode
from torchfix.transaction.workspace import Edit


@pytest.fixture
def shop(tiny):
    tiny.add_package("low", "1.0")
    tiny.add_package("top", "1.0", requires=["low"])
    tiny.add_package("side", "1.0")
    return tiny


def write(tiny, **files):
    for name, text in files.items():
        (tiny.folder / f"{name}.txt").write_text(text)


def test_a_pin_and_a_name_that_were_already_met_are_remembered(shop):
    shop("install", "top", "side", "--cpu")
    assert not shop("install", "side==1.0", "low").data["changed"]
    shop.add_package("side", "2.0")
    assert not shop("upgrade", "side").data["changed"]
    shop("remove", "top")
    assert shop.installed().keys() == {"torch", "low", "side"}


@pytest.mark.long
def test_constraints_hold_until_their_file_or_a_typed_pin_lifts_them(shop):
    shop.add_package("low", "2.0")
    write(shop, limits="low<2\n", app="-c limits.txt\nside\n")
    shop("install", "-f", "app.txt", "--cpu")
    shop("install", "top")
    shop("upgrade")
    assert shop.installed()["low"] == "1.0"
    reasons = shop("install", "low>=2", "--dry-run").data["plan"]["reasons"]
    assert "low>=2 (the command line) contradicts low<2 (limits.txt" in reasons[0]
    write(shop, app="side\n")
    shop("install", "-f", "app.txt")
    shop("upgrade")
    assert shop.installed()["low"] == "2.0"


def test_a_later_file_does_not_silently_override_an_earlier_one(shop):
    shop.add_package("low", "2.0")
    write(shop, first="side\nlow<2\n", mild="low>=1\n", second="# new\n\nlow==2.0\n")
    shop("install", "-f", "first.txt", "--cpu", "--lock", "locks")
    assert str(shop.folder) not in (shop.folder / "locks/pylock.toml").read_text()
    shop("install", "-f", "mild.txt")
    assert not shop("upgrade", "low").data["changed"]
    before = fingerprint(shop.prefix)
    message = shop("install", "-f", "second.txt", status=1).data["error"]["message"]
    assert "low==2.0 (second.txt, line 3) contradicts low<2 (first.txt, line 2)" in message
    assert fingerprint(shop.prefix) == before
    shop("install", "-f", "second.txt", "--relax")
    assert shop.installed()["low"] == "2.0"


@pytest.mark.long
def test_a_lock_that_cannot_be_written_leaves_the_environment_as_it_was(shop):
    shop("install", "side", "--cpu")
    before = fingerprint(shop.prefix)
    (shop.folder / "file").touch()
    (shop.folder / "locks/pylock.toml").mkdir(parents=True)
    for folder in ("file/locks", "locks"):
        assert not shop("install", "top", "--lock", folder, status=2).data["changed"]
        assert fingerprint(shop.prefix) == before


@pytest.mark.long
@pytest.mark.parametrize("took_place", [True, False])
def test_after_a_kill_the_lock_is_that_of_the_live_environment(shop, took_place):
    shop("install", "side", "--cpu")
    shop("install", "low")
    lock = shop.folder / "pylock.toml"
    lock.write_text("old" if took_place else "new")
    generation = json.loads((shop.prefix / "torchfix-meta/record.json").read_text())["generation"]
    entry = {"format": 1, "step": "swap", "aside": "stage", "incoming": generation if took_place else "other"}
    entry["edits"] = [encode(Edit.between(lock, "old", "new"))]
    (shop.folder / ".torchfix/env/journal.json").write_text(json.dumps(entry))
    shop("repair", "env")
    assert lock.read_text() == ("new" if took_place else "old")


def test_an_edit_is_taken_back_exactly_unless_the_file_has_changed_since(tmp_path):
    path = tmp_path / "file"
    new = Edit.of(path, "lock")
    new.settle(is_made=True)
    new.settle(is_made=False)
    assert not path.exists()
    path.write_bytes(b"\xef\xbb\xbfcaf\xe9\r\n")
    edit = Edit.of(path, "lock")
    edit.settle(is_made=True)
    edit.settle(is_made=False)
    assert path.read_bytes() == b"\xef\xbb\xbfcaf\xe9\r\n"
    path.write_text("the user's")
    edit.settle(is_made=True)
    assert path.read_text() == "the user's"


@pytest.mark.parametrize("is_made", [True, False])
def test_an_edit_that_is_killed_before_its_rename_leaves_no_file_behind(tmp_path, is_made):
    path = tmp_path / "pyproject.toml"
    path.write_text("old")
    edit = Edit.of(path, "new")
    dying = "import os, pickle, sys; os.replace = lambda *_: os._exit(9); pickle.load(sys.stdin.buffer).settle(is_made=True)"
    assert subprocess.run([sys.executable, "-c", dying], input=pickle.dumps(edit)).returncode == 9
    assert len(list(tmp_path.iterdir())) == 2
    edit.settle(is_made=is_made)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["new" if is_made else "old"]


@pytest.mark.long
def test_a_record_that_was_added_to_is_not_kept_as_a_file_of_the_users(shop):
    shop("install", "side", "--cpu")
    assert not shop("add", "side<99").data["changed"]
    shop("install", "torch==2.5.1", "--no-undo")
    assert not (shop.folder / ".torchfix/env/kept").exists()


def test_the_extra_of_a_package_from_a_file_is_installed_and_remembered(shop):
    shop.add_package("setuptools", "80.0")
    archive = shop.add(sdist("mine", "1.0", requires=['low<3; extra == "train"']))
    shop("install", "torch", archive, "--cpu")
    assert "low" in shop("add", f"{archive}[train]").packages
    shop("add", "top")
    shop("remove", "top")
    assert shop.installed().keys() == {"torch", "mine", "low"}
    for version in ("2.0", "3.0"):
        shop.add_package("low", version)
    assert shop("upgrade", "--dry-run").packages["low"] == "2.0"
    shop("add", "low==3.0", "--dry-run", status=1)


def test_a_pin_that_was_relaxed_for_a_plugin_holds_again_when_that_goes(shop):
    shop.add_package("low", "2.0")
    shop.add_package("greedy", "1.0", requires=["low>=2"])
    write(shop, app="low<2\n", plugin="greedy\n")
    shop("install", "-f", "app.txt", "--cpu")
    assert "low<2 is in app.txt, line 1." in shop("add", "-r", "plugin.txt", status=1).errors[0]["evidence"]
    shop("add", "-r", "plugin.txt", "--relax")
    shop("remove", "-r", "plugin.txt")
    assert shop.installed() == {"torch": "2.6.0+cpu", "low": "1.0"}


def test_only_a_success_changes_the_record_and_its_own_lock_does_not(shop):
    write(shop, app="low<2\n")
    shop("install", "-f", "app.txt", "--cpu")
    before = fingerprint(shop.prefix)
    shop("add", "low<3", "--lock", "app.txt", status=2)
    assert "is a file" in shop("add", "low<3", "-c", "app.txt", status=2).data["error"]["message"]
    shop("sync", "--from-lock", "env/torchfix-meta")
    assert fingerprint(shop.prefix) == before


@pytest.mark.parametrize("asked", [["side"], ["top", "-f", "app.txt"]])
def test_the_same_request_again_writes_nothing(shop, asked):
    write(shop, app="low<2\nside\n")
    shop("install", *asked, "--cpu")
    before = fingerprint(shop.prefix)
    shop("install", *asked, "--cpu")
    assert fingerprint(shop.prefix) == before
