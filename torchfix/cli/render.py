"""Each command's result, in words."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from torchfix.cli.screen import Screen, activation, command_line, error_screen, kernel_registration, torchfix_command
from torchfix.model.errors import TorchfixError
from torchfix.model.text import counted, join_words, size_text
from torchfix.results import (
    CacheResult,
    ChangeInfo,
    ChangeResult,
    DoctorResult,
    ExplainResult,
    ExportResult,
    FindingInfo,
    Holding,
    ListedPackage,
    ListResult,
    LockResult,
    MachineInfo,
    PlanInfo,
    PlanResult,
    Result,
    RunResult,
    SetupResult,
)
from torchfix.rules.requirements import change_line
from torchfix.system.files import short_path

_LEVELS = {
    "files": "the files are whole, their libraries resolve, and the build fits",
    "import": "it imports, and computes the right answers on the CPU",
    "device": "it computes the right answers on every visible GPU",
}
_MOST_REQUESTED = 30
_MOST_IN_A_SUMMARY = 5
_CAPABILITY_ROWS = {"passed": "Works", "failed": "Fails", "unsupported": "Unsupported", "not-checked": "Not checked"}
_PACKAGE_KINDS = {("pip", "pip"): "wheels", ("conda", "pip"): "wheels in conda", ("conda", "conda"): "conda"}
# A remedy is free text, from a rule or a site's recipes. One that starts like a command is shown for copying.
_IS_COMMAND = re.compile(r"(torchfix|git|unset|export|module|uv|poetry) ")


def place_of(result: DoctorResult) -> str:
    """Return the environment's path as the user would type it."""
    return short_path(result.prefix or Path())


def machine_line(machine: MachineInfo, no_gpu: str = "no GPU") -> str:
    """Describe a machine in one line."""
    gpus = [f"{count} x {gpu}".removeprefix("1 x ") for gpu, count in Counter(map(str, machine.gpus)).items()]
    versions = {"driver": machine.driver, "CUDA": machine.cuda, "glibc": machine.glibc, "macOS": machine.macos}
    known = [f"{name} {version}" for name, version in versions.items() if version]
    name = "Target" if machine.described else "This machine"
    return f"{machine.node or name}: {', '.join([join_words(gpus) or no_gpu, *known, machine.platform])}"


def show_machines(screen: Screen, machines: Sequence[MachineInfo], no_gpu: str = "no GPU") -> None:
    """Show one line for each machine."""
    for machine in machines:
        screen.line(machine_line(machine, no_gpu))


def headline(plan: PlanInfo) -> str:
    """Describe a plan in one line."""
    return ", ".join([*plan.builds, f"Python {plan.python}", _PACKAGE_KINDS[plan.route, plan.torch_route]])


def short_headline(plan: PlanInfo) -> str:
    """Describe a plan in a list of several: torch alone, and the size."""
    line = f"{plan.builds[0]}, Python {plan.python}, {_PACKAGE_KINDS[plan.route, plan.torch_route]}"
    if plan.download_bytes is None:
        return line
    return f"{line} ({size_text(plan.download_bytes)})"


def show_plan(screen: Screen, plan: PlanInfo, prefix: Path | None = None) -> None:
    """Show a plan with its destination, its size, its reasons and what it changes."""
    _show_requested(screen, plan)
    screen.line(f"Plan: {headline(plan)}", bold=True)
    screen.line(_destination_line(plan, prefix), indent=2)
    if sizes := _size_line(plan):
        screen.line(sizes, indent=2)
    for reason in plan.reasons:
        screen.line(reason, indent=2, bullet=True)
    if plan.compiled:
        screen.line(f"Compiled here, against this torch: {join_words(plan.compiled)}.", indent=2, bullet=True)
    for tool in plan.tools:
        screen.line(f"The plan brings {tool.label} ({size_text(tool.size)}) {tool.why}.", indent=2, bullet=True)
    if plan.fetches_python:
        screen.line(f"Python {plan.python} is downloaded if it is missing.", indent=2, bullet=True)
    for change in sorted(plan.changes or (), key=lambda change: change.name):
        screen.change(change_line(change.name, change.before, change.after))


