"""An edit stays where it was made, and `undo` says when it cannot take one back."""

import csv
import io
import os
import shutil
import subprocess
import zipfile

import pytest

from tests.support.trees import make_venv
from tests.support.wheels import wheel
from torchfix.environment.inventory import read_inventory
from torchfix.environment.layout import read_layout
from torchfix.system.files import Copier, same_content
from torchfix.transaction import clone

INSTALL = ("install", "torch==2.6.0")
LIBRARY = bytes(1 << 20)
FILES = {
    "dep/__init__.py": "P = 0.5\n",
    "dep/empty.py": "",
    "dep/config.yaml": "p: 0.5\n",
    "dep/small.dll": "0.5",
    "dep/large.dll": LIBRARY,
    "dep-1.0.data/scripts/tool": "#!python\n",
}
EDITABLE = ["__init__.py", "empty.py", "config.yaml", "small.dll"]


@pytest.fixture
def tiny(tiny):
    tiny.add_package("dep", "1.0", FILES)
    tiny.add_package("other", "1.0")
    tiny.add_package("other", "2.0")
    return tiny


def dep_in(prefix):
    return next(prefix.glob("lib/python3*/site-packages/dep"))


def edit(path, *, hide=False):
    """In place, as an editor writes. With `hide`, neither the size nor the time shows it."""
    times = path.stat()
    with path.open("r+b") as file:
        file.write(b"#")
    if hide:
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def edited_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_file() and path.read_bytes().startswith(b"#"))


def in_cache(tiny):
    (folder,) = tiny.folder.parent.glob("cache/*/uv/archive-v*/*/dep")
    return folder


def link_as_before(tiny, prefix, link):
    """What uv does, and what earlier releases left."""
    for name in EDITABLE:
        (dep_in(prefix) / name).unlink()
        link(in_cache(tiny) / name, dep_in(prefix) / name)


@pytest.mark.parametrize("mode", ["", pytest.param("symlink", marks=pytest.mark.long)])
def test_an_edit_reaches_no_other_environment_no_cache_and_no_undo_tree(tiny, mode):
    tiny.variables["UV_LINK_MODE"] = mode or None
    tiny(*INSTALL, "dep", "-p", "sibling")
    tiny(*INSTALL, "dep", "other==1")
    tiny("install", "other==2")
    for name in EDITABLE:
        edit(dep_in(tiny.prefix) / name)
    assert edited_in(dep_in(tiny.folder / "sibling")) == edited_in(in_cache(tiny)) == []
    tiny("cache", "clean")
    assert "as it was before" in tiny.text("undo", "env").stdout
    assert edited_in(dep_in(tiny.prefix)) == []
    assert (dep_in(tiny.prefix) / "large.dll").read_bytes() == LIBRARY


@pytest.mark.long
def test_files_that_an_older_state_gave_to_the_clone_are_the_live_trees_alone(tiny):
    tiny(*INSTALL, "dep", "other==1")
    tiny("install", "other==2")
    edit(tiny.site / "dep/config.yaml", hide=True)
    tiny("remove", "other")
    edit(tiny.site / "dep/__init__.py")
    assert edited_in(tiny.site / "dep") == ["__init__.py", "config.yaml"]
    assert edited_in(dep_in(tiny.folder / ".torchfix/env/previous")) == ["config.yaml"]


@pytest.mark.long
@pytest.mark.parametrize(("link", "flags"), [(os.link, ()), (os.symlink, ()), (os.link, ("--in-place",))])
def test_a_change_cuts_an_environment_off_from_the_cache_that_it_was_linked_to(tiny, link, flags):
    tiny(*INSTALL, "dep", "other==1")
    link_as_before(tiny, tiny.prefix, link)
    tiny("install", "other==2", *flags)
    for name in EDITABLE:
        edit(in_cache(tiny) / name)
    assert edited_in(tiny.site / "dep") == []
    assert tiny("undo", "env").codes == []
    assert edited_in(tiny.site / "dep") == []


def test_a_cache_that_was_edited_gives_no_edited_file(tiny):
    tiny(*INSTALL, "dep", "-p", "first")
    link_as_before(tiny, tiny.folder / "first", os.link)
    for name in (*EDITABLE, "large.dll"):
        edit(dep_in(tiny.folder / "first") / name, hide=True)
    assert len(edited_in(in_cache(tiny))) == 5
    assert tiny(*INSTALL, "dep", "--attempts", "1").data["verified"] == "import"
    assert edited_in(tiny.site / "dep") == []


