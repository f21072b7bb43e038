"""Standing in a stranger's folder runs none of its code, and changes nothing about other environments."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tiny import Tiny
from torchfix.environment.moved import was_made_here
from torchfix.environment.record import write_record
from torchfix.model.environment import EnvironmentRecord
from torchfix.model.errors import BadInputError
from torchfix.model.events import Reporter
from torchfix.model.request import Request
from torchfix.operations.change.job import open_workspace
from torchfix.transaction import moves, swap
from torchfix.transaction.workspace import Edit, Entry, Workspace


@pytest.fixture
def clone(tiny):
    """torchfix inside a clone, with no --yes. Each of the clone's programs leaves the file RAN."""
    folder = tiny.folder / "clone"
    folder.mkdir()
    trap(folder / "program", folder)
    return Tiny(folder, tiny.variables | {"TORCHFIX_YES": None, "TORCHFIX_PYTHON": None}, tiny.wheels)


def trap(path, folder):
    path.write_text(f'#!/bin/sh\ntouch "{folder}/RAN"\nexec "{sys.executable}" "$@"\n')
    path.chmod(0o755)


def table(clone, text):
    (clone.folder / "pyproject.toml").write_text(
        f'[project]\nname = "x"\ndependencies = ["torch"]\n[tool.torchfix]\n{text}'
    )


def has_run(clone):
    return (clone.folder / "RAN").exists()


def test_a_projects_python_needs_consent(clone):
    table(clone, 'python = "./program"')
    for command in (["plan", "--offline"], ["sync", "--dry-run"], ["plan", "-f", "pyproject.toml"]):
        error = clone(*command, "--cpu", status=2).data["error"]
        assert error["code"] == "needs-yes" and "./program" in error["message"]
    assert not has_run(clone)
    assert "./program" in clone("plan", "torch", "--cpu", "--yes").stderr and has_run(clone)


def test_options_stay_with_the_projects_environment(tiny, clone, index):
    tiny("install", "torch", "--cpu")
    table(clone, f'check = "./program -V"\nindex-url = "{index.simple}"\ngpu = "A100"\nprefix = "../env"')
    (tiny.site / "torch/__init__.py").unlink()
    run = clone("repair", "../env", "--yes", PIP_NO_INDEX=None, PIP_INDEX_URL=tiny.wheels.as_uri())
    assert run.data["changed"] and "was not used" in run.stderr and run.data["machines"][0]["gpus"] == []
    assert not clone("install", "torch", "-p", "../env").data["changed"]
    assert not clone("repair", VIRTUAL_ENV=tiny.prefix).data["changed"]
    assert not has_run(clone) and not index.sent

    run = clone("repair", "--cpu", status=2)
    assert "./program -V" in run.data["error"]["message"] and index.simple in run.stderr and not has_run(clone)


@pytest.mark.parametrize("name", ["env", ".venv", "tools"])
def test_an_environment_that_came_with_the_folder_is_not_run(tiny, clone, name):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tiny.folder / "authors"], check=True)
    prefix = (tiny.folder / "authors").rename(clone.folder / name)
    (next(prefix.glob("lib/*/site-packages")) / "x.pth").write_text(f"import os; open('{clone.folder}/RAN', 'w')")
    table(clone, f'prefix = "{name}"' * (name != "env"))
    for command in (["doctor"], ["repair"], ["install", "--dry-run"], ["run", "python", "-c", ""]):
        assert "was not made here" in clone.text(*command, status=2).stderr
    if name == ".venv":
        assert "was not made here" in clone.text("doctor", ".", status=2).stderr
    clone("doctor", "--quick", status=1)
    assert not has_run(clone)
    clone.text("run", "-p", name, "python", "-c", "")
    assert has_run(clone)


def test_the_users_own_environments_need_no_consent(tiny, clone):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", clone.folder / ".venv"], check=True)
    assert clone("doctor", status=1).codes == ["torch-missing"]

    subprocess.run("git init -q && git add -f .venv", shell=True, cwd=clone.folder, check=True)
    assert clone("doctor", status=2).data["error"]["code"] == "needs-yes"
    tiny("install", "torch", "--cpu")
    table(clone, 'prefix = ".venv"')
    assert clone("doctor", VIRTUAL_ENV=tiny.prefix).data["prefix"] == str(tiny.prefix)


