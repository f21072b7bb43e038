"""File systems that fill up, or lack what a swap would like."""

import os

import pytest

from integration.faults.cases import cases, sharing_a_template
from integration.faults.trial import ROUTES, tripwire
from integration.support.tools import remove, sh
from torchfix.system.cache import Cache

LIMITS = {"install": "disk", "in-place repair": "disk", "repair": "quota", "in-place undo": "quota"}
LIMITS |= {"remove": "disk", "upgrade": "quota", "sync": "disk"}


def fill_at_each_phase(trial, disk, fault, before=lambda: None, **variables):
    """Only a run that the full disk stopped is counted. Some phases write nothing there."""
    filling = f"mount -o remount,size=$(($(stat -f -c '(%b - %f) * %S' {disk}))) {disk}"
    (disk / "something").write_text("A size of 0 would mean no limit.")
    stopped = 0
    for phase in range(30):
        before()
        run = trial.torchfix(*trial.command, through=tripwire("phase", phase, filling), status=None, **variables)
        sh("mount", "-o", "remount,size=5g", disk)
        if run.status:
            assert (run.status, run.data["error"]["code"]) == (4, "no-space"), run.summary
            trial.ended_cleanly(fault)
            stopped += 1
            continue
        trial.assert_is_new()
        if "tripped" not in run.stderr:
            break
        trial.reset()
    assert stopped and phase < 29


@pytest.mark.faults
@pytest.mark.parametrize(
    ("route", "change", "limit"),
    [
        pytest.param(route, change, limit, marks=sharing_a_template(route, change))
        for route in ROUTES
        for change, limit in LIMITS.items()
    ],
)
def test_the_stage_runs_out_of_room(trial, wheels, mount, quota, route, change, limit):
    trial = trial(route, change)
    mount("tmpfs", "size=5g", wheels.folder)
    trial.reset()
    variables = {"LD_PRELOAD": quota} if limit == "quota" else {}
    fill_at_each_phase(trial, wheels.folder, f"A full {limit} under the stage", **variables)


@pytest.mark.parametrize("limit", ["disk", "quota"])
@cases("repair")
def test_the_cache_runs_out_of_room(trial, wheels, mount, quota, tmp_path, route, change, limit):
    mount("tmpfs", "size=5g", tmp_path / "disk")
    trial = trial(route, change)
    cache = wheels.variables["TORCHFIX_CACHE_DIR"] = tmp_path / "disk/cache"
    trial.run(), trial.reset()
    uv, bytecode, conda = map(Cache(cache).part_to_read, ("uv", "bytecode-v1", "conda"))
    packages = [uv, bytecode, conda / "archives", conda / "pkgs/file"]
    assert any(path.exists() for path in packages)

    def forget_the_packages():
        remove(*packages)

    variables = {"LD_PRELOAD": quota} if limit == "quota" else {}
    fault = f"A full {limit} under the cache, on another file system"
    fill_at_each_phase(trial, tmp_path / "disk", fault, forget_the_packages, **variables)


def test_too_little_room_is_told_before_any_download(wheels, index, mount, record):
    index.file_host = None
    mount("tmpfs", "size=60m", wheels.folder)
    assert wheels("install", "torch", status=4).data["error"]["code"] == "no-space"
    assert index.bytes_of(".whl") < 4_000_000 and not os.listdir(wheels.folder)
    assert wheels("install", "torch", "-p", ".", status=2).data["error"]["code"] == "cannot-swap"
    record("A full disk under the stage", "old")


@cases("install", "in-place repair")
def test_no_hard_links(trial, deny, route, change):
    trial = trial(route, change)
    trial.run(through=deny("links"))
    assert (trial.env / "lib/python3.11/site-packages/numpy/version.py").stat().st_nlink <= 1
    trial.survived("No hard links", only=["new"], through=deny("links"))


@cases("repair", "undo")
def test_a_read_only_parent(trial, mount, route, change):
    trial = trial(route, change)
    folder = trial.env.parent
    sh("mount", "-o", "bind,ro", folder, folder)
    try:
        assert trial.run(status=2).data["error"]["code"] == "read-only"
    finally:
        sh("umount", "-l", folder)
    trial.survived("A read-only parent", only=["old"])


@cases("in-place repair")
def test_a_lower_layer_of_an_image(trial, mount, tmp_path, record, route, change):
    trial = trial(route, change)
    upper, work = tmp_path / "upper", tmp_path / "overlay"
    upper.mkdir(), work.mkdir()
    mount("overlay", f"lowerdir={trial.template},upperdir={upper},workdir={work},redirect_dir=off", trial.env.parent)
    assert "--in-place" in trial.torchfix("repair", "env", status=2).data["error"]["hint"]
    assert trial.state() == "old"
    trial.torchfix(*trial.command, "--no-undo")
    assert trial.state() == "new"
    # What micromamba wrote has no recorded hash, so it is kept, with the workspace's lock. No package's files stay.
    left = [
        path
        for path in trial.env.parent.glob(".torchfix/**/*")
        if path.is_file() and path.name not in ("lock", "origin", ".gitignore")
    ]
    assert [path for path in left if not path.match("kept/*/conda-meta/*")] == []
    record("A lower layer of overlayfs", "new")
