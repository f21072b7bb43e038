"""The one way to run a child: with a time limit, and never outliving torchfix."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from torchfix.system.threads import Task

PYTHON_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "PYTHONSTARTUP", "PYTHONUSERBASE", "PYTHONPYCACHEPREFIX")
_TICK = 0.25
_CHUNK_SIZE = 65_536


@dataclass(frozen=True)
class Finished:
    """The exit status and the output of a child."""

    status: int
    """Negative for a signal, and 127 when the program could not start."""
    stdout: str
    stderr: str
    timed_out: bool = False

    @property
    def ok(self) -> bool:
        """Say whether the child succeeded."""
        return self.status == 0

    @property
    def ending(self) -> str:
        """Describe how the child ended, as words that follow its name."""
        if self.timed_out:
            return "hung, and was stopped"
        if self.status >= 0:
            return f"exited with status {self.status}"
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-self.status, -self.status)}"


def environ_without(*names: str) -> dict[str, str]:
    """Return a copy of the environment variables, without the named ones."""
    return {name: value for name, value in os.environ.items() if name not in names}


@contextlib.contextmanager
def started(command: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Start a child in its own process group. The group dies on leaving the block, or with torchfix."""
    with contextlib.ExitStack() as pipes, _process_group(command, **options) as child:
        for pipe in filter(None, (child.stdin, child.stdout, child.stderr)):
            pipes.callback(_close, pipe)
        yield child


@contextlib.contextmanager
def _process_group(command: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    if not isinstance(command, str):
        command = [str(part) for part in command]
    with _guard() as guard:
        child = subprocess.Popen(command, start_new_session=True, **options)
        try:
            if guard and guard.stdin:
                guard.stdin.write(b"%d\n" % child.pid)
            yield child
        finally:
            if guard:
                guard.communicate()
            _kill(child)


def _guard() -> contextlib.AbstractContextManager[subprocess.Popen[bytes] | None]:
    """Start a shell that kills a process group when its input closes, which happens even after `kill -9`."""
    if sys.platform == "win32":
        return contextlib.nullcontext()
    return subprocess.Popen(
        ["/bin/sh", "-c", "read group || exit; read line; kill -s KILL -- -$group"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        bufsize=0,
        env={},
    )


def _kill(child: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32" and child.poll() is None:
        _kill_descendants(child.pid)
    child.kill()
    # A process stuck inside a broken driver ignores even SIGKILL.
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(5)


def _kill_descendants(pid: int) -> None:
    """Windows has no process groups, and a process that is left in the stage keeps it from being deleted."""
    import psutil

    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()


def _close(pipe: IO[bytes]) -> None:
    with contextlib.suppress(OSError):
        pipe.close()


def run(
    command: Sequence[str | Path],
    *,
    timeout: float | None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: str = "",
    tick: Callable[[int], None] | None = None,
) -> Finished:
    """Run a child to its end. `tick` is called with its pid a few times a second.

    Only on Windows may `command` be one string, which the program then gets as it is.
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with contextlib.ExitStack() as stack:
        try:
            child = stack.enter_context(_process_group(command, env=env, cwd=cwd, bufsize=0, **pipes))
        except (OSError, ValueError) as error:
            return Finished(127, "", f"{command[0]}: {getattr(error, 'strerror', error)}")
        # `communicate` will not do. After a timeout it sends no more input, and on Windows it drops the output.
        assert child.stdin and child.stdout and child.stderr
        Task(partial(_send, child.stdin, stdin.encode(errors="surrogateescape")))
        stdout = _Output(child.stdout)
        stderr = _Output(child.stderr)
        status = _wait(child, timeout, tick)
    if status is None:
        return Finished(-9, stdout.text(), stderr.text(), timed_out=True)
    return Finished(status, stdout.text(), stderr.text())


def _wait(child: subprocess.Popen[bytes], timeout: float | None, tick: Callable[[int], None] | None) -> int | None:
    """Return the child's exit status, or None if the time ran out."""
    deadline = time.monotonic() + (timeout or math.inf)
    waiting = Task(child.wait)
    while not waiting.wait(_TICK):
        if time.monotonic() > deadline:
            return None
        if tick:
            tick(child.pid)
    return waiting.result()


def _send(pipe: IO[bytes], data: bytes) -> None:
    """Write all of the data and close the pipe. A child may exit without reading it."""
    unsent = memoryview(data)
    with contextlib.suppress(OSError), pipe:
        while unsent:
            unsent = unsent[pipe.write(unsent) :]


class _Output:
    """Collects what a child writes to one pipe."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._chunks: list[bytes] = []
        self._reading = Task(partial(self._read, pipe))

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            while chunk := pipe.read(_CHUNK_SIZE):
                self._chunks.append(chunk)

    def text(self) -> str:
        """Return the output. A daemon that the child started may keep the pipe open, so the wait is limited."""
        self._reading.wait(1)
        return b"".join(self._chunks).decode(errors="replace")


def bytes_written(pid: int) -> int:
    """Return how much a child has written. This shows the progress of an installer that reports none."""
    import psutil

    try:
        counters: Any = psutil.Process(pid).io_counters()  # type: ignore[attr-defined,unused-ignore]
    except (psutil.Error, AttributeError):
        return 0
    return int(getattr(counters, "write_chars", counters.write_bytes))


def own_environ() -> dict[str, str]:
    """Return the variables for a child of torchfix's own Python, which must find the same libraries."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
