"""A repair of a uv project lasts. Poetry's is in integration/test_poetry.py."""

import subprocess

import pytest

from tests.support.index import Index
from tests.support.managed import HEAD, MACHINE, Project, stock
from tests.support.tiny import tiny_torch
from tests.support.torch_index import TorchIndex
from tests.support.wheels import wheel

long = pytest.mark.long


@pytest.fixture
def site():
    with TorchIndex() as site:
        stock(site)
        yield site


@pytest.fixture
def project(tmp_path, site):
    return Project.at(tmp_path, site)


def made(project, text, *flags):
    return project.made(HEAD + text, "sync", *flags)


def lasts(project, torch, *flags):
    repaired = project.installed()
    assert repaired["torch"] == torch
    project.tool("sync", "--locked", *flags)
    assert project.installed() == repaired


def test_uv_keeps_the_repair_and_undo_takes_back_both(project):
    text = 'dependencies = [\n    "torch>=2.13",  # Why.\n    "einops",\n]\n\n[dependency-groups]\ndev = ["checker"]\n'
    before = made(project, text)
    shown = project.text("repair", *MACHINE, "--dry-run", status=1).stdout
    assert '+    "torch==2.11.0+cu128; sys_platform == ' in shown and project.state() == before

    assert project("repair", *MACHINE).data["edited"] == [str(project.file), str(project.lock)]
    lasts(project, "2.11.0+cu128")
    assert "# Why." in project.file.read_text() and {"checker", "einops"} <= set(project.installed())
    assert project.locked_torch("macos-arm64") == project.locked_torch("windows-x86_64") == ["2.13.0"]
    project("undo")
    assert project.state() == before

    project("undo")
    project.tool("add", "timm")
    assert (project.installed()["torch"], project.installed()["torchvision"]) == ("2.11.0+cu128", "0.26.0+cu128")
    assert project("doctor", "--quick").codes == []
    refusal = project("undo", status=1).data
    assert refusal["error"]["code"] == "changed-meanwhile" and project.installed()["torch"] == "2.11.0+cu128"
    assert any(line.startswith('+     "torch>=2.13",') for line in refusal["findings"][0]["evidence"])
    assert project("undo", "--no-edit").codes == ["undo-incomplete"] and "timm" in project.file.read_text()


SHAPES = {
    "only through another package": 'dependencies = ["timm"]\n',
    "in a group": 'dependencies = []\n[dependency-groups]\ndev = ["torch==2.13.0", "torchvision"]\n',
    "with markers": "dependencies = [\"torch>=2.13; sys_platform == 'linux'\", \"torch; sys_platform != 'linux'\"]\r\n",
    "overridden": 'dependencies = ["timm"]\n[tool.uv]\noverride-dependencies = ["torch==2.13.0"]\n',
    "tied to another variant": """dependencies = ["torch>=2.13", "torchvision"]
[tool.uv.sources]
torch = {{ index = "gpu", marker = "sys_platform != 'darwin'" }}
torchvision = [{{ index = "gpu", marker = "sys_platform != 'darwin'" }}]
[[tool.uv.index]]
name = "gpu"
url = "{root}/cu130"
explicit = true
""",
    "another variant comes first": 'dependencies = ["torch"]\n[[tool.uv.index]]\nurl = "{root}/cu130"\n',
}


@long
@pytest.mark.parametrize(
    ("shape", "has_torch_index"),
    [*((shape, True) for shape in SHAPES), ("only through another package", False), ("tied to another variant", False)],
)
def test_other_platforms_keep_their_torch(project, site, shape, has_torch_index):
    made(project, SHAPES[shape].format(root=site.root))
    windows = project.locked_torch("windows-x86_64")
    project("repair", *MACHINE, *["--torch-index=none"] * (not has_torch_index))
    lasts(project, "2.11.0+cu128" if has_torch_index else "2.10.0")
    assert project.locked_torch("windows-x86_64") == windows


@long
def test_only_the_installed_choice_of_torch_is_changed(project, site):
    site.publish("2.13.0", "0.28.0", "cpu")
    text = f"""dependencies = []
optional-dependencies = {{ cpu = ["torch>=2.13"], gpu = ["torch>=2.13"] }}
[tool.uv]
conflicts = [[{{ extra = "cpu" }}, {{ extra = "gpu" }}]]
sources.torch = [{{ index = "cpu", extra = "cpu" }}, {{ index = "gpu", extra = "gpu" }}]
index = [
    {{ name = "cpu", url = "{site.root}/cpu", explicit = true }},
    {{ name = "gpu", url = "{site.root}/cu130", explicit = true }},
]
"""
    made(project, text, "--extra=gpu")
    project("repair", *MACHINE)
    lasts(project, "2.11.0+cu128", "--extra=gpu")
    project.tool("sync", "--locked", "--extra=cpu")
    assert project.installed()["torch"] == "2.13.0+cpu"


