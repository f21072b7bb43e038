"""Progress on standard error."""

import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchfix.cli import render
from torchfix.cli.log import LOG
from torchfix.cli.screen import error_screen
from torchfix.model.events import Reporter
from torchfix.model.finding import Finding
from torchfix.model.plan import Plan
from torchfix.model.request import Request
from torchfix.model.text import join_words, sanitize, size_text
from torchfix.results.values import FindingInfo, PlanInfo

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_BETWEEN_LINES = 10


class PlainReporter(Reporter):
    """For a log: a line for each phase, and now and then one with the bytes done."""

    def __init__(self, *, quiet: bool, verbose: bool) -> None:
        self.quiet = quiet
        self.verbose = verbose
        self.screen = error_screen()
        self._phase = ""
        self._last_line = 0.0
        self.answers: list[str] | None = None
        """Once a question has been asked: the arguments that would have answered it."""
        self.shown: set[str] = set()
        """The summaries of findings that need not be shown again."""

    def close(self) -> None:
        """Clear whatever is being redrawn."""

    def phase(self, text: str) -> None:
        if text != self._phase:
            self._phase = text
            self._last_line = time.monotonic()
            LOG.write(text)
            if not self.quiet:
                self._show_phase(text)

    def _show_phase(self, text: str) -> None:
        self.screen.line(f"{text}...", dim=True)

    def progress(self, done: int, total: int | None) -> None:
        if done and not self.quiet and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.screen.line(_amount(done, total), indent=2, dim=True)

    def note(self, text: str) -> None:
        LOG.write(text)
        self.close()
        self.screen.heading("note", text)

    def detail(self, text: str) -> None:
        if text.strip():
            LOG.write(text)
            if self.verbose:
                self.close()
                self.screen.put(sanitize(text).rstrip())

    def diagnosed(self, findings: Sequence[Finding]) -> None:
        if not self.quiet or self.interactive:
            self._show_findings(findings, remedies=True)

    def warned(self, findings: Sequence[Finding]) -> None:
        LOG.write("\n".join(finding.summary for finding in findings))
        if not self.quiet or self.interactive:
            self._show_findings(findings, remedies=True)

    def attempt_started(self, number: int, plan: Plan, request: Request) -> None:
        described = PlanInfo.of(plan, request)
        headline = f"Attempt {number}: {render.headline(described)}"
        LOG.write(headline)
        if self.quiet or (self.interactive and number == 1):
            return
        self.close()
        if number == 1:
            render.show_plan(self.screen, described)
        else:
            self.screen.line(headline, bold=True)

    def attempt_failed(self, findings: Sequence[Finding], learned: Sequence[str]) -> None:
        LOG.write("\n".join(line for finding in findings for line in (finding.summary, *finding.evidence)))
        if not self.quiet and learned:
            self._show_findings(findings, remedies=False)
            self.screen.line(f"Rolled back. Learned for the next plan: {join_words(learned)}.", indent=2)

    def _show_findings(self, findings: Sequence[Finding], *, remedies: bool) -> None:
        described = FindingInfo.of_all(findings)
        self.close()
        render.show_findings(self.screen, described, remedies=remedies)
        self.shown |= {finding.summary for finding in described}


def _amount(done: int, total: int | None) -> str:
    if not total:
        return size_text(done)
    return f"{size_text(done)} of about {size_text(max(total, done))}"


class TerminalReporter(PlainReporter):
    """A bar that is redrawn, and cleared when its phase ends."""

    def __init__(self, *, quiet: bool, verbose: bool) -> None:
        super().__init__(quiet=quiet, verbose=verbose)
        self._bar: Progress | None = None

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _show_phase(self, text: str) -> None:
        if os.environ.get("TERM") == "dumb":
            super()._show_phase(text)
            return
        from rich.console import Console
        from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        self.close()
        self._bar = Progress(
            SpinnerColumn("dots" if self.screen.unicode else "line"),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            TextColumn("{task.fields[amount]}"),
            TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._bar.add_task(sanitize(text), total=None, amount="")
        self._bar.start()

    def progress(self, done: int, total: int | None) -> None:
        bar = self._bar
        if bar and done:
            bar.update(
                bar.task_ids[0],
                completed=done,
                total=total and max(total, done + 1),
                amount=_amount(done, total),
            )
