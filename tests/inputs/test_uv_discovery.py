"""uv's settings are found in the folder in which uv itself finds them."""

import os
import re
import subprocess

import pytest
from uv import find_uv_bin

from torchfix.inputs.tool_indexes import uv_settings_around

PROJECT = '[project]\nname = "app"\nversion = "1"\n'


def index(name, table=""):
    return f'[[{table}index]]\nurl = "http://127.0.0.1:9/from-{name}"\n'


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, {"top"}),
        ({"repo/app/pyproject.toml": PROJECT, "repo/.git/HEAD": ""}, {"top"}),
        ({"repo/app/pyproject.toml": PROJECT, "repo/uv.toml": index("repo")}, {"repo"}),
        ({"repo/app/pyproject.toml": PROJECT, "repo/pyproject.toml": index("repo", "tool.uv.")}, {"repo"}),
        ({"repo/app/pyproject.toml": f"{PROJECT}[tool.uv]"}, set()),
        ({"repo/app/pyproject.toml": PROJECT, "repo/pyproject.toml": '[tool.uv.workspace]\nmembers = ["app"]'}, set()),
    ],
)
def test_the_nearest_settings_count(tmp_path, files, expected):
    for name, text in {"uv.toml": index("top"), "repo/app/requirements.txt": "", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    folder = tmp_path / "repo/app"
    command = [find_uv_bin(), "lock", "--show-settings"]
    uvs = subprocess.check_output(command, cwd=folder, env={"HOME": str(tmp_path)}, text=True)
    ours = " ".join(source.url for source in uv_settings_around(folder / "requirements.txt").sources)
    assert set(re.findall(r"/from-(\w+)", ours)) == set(re.findall(r"/from-(\w+)", uvs)) == expected


@pytest.mark.skipif(os.name == "nt" or os.geteuid() != 0, reason="Only root can give a file away")
def test_another_users_settings_in_a_shared_folder_do_not(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "uv.toml").write_text(index("top"))
    os.chown(tmp_path / "uv.toml", 12345, 12345)
    tmp_path.chmod(0o1777)
    found = uv_settings_around(tmp_path / "app/requirements.txt")
    assert not found.sources and "is not used" in found.notes[0]
