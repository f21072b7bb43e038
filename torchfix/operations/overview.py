"""Bare `torchfix`: show the machine and the environment at hand, from its files alone."""

import contextlib
from dataclasses import replace

from torchfix.context import Context
from torchfix.environment.layout import has_torch, layout_at, python_at_hand
from torchfix.environment.places import default_prefix
from torchfix.model.errors import BadInputError
from torchfix.operations.doctor import doctor
from torchfix.options import Options
from torchfix.results import DoctorResult, FindingInfo, MachineInfo
from torchfix.transaction.workspace import Workspace


def overview(context: Context) -> DoctorResult:
    """Describe this machine and the default environment, if there is one."""
    result = DoctorResult()
    # An activation can outlive its environment.
    with contextlib.suppress(BadInputError):
        if prefix := default_prefix():
            result = doctor(context, Options(prefix=prefix, quick=True))
        elif has_torch(layout_at(*python_at_hand())):
            result = doctor(context, Options(quick=True))
    remembered = [machine for machine in result.machines if machine.described]
    result = replace(result, machines=(MachineInfo.of(context.this_machine), *remembered))
    if result.prefix and result.environment and result.environment.torch:
        return replace(result, can_undo=Workspace(result.prefix).previous.exists())
    return replace(result, findings=FindingInfo.of_all(context.this_machine.findings))
