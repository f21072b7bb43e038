"""Commands for the user to copy."""

import contextlib
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from torchfix.results.commands import DoctorResult
from torchfix.rules import commands
from torchfix.system.files import short_path


def command_line(*words: str | Path) -> str:
    """Quote words for this system's shell."""
    texts = [short_path(word) if isinstance(word, Path) else word for word in words]
    line = commands.command_line(texts, windows=sys.platform == "win32")
    # PowerShell takes a quoted program for a string to print. cmd refuses the `&` that makes it a command.
    if line.startswith('"') and _is_in_powershell():
        return f"& {line}"
    return line


def _is_in_powershell() -> bool:
    import psutil

    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            name = parent.name().lower()
            if name in ("cmd.exe", "powershell.exe", "pwsh.exe"):
                return name != "cmd.exe"
    return False


def torchfix(*words: str | Path) -> str:
    """Return a torchfix command. If torchfix is not on the PATH, it is named as it was started."""
    program = Path(sys.argv[0])
    if program.stem == "torchfix" and not shutil.which("torchfix"):
        return command_line(program.absolute(), *words)
    return command_line("torchfix", *words)


def activation(result: DoctorResult) -> str:
    """Return the command that activates an environment. An embedded Python has none, and is started by its path."""
    assert result.environment and result.prefix
    scripts = result.environment.scripts
    is_windows = sys.platform == "win32"
    if result.environment.kind == "embedded":
        return command_line(result.prefix / "python.exe")
    if result.environment.kind == "venv":
        if is_windows:
            return command_line(scripts / "activate")
        return command_line("source", scripts / "activate")
    tool = next(filter(shutil.which, ("conda", "mamba", "micromamba")), None)
    if tool or is_windows:
        return command_line(tool or "conda", "activate", result.prefix)
    return f'export PATH={command_line(str(scripts))}:"$PATH"'


def kernel_registration(result: DoctorResult) -> list[str]:
    """Return the commands that make an environment a Jupyter kernel."""
    assert result.environment and result.prefix and result.interpreter
    name = result.prefix.name
    if name.lstrip(".") in ("env", "venv"):
        name = result.prefix.parent.name
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("-.") or "torch"
    register = command_line(result.interpreter, "-m", "ipykernel", "install", "--user", "--name", name)
    if any(package.name == "ipykernel" for package in result.environment.packages):
        return [register]
    return [torchfix("install", "ipykernel", "-p", result.prefix), register]


def unattended(answers: Sequence[str]) -> str:
    """Return this run's command, with the answers to its questions as options."""
    return torchfix(*sys.argv[1:], *answers, "--yes")
