"""A secret that an address takes from a variable is written nowhere, and is in no child's arguments."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest
from uv import find_uv_bin

from tests.support.index import Index
from tests.support.tiny import tiny_torch
from tests.support.wheels import wheel
from torchfix.model.redaction import redact
from torchfix.system.urls import expand_variables

TOKEN = "madeup9f8e7d6c5b4a"
NAME, CONTENT = wheel("corp", "1.0")


def leaks(folder, *texts):
    files = [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    in_files = [str(path) for path in files if TOKEN.encode() in path.read_bytes() or TOKEN in str(path)]
    return in_files + [text for text in texts if TOKEN in text]


def guard(index, place):
    """Serve corp only to a client that has the token in this place. Return the line that names it."""
    host = index.url.removeprefix("http://")
    root = f"/{TOKEN}" if place in ("path", "whole", "file") else ""
    index.files[f"{root}/files/{NAME}"] = CONTENT
    index.pages[f"{root}/simple/corp/"] = {NAME: f"{root}/files/{NAME}"}
    index.login = f"me:{TOKEN}" if place == "login" else None
    index.signature = TOKEN if place == "query" else None
    return {
        "login": f"--extra-index-url http://me:${{TOKEN}}@{host}/simple\ncorp",
        "path": f"--extra-index-url {index.url}/${{TOKEN}}/simple\ncorp",
        "query": f"--extra-index-url {index.simple}?signature=${{TOKEN}}\ncorp",
        "whole": "--extra-index-url ${TOKEN}\ncorp",
        "file": f"corp @ {index.url}/${{TOKEN}}/files/{NAME}",
    }[place]


@pytest.mark.parametrize(
    "place", ["path", *(pytest.param(place, marks=pytest.mark.long) for place in ("login", "query", "whole", "file"))]
)
def test_a_variable_stays_a_name_and_still_installs(tiny, index, tmp_path, place):
    (tiny.folder / "requirements.txt").write_text(guard(index, place))
    value = f"{index.url}/{TOKEN}/simple/" if place == "whole" else TOKEN
    with Index() as default:
        tiny.variables |= {
            "PIP_INDEX_URL": default.simple,
            "PIP_NO_INDEX": None,
            "TOKEN": value,
            "TORCHFIX_INSTALLER": "uv",
        }
        # An export names PyTorch's index for a +cpu build, so a local one stands in for that.
        tiny.variables["TORCHFIX_TORCH_INDEX"] = default.whl
        default.add(tiny_torch(), "cpu")
        run = tiny("sync", "--cpu", "--lock", "lock", "-v")
        exports = {
            form: tiny.text("export", "env", "--format", form).stdout for form in ("requirements", "uv", "dockerfile")
        }
        assert not leaks(tmp_path, run.stdout, run.stderr, *exports.values())
        assert "https://" not in "".join(exports.values())

        empty = {"TORCHFIX_CACHE_DIR": tmp_path / "empty"}
        error = tiny("install", "--from-lock", "lock", "-p", "again", status=2, TOKEN=None, **empty).data["error"]
        assert "needs the variable TOKEN, which is not set" in error["message"]
        tiny("install", "--from-lock", "lock", "-p", "again", **empty)
        assert not leaks(tmp_path)

        (tiny.folder / "pyproject.toml").write_text(exports["uv"])
        command = [
            find_uv_bin(),
            "pip",
            "compile",
            "-q",
            "--no-cache",
            "pyproject.toml",
            "--default-index",
            default.simple,
        ]
        subprocess.run(command, cwd=tiny.folder, env=tiny.env(), check=True, stdout=subprocess.DEVNULL)
        script = exports["dockerfile"].partition("RUN --mount=type=secret,id=TOKEN,env=TOKEN")[2].partition("\nRUN")[0]
        script = script.replace("python -m pip install", f"{sys.executable} -m pip install --target image")
        subprocess.run(["sh", "-c", script], cwd=tiny.folder, env=tiny.env(), check=True)
        assert (tiny.folder / "image/corp").is_dir()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize(
    ("installer", "place"),
    [("uv", "login"), *(pytest.param(*case, marks=pytest.mark.long) for case in [("pip", "login"), ("uv", "path")])],
)
def test_git_gets_its_token_without_an_argument(tiny, index, tmp_path, tmp_path_factory, installer, place):
    source = tmp_path_factory.mktemp("source")
    (source / NAME).write_bytes(CONTENT)
    (source / "pyproject.toml").write_text('[build-system]\nrequires = []\nbuild-backend = "b"\nbackend-path = ["."]\n')
    (source / "b.py").write_text(
        f"import shutil\ndef build_wheel(to, *a, **k): shutil.copy({NAME!r}, to); return {NAME!r}"
    )
    script = "git init -q . && git add . && git -c user.name=a -c user.email=a@b commit -qm a && git update-server-info"
    subprocess.run(script, shell=True, cwd=source, check=True)
    index.serve_folder(source / ".git", f"/{TOKEN}/corp.git" if place == "path" else "/corp.git")
    address = f"{index.url}/${{TOKEN}}/corp.git"
    if place == "login":
        index.login = f"oauth2:{TOKEN}"
        address = index.url.replace("://", "://oauth2:${TOKEN}@") + "/corp.git"
    shim = tmp_path / "shim/git"
    shim.parent.mkdir()
    shim.write_text(f'#!/bin/sh\necho "$*" >> {tmp_path}/arguments\nexec {shutil.which("git")} "$@"\n')
    shim.chmod(0o755)
    (tmp_path / "gitconfig").write_text(f"[credential]\nhelper = store --file {tmp_path}/stored\n")
    (tiny.folder / "requirements.txt").write_text(f"corp @ git+{address}")
    tiny.variables |= {"TOKEN": TOKEN, "PATH": f"{shim.parent}:{os.environ['PATH']}", "TORCHFIX_INSTALLER": installer}
    tiny.variables["GIT_CONFIG_GLOBAL"] = tmp_path / "gitconfig"

    run = tiny("sync", "--cpu", "-v")
    assert address in tiny.text("export", "env").stdout
    (tiny.site / "corp/__init__.py").unlink()
    tiny("repair", "env", "--no-cache")
    assert (tiny.site / "corp/__init__.py").exists() and (tmp_path / "arguments").read_text()
    # git itself notes where it fetched from.
    assert [leak for leak in leaks(tmp_path, run.stdout, run.stderr) if place == "login" or "/git-v" not in leak] == []


@pytest.mark.parametrize(
    ("written", "seen", "stored"),
    [
        (
            "https://a.example/${SHORT}/simple",
            "https://a.example/1/files/1/x.whl",
            "https://a.example/${SHORT}/files/1/x.whl",
        ),
        ("https://b.example/${SHORT}/simple", "https://b.example/10/x.whl", "https://b.example/10/x.whl"),
        ("https://${TOKEN}@c.example/", f"https://cdn.example/{TOKEN}/x.whl", "https://cdn.example/${TOKEN}/x.whl"),
        ("https://me:${ODD}@d.example/", "https://me:p%2Fa%23ss@d.example/x", "https://me:${ODD}@d.example/x"),
        ("https://${SHORT}:typed@e.example/", "https://1:typed@e.example/x", "https://${SHORT}@e.example/x"),
        ("https://f.example/?k=${SHORT}", "https://f.example/x.whl?k=1", "https://f.example/x.whl?k=${SHORT}"),
        ("https://g.example/t/${TOKEN}/c", f"https://g.example/t/{TOKEN}/c/x", "https://g.example/t/${TOKEN}/c/x"),
        ("https://h.example/${TOKEN}", f"file:///{TOKEN}/x.whl", f"file:///{TOKEN}/x.whl"),
    ],
)
def test_only_what_a_variable_filled_in_is_turned_back(monkeypatch, written, seen, stored):
    monkeypatch.setattr("torchfix.model.redaction._written_as", {})
    for name, value in {"SHORT": "1", "TOKEN": TOKEN, "ODD": "p/a#ss"}.items():
        monkeypatch.setenv(name, value)
    expand_variables(written)
    assert redact(seen) == redact(stored) == stored


def test_an_index_cannot_put_a_variable_into_a_lock(tiny, index):
    index.files[f"/${{TOKEN}}/{NAME}"] = CONTENT
    page = f'<a href="/${{TOKEN}}/{NAME}?a=${{TOKEN}}">{NAME}</a>'.encode()
    index.fault = lambda path, handler, _: (
        path == "/simple/corp/" and not handler.answer(200, page, Content_Type="text/html")
    )
    tiny("plan", "torch", "corp", "--cpu", "--attempts", 1, "--lock", "lock", "--index-url", index.simple, TOKEN=TOKEN)
    assert "${" not in (tiny.folder / "lock/pylock.toml").read_text()
    assert not index.bytes_of(TOKEN)


def test_a_login_stays_out_of_the_arguments_of_the_pip_that_serves_a_build(tiny, index, tmp_path):
    built = tiny.add_package("source", "1.0").rename(tmp_path / "source-1.0-py3-none-any.whl")
    backend = f"import shutil\ndef build_wheel(to, *_, **__): return shutil.copy({str(built)!r}, to).split('/')[-1]"
    index.add(wheel("maker", "1.0", {"maker/__init__.py": backend}))
    index.login = f"me:{TOKEN}"
    (tiny.folder / "source").mkdir()
    (tiny.folder / "source/pyproject.toml").write_text('[build-system]\nrequires = ["maker"]\nbuild-backend = "maker"')
    url = index.simple.replace("://", "://me:${TOKEN}@")
    arguments = ("install", "torch", "./source", "--cpu", "--installer", "pip", "--index-url", url)
    seen = set()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(tiny, *arguments, TOKEN=TOKEN)
        while wait([run], timeout=0.05).not_done:
            seen |= {" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])}
    assert run.result().data["changed"] and any(line.endswith(" maker") for line in seen)
    assert [line for line in seen if TOKEN in line and line.endswith(" maker")] == []