def _show_requested(screen: Screen, plan: PlanInfo) -> None:
    """The torch family is in the headline, and a change shows its own diff."""
    family = {build.partition(" ")[0] for build in plan.builds}
    packages = [package for package in plan.requested if package.name not in family]
    if plan.changes is not None or all(package.name == "numpy" for package in packages):
        return
    screen.line("Requested:", bold=True)
    width = max(len(package.name) for package in packages)
    for package in packages[:_MOST_REQUESTED]:
        screen.line(f"{package.name:{width}}   {package.version}", indent=2)
    if len(packages) > _MOST_REQUESTED:
        screen.line(f"and {len(packages) - _MOST_REQUESTED} more, which --json lists", indent=2)


def _destination_line(plan: PlanInfo, prefix: Path | None) -> str:
    if prefix is None:
        return "For a new environment."
    if plan.changes is None or not prefix.exists():
        return f"Into {short_path(prefix)}, as a new environment."
    return f"Into {short_path(prefix)}, which is changed."


def _size_line(plan: PlanInfo) -> str:
    if plan.download_bytes is None or plan.disk_bytes is None:
        return "The other packages are not locked yet."
    count = len(plan.packages)
    if plan.changes is not None:
        count = sum(change.after is not None for change in plan.changes)
    if not count:
        return ""
    cached = plan.cached_bytes or 0
    download = f"{size_text(plan.download_bytes - cached)} to download"
    if cached and cached == plan.download_bytes:
        download = "nothing to download"
    elif cached:
        download += f" ({size_text(cached)} is here already)"
    return f"{counted(count, 'package')}: {download}, about {size_text(plan.disk_bytes)} on disk."


def show_findings(screen: Screen, findings: Sequence[FindingInfo], *, remedies: bool = True) -> None:
    """Show each finding with its evidence and, with `remedies`, its fix."""
    for finding in findings:
        tag = finding.code
        if finding.confidence != "certain":
            tag += f" ({finding.confidence})"
        screen.heading(finding.severity, finding.summary, tag)
        for line in finding.evidence:
            screen.line(line, indent=2)
        if remedies and finding.remedy:
            _show_remedy(screen, finding.remedy)
        if remedies and finding.plain_command:
            screen.command("Without torchfix:", finding.plain_command)


def _show_remedy(screen: Screen, remedy: str) -> None:
    if _IS_COMMAND.match(remedy):
        screen.command("Fix:", re.sub("^torchfix", lambda _: torchfix_command(), remedy))
    else:
        screen.line(f"Fix: {remedy}", indent=2)


def show_error(screen: Screen, error: TorchfixError, findings: Sequence[FindingInfo], *, remedies: bool) -> None:
    """Show an error after the findings that led to it. A finding that says the same gives only its evidence."""
    same = [finding for finding in findings if finding.summary == error.message]
    show_findings(screen, [finding for finding in findings if finding not in same], remedies=remedies)
    screen.heading("error", error.message, "" if error.code == "bug" else error.code)
    for finding in same:
        for line in finding.evidence:
            screen.line(line, indent=2)
    if error.hint:
        screen.line(error.hint, indent=2)


def show_planned(screen: Screen, result: PlanResult) -> None:
    """Show the machines, the best plan and its alternates."""
    for lock in result.locks:
        show_machines(screen, lock.machines)
        show_plan(screen, lock.plan)
        screen.line(f"The lock is {short_path(lock.path)}.", indent=2)
        screen.line()
    if result.plan and not result.locks:
        show_machines(screen, result.machines)
        screen.line()
        show_plan(screen, result.plan, getattr(result, "prefix", None))
    if result.alternates:
        screen.line()
        screen.line("Alternates:", bold=True)
        for plan in result.alternates:
            screen.line(short_headline(plan), indent=2, bullet=True)
    if result.findings:
        screen.line()
        show_findings(screen, result.findings)
    if result.lock:
        screen.line()
        screen.command("Install it with:", torchfix_command("install", "--from-lock", result.lock))


