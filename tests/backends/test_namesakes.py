"""A private package is not lost: not to a public one of its name, and not with the last tree that holds it."""

import pytest

from tests.support.index import Index
from tests.support.wheels import LINUX, sdist, wheel


def corp(owner, **settings):
    return wheel("corp", "1.0", {"corp/__init__.py": "", "corp/core.py": f"# {owner}"}, **settings)


def whose(tiny):
    return (tiny.site / "corp/core.py").read_text().split()[1]


@pytest.fixture
def tiny(tiny, index):
    """The default index has a stranger's corp."""
    index.add(corp("stranger"))
    tiny.variables |= {"PIP_INDEX_URL": index.simple, "PIP_NO_INDEX": None, "TORCHFIX_CPU": "1"}
    return tiny


@pytest.fixture
def private():
    with Index() as server:
        server.add(corp("ours"))
        yield server


def install_by_hand(tiny, built):
    tiny("install", "torch")
    file = tiny.add(built)
    tiny.pip_install("corp")
    file.unlink()


def test_a_lock_and_a_replacement_keep_the_source(tiny, private):
    (tiny.folder / "requirements.txt").write_text("torch\ncorp\n")
    tiny("install", "torch", "corp", "--index-url", private.simple)
    tiny("install", "torch", "corp", "--replace")
    assert whose(tiny) == "ours"
    tiny("lock")
    tiny.prefix.rename(tiny.folder / "elsewhere")
    tiny("lock", "--upgrade")
    assert f"{private.url}/files/simple/corp" in (tiny.folder / "pylock.toml").read_text()


def test_a_build_that_another_installer_brought_is_not_taken_for_the_public_one(tiny, index, private):
    index.ranges = False
    install_by_hand(tiny, corp("ours"))
    tiny("install", "corp", "--lock", "locks", status=1)
    index.add(wheel("corp", "2.0"))
    assert tiny("install", "corp>1", status=1).data["error"]["code"] == "hash-mismatch"
    (tiny.site / "corp/core.py").unlink()
    assert "--reinstall corp --index-url URL" in tiny("repair", "env", status=1).data["error"]["hint"]
    tiny("repair", "env", "--into", "./copy", PIP_EXTRA_INDEX_URL=private.simple)
    assert next(tiny.folder.glob("copy/lib/*/*/corp/core.py")).read_text() == "# ours"
    tiny("repair", "env", "--reinstall", "corp", "--index-url", index.simple)
    assert whose(tiny) == "stranger"


@pytest.mark.long
def test_a_wheel_that_was_compiled_from_the_public_source_is_no_private_build(tiny, index):
    index.add(corp("published", tag=LINUX))
    index.add(sdist("corp", "1.0"))
    install_by_hand(tiny, corp("compiled", tag="py3-none-linux_x86_64"))
    tiny("repair", "env", "--reinstall", "corp")
    assert whose(tiny) == "published"


def test_a_last_copy_is_kept_if_its_index_needs_a_variable_that_is_not_set(tiny, private):
    private.pages["/simple/corp/"] = {"corp-1.0-py3-none-any.whl": "/simple/corp/corp-1.0-py3-none-any.whl"}
    private.files["/simple/corp/corp-1.0-py3-none-any.whl"] = corp("ours")[1]
    tiny("install", "torch", "corp", "--index-url", private.url + "/${TOKEN}", TOKEN="simple")
    tiny("remove", "corp", "--no-undo")
    assert (tiny.folder / ".torchfix/env/kept").exists()
