"""Draws docs/run.svg: a real `torchfix install` in a pseudo-terminal, with each default taken.

    python scripts/draw_run.py

It downloads about 4 GB of CUDA wheels, unless they are cached.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from xml.sax.saxutils import escape

import pexpect
import pyte

COMMAND = "torchfix install transformers torchcodec --gpu rtx4090 --driver 550"
QUESTIONS = ("Where should", "Which plan", "Install into")
COLUMNS, CELL, LINE, MARGIN = 104, 7.8, 18, 16
COLOURS = {
    "default": "d4d4d4",
    "green": "7ec699",
    "cyan": "67cdcc",
    "red": "f07178",
    "brown": "e5c07b",
    "blue": "6cb6ff",
}


def record() -> pyte.Screen:
    screen = pyte.Screen(COLUMNS, 60)
    stream = pyte.Stream(screen)
    stream.feed(f"$ {COMMAND}\r\n")
    variables = {name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "VIRTUAL_ENV")}
    variables |= {"TERM": "xterm-256color", "PROMPT_TOOLKIT_NO_CPR": "1"}
    variables |= {"TORCHFIX_TORCH_INDEX": "none", "TORCHFIX_CHANNEL": "conda-forge"}
    variables["PATH"] = os.path.dirname(sys.executable) + os.pathsep + variables["PATH"]
    with tempfile.TemporaryDirectory() as folder:
        (project := Path(folder, "project")).mkdir()
        terminal = pexpect.spawn(COMMAND, cwd=project, env=variables, encoding="utf-8", dimensions=(60, COLUMNS))
        unasked = list(QUESTIONS)
        while number := terminal.expect([pexpect.EOF, *unasked], timeout=1800):
            stream.feed(f"{terminal.before}{unasked.pop(number - 1)}")
            terminal.send("\r")
        stream.feed(f"{terminal.before}")
        if terminal.wait():
            sys.exit("\n".join(screen.display).rstrip())
    return screen


def spans(screen: pyte.Screen, row: int) -> Iterator[str]:
    cells = [screen.buffer[row][column] for column in range(len(screen.display[row].rstrip()))]
    for (colour, bold), run in groupby(cells, lambda cell: (cell.fg, cell.bold)):
        weight = ' font-weight="bold"' if bold else ""
        yield f'<tspan fill="#{COLOURS.get(colour, colour)}"{weight}>{escape("".join(c.data for c in run))}</tspan>'


def picture(screen: pyte.Screen) -> str:
    rows = len("\n".join(screen.display).rstrip().splitlines())
    width, height = round(COLUMNS * CELL) + 2 * MARGIN, rows * LINE + 2 * MARGIN
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" font-size="13"'
        ' font-family="Menlo, DejaVu Sans Mono, monospace" xml:space="preserve" style="white-space: pre">',
        f'<rect width="{width}" height="{height}" rx="8" fill="#1e2127"/>',
        *(f'<text x="{MARGIN}" y="{MARGIN + 13 + n * LINE}">{"".join(spans(screen, n))}</text>' for n in range(rows)),
    ]
    return "\n".join([*lines, "</svg>", ""])


if __name__ == "__main__":
    Path(__file__).parent.parent.joinpath("docs/run.svg").write_text(picture(record()), encoding="utf-8")