def show_locked(screen: Screen, result: LockResult) -> None:
    """Show each lock that was written, with the versions that moved."""
    show_findings(screen, result.findings)
    for lock in result.locks:
        screen.heading("ok", f"{short_path(lock.path)} has {headline(lock.plan)}")
        for machine in lock.machines:
            screen.line(machine_line(machine), indent=2)
        for change in lock.plan.changes or ():
            screen.change(change_line(change.name, change.before, change.after))
    if result.changed:
        screen.command("Commit it, and install it with:", torchfix_command("sync"))
    else:
        is_one = result.lock and result.lock.is_file()
        screen.heading("ok", f"{short_path(result.lock) if result.lock and is_one else 'The lock'} is up to date")


def show_changed(screen: Screen, result: ChangeResult, named: Sequence[str] = ()) -> None:
    """Show what changed, and the next step. `named` are the packages that the command was about."""
    is_edit = any((finding.code, finding.severity) == ("managed-project", "note") for finding in result.findings)
    if result.plan and (result.plan.changes != () or is_edit) and not result.attempts:
        show_planned(screen, result)
        screen.line()
        screen.line("This was a dry run. Nothing was changed.")
        return
    for finding in result.mended:
        screen.heading("ok", f"Fixed: {finding.summary}", finding.code)
    is_sound = _show_status(screen, result, _what_changed(result, named))
    if result.exit_status == 1:
        return
    if is_sound and screen.verbose:
        _show_proof(screen, result, _CAPABILITY_ROWS)
    elif is_sound and _has_new_torch(result):
        _show_proof(screen, result, ("failed", "unsupported"))
    elif is_sound:
        _show_capabilities(screen, result, ("failed",))
    if not result.changed:
        screen.line("Nothing had to change.", indent=2)
    if len(result.attempts) > 1:
        failed = join_words(attempt.plan.builds[0] for attempt in result.attempts[:-1])
        screen.line(
            f"This was attempt {len(result.attempts)}. Before it, {failed} failed and was rolled back.", indent=2
        )
    _show_next_steps(screen, result)


def _what_changed(result: ChangeResult, named: Sequence[str]) -> str:
    """Sum a change up in one line. The plan has shown the whole diff."""
    plan = result.plan
    if not (result.changed and plan):
        return ""
    family = [build.partition(" ")[0] for build in plan.builds]
    chief = list(map(canonicalize_name, (*named, *family, *(package.name for package in plan.requested))))
    if plan.changes is None:
        others = [f"{package.name} {package.version}" for package in plan.requested if package.name not in family]
        return f"{place_of(result)} has {_some_of([*plan.builds, *others], len(plan.packages))}"
    clauses = []
    for verb in ("added", "changed", "reinstalled", "removed"):
        changes = {str(canonicalize_name(change.name)): change for change in plan.changes if _verb_of(change) == verb}
        if changes:
            clauses.append(f"{verb} {_chief_of(changes, chief)}")
    if tools := [tool.label for tool in plan.tools if tool.in_environment]:
        clauses.append(f"added {join_words(tools)}")
    if not clauses:
        return ""
    return f"{place_of(result)}: {'; '.join(clauses)}"


def _chief_of(changes: Mapping[str, ChangeInfo], chief: Sequence[str]) -> str:
    shown = [changes[name] for name in dict.fromkeys(chief) if name in changes]
    if not shown and len(changes) > _MOST_IN_A_SUMMARY:
        return counted(len(changes), "package")
    return _some_of(list(map(_step_of, shown or changes.values())), len(changes))


def _verb_of(change: ChangeInfo) -> str:
    if change.before is None:
        return "added"
    if change.after is None:
        return "removed"
    if change.before == change.after:
        return "reinstalled"
    return "changed"


