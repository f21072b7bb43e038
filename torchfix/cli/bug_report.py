"""`doctor --markdown`: a report to paste into a bug tracker."""

import contextlib
import getpass
import re
import socket
from pathlib import Path

from torchfix import __version__
from torchfix.cli.render import machine_line
from torchfix.cli.screen import Screen
from torchfix.model.text import sanitize
from torchfix.results import (
    DoctorResult,
    FindingInfo,
    PackageInfo,
)

_RELEVANT = re.compile(r"torch|cuda|cudnn|nvidia|nccl|rocm|triton|numpy|mkl|xformers|flash|^python$")


def show_report(screen: Screen, result: DoctorResult) -> None:
    """Show the machines, the findings and the packages that matter, with nothing that identifies the user."""
    environment = result.environment
    assert environment and result.prefix
    lines = [
        f"### torchfix {__version__} report",
        "",
        *(f"- {machine_line(machine)}" for machine in result.machines),
        f"- Environment: {environment.kind}, Python {environment.python_version or 'unknown'}",
        f"- Builds: {', '.join(environment.builds) or 'none'}",
        f"- Verified: {result.verified or 'no level passed'}",
    ]
    for finding in result.findings:
        lines += _finding_lines(finding)
    packages = [_package_line(package) for package in environment.packages if _RELEVANT.search(package.name)]
    lines += ["", "<details><summary>Packages</summary>", "", *_fenced(packages), "", "</details>"]
    screen.put(anonymous(sanitize("\n".join(lines)), result.prefix))


def _finding_lines(finding: FindingInfo) -> list[str]:
    body = [finding.summary, *finding.evidence]
    if finding.remedy:
        body.append(f"Fix: {finding.remedy}")
    return [
        "",
        f"#### {finding.severity}: `{finding.code}` ({finding.scope}, {finding.confidence})",
        "",
        *_fenced(body),
    ]


def _fenced(lines: list[str]) -> list[str]:
    longest = max(map(len, re.findall("`+", " ".join(lines))), default=0)
    fence = "`" * max(3, longest + 1)
    return [fence, *lines, fence]


def _package_line(package: PackageInfo) -> str:
    if package.channel is None:
        return f"pip    {package.name} {package.version}"
    return f"conda  {package.name} {package.version} {package.build} {package.channel.rsplit('/', 1)[-1]}"


def anonymous(text: str, prefix: Path) -> str:
    """Replace the environment's path, the home folder, the user's name and host names."""
    if len(prefix.parts) > 2:
        text = text.replace(str(prefix), "<env>")
    text = re.sub(r"(?<=://)(?!download\.pytorch\.org)[^/\s\"']+", "<host>", text)
    host = socket.gethostname()
    masks = {host: "<host>", host.partition(".")[0]: "<host>"}
    with contextlib.suppress(OSError, KeyError, RuntimeError):
        if len(Path.home().parts) > 1:
            text = text.replace(f"{Path.home()}/", "~/")
        masks[getpass.getuser()] = "<user>"
    text = re.sub(r"([/\\](?:home|Users)[/\\])[^/\\\s:]+", r"\1<user>", text)
    for name, mask in masks.items():
        # A host called 'torch' or a user called 'cuda' must not blank out the report.
        if name and not _RELEVANT.fullmatch(name):
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", mask, text)
    return text