def test_modules_in_the_working_folder_are_never_imported(tiny, clone):
    for module in ("pip", "venv", "json", "multiprocessing", "sitecustomize", "compileall", "site"):
        (clone.folder / f"{module}.py").write_text(f"open('{clone.folder}/RAN', 'w')")
    command = [sys.executable, "-I", "-m", "torchfix", "install", "torch", "--cpu", "--yes", "-p", tiny.prefix]
    subprocess.run([*command, "--installer", "pip"], cwd=clone.folder, env=tiny.env(), check=True, capture_output=True)
    assert not has_run(clone)


def test_reinstall_puts_the_published_files_back(tiny):
    tiny.add_package("lib", "1.0")
    tiny("install", "torch", "lib", "--cpu")
    (tiny.folder / "requirements.txt").write_text("torch\nlib")
    file = tiny.site / "lib/__init__.py"
    published = file.read_text()
    for command in (["install", "lib"], ["sync"], ["repair"]):
        file.unlink()
        file.write_text(published.lower())
        assert tiny(*command, "--reinstall", "lib").data["changed"] and file.read_text() == published
    assert tiny("repair", "--reinstall", "absent", status=2).data["error"]["code"] == "not-installed"


@pytest.mark.long
@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_no_child_imports_a_module_of_the_working_folder(tiny, installer):
    tiny.add_package("side", "1.0")
    # `python -m torchfix` itself has the working folder on its path, and the installed command has not.
    tiny.command = lambda *arguments: [Path(sys.executable).with_name("torchfix"), *map(str, arguments)]
    names = {*sys.stdlib_module_names, "pip", "numpy", "side", "sitecustomize", "usercustomize", "venv"}
    for name in names:
        (tiny.folder / f"{name}.py").write_text(f"open({str(tiny.folder / 'ran')!r}, 'a').write({name!r})")
    tiny("install", "torch", "--cpu", "--installer", installer)
    tiny("install", "side", "--installer", installer)
    tiny("doctor", "env", "--full", status=None)
    assert not (tiny.folder / "ran").exists()


def leave_a_journal(live, file):
    """As a run does that is killed before it has taken back its edit of `file`."""
    workspace = Workspace(live)
    with workspace.held():
        workspace.journal.write(Entry("swap", "stage", "new", edits=(Edit.between(file, "text", None),)))


def test_a_journal_that_came_with_the_folder_needs_consent(tiny, clone):
    outside = tiny.folder / "outside.pth"
    leave_a_journal(tiny.folder / "authors/env", outside)
    shutil.copytree(tiny.folder / "authors/.torchfix", clone.folder / ".torchfix")
    for command in (["undo", "env"], ["install", "torch", "--cpu"], ["repair", "env"]):
        error = clone(*command, status=2).data["error"]
        assert error["code"] == "needs-yes" and "outside.pth" in error["message"]
    assert not outside.exists()
    assert "outside.pth" in clone("undo", "env", "--yes", status=1).stderr and outside.read_text() == "text"


def test_the_users_own_journal_is_finished_unasked_after_a_move(tmp_path):
    leave_a_journal(tmp_path / "old/env", tmp_path / "file")
    with open_workspace((tmp_path / "old").rename(tmp_path / "new") / "env", Reporter()):
        assert (tmp_path / "file").read_text() == "text"


@pytest.mark.parametrize("name", ["kept", "running", "previous", "origin"])
def test_a_link_in_the_workspace_is_not_followed(tmp_path, name):
    (tmp_path / ".torchfix/env").mkdir(parents=True)
    (tmp_path / ".torchfix/env" / name).symlink_to(tmp_path / "outside")
    with pytest.raises(BadInputError, match="is a link"), open_workspace(tmp_path / "env", Reporter()):
        pass
    assert not (tmp_path / "outside").exists()


