"""The story of `run`: start the job, and only if it fails look for a cause."""

import os
import shutil
import signal
from collections.abc import Sequence
from dataclasses import replace

from torchfix.context import Context
from torchfix.environment.jobs import job_variables, with_activation_scripts, without
from torchfix.environment.layout import layout_at
from torchfix.environment.places import locate
from torchfix.model.environment import Layout
from torchfix.model.errors import BadInputError, TorchfixError
from torchfix.model.finding import Drop, Finding
from torchfix.model.text import join_words
from torchfix.operations.consent import require_trust
from torchfix.operations.shadowing import shadowing
from torchfix.options import Options
from torchfix.results import FindingInfo, RunResult
from torchfix.system.files import short_path
from torchfix.system.process import Attachment, Finished, run_attached

_CRASHES = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGABRT")
_MOST_ROUNDS = 20


class CannotStartError(TorchfixError):
    """The job's program was not found. The status is the one that a shell gives."""

    exit_status = 127


def run(context: Context, options: Options, command: Sequence[str]) -> RunResult:
    """Run a job. If it fails for a reason in the installation, say so, and on request repair that and run it again.

    That goes on for as long as each failure has a new cause.
    """
    if not command:
        raise BadInputError("bad-usage", "No command was given", "Write it last: `torchfix run -- python train.py`.")
    layout = layout_at(*locate(context, options.place))
    require_trust(context.reporter, layout.prefix, yes=options.yes)
    result = RunResult(prefix=layout.prefix)
    mended: list[Sequence[Finding]] = []
    while True:
        finished = _start(context, layout, command, options)
        result = replace(result, status=finished.status)
        if not _has_failed(finished):
            return result
        from torchfix.operations.healing import diagnose_failure, heal

        causes = diagnose_failure(context, layout, finished, options)
        is_progress = causes not in mended and len(mended) < _MOST_ROUNDS
        if not (is_progress and _wants_repair(context, layout, causes, options)):
            return replace(result, findings=FindingInfo.of_all(causes))
        mended.append(causes)
        repaired = heal(context, layout, causes, options)
        if not (repaired.changed or any(cause.drops for cause in causes)):
            return replace(result, repair=result.repair or repaired)
        result = replace(result, repair=repaired)
        layout = layout_at(layout.prefix)
        context.reporter.note("Running the job again.")


def _start(context: Context, layout: Layout, command: Sequence[str], options: Options) -> Finished:
    attachment = options.attachment or Attachment()
    if attachment.cwd and not attachment.cwd.is_dir():
        raise BadInputError("bad-path", f"{attachment.cwd} is not a folder", "Give cwd the job's working folder.")
    drops = shadowing(context, layout)
    if drops:
        context.reporter.note(
            f"Left out, because it would break this environment: {join_words(map(_describe, drops))}."
        )
    variables = job_variables(layout, attachment.over(without(os.environ, drops)))
    program = command[0]
    if attachment.cwd and os.path.dirname(program):
        program = os.path.join(attachment.cwd.absolute(), program)
    found = shutil.which(program, path=variables["PATH"])
    if found is None:
        message = f"{command[0]} is not a program in {short_path(layout.prefix)} or on the PATH"
        raise CannotStartError("command-not-found", message, "For a script, use `torchfix run -- python SCRIPT`.")
    return run_attached(with_activation_scripts(layout, [found, *command[1:]]), variables, attachment)


def _describe(drop: Drop) -> str:
    if drop.entry is None:
        return drop.variable
    return f"{drop.entry} in {drop.variable}"


def _has_failed(finished: Finished) -> bool:
    """A job that somebody stopped has not failed."""
    crashes = [-getattr(signal, name) for name in _CRASHES if hasattr(signal, name)]
    return finished.status in crashes or (finished.status > 0 and finished.status != 130)


def _wants_repair(context: Context, layout: Layout, causes: Sequence[Finding], options: Options) -> bool:
    reporter = context.reporter
    can_help = any(cause.is_env_error or cause.drops for cause in causes)
    if not can_help or not (options.heal or reporter.interactive):
        return False
    reporter.warned(causes)
    return options.heal or reporter.confirm(f"Repair {short_path(layout.prefix)} and run the job again?", "--heal")