@long
def test_a_workspace_with_paths_outside_it(project):
    def package(folder, name, needs):
        folder.mkdir(parents=True)
        build = 'build-system = { requires = ["uv_build"], build-backend = "uv_build" }\n'
        (folder / "pyproject.toml").write_text(f"{build}{HEAD.replace('demo', name)}dependencies = {needs}\n")
        (folder / f"src/{name}").mkdir(parents=True)
        (folder / f"src/{name}/__init__.py").touch()

    package(project.folder / "parts/model", "model", ["torch>=2.13"])
    package(project.folder / "../beside", "beside", ["einops"])
    package(project.wheels / "far", "far", [])
    sources = f'model.workspace = true\nbeside.path = "../beside"\nfar.path = "{project.wheels}/far"\n'
    text = 'dependencies = ["model", "beside", "far"]\n[tool.uv.workspace]\nmembers = ["parts/*"]\n[tool.uv.sources]\n'
    made(project, text + sources)
    assert str(project.folder / "parts/model/pyproject.toml") in project("repair", *MACHINE).data["edited"]
    lasts(project, "2.11.0+cu128")
    assert "torchfix-" not in project.lock.read_text()


@long
def test_a_python_that_the_older_torch_lacks_keeps_the_newer(project, site):
    for version, variant, pythons in (("2.12.0", "cu128", range(10, 15)), ("2.14.0", "cu130", range(10, 16))):
        for minor in pythons:
            tag = f"cp3{minor}-cp3{minor}-manylinux_2_17_x86_64"
            site.default.add(tiny_torch(version, variant, "80 86", tagged=False, tag=tag))
    made(project, 'dependencies = ["torch>=2.14"]\n')
    project("repair", *MACHINE)
    lasts(project, "2.12.0")
    assert "python_version >= '3.15'" in project.file.read_text()


@long
def test_with_no_edit_the_project_stays_until_a_later_repair(project):
    files = made(project, 'dependencies = ["torch>=2.13"]\n')[:2]
    (finding,) = project("repair", *MACHINE, "--no-edit").data["findings"]
    assert "will put torch 2.13.0 back" in finding["summary"] and project.state()[:2] == files
    assert project("doctor", "--quick").codes == ["managed-project"]
    assert project("repair", "--torch-index=none").codes == ["managed-project"] and project.state()[:2] == files
    assert project("repair").codes == []
    lasts(project, "2.11.0+cu128")
    assert not project("repair").data["changed"]


@long
def test_nothing_changes_if_the_project_cannot_be_locked_or_the_check_fails(project, site):
    site.default.add(wheel("modern", "1.0", requires=["torch>=2.13"]))
    before = made(project, 'dependencies = ["torch"]\noptional-dependencies.more = ["modern"]\n')
    run = project("repair", *MACHINE, status=1)
    assert run.data["error"]["code"] == "managed-project" and "modern" in run.stdout and project.state() == before

    before = made(project, 'dependencies = ["torch"]\n')
    project("repair", *MACHINE, "--check=false", "--attempts=1", status=1)
    assert project.state() == before
    run = project("repair", *MACHINE, f"--check=echo '# Mine.' >> {project.file}", status=None)
    assert run.data["error"]["code"] == "changed-meanwhile"
    assert project.state() == (before[0] + b"# Mine.\n", *before[1:])


@long
@pytest.mark.parametrize("victim", ["pyproject.toml", "uv.lock"])
def test_a_kill_between_the_files_is_made_good_by_the_next_command(project, victim):
    made(project, 'dependencies = ["torch>=2.13"]\n')
    hook = (
        f"lambda event, paths: event == 'os.rename' and str(paths[1]).endswith({victim!r}) and os.kill(os.getpid(), 9)"
    )
    program = f"import os, runpy, sys; sys.addaudithook({hook}); runpy.run_module('torchfix', run_name='__main__')"
    python = project.command()[0]
    killed = subprocess.run([python, "-c", program, "repair", *MACHINE], cwd=project.folder, env=project.env())
    assert killed.returncode == -9
    project("repair", *MACHINE)
    lasts(project, "2.11.0+cu128")


@long
def test_add_warns_that_uv_takes_it_back(project):
    made(project, 'dependencies = ["torch==2.10.0"]\n')
    assert "uv add" in project.text("add", "einops", *MACHINE).stderr


@long
def test_no_other_package_moves_to_another_index(project, site):
    """uv stops reading a uv.toml further up once the project has a [tool.uv]."""
    with Index() as private:
        private.add(wheel("einops", "1.0"))
        (project.wheels / "uv.toml").write_text(f'[[index]]\nurl = "{private.simple}"\n')
        before = made(project, 'dependencies = ["torch>=2.13", "einops"]\n')
        assert "einops" in project("repair", *MACHINE, status=1).data["error"]["message"]
        assert project.state() == before
        project("repair", *MACHINE, "--torch-index=none")
        lasts(project, "2.10.0")
