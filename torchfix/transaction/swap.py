"""Makes a proven tree the live one.

The guarantee: the live path holds the old tree or the new one, whole. Only where there is no atomic
exchange can a kill leave it empty, and then `recover` restores it. Each step is journalled before it is
taken, and the generation in the live tree's record shows afterwards whether it was.
"""

import contextlib
import ctypes
import errno
import json
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from torchfix.environment.layout import kind_of
from torchfix.environment.record import read_record
from torchfix.model.errors import BadInputError, TryAgainError
from torchfix.model.events import Reporter
from torchfix.model.finding import Finding
from torchfix.system.delete import delete_scratch, mounts_in
from torchfix.system.files import Copier, read_json, rename, replace_file, sync_folder
from torchfix.transaction import moves
from torchfix.transaction.clone import A_FOLDER, TOOLS, own_entries, snapshot_of
from torchfix.transaction.salvage import MANIFEST, accept_derived, read_proof, retire, write_manifest
from torchfix.transaction.workspace import SEAL, Edit, Entry, Workspace, immovable, require_no_mounts

Check = Callable[[], Sequence[Finding]]
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_RENAME_SWAP = 2
# glibc has a wrapper only from 2.28.
_SYS_RENAMEAT2 = {"x86_64": 316, "aarch64": 276}
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM)


def generation_of(tree: Path) -> str | None:
    """Return the identifier that torchfix gave a tree. A tree that it did not make has none."""
    if record := read_record(tree):
        return record.generation
    return None


def commit(
    workspace: Workspace, check: Check, reporter: Reporter, *, keep_undo: bool, edits: Sequence[Edit] = ()
) -> Sequence[Finding]:
    """Swap the stage in and check it at its real path. Findings mean that it was swapped out again."""
    require_no_mounts(workspace.live, "Unmount it, and try again.")
    write_manifest(workspace.stage, workspace.live)
    entry = Entry("swap", "stage", generation_of(workspace.stage), keep_undo, tuple(edits))
    # With no live tree, an undo tree is one that was there before, and not this run's to seal.
    leaves_old_tree = workspace.live.exists()
    passed = False
    try:
        with uninterrupted():
            workspace.journal.write(entry)
            _trade(workspace, workspace.stage)
            _settle_edits(workspace, entry)
        findings = check()
        passed = not findings
    finally:
        with uninterrupted():
            if not passed and _is_live(workspace, entry):
                workspace.journal.write(replace(entry, step="revert"))
            recover(workspace, reporter, quietly=True)
    if passed and leaves_old_tree:
        _seal(workspace)
    return findings


def commit_in_place(
    workspace: Workspace,
    check: Check,
    reporter: Reporter,
    *,
    keep_undo: bool,
    edits: Sequence[Edit] = (),
    is_proven: bool = True,
) -> Sequence[Finding]:
    """Do what `commit` does, by moving files. A kill leaves a mix until the next run finishes the moves.

    A stage that is a set of moves already, as an addition is, is applied as it is. If it is not proven until the check
    has passed, the next run takes it back instead.
    """
    if not moves.is_moves(workspace.stage):
        write_manifest(workspace.stage, workspace.live)
        with _copier(workspace) as copier:
            moves.write_list(workspace.stage, moves.differences(workspace.stage, workspace.live, copier))
    step: Literal["move", "move back"] = "move" if is_proven else "move back"
    return _move(
        workspace, Entry(step, "stage", generation_of(workspace.stage), keep_undo, tuple(edits)), check, reporter
    )


def _move(workspace: Workspace, entry: Entry, check: Check, reporter: Reporter) -> Sequence[Finding]:
    source = workspace.root / entry.aside
    moves.require_applicable(source, workspace.live)
    moves.capture(source, workspace.live, workspace.outgoing)
    flush(workspace.root)
    passed = False
    try:
        with uninterrupted():
            workspace.journal.write(entry)
            moves.apply(source, workspace.live, workspace.outgoing)
            _settle_edits(workspace, entry)
        findings = check()
        passed = not findings
    finally:
        with uninterrupted():
            if not passed:
                workspace.journal.write(replace(entry, step="move back"))
            elif entry.step != "move":
                flush(workspace.live)
                workspace.journal.write(replace(entry, step="move"))
            recover(workspace, reporter, quietly=True)
    if passed:
        _seal(workspace)
    return findings


