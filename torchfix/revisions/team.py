"""A project's locks: one for each kind of machine that no single build serves, and whether they are stale."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from torchfix.environment.projects import locked_versions
from torchfix.inputs.dependency_files import read_files
from torchfix.inputs.request_builder import for_platform
from torchfix.lockfiles.locks import NAMES, LockFile, LockSource, read_lock, unreadable
from torchfix.model.errors import TorchfixError
from torchfix.model.machine import Machine, gpus_of
from torchfix.model.plan import Plan
from torchfix.model.recipes import Recipes
from torchfix.model.redaction import redact
from torchfix.model.request import name_of
from torchfix.model.specs import parsed, public_version, valid_requirements
from torchfix.model.text import join_words
from torchfix.options import Options, as_texts, flag_of
from torchfix.rules.fit import check_fit
from torchfix.system.files import read_toml, short_path, text_if_any
from torchfix.system.urls import local_path, without_login

_MEMBERS = ("pylock.*.toml", "*.conda-lock.yml")
_OTHER_TOOLS = ("uv.lock", "poetry.lock", "pylock.toml")
_REMEMBERED = ("extra", "group", "variant", "route", "require", "exclude_newer", "relax")


def member_name(machines: Sequence[Machine]) -> str:
    """Name a lock after its platform and GPUs, as in linux-x86_64-sm_80. The standard allows no dots."""
    archs = sorted({gpu.arch or gpu.backend for gpu in gpus_of(machines)}) or ["cpu"]
    drivers = sorted({machine.driver.partition(".")[0] for machine in machines if machine.driver and machine.gpus})
    return re.sub(r"[^\w-]", "-", "-".join([machines[0].platform, *archs, *drivers[:1]]))


def common_limits(plans: Iterable[Plan], recipes: Recipes) -> list[str]:
    """For each package that the plans disagree on, return a limit at the oldest of their versions.

    torch's own runtime libraries are left out, because they follow each machine's variant.
    """
    versions: dict[str, set[Version]] = {}
    for plan in plans:
        for package in plan.packages:
            name = recipes.python_name(package.name)
            if not recipes.is_listed("torch_runtime", name) and (version := public_version(package.version)):
                versions.setdefault(name, set()).add(version)
    return [f"{name}<={min(found)}" for name, found in versions.items() if len(found) > 1 and name[0].isalnum()]


def lock_for_machine(path: Path, machines: Callable[[], Sequence[Machine]], recipes: Recipes) -> LockFile:
    """Read a lock. Of a folder with one for each kind of machine, read the one that suits these machines."""
    paths = sorted(file for pattern in _MEMBERS for file in path.glob(pattern))
    if not paths:
        return read_lock(path)
    lock = best_lock(map(read_lock, paths), machines(), recipes)
    if lock is None:
        message = f"None of the locks in {path} fits this machine: {join_words(file.name for file in paths)}"
        hint = "Add it to `torchfix plan --lock` with --target, or keep a lock's versions with `install -f LOCK`."
        raise TorchfixError("lock-mismatch", message, hint)
    return lock


def best_lock(locks: Iterable[LockFile], machines: Sequence[Machine], recipes: Recipes) -> LockFile | None:
    """Return the lock that suits these machines best, if any fits them."""
    fitting = (lock for lock in locks if _fits(lock, machines, recipes))
    return max(fitting, key=lambda lock: closeness(lock, machines), default=None)


def _fits(lock: LockFile, machines: Sequence[Machine], recipes: Recipes) -> bool:
    if lock.metadata is None:
        return True
    if lock.metadata.platform != machines[0].platform:
        return False
    findings = check_fit(lock.metadata.builds[0].as_build(), machines, recipes)
    return not any(finding.is_error for finding in findings)


def closeness(lock: LockFile, machines: Sequence[Machine]) -> tuple[bool, bool, bool, Version]:
    """Rank a lock: by its platform, by having these GPUs or none where there is none, and by the newest torch."""
    if lock.metadata is None or lock.record is None:
        return False, False, False, Version("0")
    ours = {gpu.arch for gpu in gpus_of(machines)}
    theirs = {gpu.arch for gpu in gpus_of(lock.record.targets)}
    is_for_platform = lock.metadata.platform == machines[0].platform
    return is_for_platform, bool(ours) == bool(theirs), ours <= theirs, Version(lock.metadata.builds[0].version)


def own_locks(folder: Path) -> list[LockFile]:
    """Read the locks that torchfix wrote into a folder."""
    paths = sorted(file for pattern in (*NAMES.values(), *_MEMBERS) for file in folder.glob(pattern))
    locks = (read_lock(path) for path in paths if "torchfix" in text_if_any(path))
    return [lock for lock in locks if lock.metadata and lock.record]


def other_tools_lock(file: Path) -> Path | None:
    """Return the lock that another tool keeps for a project's file."""
    names = _OTHER_TOOLS if file.name == "pyproject.toml" else _OTHER_TOOLS[-1:]
    return next(filter(Path.is_file, map(file.with_name, names)), None)