def _step_of(change: ChangeInfo) -> str:
    """A conda package's build is left out, as is the version of a folder, which the plan does not know."""
    versions = dict.fromkeys(label.partition(" ")[0] for label in (change.before, change.after) if label)
    if change.after == "0":
        return change.name
    return f"{change.name} {' -> '.join(versions)}"


def _some_of(first: Sequence[str], total: int) -> str:
    shown = list(first[:_MOST_IN_A_SUMMARY])
    if total > len(shown):
        shown.append(f"{total - len(shown)} more")
    return join_words(shown)


def _has_arrived(result: ChangeResult, *names: str) -> bool:
    """Whether this change brought one of these packages, or another version of it."""
    if not (result.changed and result.plan):
        return False
    if result.plan.changes is None:
        return any(package.name in names for package in result.plan.packages)
    return any(change.name in names and change.after for change in result.plan.changes)


def _has_new_torch(result: ChangeResult) -> bool:
    return _has_arrived(result, "torch", "pytorch")


def _show_edited(screen: Screen, result: ChangeResult) -> None:
    if result.edited:
        screen.line(f"Changed with it: {join_words(map(short_path, result.edited))}.", indent=2)


def show_setup(screen: Screen, result: SetupResult) -> None:
    """Show what was proven of a project, what is left, and the command to try."""
    project = result.project
    if project is None or result.verified is None:
        show_changed(screen, result)
        return
    show_findings(screen, result.findings)
    ready = [script for script in project.scripts if script.ready]
    blocked = [script.file for script in project.scripts if not script.ready]
    environment = result.environment
    assert environment
    stack = join_words([*environment.builds, f"Python {environment.python_version}"])
    screen.heading("ok" if result.ok else "warning", f"{place_of(result)} has {stack}")
    screen.line(f"Verified ({result.verified}): {_LEVELS[result.verified]}.", indent=2)
    screen.line(
        f"{project.names:,} modules, names and keywords that the code uses resolve. None of it was run.", indent=2
    )
    for label, names in (
        ("Ready", [script.file for script in ready]),
        ("Not ready", blocked),
        ("Optional", project.optional),
    ):
        if names:
            screen.line(f"{label}: {join_words(names, limit=6)}.", indent=2)
    if result.lock:
        screen.line(f"The lock is {short_path(result.lock)}.", indent=2)
    screen.command("Activate:", activation(result))
    if ready and ready[0].file.endswith(".py"):
        is_here = project.folder == Path.cwd().resolve()
        start = "" if is_here else f"{command_line('cd', project.folder)} && "
        screen.command("Try:     ", start + command_line(*ready[0].command))


def _undo_command(result: ChangeResult) -> str:
    if result.interpreter and result.environment and result.environment.kind == "system":
        return torchfix_command("undo", result.interpreter, "--system")
    return torchfix_command("undo", place_of(result))


def _show_next_steps(screen: Screen, result: ChangeResult) -> None:
    _show_edited(screen, result)
    if result.lock:
        screen.line(f"The lock is {short_path(result.lock)}.", indent=2)
    if result.can_undo:
        screen.command("Go back: ", _undo_command(result))
    if result.environment and result.environment.kind == "system":
        return
    # A new environment on top of another Python has changes too, and no state to go back to.
    if screen.verbose or (result.changed and result.plan and (result.plan.changes is None or not result.can_undo)):
        is_embedded = result.environment and result.environment.kind == "embedded"
        screen.command("Start it:" if is_embedded else "Activate:", activation(result))
    if screen.verbose or _has_arrived(result, "ipykernel"):
        first, *rest = kernel_registration(result)
        screen.command("Jupyter: ", first)
        for command in rest:
            screen.command(" " * len("Jupyter: "), command)