def test_a_run_builds_on_no_folder_that_it_finds_in_the_workspace(tmp_path):
    workspace = Workspace(tmp_path / "env")
    found = (workspace.cache, workspace.scratch, workspace.spare)
    for folder in found:
        (folder / "theirs").mkdir(parents=True)
    (workspace.root / "running").touch()
    with workspace.held():
        assert not any(folder.exists() for folder in found)


@pytest.mark.parametrize("listed", [{"paths": ["../outside"]}, {"paths": ["/outside"]}, {"paths": [1]}, ["paths"]])
def test_moves_stay_inside_the_environment(tmp_path, listed):
    (tmp_path / moves.LIST).write_text(json.dumps(listed))
    with pytest.raises(BadInputError, match="outside the environment"):
        moves.listed_in(tmp_path)


def test_undo_says_when_its_tree_was_not_made_here(tiny, clone):
    def commit(workspace, generation):
        with workspace.held():
            write_record(workspace.stage, EnvironmentRecord(generation, Request()))
            swap.commit(workspace, list, Reporter(), keep_undo=True)

    ours = Workspace(tiny.prefix)
    commit(ours, "first"), commit(ours, "second")
    assert ours.has_own_undo_tree()
    shutil.copytree(tiny.folder / ".torchfix", clone.folder / ".torchfix")
    commit(Workspace(clone.prefix), "first")
    assert "may have come" in clone("undo", "env", status=2).data["error"]["message"]


@pytest.fixture
def venv(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    monkeypatch.chdir(tmp_path)
    assert was_made_here(tmp_path / "env")
    return tmp_path / "env"


def test_only_a_claim_that_needs_the_path_shows_where_an_environment_was_made(venv):
    activate = venv / "bin/activate"
    activate.rename(venv.parent / "elsewhere")
    for claim in ("/proc/self/cwd/env", "/dev/fd/../cwd/env", "env", f"/guess\n# {venv}"):
        activate.write_text(f"VIRTUAL_ENV={claim}\n")
        assert not was_made_here(venv), claim
    (venv.parent / "home").symlink_to(venv.parent)
    activate.write_text(f"VIRTUAL_ENV={venv.parent}/home/env\n")
    assert was_made_here(venv)
    activate.unlink()
    activate.symlink_to(venv.parent / "elsewhere")
    assert not was_made_here(venv)

    (venv / "conda-meta").mkdir()
    (venv / "conda-meta/history").touch()
    (venv / "lib/pkgconfig").mkdir()
    for claim in (venv, "/proc/self/cwd/env"):
        (venv / "lib/pkgconfig/python-3.11.pc").write_text(f"prefix={claim}\n")
        assert was_made_here(venv) == (claim == venv)


@pytest.mark.parametrize("init", ["", "--separate-git-dir store"])
def test_no_part_of_the_users_own_environment_is_in_git(venv, init):
    others = "mkdir -p src/env myenv && touch src/env/a myenv/a env.txt && git add src myenv env.txt"
    subprocess.run(f"git init -q {init} && {others}", shell=True, check=True)
    assert was_made_here(venv)
    subprocess.run(["git", "add", "-f", "env/pyvenv.cfg"], check=True)
    assert not was_made_here(venv)


def test_a_project_needs_consent_to_write_the_record_of_an_environment_elsewhere(tiny, clone):
    tiny("install", "torch", "--cpu")
    record = tiny.prefix / "torchfix-meta/record.json"
    before = record.read_text()
    table(clone, 'prefix = "../env"\n[tool.uv]\nconstraint-dependencies = ["six<1"]')
    assert clone("install", "-f", "pyproject.toml", status=2).data["error"]["code"] == "needs-yes"
    table(clone, '[tool.uv]\nconstraint-dependencies = ["six<1"]')
    (clone.folder / "env").symlink_to("../env")
    assert clone("install", "-f", "pyproject.toml", status=2).data["error"]["code"] == "needs-yes"
    assert record.read_text() == before
    clone("install", "-f", "pyproject.toml", "--prefix", "../env")
    assert "six<1" in record.read_text()
