"""Real Windows programs under Wine: Python from conda-forge, and torchfix and uv as their Windows wheels.

Wine comes from Debian 13, in a root of its own, because uv needs a DLL that older releases lack.
"""

import os
import shutil
import subprocess
import zipfile
from dataclasses import dataclass
from pathlib import Path

from integration.support.tools import remove, sh, uv
from tests.support.cli import Run

PROJECT = Path(__file__).parents[2]
_CERTIFICATES = "etc/ssl/certs/ca-certificates.crt"
# The tests' folder has the same path inside the root, so that it is Z:\\<path> to Wine.
_ENTER = """root=$1 shared=$2; shift 2
for folder in /proc /dev /sys "$shared"; do mkdir -p "$root$folder"; mount --rbind "$folder" "$root$folder"; done
cp /etc/resolv.conf /etc/hosts "$root/etc/"
exec chroot "$root" env -C "$PWD" "$@"
"""


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


@dataclass
class Wine:
    folder: Path
    """Holds Debian, Windows' Python and every test's files."""

    @property
    def python(self):
        return self.folder / "files/python/python.exe"

    @property
    def _certificates(self):
        """Wine fills Windows' store of certificates from this file."""
        return self.folder / "debian" / _CERTIFICATES

    def set_up(self, micromamba):
        if not (self.folder / "debian/usr/lib/wine/wine64").exists():
            sh("debootstrap", "--variant=minbase", "--include=wine,wine64", "trixie", self.folder / "debian")
        home = self.python.parent
        if not self.python.exists():
            request = ["--platform", "win-64", "--override-channels", "-c", "conda-forge", "python=3.11"]
            micromamba("create", "-y", "-p", home, *request, CONDA_OVERRIDE_WIN="10")
            # micromamba lays noarch packages out for Linux, and their lib/ would hide Lib/.
            remove(home / "lib", home / "conda-meta")
        site = home / "Lib/site-packages"
        target = ["--python-platform", "x86_64-pc-windows-msvc", "--python-version", "3.11", "--target", site]
        uv("pip", "install", *target, "--reinstall-package", "torchfix-installer", PROJECT)
        (home / "Scripts").mkdir(exist_ok=True)
        shutil.copy(site / "bin/uv.exe", home / "Scripts")
        self._certificates.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(os.environ.get("SSL_CERT_FILE", f"/{_CERTIFICATES}"), self._certificates)
        self.run(self.python, "-c", "import torchfix.cli.main, torchfix.operations.install", cwd=home)

    def stop(self):
        self._start(["/usr/lib/wine/wineserver64", "-k"], self.python.parent, {}).wait()

    def run(self, program, *arguments, cwd, status=0, **variables):
        """Output goes to files, because Wine's own servers would keep a pipe open."""
        words = [windows_path(word) if isinstance(word, Path) else word for word in (program, *arguments)]
        out, err = (self.folder / f"{name}-{os.getpid()}" for name in ("out", "err"))
        with out.open("wb") as stdout, err.open("wb") as stderr:
            child = self._start(["/usr/lib/wine/wine64", *words], cwd, variables, stdout=stdout, stderr=stderr)
            child.wait(1500)
        run = Run(child.returncode, out.read_text(errors="replace"), err.read_text(errors="replace"))
        assert status is None or run.status == status, run.summary
        return run

    def cmd(self, line, cwd, **settings):
        """Run a line as it would be typed into cmd."""
        (cwd / "typed.bat").write_text(f"@echo off\r\n{line}\r\n")
        return self.run("cmd", "/c", "typed.bat", cwd=cwd, **settings)

    def torchfix(self, *arguments, cwd, **settings):
        run = self.run(self.python, "-m", "torchfix", *arguments, cwd=cwd, **settings)
        assert "Traceback (most recent call last)" not in run.stderr, run.stderr
        # Wine's own failures also exit with 1, and say why only on standard error.
        assert run.stdout or "--json" not in arguments, run.summary
        return run

    def embed_python(self, folder):
        """Lay the real Python out as python.org's embeddable package is, with the ._pth of ComfyUI's portable release."""
        home = self.python.parent
        (folder / "Lib/site-packages").mkdir(parents=True)
        for pattern in ("python*.exe", "*.dll", "DLLs/*.pyd", "Library/bin/*.dll"):
            for file in home.glob(pattern):
                shutil.copy(file, folder)
        with zipfile.ZipFile(folder / "python311.zip", "w") as archive:
            for file in (home / "Lib").rglob("*.py"):
                if "site-packages" not in file.parts:
                    archive.write(file, file.relative_to(home / "Lib"))
        (folder / "python311._pth").write_text("../ComfyUI\npython311.zip\n.\nimport site\n")

    def _start(self, command, cwd, variables, **streams):
        files = self.folder / "files"
        certificates = windows_path(f"/{_CERTIFICATES}")
        settings = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": str(files),
            "XDG_RUNTIME_DIR": "/tmp",
            "LANG": "C.UTF-8",
            "WINEDEBUG": "-all",
            # NumPy 2 needs the real ucrtbase.dll, and a crash must not wait in the debugger.
            "WINEDLLOVERRIDES": "winedbg.exe=d;ucrtbase=n,b;mscoree=d;mshtml=d",
            "TORCHFIX_TORCH_INDEX": "none",
            "TORCHFIX_CHANNEL": "conda-forge",
            "TORCHFIX_YES": "1",
            **dict.fromkeys(("SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE"), certificates),
            **variables,
        }
        enter = ["unshare", "-m", "sh", "-ec", _ENTER, "sh", self.folder / "debian", files]
        return subprocess.Popen([*enter, *command], cwd=cwd, env=settings, stdin=subprocess.DEVNULL, **streams)
