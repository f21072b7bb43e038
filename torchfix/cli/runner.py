"""Calls the API for a command, and turns however that ends into output and an exit status."""

import contextlib
import errno
import json
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from torchfix.cli import next_steps
from torchfix.cli.log import LOG
from torchfix.cli.progress import PlainReporter, TerminalReporter
from torchfix.cli.render import show_error
from torchfix.cli.screen import Screen, error_screen
from torchfix.model.errors import InterruptError, TorchfixError, TryAgainError
from torchfix.results.commands import ChangeResult, Result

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
    if not sys.stderr.isatty():
        return PlainReporter(quiet=given["quiet"], verbose=given["verbose"])
    if given["yes"] or not sys.stdin.isatty():
        return TerminalReporter(quiet=given["quiet"], verbose=given["verbose"])
    from torchfix.cli.prompts import Prompter

    return Prompter(quiet=given["quiet"], verbose=given["verbose"])


def run_command(call: Callable[..., R], given: Mapping[str, Any], show: Callable[[Screen, R], None]) -> int:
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
            show(Screen(sys.stdout), _without_repeats(result, reporter))
        sys.stdout.flush()
    except OSError as error:
        return _status_without_output(result, error)
    return result.exit_status


def _without_repeats(result: R, reporter: PlainReporter) -> R:
    """A warning that the user has just read and agreed to is still on their screen."""
    if not (reporter.interactive and sys.stdout.isatty() and result.findings):
        return result
    new = (each for each in result.findings if each.severity == "error" or each.summary not in reporter.shown)
    return replace(result, findings=tuple(new))


def _fail(error: TorchfixError, result: Result | None, reporter: PlainReporter, *, as_json: bool) -> int:
    from torchfix.results.as_json import result_data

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
        reporter.screen.command("The same with no questions:", next_steps.unattended(reporter.answers))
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