def show_environment(screen: Screen, result: DoctorResult) -> None:
    """Describe an environment in one line."""
    environment = result.environment
    if environment is None:
        screen.line("No environment is active.")
        return
    facts = [environment.kind, f"Python {environment.python_version or 'unknown'}", *environment.builds]
    screen.line(f"Environment: {place_of(result)} ({', '.join(facts)})")


def _show_status(screen: Screen, result: DoctorResult, summary: str = "") -> bool:
    """Show the findings and, if the environment itself is sound, a line that says so. Return whether it is."""
    show_findings(screen, result.findings)
    if result.environment is None or result.exit_status == 1 or not result.verified:
        return False
    builds = join_words(result.environment.builds)
    tag = f"verified: {result.verified}"
    if result.ok:
        screen.heading("ok", summary or f"{place_of(result)} has {builds}", tag)
        return True
    if summary:
        screen.heading("ok", summary)
    screen.heading("note", f"{place_of(result)} itself is sound, and no other build would help: {builds}", tag)
    return True


def _show_proof(screen: Screen, result: DoctorResult, statuses: Iterable[str]) -> None:
    assert result.verified
    screen.line(f"Proven: {_LEVELS[result.verified]}.", indent=2)
    _show_capabilities(screen, result, statuses)
    _show_proof_on_gpus(screen, result)


def _show_capabilities(screen: Screen, result: DoctorResult, statuses: Iterable[str]) -> None:
    if result.verified == "files":
        return
    notes = result.capability_notes or {}
    for status in statuses:
        names = [name for name, found in (result.capabilities or {}).items() if found == status]
        # Capabilities that share a reason are listed together, before it.
        groups = [
            ", ".join(group) + f" ({why})".removesuffix(" ()")
            for why, group in itertools.groupby(names, lambda name: notes.get(name, ""))
        ]
        if groups:
            screen.line(f"{_CAPABILITY_ROWS[status] + ':':13}{'; '.join(groups)}", indent=2)


def _show_proof_on_gpus(screen: Screen, result: DoctorResult) -> None:
    for machine in result.machines:
        if machine.node:
            screen.line(f"On {machine.node}: {machine.verified}.", indent=2)
    gpus = [gpu.name for machine in result.machines for gpu in machine.gpus]
    if gpus and result.verified == "import":
        command = torchfix_command("doctor", place_of(result), "--require-level", "device")
        screen.command(f"To prove it on the {join_words(gpus)}, run there:", command)


def show_cache(screen: Screen, result: CacheResult) -> None:
    """Show what was freed, what torchfix still holds, and how to free each part."""
    cache = result.cache
    assert cache is not None
    rows = [_holding_row(holding) for holding in result.held or ()]
    if result.freed_bytes is None:
        screen.line(f"The cache, {cache.path}, holds {size_text(cache.bytes)}.")
        largest = sorted(cache.parts.items(), key=lambda part: -part[1])
        screen.table([(name, size_text(size)) for name, size in largest if screen.verbose or size * 100 > cache.bytes])
        rows[:0] = [
            ("All that nothing uses", "", size_text(result.prunable_bytes or 0), torchfix_command("cache", "prune")),
            (
                "The whole cache",
                *map(size_text, (cache.bytes, cache.freeable_bytes)),
                torchfix_command("cache", "clean"),
            ),
        ]
    else:
        screen.heading("ok", f"Freed {size_text(result.freed_bytes)}" if result.changed else "There is nothing to free")
        rows = [_holding_row(holding) for holding in result.held or () if holding.kind != "logs"]
    if rows:
        screen.line()
        screen.table(rows, header=("Still held" if result.changed else "Held", "Size", "Frees", "How"), wrap=False)
    if cache.not_managed:
        screen.heading("note", "torchfix did not put these into its cache")
        screen.line(join_words(cache.not_managed, limit=10), indent=2)
        screen.line("They are left alone. Delete them yourself if you do not need them.", indent=2)


