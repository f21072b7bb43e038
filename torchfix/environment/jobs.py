"""The variables and the command with which a job runs in an environment."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath

from torchfix.environment.probe import activated
from torchfix.model.environment import Layout
from torchfix.model.finding import Drop
from torchfix.system.files import read_json


def job_variables(layout: Layout, variables: Mapping[str, str]) -> dict[str, str]:
    """Return a job's variables: those of an activation, with the ones that conda keeps for the environment."""
    state = read_json(layout.prefix / "conda-meta/state")
    own = {}
    if isinstance(state, dict) and isinstance(state.get("env_vars"), dict):
        own = {name: str(value) for name, value in state["env_vars"].items()}
    result = activated(layout, {**variables, **own})
    result.pop("PYTHONHOME", None)
    return result


def without(variables: Mapping[str, str], drops: Iterable[Drop]) -> dict[str, str]:
    """Return the variables with some unset, and some entries taken out of others."""
    result = dict(variables)
    for drop in drops:
        entries = result.pop(drop.variable, "").split(os.pathsep)
        kept = [entry for entry in entries if entry and PurePath(entry) != PurePath(drop.entry or entry)]
        if kept:
            result[drop.variable] = os.pathsep.join(kept)
    return result


def with_activation_scripts(layout: Layout, command: Sequence[str]) -> list[str]:
    """Return a command that first runs the scripts which conda's packages and the user have added to the activation."""
    scripts = sorted(layout.prefix.glob("etc/conda/activate.d/*.sh"))
    if not scripts or sys.platform == "win32":
        return list(command)
    # What the scripts print must not get into the job's output.
    lines = [f". {shlex.quote(str(script))} >&2" for script in scripts]
    return [shutil.which("bash") or "/bin/sh", "-c", "\n".join([*lines, 'exec "$@"']), "torchfix", *command]
