"""Writes the commands that take a cause out of the user's shell."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePath

from torchfix.model.evidence import Shell
from torchfix.model.finding import Drop, Finding
from torchfix.rules.commands import set_variable


def cured_by(finding: Finding, drops: Iterable[Drop], shell: Shell) -> Finding:
    """Give a finding the commands that make these drops. An entry that a module added goes by unloading the module."""
    drops = tuple(dict.fromkeys(drops))
    module_of = {PurePath(folder): module for folder, module in shell.modules}
    modules = []
    variables = []
    for drop in drops:
        if drop.entry and PurePath(drop.entry) in module_of:
            modules.append(module_of[PurePath(drop.entry)])
        else:
            variables.append(drop.variable)
    commands = [_edit_command(variable, drops, shell) for variable in dict.fromkeys(variables)]
    if modules:
        commands.insert(0, shlex.join(["module", "unload", *dict.fromkeys(modules)]))
    return replace(finding, remedy="; ".join(commands), drops=drops)


def _edit_command(variable: str, drops: Sequence[Drop], shell: Shell) -> str:
    unwanted = {PurePath(drop.entry) for drop in drops if drop.variable == variable and drop.entry}
    entries = list(filter(None, dict(shell.variables).get(variable, "").split(shell.separator)))
    kept = [entry for entry in entries if PurePath(entry) not in unwanted]
    if 0 < len(kept) < len(entries):
        return set_variable(variable, shell.separator.join(kept), windows=shell.is_windows)
    return set_variable(variable, "", windows=shell.is_windows)
