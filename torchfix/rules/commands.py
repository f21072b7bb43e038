"""Writes commands for the user to copy, for a POSIX shell or for both of Windows' shells."""

import re
import shlex
from collections.abc import Iterable

_PLAIN_ON_WINDOWS = re.compile(r"[\w.:\\/=+~\[\]-]+")


def command_line(words: Iterable[str], *, windows: bool) -> str:
    """Join words into a command. On Windows, double quotes mean the same to cmd and to PowerShell."""
    if windows:
        return " ".join(map(_quoted_for_windows, words))
    return shlex.join(words)


def _quoted_for_windows(word: str) -> str:
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    # A backslash at the end would escape the closing quote. Markers may use either kind of quote.
    return '"' + re.sub(r"\\+$", r"\g<0>\g<0>", word).replace('"', "'") + '"'


def set_variable(name: str, value: str, *, windows: bool) -> str:
    """Return the command that sets a variable, or unsets it if the value is empty. Windows' shells need one each."""
    if windows:
        literal = value.replace("'", "''")
        return f"In PowerShell, run `$env:{name} = '{literal}'`. In cmd, run `set \"{name}={value}\"`."
    if value:
        return f"export {name}={shlex.quote(value)}"
    return f"unset {name}"