def edits_to_undo(workspace: Workspace) -> list[Edit]:
    """List what takes back the edits that were made together with the live tree."""
    entry = workspace.last_edits.read()
    if entry is None or not _is_live(workspace, entry):
        return []
    return [edit.inverse for edit in entry.edits if not edit.outlasts_undo]


def undo(workspace: Workspace, reporter: Reporter, edits: Sequence[Edit] = ()) -> list[str]:
    """Make the undo tree live. What was live becomes the undo tree. Return the files that are not as they were."""
    generation = generation_of(workspace.previous)
    if not moves.is_moves(workspace.previous):
        require_no_mounts(workspace.live, "Unmount it, and run `torchfix undo` again.")
    changed = _changed_since_sealed(workspace)
    if not (workspace.previous / SEAL).exists():
        with contextlib.suppress(OSError):
            _unshare_packages(workspace)
    if moves.is_moves(workspace.previous):
        _move(workspace, Entry("move", "previous", generation, edits=tuple(edits)), tuple, reporter)
        return changed
    with uninterrupted():
        workspace.journal.write(Entry("swap", "previous", generation, edits=tuple(edits)))
        try:
            _trade(workspace, workspace.previous)
        finally:
            recover(workspace, reporter, quietly=True)
    _seal(workspace)
    return changed


def _seal(workspace: Workspace) -> None:
    """Cut the undo tree off from caches and other environments, and list the state that it restores.

    The change has been made, so a full disk does not fail it.
    """
    if not workspace.previous.exists():
        return
    if not moves.renamed_by(workspace.previous):
        with contextlib.suppress(OSError):
            _unshare_packages(workspace)
    with contextlib.suppress(OSError):
        partial = workspace.root / ".torchfix-seal.part"
        seal = {"format": 1, "origin": workspace.origin.stamp, "files": _state_to_restore(workspace)}
        replace_file(partial, json.dumps(seal))
        rename(partial, workspace.previous / SEAL, over=True)


def _unshare_packages(workspace: Workspace) -> None:
    """uv, conda and earlier releases hard-link every file of a package."""
    tree = workspace.previous
    with _copier(workspace) as copier:
        shared = [name for name, entry in own_entries(tree) if copier.is_shared(entry.path)]
        if shared:
            # After an in-place change, the lists of the packages that stayed are in the live tree.
            recorded = read_proof(tree).recorded | read_proof(workspace.live).recorded
            copier.unshare(f"{tree}/{name}" for name in shared if name in recorded or name.startswith(TOOLS))


@contextlib.contextmanager
def _copier(workspace: Workspace) -> Iterator[Copier]:
    folder = workspace.root / ".torchfix-copies.part"
    folder.mkdir(exist_ok=True)
    try:
        yield Copier(folder, owned_like=workspace.live)
    finally:
        delete_scratch(folder)


def _state_to_restore(workspace: Workspace) -> dict[str, list[int]]:
    """The undo of an in-place change takes back only the files that it moved. The others are those that are live."""
    files = snapshot_of(workspace.previous)
    # Whatever else changes in a system's prefix is no matter for `undo`.
    if moves.is_moves(workspace.previous) and kind_of(workspace.live) != "system":
        moved = set(moves.listed_in(workspace.previous))
        files |= {name: facts for name, facts in snapshot_of(workspace.live).items() if name not in moved}
    renamed = tuple(f"{name}/" for name in (*moves.renamed_by(workspace.previous), SEAL))
    kept = (name for name, facts in files.items() if facts is not A_FOLDER and not f"{name}/".startswith(renamed))
    return {name: list(files[name]) for name in kept}


