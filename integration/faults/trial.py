"""One change to one real environment, made again and again under faults."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import ClassVar

import psutil

from integration.support.channels import Channel
from integration.support.tools import python, remove, sh
from tests.support.tools import BUILD_REQUIREMENTS, Project, add_compiler, add_ffmpeg, add_nvcc, decoder_wheel
from tests.support.torch_index import TINY_NUMPY
from torchfix.transaction.workspace import SEAL

CHANGES = {
    "install": ("install", "pytorch=2.0.0=cpu_generic*", "numpy<2", "--replace"),
    "repair": ("repair", "env"),
    "in-place repair": ("repair", "env", "--in-place"),
    "undo": ("undo", "env"),
    "in-place undo": ("undo", "env"),
    "remove": ("remove", "six", "-p", "env"),
    "upgrade": ("upgrade", "six", "-p", "env"),
    "sync": ("sync", "-p", "env", "-f"),
}
REVISIONS = ("remove", "upgrade", "sync")
"""These start from a repaired environment with an old six, and with an undo tree that the change deletes."""
FILES = {
    "pip": ("requirements.txt", "torch==2.0.0\nnumpy<2\nidna\n"),
    "conda": ("environment.yml", "dependencies: [python=3.11, pytorch=2.0.0=cpu_generic*, numpy<2, idna]\n"),
}
ROUTES = {"pip": ("--route", "pip"), "conda": ("--route", "conda", "--python", "3.11")}
_COMPUTE = "import torch; print(torch.ones(2).sum().item())"


def _walk(folder, below=""):
    for entry in list(os.scandir(folder)):
        yield below + entry.name, entry
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(entry, f"{below}{entry.name}/")


def _slim(prefix):
    """Takes the headers and terminal descriptions out of a conda environment, and out of its records.

    They are half of its files. Nothing reads them, and each fault copies, lists and deletes the tree several times.
    """
    folders = ("include/", "share/terminfo/", "lib/terminfo", "lib/python3.11/site-packages/torch/include/")
    remove(*(prefix / folder for folder in folders))
    for path in prefix.glob("conda-meta/*.json"):
        record = json.loads(path.read_text())
        details = record["paths_data"]
        details["paths"] = [entry for entry in details["paths"] if not entry["_path"].startswith(folders)]
        record["files"] = [name for name in record["files"] if not name.startswith(folders)]
        path.write_text(json.dumps(record))


def listing(tree):
    """Each path with its mode, size and time. torchfix never edits a file, so a changed one differs in these."""
    found = {}
    for name, entry in _walk(tree):
        details = entry.stat(follow_symlinks=False)
        content = os.readlink(entry) if entry.is_symlink() else details.st_size if entry.is_file() else None
        found[name] = (details.st_mode, content, details.st_mtime_ns if isinstance(content, int) else None)
    return found


def _shape(files):
    """What two builds of one plan have in common. The installers' notes depend on where they had a package from."""
    varies = re.compile(r"\.pyc$|^(torchfix|conda)-meta/|/RECORD$")
    kept = (name for name in files if not name.endswith(("/uv_cache.json", "/uv_build.json")))
    return {name: files[name][: 1 if varies.search(name) else 2] for name in kept}


def tripwire(*arguments):
    return [
        shutil.which("setsid"),
        "-w",
        sys.executable,
        str(Path(__file__).with_name("tripwire.py")),
        *map(str, arguments),
    ]


