"""`lock`, and how `sync` uses a lock."""

import shutil
import subprocess
import sys

import pytest
from uv import find_uv_bin

import torchfix as api


@pytest.fixture
def here(stocked, monkeypatch):
    """The API, in the folder of a project."""
    monkeypatch.chdir(stocked.folder)
    for name, value in stocked.variables.items():
        monkeypatch.setenv(name, str(value))
    return stocked


def project(tiny, *dependencies, more=""):
    text = f'[project]\nname = "demo"\nversion = "0"\nrequires-python = ">=3.10"\ndependencies = {list(dependencies)}\n{more}'
    (tiny.folder / "pyproject.toml").write_text(text)


def moves(result):
    return {change.name: change.after for change in result.plan.changes}


def stale(call, **keywords):
    with pytest.raises(api.TorchfixError) as raised:
        call(**keywords)
    assert (raised.value.code, raised.value.exit_status) == ("lock-stale", 1)
    return raised.value.message


def test_versions_stay_until_they_are_upgraded_or_must_move(here):
    project(here, "torch", "app")
    assert "no lock" in stale(api.lock, check=True)
    assert api.lock().lock == here.folder / "pylock.toml"
    for name in ("lib", "shared"):
        here.add_package(name, "2.0")
    here.add_torch("2.7.0")
    assert not api.lock().changed and api.lock(check=True).ok

    project(here, "torch", "app", "tool")
    assert "it was made without tool" in stale(api.lock, check=True)
    assert moves(api.lock()) == {"tool": "1.0"}
    here.add_package("greedy", "1.0", requires=["shared>=2"])
    project(here, "torch", "app", "greedy")
    assert moves(api.lock()) == {"greedy": "1.0", "shared": "2.0", "tool": None}
    assert moves(api.lock(upgrade="torch")) == {"torch": "2.7.0+cpu"}
    with pytest.raises(api.BadInputError, match="does not use lob"):
        api.lock(upgrade=["lob"])
    assert "~ lib 1.0 -> 2.0" in here.text("lock", "--upgrade", TORCHFIX_CHECK="pytest").stdout


def test_a_bare_sync_installs_the_lock_and_refuses_a_stale_one(here):
    extras = 'optional-dependencies.more = ["tool"]\noptional-dependencies.other = []'
    project(here, "torch", "lib", more=extras)
    api.lock(extra="more")
    here.add_package("lib", "2.0")
    api.sync()
    assert here.installed() == {"torch": "2.6.0+cpu", "lib": "1.0", "tool": "1.0", "shared": "1.0"}
    assert next(each for each in api.list().packages if each.name == "lib").requested_by[0].line == 5
    assert "without --extra other, and with --extra more" in stale(api.sync, extra="other")
    assert "not for Python 3.9" in stale(api.lock, check=True, python="3.9")

    project(here, "torch", "lib>=2", more=extras)
    assert "without lib>=2" in stale(api.sync) and stale(api.sync, from_lock=".")
    here("lock", status=1, TORCHFIX_CHECK="1")


def test_locking_again_keeps_the_teams_machines_and_drops_locks_that_are_not_needed(here, monkeypatch):
    monkeypatch.delenv("TORCHFIX_CPU")
    here.add_torch("2.6.0", "cu126", "sm_70")
    here.add_torch("2.6.0", "cu128", "sm_120")
    (here.folder / "requirements.txt").write_text("lib\n")
    (here.folder / "pylock.docs.toml").write_text("Not ours.")
    assert len(api.lock(gpu=["V100", "RTX 5090"]).locks) == 2
    here.add_package("lib", "2.0")
    (here.folder / "requirements.txt").write_text("lib\ntool\n")
    locks = api.lock().locks
    assert [(lock.plan.variant, moves(lock)) for lock in locks] == [
        (variant, {"shared": "1.0", "tool": "1.0"}) for variant in ("cu128", "cu126")
    ]
    assert "other machines" in stale(api.lock, check=True, gpu="V100")
    assert moves(api.lock(gpu="V100")) == {}
    assert sorted(path.name for path in here.folder.glob("pylock*")) == ["pylock.docs.toml", "pylock.toml"]

    plan = api.sync(gpu="RTX 5090", dry_run=True).plan
    assert plan.variant == "cu128" and api.PackageInfo("lib", "1.0") in plan.packages