def _changed_since_sealed(workspace: Workspace) -> list[str]:
    """With no seal, as after a kill or an earlier release, a file's time shows whether it was written to since."""
    now = _state_to_restore(workspace)
    match read_json(workspace.previous / SEAL):
        case {"format": 1, "files": dict(then)}:
            return sorted(name for name in now.keys() | then.keys() if now.get(name) != then.get(name))
    # The rename set the tree's ctime. On Windows that is when it was made, and the manifest's time is closer.
    swapped = workspace.previous.stat().st_ctime_ns
    with contextlib.suppress(OSError):
        swapped = max(swapped, (workspace.live / MANIFEST).stat().st_mtime_ns)
    return sorted(name for name, (_, written) in now.items() if swapped < written <= time.time_ns())


def discard_previous(workspace: Workspace, reporter: Reporter) -> None:
    """Delete the undo tree, except for the user's files that only it holds."""
    _set_aside(workspace, workspace.previous, reporter)
    workspace.last_edits.clear()
    retire(workspace, reporter)


def recover(workspace: Workspace, reporter: Reporter, *, quietly: bool = False) -> None:
    """Finish or take back whatever a killed run left, and clear its folders. This may itself be killed."""
    if workspace.rescued and not quietly:
        reporter.note(f"{workspace.root} held files that torchfix may not have made. They are in {workspace.rescued}")
    if entry := workspace.journal.read():
        _finish(workspace, entry, reporter)
        _settle_edits(workspace, entry)
        if _is_live(workspace, entry):
            _keep_edits(workspace, entry)
        if not quietly:
            outcome = "finished" if _is_live(workspace, entry) else "taken back"
            reporter.note(f"An earlier run was cut off while it swapped {workspace.live}. That is now {outcome}.")
        workspace.journal.clear()
    # With no journal, a stage has never been live. A mount is the one thing of the user's that can be in it.
    if mounts_in(workspace.stage):
        _set_aside(workspace, workspace.stage, reporter)
    retire(workspace, reporter)
    for leftover in (workspace.stage, workspace.outgoing, *workspace.root.glob(".torchfix-*.part")):
        delete_scratch(leftover)


def _finish(workspace: Workspace, entry: Entry, reporter: Reporter) -> None:
    aside = workspace.root / entry.aside
    if os.path.lexists(workspace.spare):
        rename(workspace.spare, aside if workspace.live.exists() else workspace.live)
    if entry.step == "move back":
        _move_back(workspace, aside, reporter)
        return
    if entry.step == "move":
        _finish_moves(workspace, aside, reporter)
    if entry.aside == "previous":
        delete_scratch(workspace.live / SEAL)
        return
    if entry.step == "revert":
        _revert(workspace, entry, reporter)
    elif entry.step != "swap" or _is_live(workspace, entry):
        # The stage was proven before the swap, so a swap that took place stands.
        workspace.journal.write(replace(entry, step="retire"))
        _store_old_tree(workspace, reporter, keep_undo=entry.keep_undo)


def _settle_edits(workspace: Workspace, entry: Entry) -> None:
    for edit in entry.edits:
        edit.settle(is_made=_is_live(workspace, entry))


def _keep_edits(workspace: Workspace, entry: Entry) -> None:
    if entry.edits and workspace.previous.exists():
        workspace.last_edits.write(entry)
    elif workspace.last_edits.path.exists():
        workspace.last_edits.clear()


def _finish_moves(workspace: Workspace, source: Path, reporter: Reporter) -> None:
    """Finish the moves, and leave the way back where a swap leaves the old tree."""
    if not workspace.outgoing.exists():
        return
    if moves.is_moves(source):
        moves.apply(source, workspace.live, workspace.outgoing)
        flush(workspace.live)
        delete_scratch(source / moves.LIST)
    if source == workspace.previous:
        _set_aside(workspace, source, reporter)
    else:
        delete_scratch(source)
    rename(workspace.outgoing, source)
    flush(workspace.live)


def _move_back(workspace: Workspace, source: Path, reporter: Reporter) -> None:
    moves.apply(workspace.outgoing, workspace.live, source)
    flush(workspace.live)
    # What was renamed has been live for a moment, so someone may have written into it.
    for tree in filter(moves.renamed_by, (workspace.outgoing, workspace.stage)):
        _set_aside(workspace, tree, reporter)


