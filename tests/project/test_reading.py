"""What is read from a folder. None of it is run, and no source is asked."""

import json
import os
import subprocess

import pytest

from torchfix.catalog.recipes import load_recipes
from torchfix.model.errors import BadInputError
from torchfix.project.patch import patch_for
from torchfix.project.reading import read_project


@pytest.fixture
def read(tmp_path):
    def read(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_project(tmp_path, load_recipes())

    return read


def asked(reading):
    return {line.text for line in reading.declared.pip}


def notebook(*cells):
    return json.dumps({"cells": [{"cell_type": "code", "source": [cell]} for cell in cells]})


@pytest.mark.parametrize(
    ("files", "packages"),
    [
        ({"train.py": "import os, cv2, yaml\nfrom sklearn import svm"}, {"opencv-python", "pyyaml", "scikit-learn"}),
        ({"train.py": "import clip, some_stranger"}, set()),
        ({"train.py": "import datasets", "datasets.py": "import scipy"}, {"scipy"}),
        ({"train.py": "import datasets", "datasets/a.csv": ""}, {"datasets"}),
        ({"train.py": "import sys\nsys.path.append('lib')\nimport timm", "lib/timm/__init__.py": ""}, set()),
        ({"train.py": "try:\n    import wandb\nexcept ImportError:\n    wandb = None"}, set()),
        ({"train.py": "import numpy", "tests/test_it.py": "import pytest", "docs/conf.py": "import sphinx"}, {"numpy"}),
        ({"main.py": "import numpy", "ft/trainer.py": "from .utils import a, b\nimport optuna"}, {"numpy"}),
        ({"train.py": "import numpy", "INSTALL.md": "pip install sentencepiece"}, {"numpy", "sentencepiece"}),
        ({"train.py": "def log():\n    import tensorflow, wandb"}, {"wandb"}),
        ({"train.py": "import torch.utils.tensorboard"}, {"torch", "tensorboard", "setuptools", "six"}),
        ({"train.py": "import timm\nassert timm.__version__ == '0.3.2'"}, {"timm==0.3.2"}),
        (
            {"train.py": "import timm", "README.md": "```\n$ pip install -U timm==0.4.5 && rm -rf ~\n```"},
            {"timm==0.4.5"},
        ),
        ({"train.py": "import timm", "README.md": "`pip install timm==1`", "requirements.txt": "timm<1"}, {"timm<1"}),
        ({"train.py": "import timm", "README.md": "pip\xa0install\xa0timm==1"}, {"timm==1"}),
        ({"train.py": "import tqdm", "Dockerfile": "FROM x\nRUN pip install \\\n  tqdm==4.1"}, {"tqdm==4.1"}),
        ({"demo.ipynb": notebook("!pip install einops==0.3\n", "import einops")}, {"einops==0.3"}),
        ({"train.py": "import timm", "bench/run.py": "", "bench/requirements.txt": "timm<1\nray"}, {"timm<1"}),
        ({"train.py": "import timm", "env/requirements.txt": "timm<1\nray"}, {"timm<1", "ray"}),
        ({"src/train.py": "import timm", "src/requirements.txt": "timm<1\nray"}, {"timm<1", "ray"}),
        ({"train.py": "import cv2", "requirements.txt": "opencv-python-headless"}, {"opencv-python-headless"}),
        (
            {"train.py": "", "requirements.txt": "sklearn\nargparse\ntorch==1.7.1+cu110"},
            {"scikit-learn", "torch==1.7.1"},
        ),
        ({"train.py": "import scipy", "requirements.txt": "numpy<2\nwhat is this"}, {"numpy<2", "scipy"}),
        (
            {"train.py": b"\xef\xbb\xbfimport numpy\r\n", "requirements.txt": "tqdm\r\n".encode("utf-16")},
            {"numpy", "tqdm"},
        ),
        ({"train.py": "import numpy\ndef broken(:\n"}, {"numpy"}),
    ],
)
def test_which_packages_are_asked_for(read, files, packages):
    assert asked(read(files)) == packages


def test_every_use_has_its_place_and_weight(read):
    code = "import numpy as np\nfrom sklearn.preprocessing import OneHotEncoder as E\nx = np.float_\n"
    code += "def f(np=None):\n    np.mine\n    E(sparse=False)\n"
    uses = {str(use): (use.where, use.weight) for use in read({"train.py": code}).project.uses}
    assert uses["numpy.float_"] == ("train.py:3", "required")
    assert uses["sklearn.preprocessing.OneHotEncoder(sparse=)"] == ("train.py:6", "wanted")
    assert "numpy.mine" not in uses


@pytest.mark.parametrize(
    ("code", "pythons"),
    [("match 1:\n    case 1: pass", ">=3.10"), ("from collections import Iterable", "<3.10"), ("import imp", "<3.12")],
)
def test_the_python_that_the_code_needs(read, code, pythons):
    assert read({"train.py": code}).declared.python == pythons


def test_the_date_is_that_of_the_last_statement(read, tmp_path):
    def commit(year, files):
        read(files)
        variables = {**os.environ, "GIT_AUTHOR_DATE": f"{year}-01-01T00:00:00Z"}
        for command in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "x"]):
            subprocess.run(["git", *command], cwd=tmp_path, env=variables, check=True, capture_output=True)

    assert read({"train.py": "import numpy\n"}).project.date is None
    commit(2020, {})
    commit(2021, {"requirements.txt": "numpy"})
    commit(2025, {"README.md": "A typo is corrected.", "train.py": "import numpy\nprint()"})
    assert read({}).project.date == 1609459200


def test_what_is_missing_from_the_clone_is_named(read):
    files = {"train.py": "from ops.fast import kernel", "ops/__init__.py": "", ".gitmodules": "  path = third/x"}
    findings = read({**files, "ops/setup.py": "CUDAExtension('a', [])"}).findings
    assert [finding.code for finding in findings] == ["module-missing", "module-missing", "source-unread"]
    assert findings[0].uses[0].where == "train.py:1" and "third/x" in findings[1].summary


@pytest.mark.parametrize(
    ("files", "cause"), [({"notes.txt": ""}, "no Python code"), ({"train.py": "print 'epoch'"}, "Python 2")]
)
def test_a_folder_that_cannot_be_set_up(read, files, cause):
    with pytest.raises(BadInputError, match=cause):
        read(files)


def test_environments_data_and_link_loops_are_skipped(read, tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "self.py").symlink_to("self.py")
    data = {f"data/{number}.txt": "" for number in range(2001)}
    reading = read({"train.py": "import numpy", "venv/pyvenv.cfg": "", "venv/train.py": "import scipy", **data})
    assert asked(reading) == {"numpy"}
    assert "Skipped 1 virtual environment and 1 data folder." in reading.declared.notes


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_patch_applies_and_the_result_runs(read, tmp_path, newline):
    code = newline.join(["from torch._six import inf, string_classes", "print(inf, isinstance('é', string_classes))"])
    patch = patch_for(tmp_path, read({"my train.py": code}).project.uses, load_recipes())
    assert (tmp_path / "my train.py").read_bytes() == code.encode()
    subprocess.run(["git", "apply", "-"], input=patch, cwd=tmp_path, check=True)
    ran = subprocess.run(["python3", "my train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert ran.stdout == "inf True\n", ran.stderr
