"""pip's and uv's limits on which files may be installed."""

import hashlib

import pytest

import torchfix as api
from tests.support.torch_index import source_package

long = pytest.mark.long


@pytest.fixture
def plan(stocked, monkeypatch):
    """Locks the text of a requirements file. `app` and `lib` also have a source."""
    stocked.add(source_package("app", "1.0", ["lib", "shared"]))
    stocked.add(source_package("lib", "1.0"))
    monkeypatch.chdir(stocked.folder)
    for name, value in stocked.variables.items():
        monkeypatch.setenv(name, str(value))

    def run(text, **keywords):
        (stocked.folder / "r.txt").write_text(text)
        return api.plan(file="r.txt", lock="locks", **keywords).plan

    return run


def versions(plan):
    return {package.name: package.version for package in plan.packages}


def sources(tiny):
    text = (tiny.folder / "locks/pylock.toml").read_text()
    return {name for name in ("app", "lib") if f"{name}-1.0-py3" not in text}


@pytest.mark.parametrize(
    ("text", "variables", "built"),
    [
        ("--no-binary Lib", {}, {"lib"}),
        pytest.param("--no-binary :all:\n--only-binary app,shared", {}, {"lib"}, marks=long),
        pytest.param("", {"PIP_NO_BINARY": "lib", "TORCHFIX_INSTALLER": "pip"}, {"lib"}, marks=long),
        pytest.param("", {"UV_NO_BINARY_PACKAGE": "app lib"}, {"app", "lib"}, marks=long),
        pytest.param("--no-binary :none:", {"PIP_NO_BINARY": ":all:"}, set(), marks=long),
    ],
)
def test_no_binary(plan, tiny, monkeypatch, text, variables, built):
    for name in ("setuptools", "wheel"):
        tiny.add_package(name, "1.0")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    plan(f"{text}\ntorch\napp\n")
    assert sources(tiny) == built


@long
def test_only_binary_runs_no_source_and_says_why(plan, tiny, monkeypatch):
    tiny.add(source_package("lib", "2.0", code=f"open({str(tiny.folder / 'ran')!r}, 'w')"))
    monkeypatch.setenv("UV_NO_BUILD", "1")
    assert versions(plan("torch\nlib\n"))["lib"] == "1.0"
    error = tiny("plan", "lib>=2", status=1).stdout
    assert "lib may only be a wheel (UV_NO_BUILD)" in error and not (tiny.folder / "ran").exists()


def test_required_hashes_cover_torch_and_every_dependency(plan, tiny):
    def pinned(name, version):
        digest = hashlib.sha256(next(tiny.wheels.glob(f"{name}-{version}*.whl")).read_bytes()).hexdigest()
        return f"{name}=={version} --hash=sha256:{digest}\n"

    text = "--require-hashes\n" + pinned("tool", "1.0")
    with pytest.raises(api.TorchfixError, match=r"line 1.*fits shared 1.0 and torch 2.6.0"):
        plan(f"{text}torch==2.6.0 --hash=sha256:{'0' * 64}\n")
    assert versions(plan(text + pinned("shared", "1.0") + pinned("torch", "2.6.0")))["shared"] == "1.0"


@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=long)])
def test_pre_allows_the_prereleases_of_what_the_file_names(plan, tiny, installer):
    tiny.add_torch("2.7.0.dev20260101")
    for name in ("lib", "shared"):
        tiny.add_package(name, "2.0rc1")
    found = versions(plan("--pre\ntorch\nlib\ntool\n", installer=installer))
    assert (found["torch"], found["lib"], found["shared"]) == ("2.7.0.dev20260101+cpu", "2.0rc1", "1.0")


def test_uvs_constraints_hold_and_an_ignored_setting_is_named(plan, tiny, monkeypatch):
    for name in ("lib", "shared"):
        tiny.add_package(name, "2.0")
    (tiny.folder / "c.txt").write_text("lib<2\ntorch<2.6\n")
    (tiny.folder / "mine.toml").write_text('constraint-dependencies = ["shared<2"]\n')
    for name, value in {"UV_CONSTRAINT": "c.txt", "UV_CONFIG_FILE": "mine.toml", "PIP_PRE": "1"}.items():
        monkeypatch.setenv(name, value)
    locked = plan("torch\napp\n")
    assert versions(locked) == {"torch": "2.5.1+cpu", "app": "1.0", "lib": "1.0", "shared": "1.0"}
    assert "PIP_PRE is ignored." in locked.reasons