def _revert(workspace: Workspace, entry: Entry, reporter: Reporter) -> None:
    if _is_live(workspace, entry):
        _trade(workspace, workspace.stage)
    accept_derived(workspace.stage)
    # It was live for a moment, so someone may have written into it.
    _set_aside(workspace, workspace.stage, reporter)


def _store_old_tree(workspace: Workspace, reporter: Reporter, *, keep_undo: bool) -> None:
    """After a swap, the old tree is at the stage's path."""
    old = workspace.stage
    if not old.exists():
        return
    _set_aside(workspace, workspace.previous, reporter, also_in=[old])
    if keep_undo and any(old.iterdir()):
        rename(old, workspace.previous)
    else:
        _set_aside(workspace, old, reporter)


def _set_aside(workspace: Workspace, tree: Path, reporter: Reporter, also_in: Sequence[Path] = ()) -> None:
    """Make a tree the next one to be deleted."""
    if os.path.lexists(tree):
        retire(workspace, reporter, also_in)
        rename(tree, workspace.retired)


def _is_live(workspace: Workspace, entry: Entry) -> bool:
    return workspace.live.exists() and generation_of(workspace.live) == entry.incoming


def _trade(workspace: Workspace, aside: Path) -> None:
    """Let the live tree and another change places. Either may be absent."""
    live = workspace.live
    try:
        if not live.exists():
            rename(aside, live)
        elif not aside.exists():
            rename(live, aside)
        elif not exchange(aside, live):
            rename(live, workspace.spare)
            rename(aside, live)
            rename(workspace.spare, aside)
    except OSError as error:
        if refusal := _refusal(live, error):
            raise refusal from error
        raise
    sync_folder(live.parent)
    sync_folder(workspace.root)


def _refusal(live: Path, error: OSError) -> BadInputError | TryAgainError | None:
    """The cause of a failed rename in the user's terms, where it is known."""
    if os.name != "nt" and error.errno in (errno.EXDEV, errno.EBUSY):
        return immovable(live, "it is a mount point, or lies in a lower layer of an image")
    if os.name == "nt" and isinstance(error, PermissionError):
        message = f"{live} is in use, so it cannot be replaced"
        return TryAgainError("in-use", message, "Close the programs that use it, and try again.")
    return None


def exchange(one: Path, other: Path) -> bool:
    """Exchange two paths in one step. Return False where the system or the file system cannot."""
    first = os.fsencode(one)
    second = os.fsencode(other)
    failed = 0
    if sys.platform == "darwin":
        failed = ctypes.CDLL(None, use_errno=True).renamex_np(first, second, _RENAME_SWAP)
    elif sys.platform == "linux" and platform.machine() in _SYS_RENAMEAT2:
        libc = ctypes.CDLL(None, use_errno=True)
        arguments = (_AT_FDCWD, first, _AT_FDCWD, second, _RENAME_EXCHANGE)
        if hasattr(libc, "renameat2"):
            failed = libc.renameat2(*arguments)
        else:
            failed = libc.syscall(_SYS_RENAMEAT2[platform.machine()], *arguments)
    else:
        return False
    number = ctypes.get_errno()
    if failed and number not in _UNSUPPORTED:
        raise OSError(number, os.strerror(number), str(other))
    return not failed


def flush(folder: Path) -> None:
    """Put the file system that holds this folder on disk, so that a power loss cannot leave empty files."""
    if sys.platform == "linux":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            failed = ctypes.CDLL(None, use_errno=True).syncfs(descriptor)
        finally:
            os.close(descriptor)
        number = ctypes.get_errno()
        if failed and number in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
            raise OSError(number, os.strerror(number), str(folder))
    elif sys.platform != "win32":
        os.sync()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until the block has ended."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    previous = {number: signal.signal(number, lambda caught, _: held.append(caught)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if held:
        signal.raise_signal(held[0])