def _holding_row(holding: Holding) -> tuple[str, ...]:
    places = join_words(map(short_path, holding.environments), limit=3)
    path = short_path(holding.path)
    match holding.kind:
        case "undo":
            what, how = f"{places}: its previous state", torchfix_command("undo", places, "--discard")
        case "leftover":
            what, how = f"{places} (deleted): what it left", torchfix_command("cache", "prune")
        case "unfinished":
            what, how = f"{places}: an unfinished change", "It goes with the next change."
        case "kept":
            what, how = f"{places}: kept files", f"Yours to delete: {path}"
        case "python" if places:
            what, how = f"Python {holding.path.name}", f"It is needed by {places}."
        case "python":
            what, how = f"Python {holding.path.name}", f"If no environment runs on it, delete {path}."
        case "logs":
            what, how = "Logs", "Old ones go by themselves."
    return what, size_text(holding.bytes), size_text(holding.freeable_bytes), how


def show_detect(screen: Screen, result: Result) -> None:
    """Show the machines."""
    show_machines(screen, result.machines)
    show_findings(screen, result.findings)


def show_doctor(screen: Screen, result: DoctorResult) -> None:
    """Show an environment and its verdict."""
    show_machines(screen, result.machines)
    show_environment(screen, result)
    screen.line()
    if _show_status(screen, result):
        _show_proof(screen, result, _CAPABILITY_ROWS)


def show_list(screen: Screen, result: ListResult) -> None:
    """Show the packages, those that were asked for first."""
    show_environment(screen, result)
    screen.line()
    rows = []
    for package in sorted(result.packages, key=lambda package: not package.requested):
        rows.append((package.name, package.version, _why_installed(package), join_words(package.held_by, limit=4)))
    screen.table(rows, header=("Package", "Version", "Asked for by", "Held back by"))
    for package in (package for package in result.packages if package.unmet):
        screen.heading("warning", f"{package.name} {package.version} does not meet {join_words(package.unmet)}")
    if result.environment and result.environment.kind == "system":
        return
    screen.line()
    screen.command("What is newer, and fits:", torchfix_command("upgrade", "-p", place_of(result), "--dry-run"))


def _why_installed(package: ListedPackage) -> str:
    if package.needed_by and not package.requested:
        return f"(needed by {join_words(package.needed_by, limit=3)})"
    return join_words(need.asker for need in package.requested_by)


def show_explain(screen: Screen, result: ExplainResult) -> None:
    """Show the facts and the causes in a text."""
    show_machines(screen, result.machines, no_gpu="GPU not stated")
    if result.facts:
        screen.line("Facts:")
        screen.table(list(result.facts.items()))
    if result.facts or result.machines:
        screen.line()
    show_findings(screen, result.findings)
    if all(finding.severity == "note" for finding in result.findings):
        screen.heading("note", "Nothing in this text matches a cause that torchfix knows")
        screen.line("This does not mean that the installation works.", indent=2)
        screen.command("To check it, run this where the error happens:", torchfix_command("doctor"))


def show_export(screen: Screen, result: ExportResult) -> None:
    """Show the exported text, with any warning on standard error."""
    show_findings(error_screen(), result.findings)
    screen.stream.write(result.text or "")


def show_run(screen: Screen, result: RunResult) -> None:
    """Show why a job failed. Standard output is the job's."""
    show_findings(error_screen(), result.findings)


def show_undo(screen: Screen, result: ChangeResult) -> None:
    """Show what was restored or deleted."""
    place = place_of(result)
    if not result.changed:
        screen.heading("ok", f"{place} has no previous state")
        return
    if not result.can_undo:
        screen.heading("ok", f"The previous state of {place} is deleted")
        return
    kind = "ok"
    summary = f"{place} is as it was before"
    if any(finding.code == "undo-incomplete" for finding in result.findings):
        kind = "warning"
        summary = f"{place} is only partly restored"
    if result.environment and result.environment.builds:
        summary += f", with {join_words(result.environment.builds)}"
    screen.heading(kind, summary)
    _show_edited(screen, result)
    show_findings(screen, result.findings)
    screen.command("Redo:", _undo_command(result))