def source_of(options: Options, folder: Path) -> LockSource | None:
    """Describe the files that the options name, in the same words on every machine and in every clone."""
    if not options.file or not all(map(Path.is_file, options.file)):
        return None

    def relative(path: Path | None) -> str:
        return Path(os.path.relpath(os.path.realpath(path or ""), os.path.realpath(folder))).as_posix()

    declared = read_files(options.file, extras=options.extra, groups=options.group)
    lines = [line.text for line in (*declared.pip, *declared.direct, *declared.indirect, *declared.conda)]
    lines += [f"the constraint {line.text}" for line in declared.constraints]
    lines += [f"the override {line.text}" for line in declared.overrides]
    lines += [f"the index {without_login(redact(line.text))}" for line in declared.indexes]
    lines += [f"the channel {channel}" for channel in declared.channels]
    lines += [f"python{declared.python}"] * bool(declared.python)
    lines = [re.sub(r"file://[^\s#\[]+", lambda url: relative(local_path(url[0])), redact(line)) for line in lines]
    given = [name for name in _REMEMBERED if getattr(options, name) != getattr(Options, name)]
    settings = (f"{name}={text}" for name in given for text in as_texts(getattr(options, name)))
    return LockSource(tuple(map(relative, options.file)), tuple(sorted(set(lines))), tuple(sorted(settings)))


def with_options_of(lock: LockFile, options: Options) -> Options:
    """Return the options with those that a lock was made with, where they do not give their own."""
    source = lock.metadata and lock.metadata.source
    stored: dict[str, list[str]] = {}
    for name, _, text in (setting.partition("=") for setting in (source.options if source else ())):
        if name in _REMEMBERED and name not in options.given | options.from_project:
            stored.setdefault(name, []).append(text)
    values = {name: texts if len(texts) > 1 else texts[0] for name, texts in stored.items()}
    return replace(options.with_project(values), from_project=options.from_project)


def changes_since(lock: LockFile, options: Options) -> list[str]:
    """Say how the files and options that a lock was made from have changed. Files that are not there cannot."""
    then = lock.metadata and lock.metadata.source
    if not then:
        return []
    files = options.file or tuple(lock.path.parent / name for name in then.files)
    now = source_of(with_options_of(lock, replace(options, file=files)), lock.path.parent)
    if now is None:
        return []
    before, after = ({*source.lines, *map(_as_flag, source.options)} for source in (then, now))
    sides = {"without": after - before, "with": before - after}
    clauses = [f"{word} {join_words(sorted(lines))}" for word, lines in sides.items() if lines]
    return [f"it was made {', and '.join(clauses)}"] * bool(clauses)


def _as_flag(setting: str) -> str:
    name, _, text = setting.partition("=")
    return f"{flag_of(name) if name in _REMEMBERED else name} {text}"


def unmet_by(lock: Path, options: Options, platform: str) -> Iterator[str]:
    """Say where the versions in a lock that names no source disagree with the project's files."""
    releases = locked_versions(lock)
    if releases is None:
        raise unreadable(lock, "it is not valid")
    declared = for_platform(read_files(options.file, extras=options.extra, groups=options.group), platform)
    overridden = {name_of(line.text) for line in declared.overrides}
    for line in (*declared.pip, *declared.constraints):
        need = parsed(line.text)
        versions = [release.version for release in releases if release.name == name_of(line.text)]
        is_met = any(need.specifier.contains(version, prereleases=True) for version in versions)
        is_optional = not versions and (need.marker or need.url or line in declared.constraints)
        if not (is_met or is_optional or name_of(line.text) in overridden):
            yield f"it lacks {redact(line.text)}"
    if lock.name == "uv.lock":
        yield from (f"it has {name}" for name in _dropped_since(lock))


def _dropped_since(uv_lock: Path) -> list[str]:
    project = read_toml(uv_lock.with_name("pyproject.toml")).get("project", {})
    own = [each for each in read_toml(uv_lock)["package"] if each["name"] == canonicalize_name(project.get("name", ""))]
    if not own or "dependencies" not in project:
        return []
    asked = {canonicalize_name(need.name) for need in valid_requirements(project["dependencies"])}
    return sorted({need["name"] for need in own[0].get("dependencies", ())} - asked)


def require_fresh(lock: Path, changes: Iterable[str], options: Options | None = None) -> None:
    """Raise if anything has changed since a lock was made."""
    if listed := join_words(changes):
        chosen = [f"--{name} {each}" for name in ("extra", "group") for each in getattr(options, name, ())]
        own = " ".join(["torchfix lock", *chosen])
        command = {"uv.lock": "uv lock", "poetry.lock": "poetry lock"}.get(lock.name, own)
        hint = f"Run `{command}` in the project's folder. It keeps the other versions."
        raise TorchfixError("lock-stale", f"{short_path(lock)} is stale: {listed}", hint)
