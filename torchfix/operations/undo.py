"""`undo`: restore the previous state of an environment, or delete that state."""

import os
from dataclasses import replace
from pathlib import Path

from torchfix.backends.registry import Backends
from torchfix.backends.removal import keep_last_copies
from torchfix.context import Context
from torchfix.environment.layout import kind_of, layout_at, read_layout
from torchfix.environment.places import locate
from torchfix.model.errors import TorchfixError
from torchfix.model.finding import Finding
from torchfix.model.text import counted, join_words, sanitize
from torchfix.operations.change.job import open_workspace, require_unused
from torchfix.operations.consent import require_consent, require_system_option
from torchfix.operations.failures import partial_result
from torchfix.operations.kernel import after_undo
from torchfix.operations.request import sources_of
from torchfix.options import Options
from torchfix.results import ChangeResult, EnvironmentInfo, FindingInfo
from torchfix.rules.requirements import DependencyGraph
from torchfix.system.cache import Cache
from torchfix.system.delete import is_real_folder
from torchfix.system.files import cache_dir, short_path
from torchfix.transaction import swap
from torchfix.transaction.moves import is_moves, listed_in, renamed_by
from torchfix.transaction.workspace import Edit, Workspace
from torchfix.verification.verify import inspect


def undo(context: Context, options: Options) -> ChangeResult:
    """Swap the environment with its previous state or, with --discard, delete that state."""
    live, interpreter = locate(context, options.place)
    unchanged = ChangeResult(prefix=live, can_undo=False)
    with partial_result(unchanged):
        if not Workspace(live).root.exists():
            layout_at(live)
        if layout := read_layout(live, interpreter):
            require_system_option(layout, options)
        with open_workspace(live, context.reporter, yes=options.yes) as workspace:
            if options.discard and not workspace.previous.exists():
                return unchanged
            _require_previous(workspace)
            result = ChangeResult()
            if options.discard:
                _discard(context, workspace, options)
            else:
                result = _restore(context, workspace, options)
            result = replace(result, prefix=live, changed=True, can_undo=workspace.previous.exists())
    layout = read_layout(live, interpreter)
    if layout is None:
        return result
    _, environment = inspect(context, layout)
    return replace(result, interpreter=layout.interpreter, environment=EnvironmentInfo.of(environment))


def _require_previous(workspace: Workspace) -> None:
    if not workspace.previous.exists():
        hint = "torchfix keeps one after each change that it makes, unless --no-undo is given."
        raise TorchfixError("nothing-to-undo", f"{workspace.live} has no previous state", hint)
    workspace.require_writable()


def _discard(context: Context, workspace: Workspace, options: Options) -> None:
    require_consent(context.reporter, f"delete the previous state of {short_path(workspace.live)}", yes=options.yes)
    backends = Backends(context, context.host.platform, sources_of(options), Cache(cache_dir()))
    keep_last_copies([workspace.previous], [workspace.live], workspace, backends)
    swap.discard_previous(workspace, context.reporter)


def _restore(context: Context, workspace: Workspace, options: Options) -> ChangeResult:
    """An environment that differs from its project's lock is soon given a mix of both builds, so they go together."""
    edits = [edit for edit in swap.edits_to_undo(workspace) if edit.before != edit.after]
    findings = []
    if edits and options.no_edit:
        findings.append(_not_taken_back(edits))
        edits = []
    elif any(edit.is_overtaken for edit in edits):
        way_back = _not_taken_back(edits)
        message = "The project has been edited since the repair, so `undo` cannot take its files back"
        hint = f"Nothing was changed. {way_back.remedy} To restore only the environment, add --no-edit."
        raise TorchfixError(
            "changed-meanwhile", message, hint, [Finding("managed-project", message, way_back.evidence)]
        )
    _require_nothing_built_on(context, workspace)
    paths = tuple(Path(edit.path) for edit in edits)
    places = join_words(sanitize(short_path(path)) for path in (workspace.live, *paths))
    if not workspace.has_own_undo_tree():
        places += f" from {short_path(workspace.root)}, which may have come with this folder"
    if context.reporter.interactive:
        context.reporter.warned(findings)
    require_consent(context.reporter, f"restore the previous state of {places}", yes=options.yes)
    require_unused(workspace.live, options, workspace.previous)
    context.reporter.phase("swap", "Swapping it back")
    cause = _what_undo_misses(workspace.previous)
    findings += _not_restored(swap.undo(workspace, context.reporter, edits), cause)
    return ChangeResult(findings=FindingInfo.of_all([*findings, *after_undo(workspace.live)]), edited=paths or None)


def _require_nothing_built_on(context: Context, workspace: Workspace) -> None:
    """Taking an addition out must not break what another tool has installed since: in its place, or on top of it."""
    leaving = _taken_out(workspace)
    if not leaving or not (layout := read_layout(workspace.live)):
        return
    inventory, environment = inspect(context, layout)
    known = set((environment.record and environment.record.packages) or ())
    if not known and layout.kind == "system":
        return  # This is the redo of the first change, so there is nothing to compare with.
    later = {line.split()[0] for line in environment.package_lines() if line not in known}
    if not later:
        return
    folders = tuple(f"{path}{os.sep}" for path in leaving if is_real_folder(path))
    owners = {owner.name for path, owner in inventory.owners.items() if path in leaving or path.startswith(folders)}
    graph = DependencyGraph(environment, context.host.platform)
    if broken := sorted(later & {package.name for package in graph.affected_by(graph.find_all(owners))}):
        message = f"Undoing the last change would break {join_words(broken)}, which another tool has installed since"
        hint = f"Nothing was changed. To take packages out, name them: `torchfix remove {' '.join(broken)}`."
        raise TorchfixError("changed-meanwhile", message, hint)


def _taken_out(workspace: Workspace) -> set[str]:
    names = listed_in(workspace.previous, "leaving")
    if kind_of(workspace.live) == "system":
        names += [name for name in listed_in(workspace.previous) if not is_real_folder(workspace.live / name)]
    return {str(workspace.live / name) for name in names}


def _not_taken_back(edits: list[Edit]) -> Finding:
    names = join_words(short_path(Path(edit.path)) for edit in edits)
    hunks = [hunk for edit in edits if edit.path.endswith("pyproject.toml") for hunk in edit.hunks]
    sides = (side for hunk in hunks for side in (("-", hunk.old), ("+", hunk.new)))
    lines = [f"{sign} {line}" for sign, text in sides for line in text.splitlines() if line]
    sync = "poetry lock && poetry sync" if any(edit.path.endswith("poetry.lock") for edit in edits) else "uv sync"
    step = "Make this edit" if lines else "Take the lock from version control"
    remedy = f"{step}, and run `{sync}` before anything else."
    summary = f"What torchfix wrote to {names} stays"
    return Finding("undo-incomplete", summary, tuple(lines), remedy, severity="warning")


def _what_undo_misses(previous: Path) -> str:
    if renamed_by(previous):
        return "That change only added packages, so `undo` moves only those, and leaves all else as it is now."
    if is_moves(previous):
        return "A change that was made in place keeps the old copies only of the files that it replaced."
    return "The previous state had no copy of its own of these, or was itself written to."


def _not_restored(changed: list[str], cause: str) -> list[Finding]:
    if not changed:
        return []
    return [
        Finding(
            "undo-incomplete",
            f"Changed since, and not as before: {counted(len(changed), 'file')}",
            (f"{join_words(changed, limit=4)}.", cause),
            remedy="If they belong to a package, `torchfix repair --hashes` puts the published files back. "
            "If a whole package is gone, `torchfix add` it again.",
            severity="warning",
        )
    ]