class Trial:
    """The environment starts with NumPy 2 under a torch for NumPy 1, and a file of its user's."""

    _prepared: ClassVar = {}
    """Each is made once. All use one path, since environments hold their own."""

    def __init__(self, torchfix, shop, route, change, record):
        self.torchfix, self.env, self.change, self.record = torchfix, shop.env, change, record
        self.workspace = self.env.parent / ".torchfix"
        self.template = self.env.parent.with_name(f"{route} {change}")
        self.command = CHANGES[change] + (ROUTES[route] if change == "install" else ())
        if change == "sync":
            file = self.template.with_name(FILES[route][0])
            file.write_text(FILES[route][1])
            self.command += (file,)
        if self.template not in self._prepared:
            self._prepared[self.template] = self._prepare(shop, route)
        self.old, self.new, self.seconds = self._prepared[self.template]
        self.reset()

    def _prepare(self, shop, route):
        if route == "pip":
            shop.venv_with_cpu_torch()
        else:
            shop.conda_with_cpu_torch()
            _slim(self.env)
        shop.add("numpy>=2")
        (self.env / "notes.txt").write_text("mine")
        assert python(self.env, _COMPUTE, env={"PYTHONDONTWRITEBYTECODE": ""}) == "2.0"
        if "undo" in self.change:
            self.torchfix(*CHANGES[self.change.replace("undo", "repair")])
        if self.change in REVISIONS:
            self.torchfix(*CHANGES["repair"])
            shop.add("six==1.15.0")
        return self._measure(_COMPUTE, "2.0")

    def _measure(self, code, answer):
        """Saves the template, and makes the change once with no fault."""
        sh("cp", "-al", self.env.parent, self.template)
        old = listing(self.env)
        self.run()
        new = _shape(listing(self.env))
        assert new != _shape(old) and python(self.env, code) == answer
        return old, new, self.seconds

    def run(self, **settings):
        start = time.monotonic()
        run = self.torchfix(*self.command, **settings)
        if run.data.get("changed"):
            self.seconds = time.monotonic() - start
        return run

    def reset(self):
        remove(self.env, self.workspace)
        same_disk = self.template.stat().st_dev == self.env.parent.stat().st_dev
        sh("cp", "-al" if same_disk else "-a", f"{self.template}/.", self.env.parent)

    def state(self):
        if not self.env.exists():
            return "absent"
        now = listing(self.env)
        # An undo tree becomes live with its list of files, which the end of that run or the next one deletes.
        if (self.workspace / "env/journal.json").exists():
            now.pop(SEAL, None)
        # Both of these have been seen to compute.
        return "old" if now == self.old else "new" if _shape(now) == self.new else "mixed"

    def assert_is_new(self):
        assert _shape(listing(self.env)) == self.new

    def survived(self, fault, *, only=("old", "new"), or_after_a_kill=(), **settings):
        """The guarantee: it is wholly old or new, the next run succeeds, and nothing is lost or left behind."""
        state = self.state()
        moving = ("mixed",) if "in-place" in self.change and (self.workspace / "env/journal.json").exists() else ()
        assert state in (*only, *or_after_a_kill, *moving), fault
        if self.change == "remove":
            # Once six has gone, the run finishes the swap and then finds nothing to remove.
            run = self.run(status=None, **settings)
            assert run.status == 0 or (state != "old" and "not installed" in run.data["error"]["message"]), run.summary
        else:
            self.run(**settings)
        # A second undo is a redo.
        if "undo" not in self.change or self.state() != "old":
            self.assert_is_new()
        assert {path.name for path in self.workspace.glob("*/*")} <= {"lock", "origin", "previous", "kept"}, fault
        copies = [self.env, self.workspace / "env/previous", *self.workspace.glob("env/kept/*")]
        assert any((tree / "notes.txt").exists() for tree in copies), fault
        self.record(fault, state)
        self.reset()

    def ended_cleanly(self, fault):
        """All is as it was at the start, so the run that follows is the next run."""
        assert self.state() == "old", fault
        assert {path.name for path in self.workspace.glob("*/*")} <= {"lock", "origin", "previous"}, fault
        self.record(fault, "old")


