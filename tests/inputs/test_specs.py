import pytest

from torchfix.inputs.specs import request_from
from torchfix.model.errors import BadInputError


@pytest.mark.parametrize(
    ("specs", "python"),
    [
        (["python<3.11"], (None, "<3.11")),
        (["python>=3.9", "python!=3.12.*"], (None, ">=3.9,!=3.12.*")),
        (["python=3.10"], ("3.10", None)),
        (["python=3.10", "python>=3.10.4"], ("3.10", None)),
        (["python"], (None, None)),
    ],
)
def test_python_as_a_spec(recipes, specs, python):
    request = request_from(specs, recipes)
    assert (request.python, request.python_range, request.specs) == (*python, ("torch",))


def test_a_python_range_reaches_the_plan(torchfix):
    run = torchfix("plan", "--offline", "--gpu", "A100", "python<3.11", TORCHFIX_TORCH_INDEX="http://127.0.0.1:1")
    assert int(run.data["plan"]["python"].split(".")[1]) < 11


@pytest.mark.parametrize(
    "specs",
    [
        ["python=3.10", "python=3.11"],
        ["python=3.12", "python<3.11"],
        ["~nouser/project"],
        ["~nouser/a-1-py3-none-any.whl"],
        ["http://[x/a.tar.gz"],
        ["a @ http://[x/a.tar.gz"],
        ["a; python_version ~= 'abc'"],
    ],
)
def test_a_spec_that_cannot_be_used_is_refused(recipes, specs):
    with pytest.raises(BadInputError):
        request_from(specs, recipes)


def test_a_path_in_a_deleted_working_folder(recipes, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    with pytest.raises(BadInputError, match="no longer exists"):
        request_from(["./project"], recipes)


@pytest.mark.parametrize("name", ["requirements.txt", "plugin/requirements.txt", "./base.in", "plugin/environment.yml"])
def test_a_dependency_file_is_no_spec(recipes, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plugin").mkdir()
    (tmp_path / name).touch()
    with pytest.raises(BadInputError, match="is a file, not a requirement"):
        request_from([name], recipes)