def test_uvs_lock_is_used_and_its_environment_keeps_the_dev_group(here):
    def uv(*words):
        command = [find_uv_bin(), *words, "-q", "--no-cache", "--no-index", "-f", here.wheels, "-p", sys.executable]
        subprocess.run(command, check=True)

    groups = '[dependency-groups]\ndev = ["tool"]\ndocs = ["app"]'
    project(here, "torch", "lib", more=groups)
    uv("sync")
    here.add_package("lib", "2.0")
    plan = api.sync(prefix=".venv", dry_run=True).plan
    assert {package.name: package.version for package in plan.packages}.items() >= {("lib", "1.0"), ("tool", "1.0")}
    assert api.lock(check=True).lock.name == "uv.lock"

    project(here, "torch", "lib>1", more=groups)
    assert "lacks lib>1" in stale(api.sync)
    project(here, "torch", more=groups)
    assert "it has lib" in stale(api.sync)
    project(here, "torch", "lib")
    assert api.PackageInfo("lib", "1.0") in api.lock().plan.packages


def test_a_lock_from_plan_has_the_projects_dependencies_or_says_that_it_has_not(here):
    project(here, "torch", "lib", more="[tool.torchfix]\nattempts = 1")
    assert api.PackageInfo("lib", "1.0") in api.plan(lock="locks").plan.packages
    project(here, "torch", "tool")
    assert stale(api.sync, from_lock="locks")
    assert "pyproject.toml was not used" in here.text("plan", status=None).stderr


def test_a_lock_with_a_local_project_serves_another_clone(here, monkeypatch):
    (here.folder / "vendor").mkdir()
    shutil.move(next(here.wheels.glob("lib-*")), here.folder / "vendor")
    (here.folder / "requirements.txt").write_text("./vendor/lib-1.0-py3-none-any.whl\n")
    api.lock()
    monkeypatch.chdir(here.folder.rename(here.folder.with_name("clone")))
    assert api.lock(check=True).ok
    assert "lib" in {package.name for package in api.sync().environment.packages}


def test_a_first_lock_says_what_it_leaves_out_and_add_says_what_sync_would_take(here):
    project(here, "torch", more='[dependency-groups]\ndev = ["tool"]\n')
    assert "--group dev" in here.text("lock").stderr
    assert "`torchfix lock --group dev`" in here("sync", "--group", "dev", status=1).data["error"]["hint"]
    here("sync")
    assert "`torchfix sync` takes app out again" in here("add", "app").stderr


def test_a_first_lock_is_for_the_gpus_of_the_projects_environment(tiny):
    tiny.add_torch("2.6.0", "cu126", "sm_70 sm_80")
    project(tiny, "torch")
    tiny("install", "torch", "--gpu", "V100", "--driver", "570")
    assert tiny("lock").data["machines"][0]["gpus"][0]["name"] == "V100"


def test_a_subfolder_finds_the_projects_environment_but_not_past_a_repository(here, monkeypatch):
    project(here, "torch")
    here("sync")
    inner = here.folder / "src/package"
    inner.mkdir(parents=True)
    monkeypatch.chdir(inner)
    assert api.list().prefix == here.prefix
    with pytest.raises(api.BadInputError) as raised:
        api.lock()
    assert raised.value.hint == f"Run this in {here.folder}."
    (inner.parent / ".git").mkdir()
    with pytest.raises(api.BadInputError, match="No environment is active"):
        api.add("tool", yes=True)


def test_a_gpu_that_the_locks_torch_cannot_serve_gets_the_nearest_that_the_project_allows(here, monkeypatch):
    monkeypatch.delenv("TORCHFIX_CPU")
    here.add_torch("2.6.0", "cu126", "sm_70")
    project(here, "torch>=2", "lib")
    api.lock(gpu="V100")
    here.add_package("lib", "2.0")
    for version in ("2.7.0", "2.8.0"):
        here.add_torch(version, "cu128", "sm_120")
    plan = api.sync(gpu="RTX 5090", dry_run=True).plan
    assert plan.torch == "2.7.0" and api.PackageInfo("lib", "1.0") in plan.packages
    assert "The lock's torch 2.6.0 has no build that fits" in plan.reasons[0]

    project(here, "torch<2.7", "lib")
    api.lock()
    with pytest.raises(api.NoPlanError) as raised:
        api.sync(gpu="RTX 5090", dry_run=True)
    assert "--relax" in raised.value.hint


def test_what_another_build_of_torch_needs_moves_in_the_lock_but_not_in_the_project(here, monkeypatch):
    monkeypatch.delenv("TORCHFIX_CPU")
    here.add_torch("2.6.0", "cu126", "sm_70", requires=["lib"])
    here.add_torch("2.6.0", "cu128", "sm_120", requires=["lib>=2"])
    project(here, "torch", "lib")
    api.lock(gpu="V100")
    here.add_package("lib", "2.0")
    assert api.PackageInfo("lib", "2.0") in api.sync(gpu="RTX 5090", dry_run=True).plan.packages

    project(here, "torch", "lib<2")
    api.lock()
    with pytest.raises(api.NoPlanError):
        api.sync(gpu="RTX 5090", dry_run=True)
