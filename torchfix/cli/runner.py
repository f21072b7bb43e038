"""Calls the API for a command, and turns however that ends into output and an exit status."""

import contextlib
import errno
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torchfix import api
from torchfix.cli import render
from torchfix.cli.bug_report import show_report
from torchfix.cli.render import show_error
from torchfix.cli.reporters import LOG, PlainReporter, Prompter, TerminalReporter
from torchfix.cli.screen import Screen, error_screen, torchfix_command, unattended
from torchfix.context import Context
from torchfix.environment.notebook import notebook_kernel
from torchfix.model.errors import InterruptError, TorchfixError, TryAgainError
from torchfix.model.events import Reporter
from torchfix.operations.failures import partial_result
from torchfix.results import ChangeResult, DoctorResult, ExplainResult, Result, RunResult, result_data

R = TypeVar("R", bound=Result)

_OUTPUT_OPTIONS = ("json", "quiet", "verbose")


class BugError(TorchfixError):
    """A fault of torchfix itself."""

    exit_status = 70


def report_bug() -> BugError:
    """Log the exception that is being handled, and return the one line that the user sees."""
    LOG.write(traceback.format_exc())
    where = f"The traceback is in {LOG.path}" if LOG.path else "No log could be written"
    return BugError("bug", f"torchfix hit a bug ({type(sys.exc_info()[1]).__name__}). {where}")


def reporter_for(given: Mapping[str, Any]) -> PlainReporter:
    """Return the reporter that suits the streams. Only a terminal is asked questions."""
    # A notebook gives its commands a terminal that takes no input, and that keeps every redrawn line.
    if not sys.stderr.isatty() or notebook_kernel():
        return PlainReporter(quiet=given["quiet"], verbose=given["verbose"])
    if given["yes"] or not sys.stdin.isatty():
        return TerminalReporter(quiet=given["quiet"], verbose=given["verbose"])
    return Prompter(quiet=given["quiet"], verbose=given["verbose"])


def run_command(name: str, given: dict[str, Any]) -> int:
    """Run one command with its parsed arguments, and return the exit status."""
    if given.pop("markdown", False):
        return _call_and_show(api.doctor, given, show_report)
    if name == "cache":
        return _call_and_show(getattr(api, f"cache_{given.pop('action')}"), given, render.show_cache)
    call = {"explain": _explain}.get(name) or getattr(api, name)
    show_changed = partial(render.show_changed, named=given.get("packages", ()))
    return _call_and_show(call, given, _SHOW.get(name, show_changed))


def _explain(reporter: Reporter, files: Sequence[str] = (), **keywords: Any) -> ExplainResult:
    inputs = [_input(Path(file), reporter) for file in files or ["-"]]
    return api.explain(inputs, reporter=reporter, **keywords)


def _input(file: Path, reporter: Reporter) -> Path | str:
    if file != Path("-"):
        return file
    from torchfix.inputs.values import LARGEST_LOG, read_input

    if sys.stdin.isatty():
        reporter.note("Paste the text, then press Ctrl-D on an empty line (on Windows, Ctrl-Z).")
    return read_input(None, LARGEST_LOG)


def _show_run(screen: Screen, result: RunResult) -> None:
    render.show_run(screen, result)
    if result.status and result.status < 0:
        _die_of(-result.status)


def _die_of(number: int) -> None:
    """A caller can tell a signal from an exit status, and a shell's loop ends only on a real Ctrl-C."""
    if sys.platform == "win32":
        return
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


_SHOW: dict[str, Callable[[Screen, Any], None]] = {
    "plan": render.show_planned,
    "setup": render.show_setup,
    "run": _show_run,
    "lock": render.show_locked,
    "list": render.show_list,
    "doctor": render.show_doctor,
    "undo": render.show_undo,
    "explain": render.show_explain,
    "export": render.show_export,
    "detect": render.show_detect,
}


def _call_and_show(call: Callable[..., R], given: Mapping[str, Any], show: Callable[[Screen, R], None]) -> int:
    """Call an API function with the parsed options, show what came of it, and return the exit status."""
    reporter = reporter_for(given)
    keywords = {name: value for name, value in given.items() if name not in _OUTPUT_OPTIONS and value != ()}
    try:
        with contextlib.closing(reporter):
            result = call(reporter=reporter, **keywords)
    except TorchfixError as error:
        return _fail(error, error.result, reporter, as_json=given["json"])
    except KeyboardInterrupt as interrupt:
        return _fail(InterruptError("Interrupted"), getattr(interrupt, "result", None), reporter, as_json=given["json"])
    except Exception:
        return _fail(report_bug(), None, reporter, as_json=given["json"])
    LOG.write(f"Exit status {result.exit_status}.")
    try:
        if given["json"]:
            _print_json(result.to_json())
        else:
            _show_unattended_command(result, reporter)
            show(Screen(sys.stdout, verbose=given["verbose"]), _without_repeats(result, reporter))
        sys.stdout.flush()
    except OSError as error:
        return _status_without_output(result, error)
    return result.exit_status


