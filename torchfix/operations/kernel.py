"""What a change means for the notebook kernel that runs in the environment."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

from torchfix.environment.inventory import Inventory
from torchfix.environment.notebook import notebook_kernel
from torchfix.environment.places import is_kernels
from torchfix.model.finding import Finding
from torchfix.model.plan import Change
from torchfix.model.text import join_words

_RESTART = "Restart the kernel before you go on. Until then it may run a mix of old and new code."


def restart_advice(before: Inventory | None, after: Inventory, changes: Iterable[Change] | None) -> list[Finding]:
    """Say whether the kernel must restart. A package that is only new can be imported at once."""
    kernel = notebook_kernel()
    if kernel is None or not is_kernels(after.layout.prefix):
        return []
    importlib.invalidate_caches()
    if before is None or changes is None:
        return [_restart("This kernel's environment was replaced")]
    changes = list(changes)
    replaced = {change.name for change in changes if change.before}
    if kernel.is_this_process and (imported := replaced & _imported(before)):
        return [_restart(f"This kernel has imported the earlier {join_words(sorted(imported), limit=6)}")]
    if starting := [change.name for change in changes if _has_pth(change.name, after) and not change.before]:
        return [_restart(f"Python sets {join_words(starting, limit=6)} up only when it starts")]
    if replaced and not kernel.is_this_process:
        summary = f"If this kernel has imported {join_words(sorted(replaced), limit=6)}, it still has the earlier one"
        return [_restart(summary)]
    return []


def after_undo(prefix: Path) -> list[Finding]:
    """Say that the kernel must restart, if an environment that was taken back is its own."""
    return [_restart("This kernel keeps the modules that it has imported")] if is_kernels(prefix) else []


def _restart(summary: str) -> Finding:
    return Finding("restart-kernel", summary, (), _RESTART, scope="shell", severity="warning")


def _imported(inventory: Inventory) -> set[str]:
    """A lazy module answers any attribute by importing something, so only its own dictionary is read."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return {inventory.owners[file].name for file in files if isinstance(file, str) and file in inventory.owners}


def _has_pth(name: str, inventory: Inventory) -> bool:
    paths = (Path(file.path) for file in inventory.files_of(name) if file.path.endswith(".pth"))
    return any(path.parent in inventory.layout.site_dirs for path in paths)