class ToolTrial(Trial):
    """A change that fetches tools into an empty cache: FFmpeg for the environment, or a compiler and nvcc for a build.

    torch and the tools are stand-ins. They are downloaded, unpacked and fitted as the real ones are.
    """

    def __init__(self, tiny, index, folder, tool, record):
        self.torchfix, self.env, self.change, self.record = tiny, tiny.prefix, "install", record
        self.workspace, self.template, self.cache = (
            tiny.folder / ".torchfix",
            folder / "template",
            folder / "disk/cache",
        )
        channel = Channel(folder / "channel")
        add_ffmpeg(channel, 8, folder / "ffmpeg"), add_compiler(channel, "12.4.0"), add_nvcc(channel, "12.8")
        index.serve_folder(channel.folder, "/tools")
        (folder / "path").mkdir()
        (folder / "condarc").write_text("remote_read_timeout_secs: 2\nremote_max_retries: 0\n")
        tiny.variables |= {"PATH": folder / "path", "CUDA_HOME": folder / "path", "CC": None, "CXX": None}
        tiny.variables |= {"TORCHFIX_CHANNEL": f"{index.url}/tools", "CONDARC": folder / "condarc"}
        tiny.variables |= {"TORCHFIX_CACHE_DIR": self.cache, "TORCHFIX_GPU": "A100", "TORCHFIX_DRIVER": "580"}
        tiny.add_torch("2.10.0", "cu128", "80")
        tiny.add(decoder_wheel("0.10.0", 8))
        for name in BUILD_REQUIREMENTS:
            tiny.add_package(name, "1.0")
        tiny.add_package("numpy", "2.0", {"numpy/__init__.py": TINY_NUMPY})
        tiny("install", "torch")
        (self.env / "notes.txt").write_text("mine")
        if tool == "ffmpeg":
            self.command = ("install", "torchcodec")
            self.old, self.new, self.seconds = self._measure("import torchcodec; print(torchcodec.FFMPEG)", "8")
        else:
            (folder / "source").mkdir()
            self.command = ("install", Project(folder / "source/ops").folder)
            self.old, self.new, self.seconds = self._measure("import ops; ops.main()", "ran")
        self.reset()

    def reset(self):
        """The run before this one had the cache to itself, so it has swept what a fault left there."""
        assert list(self.cache.rglob(".*.part")) == []
        remove(self.cache)
        super().reset()


_USE_WHAT_IS_THERE = """
import glob, importlib, importlib.metadata, importlib.util, os, subprocess, sys, torch
for name in [f"link{number}" for number in range(8)]:
    if importlib.util.find_spec(name):
        importlib.import_module(name)
for entry in importlib.metadata.entry_points(group="plugins"):
    entry.load()
for program in sorted(glob.glob(f"{sys.prefix}/bin/link*"))[:1]:
    subprocess.run([program], check=True)
print(torch.ones(2).tolist())
"""


class AdditionTrial(Trial):
    """Eight packages, each of which imports the next, are added to a stand-in torch.

    Each has a folder, a private module, a part of a namespace, a plugin and a command. The last has a .pth file.
    """

    def __init__(self, tiny, folder, record):
        self.torchfix, self.env, self.change = tiny, tiny.prefix, "addition"
        self.record = lambda fault, state: record(f"{fault}, in an addition", state)
        self.workspace, self.template = tiny.folder / ".torchfix", folder / "template"
        names = [f"link{number}" for number in range(8)]
        for name, *needs in (names[start : start + 2] for start in range(8)):
            imports = ", ".join([f"{name}.core", f"_{name}", *needs, *(f"chain.{each}" for each in needs)])
            files = {f"{name}/__init__.py": f"import {imports}\ndef main(): pass\n", f"{name}/core.py": ""}
            files |= {f"_{name}.py": "", f"chain/{name}/__init__.py": ""}
            files |= {} if needs else {f"{name}.pth": "import link0\n"}
            entries = f"{name} = {name}:main\n[plugins]\n{name} = {name}"
            tiny.add_package(name, "1.0", files, requires=needs, scripts=entries)
        tiny("install", "torch")
        (self.env / "notes.txt").write_text("mine")
        self.command = ("add", "link0", "-p", "env")
        self.old, self.new, self.seconds = self._measure(_USE_WHAT_IS_THERE, "[1.0, 1.0]")
        self.reset()

    def survived(self, fault):
        """The guarantee: no file that was there has changed, and all that is there works."""
        now = listing(self.env)
        assert [name for name in self.old if now.get(name) != self.old[name] and "torchfix-meta" not in name] == []
        used = subprocess.run([self.env / "bin/python", "-Bc", _USE_WHAT_IS_THERE], capture_output=True, text=True)
        assert (used.stdout, used.stderr) == ("[1.0, 1.0]\n", ""), fault
        super().survived(fault, or_after_a_kill=["mixed"])


def assert_all_end(processes):
    alive = psutil.wait_procs(processes, timeout=5)[1]
    assert [each.cmdline() for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