def _without_repeats(result: R, reporter: PlainReporter) -> R:
    """A warning that was shown with the plan is not shown again."""
    new = (each for each in result.findings if each.severity == "error" or each.summary not in reporter.shown)
    return replace(result, findings=tuple(new))


def _fail(error: TorchfixError, result: Result | None, reporter: PlainReporter, *, as_json: bool) -> int:
    LOG.write(f"Exit status {error.exit_status}. {error.message}")
    result = result or Result()
    if as_json:
        with contextlib.suppress(OSError):
            _print_json(result_data(result, error))
        return error.exit_status
    untold = [finding for finding in result.findings if finding.summary not in reporter.shown]
    # After a failed change, the error's own hint is the next step.
    show_error(reporter.screen, error, untold, remedies=not isinstance(result, ChangeResult))
    if LOG.path and _made_attempts(result) and error.exit_status in (1, 4):
        reporter.screen.command("The log:", str(LOG.path))
    return error.exit_status


def _print_json(data: object) -> None:
    print(json.dumps(data, indent=1))


def _made_attempts(result: Result) -> bool:
    return isinstance(result, ChangeResult) and bool(result.attempts)


def _show_unattended_command(result: Result, reporter: PlainReporter) -> None:
    if reporter.answers is not None and _made_attempts(result):
        reporter.screen.command("The same with no questions:", unattended(reporter.answers))
        reporter.screen.line()


def _status_without_output(result: Result, error: OSError) -> int:
    """A reader that has gone wanted no more. Otherwise the output is lost, and a script must not take it for whole."""
    if error.errno == errno.EPIPE:
        return result.exit_status
    error_screen().heading("error", f"Cannot write to standard output: {error.strerror}")
    # Status 4 promises that nothing was changed.
    if result.exit_status or getattr(result, "changed", False):
        return result.exit_status
    return TryAgainError.exit_status


_WELCOME_OPTIONS = {"json": False, "yes": False, "quiet": True, "verbose": False}

Suggestions = dict[str, list[str]]
"""Each label with the arguments of its command, the most likely first."""


def welcome() -> list[str] | int:
    """Show the overview. Return the arguments of the command that the user chose, or else the exit status."""
    suggestions: Suggestions = {}

    def show(screen: Screen, result: DoctorResult) -> None:
        render.show_machines(screen, result.machines)
        render.show_environment(screen, result)
        screen.line()
        render.show_findings(screen, result.findings)
        suggestions.update(_for_environment(result) | _for_folder())

    status = _call_and_show(_overview, _WELCOME_OPTIONS, show)
    if not suggestions:
        return status
    prompter = reporter_for(_WELCOME_OPTIONS)
    if not isinstance(prompter, Prompter):
        rows = [(label, torchfix_command(*words)) for label, words in suggestions.items()]
        Screen(sys.stdout, may_fail=True).table([*rows, ("See every command", torchfix_command("--help"))])
        return 0
    choices: list[list[str] | int] = [*suggestions.values(), 0]
    return choices[prompter.select("What would you like to do?", [*suggestions, "Nothing"])]


def _overview(reporter: Reporter, **_: Any) -> DoctorResult:
    from torchfix.operations.overview import overview

    with partial_result(DoctorResult()):
        return overview(Context(reporter))


def _for_environment(result: DoctorResult) -> Suggestions:
    if result.environment is None or result.prefix is None:
        return {}
    place = render.place_of(result)
    if result.environment.kind == "system":
        return {f"Check that the torch in {place} works": ["doctor"]}
    is_base = (result.prefix / "condabin").exists()
    suggestions = {}
    if result.exit_status == 1:
        suggestions[f"Repair {place}"] = ["repair", place, *["--in-place"] * is_base]
    if result.environment.torch:
        suggestions[f"Check that {place} works"] = ["doctor", place]
    elif not is_base and result.prefix != Path(sys.prefix):
        suggestions[f"Add PyTorch to {place}"] = ["install", "-p", place]
    if result.can_undo:
        suggestions[f"Undo the last change to {place}"] = ["undo", place]
    return suggestions


def _for_folder() -> Suggestions:
    suggestions = {"Install PyTorch": ["install"]}
    for name in ("environment.yml", "requirements.txt"):
        if Path(name).is_file():
            suggestions[f"Install what {name} asks for"] = ["install", "-f", name]
            break
    return suggestions | {"Explain an error that I paste": ["explain"]}
