"""An environment's packages stay with the index and the file that they came from."""

import json
import shutil
import subprocess

import pytest
from uv import find_uv_bin

from tests.support.index import Index
from tests.support.wheels import wheel


def corp(version, owner):
    return wheel("corp", version, {"corp/__init__.py": f"# {owner}\n"})


def whose(prefix):
    return next(prefix.glob("lib/python3*/site-packages/corp/__init__.py")).read_text().split()[1]


@pytest.fixture
def private(tiny, index):
    """An environment with corp from an index that is named only once. The default index has a stranger's corp."""
    index.add(corp("1.0", "stranger"))
    index.add(corp("99.0", "stranger"))
    tiny.variables |= {"PIP_INDEX_URL": index.simple, "PIP_NO_INDEX": None, "TORCHFIX_INSTALLER": "uv"}
    with Index() as server:
        server.add(corp("1.0", "ours"))
        tiny("install", "torch", "corp", "--cpu", "--index-url", server.simple)
        yield server


def test_repair_and_upgrade_take_no_namesake(tiny, private, index):
    (tiny.site / "corp/__init__.py").unlink()
    private.add(("corp-1.0-1-py3-none-any.whl", corp("1.0", "rebuilt")[1]))
    tiny("repair", "env")
    assert whose(tiny.prefix) == "ours"
    private.add(corp("2.0", "ours"))
    tiny("upgrade", "-p", "env")
    assert (tiny.installed()["corp"], whose(tiny.prefix)) == ("2.0", "ours")
    index.add(wheel("top", "1.0", requires=["corp>=50"]))
    refusal = tiny("install", "top", "--attempts", 1, status=1)
    assert f"corp came from {private.simple}" in refusal.stdout
    assert not index.bytes_of("/corp")


@pytest.mark.long
def test_every_other_way_to_fetch_a_package_keeps_its_origin(tiny, private, index):
    tiny("repair", "env", "--reinstall", "corp", "--installer", "pip")
    assert whose(tiny.prefix) == "ours"
    tiny("repair", "env", "--into", "./copy")
    assert whose(tiny.folder / "copy") == "ours"
    for folder in tiny.site.glob("corp*"):
        shutil.rmtree(folder)
    tiny("install", "corp")
    assert whose(tiny.prefix) == "ours"
    for form in ("requirements", "uv"):
        assert private.url in tiny.text("export", "env", "--format", form).stdout
    tiny("install", "corp==99.0", "--index-url", index.simple)
    assert whose(tiny.prefix) == "stranger"


@pytest.mark.long
def test_an_earlier_releases_environment_is_repaired_from_its_lock(tiny, private):
    path = tiny.prefix / "torchfix-meta/record.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"origins": None}))
    lock = path.with_name("pylock.toml")
    lock.write_text("".join(line for line in lock.read_text().splitlines(True) if not line.startswith("index =")))
    (tiny.site / "corp/__init__.py").unlink()
    tiny("repair", "env")
    assert whose(tiny.prefix) == "ours"


@pytest.mark.long
def test_an_index_that_is_gone_stops_only_what_needs_it(tiny, private, index):
    private.fault = lambda path, handler, _: not handler.answer(503)
    tiny.variables["PIP_RETRIES"] = "0"
    index.add(wheel("six", "1.0"))
    tiny("install", "six")
    assert private.simple in tiny("install", "corp>=2", status=4).data["error"]["message"]
    index.add(corp("1.0", "ours"))
    index.add(corp("100.0", "mirrored"))
    tiny("upgrade", "corp", "-p", "env")
    assert whose(tiny.prefix) == "mirrored"


def test_sync_installs_the_very_file_that_is_named(tiny):
    upstream = tiny.add(corp("1.0", "upstream"))
    patched = tiny.folder / upstream.name
    patched.write_bytes(corp("1.0", "patched")[1])
    tiny("install", "torch", "corp", "--cpu", "--lock", "upstream")
    (tiny.folder / "requirements.txt").write_text(f"corp @ {patched.as_uri()}")
    tiny("sync")
    assert whose(tiny.prefix) == "patched"
    tiny("sync", "--from-lock", "upstream")
    assert whose(tiny.prefix) == "upstream"
    assert not tiny("sync", "--from-lock", "upstream").data["changed"]
    command = ["pip", "install", "-q", "--no-cache", "--no-index", "--reinstall", "-f", tiny.folder, "-p", tiny.prefix]
    subprocess.run([find_uv_bin(), *command, "corp"], check=True)
    tiny("install", "--from-lock", "upstream")
    assert whose(tiny.prefix) == "upstream"