@pytest.mark.long
def test_an_edited_file_is_not_taken_into_another_wheel_that_was_published_with_the_same_one(tiny, index):
    tiny(*INSTALL, "dep")
    edit(tiny.site / "dep/large.dll")
    index.add(wheel("twin", "1.0", {"twin/__init__.py": "", "twin/large.dll": LIBRARY}))
    tiny("install", "twin", PIP_NO_INDEX=None, PIP_INDEX_URL=f"{index.url}/simple")
    assert edited_in(tiny.site / "twin") == []


@pytest.mark.long
def test_bytecode_that_was_written_to_is_compiled_again(tiny):
    tiny(*INSTALL, "dep", "-p", "first")
    for bytecode in tiny.folder.parent.glob("cache/*/bytecode-v1/*/*/0"):
        edit(bytecode)
    tiny(*INSTALL, "dep")
    assert [edited_in(tiny.site / name / "__pycache__") for name in ("dep", "torch")] == [[], []]


def with_wrong_hash(built, member):
    name, content = built
    spoilt = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(spoilt, "w") as new:
        for each in old.namelist():
            new.writestr(each, old.read(each) + b"# patched by its makers\n" * (each == member))
    return name, spoilt.getvalue()


@pytest.mark.long
def test_a_wheel_that_was_published_with_a_wrong_hash_is_downloaded_once_and_is_not_an_edit(tiny, index):
    index.add(with_wrong_hash(wheel("sloppy", "1.0"), "sloppy/__init__.py"))
    tiny.variables |= {"PIP_NO_INDEX": None, "PIP_INDEX_URL": f"{index.url}/simple"}
    tiny(*INSTALL, "sloppy", "dep", "-p", "first")
    archives = set(tiny.folder.parent.glob("cache/*/uv/archive-v*/*/sloppy"))
    assert "differs from its RECORD" not in tiny.text(*INSTALL, "sloppy", "dep", "-v").stderr
    assert set(tiny.folder.parent.glob("cache/*/uv/archive-v*/*/sloppy")) == archives
    assert tiny("doctor", "env", "--hashes", "--quick").codes == []
    rows = csv.reader((tiny.site / "sloppy-1.0.dist-info/RECORD").read_text().splitlines())
    assert [row[0] for row in rows].count("sloppy/__init__.py") == 1


@pytest.mark.parametrize("flags", [(), pytest.param(("--in-place", "--no-undo", "--offline"), marks=pytest.mark.long)])
def test_repair_with_hashes_restores_every_edited_file_and_keeps_the_edits(tiny, flags):
    tiny(*INSTALL, "dep")
    for name in (*EDITABLE, "large.dll"):
        edit(tiny.site / "dep" / name, hide=True)
    assert not tiny("repair", "env").data["changed"]
    assert tiny("repair", "env", "--hashes", *flags).data["changed"]
    assert edited_in(tiny.site / "dep") == []
    assert tiny("doctor", "env", "--hashes", "--quick").codes == []
    (saved,) = tiny.folder.glob(".torchfix/env/**/lib/python3*/site-packages/dep")
    assert edited_in(saved) == sorted([*EDITABLE, "large.dll"])


def test_undo_names_a_shared_library_that_was_overwritten(tiny, tmp_path):
    if Copier(tmp_path).has_reflinks:
        pytest.skip("nothing is hard-linked here")
    tiny(*INSTALL, "dep", "other==1")
    tiny("install", "other==2")
    assert (tiny.site / "dep/large.dll").samefile(in_cache(tiny) / "large.dll")
    (tmp_path / "mine.dll").write_bytes(b"#" * len(LIBRARY))
    os.utime(tmp_path / "mine.dll", (0, 0))
    shutil.copy2(tmp_path / "mine.dll", tiny.site / "dep/large.dll")
    said = tiny.text("undo", "env").stdout
    assert "as it was before" not in said and "dep/large.dll" in said
    assert tiny("undo", "env").codes == []


@pytest.mark.long
def test_undo_names_an_edit_that_an_in_place_change_cannot_take_back(tiny):
    tiny(*INSTALL, "dep", "other==1")
    tiny("install", "other==2", "--in-place")
    edit(tiny.site / "dep/config.yaml")
    (finding,) = tiny("undo", "env").data["findings"]
    assert finding["code"] == "undo-incomplete" and "dep/config.yaml" in finding["evidence"][0]


