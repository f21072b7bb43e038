"""A real uv or Poetry project whose torch needs a newer driver than the machine has."""

import os
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

from tests.support.tiny import Tiny, tiny_torch
from tests.support.torch_index import TAGS, TINY_VISION
from tests.support.wheels import wheel
from torchfix.environment.projects import locked_versions
from torchfix.model.specs import holds

MACHINE = ("--gpu", "RTX 4090", "--driver", "570")
HEAD = '[project]\nname = "demo"\nversion = "0"\nrequires-python = ">=3.10"\n'


def stock(site):
    """The default index has torch 2.10 for CUDA 12 and 2.13 for CUDA 13. Only PyTorch's has 2.11 for CUDA 12."""
    for torch, vision, variant in (("2.10.0", "0.25.0", "cu128"), ("2.13.0", "0.28.0", "cu130")):
        cudnn = f"nvidia-cudnn-{variant[:4]}"
        site.default.add(wheel(cudnn, "9.0", {"nvidia/cudnn/__init__.py": f"FOR = {variant!r}"}))
        for platform, tag in TAGS.items():
            needs = ["filelock", f"{cudnn}==9.0; sys_platform == 'linux'"]
            kind = (variant, "80 86 90") if platform.startswith("linux") else ("cpu",)
            site.default.add(tiny_torch(torch, *kind, tagged=False, tag=tag, requires=needs))
            files = {
                "torchvision/__init__.py": TINY_VISION,
                "torchvision/version.py": f"__version__ = '{vision}+{kind[0]}'",
            }
            site.default.add(wheel("torchvision", vision, files, requires=[f"torch=={torch}"], tag=tag))
    for platform in ("linux-x86_64", "windows-x86_64"):
        site.publish("2.11.0", "0.26.0", "cu128", platform, archs="80 86 90")
        site.publish("2.13.0", "0.28.0", "cu130", platform, archs="80 86 90")
    site.default.add(wheel("nvidia-nccl-cu12", "2.29.3"))
    site.default.add(wheel("timm", "1.0", requires=["torch", "torchvision"]))
    for name in ("einops", "checker"):
        site.default.add(wheel(name, "1.0"))


class Project(Tiny):
    """torchfix and the project's tool, in the project's folder."""

    @classmethod
    def at(cls, folder, site, program=None):
        program = Path(program or find_uv_bin())
        variables = {
            **site.variables,
            "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}",
            "TORCHFIX_CACHE_DIR": folder / "cache",
            "TORCHFIX_CHANNEL": "http://127.0.0.1:1",
            "TORCHFIX_YES": "1",
            "UV_DEFAULT_INDEX": site.default.simple,
            "UV_CACHE_DIR": folder / "uv-cache",
            "UV_PYTHON": sys.executable,
            "POETRY_CACHE_DIR": folder / "poetry-cache",
            "POETRY_KEYRING_ENABLED": "0",
        }
        project = cls(folder / "demo", variables, folder)
        project.folder.mkdir()
        project.program = program
        return project

    @property
    def prefix(self):
        return next(self.wheels.glob("poetry-cache/virtualenvs/*-py3*"), self.folder / ".venv")

    @property
    def file(self):
        return self.folder / "pyproject.toml"

    @property
    def lock(self):
        return self.folder / f"{self.program.name}.lock"

    def tool(self, *arguments):
        done = subprocess.run([self.program, *arguments], cwd=self.folder, env=self.env(), capture_output=True)
        assert done.returncode == 0, f"{done.stdout.decode()}{done.stderr.decode()}\n{self.file.read_text()}"
        return done.stdout.decode()

    def state(self):
        return self.file.read_bytes(), self.lock.read_bytes(), self.installed()

    def made(self, text, *command):
        self.file.write_text(text, newline="")
        self.tool(*command)
        return self.state()

    def locked_torch(self, platform):
        releases = [release for release in locked_versions(self.lock) if release.name == "torch"]
        return [release.version for release in releases if holds(release.marker, platform, "3.12")]