@pytest.mark.long
def test_undo_names_an_edit_that_reached_the_undo_tree_of_an_earlier_release(tiny):
    tiny(*INSTALL, "dep", "other==1")
    tiny("install", "other==2")
    previous = tiny.folder / ".torchfix/env/previous"
    (previous / ".torchfix-seal.json").unlink()
    for prefix in (previous, tiny.prefix):
        link_as_before(tiny, prefix, os.link)
    edit(tiny.site / "dep/config.yaml")
    (finding,) = tiny("undo", "env").data["findings"]
    assert finding["summary"].endswith(": 1 file") and "dep/config.yaml" in finding["evidence"][0]
    edit(tiny.site / "dep/__init__.py")
    assert edited_in(in_cache(tiny)) == ["config.yaml"]


@pytest.mark.parametrize(
    ("most_bytes", "may_share", "is_linked"), [(5, True, True), (5, False, False), (10**9, True, False)]
)
def test_only_a_large_data_set_is_linked(tmp_path, monkeypatch, most_bytes, may_share, is_linked):
    monkeypatch.setattr(clone, "_MOST_FILES_COPIED", 3)
    monkeypatch.setattr(clone, "_MOST_BYTES_COPIED", most_bytes)
    make_venv(tmp_path / "env")
    (tmp_path / "env/train.csv").write_text("original")
    original = clone.Original.read(read_inventory(read_layout(tmp_path / "env")), tmp_path, may_share_data=may_share)
    original.clone(tmp_path / "stage")
    is_linked &= not original.copier.has_reflinks
    assert (tmp_path / "stage/train.csv").samefile(tmp_path / "env/train.csv") == is_linked
    assert not (tmp_path / "stage/pyvenv.cfg").samefile(tmp_path / "env/pyvenv.cfg")


def test_another_users_library_is_copied(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("needs root, to give a file away")
    (tmp_path / "theirs.so").write_bytes(LIBRARY)
    os.chown(tmp_path / "theirs.so", 1234, 1234)
    os.link(tmp_path / "theirs.so", tmp_path / "mine.so")
    Copier(tmp_path).unshare([str(tmp_path / "mine.so")])
    details = (tmp_path / "mine.so").stat()
    assert (details.st_uid, details.st_nlink, details.st_size) == (0, 1, len(LIBRARY))


@pytest.fixture(params=["xfs", "btrfs"])
def reflinking(request, tmp_path):
    """A file system with reflinks, on a loop device."""
    image, folder = tmp_path / "image", tmp_path / "disk"
    if os.geteuid() != 0 or not shutil.which(f"mkfs.{request.param}"):
        pytest.skip(f"needs root and mkfs.{request.param}")
    image.touch()
    os.truncate(image, 400 << 20)
    folder.mkdir()
    subprocess.run([f"mkfs.{request.param}", "-q", image], check=True, capture_output=True)
    if subprocess.run(["mount", "-o", "loop", image, folder]).returncode:
        pytest.skip("cannot mount an image")
    yield folder
    subprocess.run(["umount", "-l", folder], check=True)


@pytest.mark.long
def test_with_reflinks_even_a_library_is_an_environments_own_and_takes_no_space(tiny, reflinking):
    size = 30 << 20
    tiny.add_package("dep", "1.0", FILES | {"dep/large.dll": bytes(size)})
    tiny.variables |= {"TORCHFIX_CACHE_DIR": reflinking / "cache", "UV_LINK_MODE": "hardlink"}
    first, second = reflinking / "first", reflinking / "second"
    tiny(*INSTALL, "dep", "-p", first)
    os.sync()
    used = shutil.disk_usage(reflinking).used
    tiny(*INSTALL, "dep", "other==1", "-p", second)
    tiny("install", "other==2", "-p", second)
    os.sync()
    assert shutil.disk_usage(reflinking).used - used < size / 2

    libraries = [str(dep_in(prefix) / "large.dll") for prefix in (first, second)]
    assert same_content(*libraries)
    with open(libraries[1], "r+b") as file:
        file.seek(size // 2)
        file.write(b"#")
    assert not same_content(*libraries)
    assert tiny("undo", second).codes == []
    assert same_content(*libraries)


@pytest.mark.long
def test_a_large_library_that_was_edited_after_its_hash_was_taken_is_fetched_again(tiny):
    tiny.add_package("big", "1.0", {"big/__init__.py": "", "big/huge.dll": bytes(17 << 20)})
    tiny(*INSTALL, "big", "-p", "first")
    (library,) = tiny.folder.glob("first/lib/python3*/site-packages/big/huge.dll")
    assert library.stat().st_nlink > 1
    edit(library)
    tiny(*INSTALL, "big")
    assert edited_in(tiny.site / "big") == []
