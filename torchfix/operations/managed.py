"""An environment that uv or Poetry keeps in step with a lock. A repair lasts only if the project changes with it."""

import contextlib
import difflib
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from packaging.utils import canonicalize_name

from torchfix.backends.registry import Backends
from torchfix.catalog.wheels import read_name
from torchfix.context import Context
from torchfix.environment.projects import locked_versions
from torchfix.inputs.tool_indexes import uv_table_in, workspace_members
from torchfix.model.environment import Dist, Environment, ManagedProject, Origin
from torchfix.model.errors import BadInputError, TorchfixError, TryAgainError, UnreachableError
from torchfix.model.finding import Finding
from torchfix.model.plan import LockedPackage, Plan
from torchfix.model.recipes import allows
from torchfix.model.redaction import redact
from torchfix.model.request import Request, name_of
from torchfix.model.specs import holds, valid_requirements
from torchfix.model.text import join_words, last_lines
from torchfix.model.variant import version_tuple
from torchfix.rules.declared import TORCH_INDEX
from torchfix.rules.project_pins import ProjectPin, Scope, index_name
from torchfix.system.delete import temporary_folder
from torchfix.system.files import read_toml, short_path
from torchfix.system.process import environ_without, run
from torchfix.system.urls import local_path, split_url, without_login
from torchfix.transaction.workspace import Edit, exact_text

_COMMANDS = {"uv": "`uv run` or `uv sync`", "poetry": "`poetry install`"}
_LOGIN_PREFIXES = {"uv": "UV_INDEX", "poetry": "POETRY_HTTP_BASIC"}
_REDIRECTING = ("VIRTUAL_ENV", "CONDA_PREFIX", "UV_PROJECT", "UV_WORKING_DIR", "UV_FROZEN", "UV_LOCKED")
_NO_EDIT = "To repair only the environment, and make the edit yourself, add --no-edit."
_SECONDS_TO_LOCK = 1800


@dataclass(frozen=True)
class Managed:
    """A project, with the environment that it manages as that is now."""

    context: Context
    project: ManagedProject
    environment: Environment
    torch_root: str
    """PyTorch's index, for a torch that does not say where it came from."""
    backends: Backends | None = None
    """With none, no index is asked."""
    may_edit: bool = False
    """Otherwise the edit is only shown."""

    def pins(self, plan: Plan) -> list[ProjectPin]:
        """List what the project must pin to keep a plan. It is empty if its lock already has that."""
        recipes = self.context.recipes
        locked = _versions_for(self.project.locked, plan)
        packages = {package.name: package for package in plan.packages if package.is_wheel}
        moved = [
            name
            for name, package in packages.items()
            if package.version not in locked.get(name, [package.version]) and self._was_chosen(package)
        ]
        if set(moved) & set(recipes.family):
            own = [name for name, package in packages.items() if self._is_torchs_own(package)]
            moved = [*(name for name in recipes.family if name in packages and name in locked), *own, *moved]
        needs = valid_requirements(plan.candidate.torch.requires or ())
        follow_torch = {canonicalize_name(need.name) for need in needs if "==" in str(need.specifier)}
        return [
            self._pin(packages[name], plan, locked.get(name, ()))
            for name in dict.fromkeys(moved)
            if self._is_torchs_own(packages[name])
            or not (name in follow_torch or recipes.is_listed("torch_runtime", name))
        ]

    def without_own_limits(self, request: Request) -> tuple[Request, Environment]:
        """Drop the limits on torch that only repeat the project's file, since that can be edited.

        They are in the installed copy of the project, and in a request that was read from it.
        """
        folder = self.project.file.parent

        def freed(dist: Dist) -> Dist:
            path = local_path(dist.origin.url) if dist.origin and dist.origin.kind == "directory" else None
            if not (path and path.is_relative_to(folder)):
                return dist
            needs = (need for need in valid_requirements(dist.requires) if name_of(str(need)) not in self._watched)
            return replace(dist, requires=tuple(map(str, needs)))

        own = {line.text for line in request.stated if Path(line.file).parent == folder}
        specs = (name_of(spec) if spec in own and name_of(spec) in self._watched else spec for spec in request.specs)
        constraints = tuple(line for line in request.constraints if line not in own)
        environment = replace(self.environment, dists=tuple(map(freed, self.environment.dists)))
        return replace(request, specs=tuple(specs), constraints=constraints), environment

    @property
    def _watched(self) -> set[str]:
        """torch, its companions, and the packages that are known to break it."""
        recipes = self.context.recipes
        return {*recipes.family, *(name_of(pair.pin) for pair in recipes.pair if not pair.only_to_compile)}

    def _was_chosen(self, package: LockedPackage) -> bool:
        """A package that differs from a lock which is newer than it was only not synced yet."""
        dist = self.environment.dist(package.name)
        if dist is None or dist.version != package.version:
            return True
        installer = dist.info / "INSTALLER"
        is_older = installer.exists() and installer.stat().st_mtime < self.project.lock.stat().st_mtime
        return package.name in self._watched and not is_older

    def _is_torchs_own(self, package: LockedPackage) -> bool:
        return self.context.recipes.is_listed("only_on_torch_index", f"{package.name} {package.version}")

    def _pin(self, package: LockedPackage, plan: Plan, locked: Sequence[str]) -> ProjectPin:
        pin = ProjectPin(package.name, package.version, locked=next((each.partition("+")[0] for each in locked), None))
        build = next((build for build in plan.candidate.builds if build.name == package.name), None)
        torch = plan.candidate.torch
        if self._is_torchs_own(package) or (build and (build.local or build.source == "torch-index")):
            index = (build or torch).index or self.context.recipes.folder_of(self.torch_root, torch.variant)
        elif build and build.index and self._prefers_torch_index():
            index = build.index
        elif "+" in package.version and package.artifact and package.artifact.url.startswith("http"):
            return replace(pin, url=without_login(redact(package.artifact.url)))
        else:
            return pin
        known = self.backends.indexes.in_use if self.backends else ()
        return replace(pin, index=index, is_flat=any(each.is_flat and each.url == index for each in known))

    def _prefers_torch_index(self) -> bool:
        """Whether the project takes from PyTorch's index even a package that is not tied to it."""
        sources = self.backends.files.declared.sources if self.backends and self.backends.files else ()
        return any(index.kind != "explicit" and TORCH_INDEX.fullmatch(index.url) for index in sources)

    def _is_turned_off(self, pin: ProjectPin) -> bool:
        """`--torch-index none` also keeps the project's tool away from that index."""
        is_off = self.backends is None or self.backends.indexes.torch_root is None
        return is_off and (pin.index or "").startswith(self.torch_root)

    def _files(self, name: str, torch: ProjectPin) -> list[str]:
        """List a package's files in the place that torch comes from."""
        if self.backends is None or self._is_turned_off(torch):
            return []
        with contextlib.suppress(UnreachableError):
            if torch.index and TORCH_INDEX.fullmatch(torch.index) and not torch.is_flat:
                return [link.filename for link in self.backends.indexes.torch_links(torch.index, name)]
            return [link.filename for _, link in self.backends.indexes.default_links(name)]
        return []

    def _companions(self, pins: Sequence[ProjectPin]) -> Iterator[ProjectPin]:
        """A torchvision that is added later must come from the same index as torch."""
        torch = _torch_among(pins)
        if self.project.tool == "uv" and torch and TORCH_INDEX.fullmatch(torch.index or ""):
            absent = (name for name in self.context.recipes.family if all(pin.name != name for pin in pins))
            yield from (replace(torch, name=name, version=None) for name in absent if self._files(name, torch))

    def _scope(self, plan: Plan, pins: Sequence[ProjectPin]) -> Scope:
        """A teammate on a Python for which the new torch has no wheel keeps the old one."""

        def minors(files: Iterable[str], version: str | None = None) -> set[int]:
            wheels = filter(None, (read_name(unquote(file), plan.platform) for file in files))
            wanted = (wheel for wheel in wheels if version in (None, str(wheel.version)))
            return {version_tuple(python)[1] for wheel in wanted for python in wheel.pythons}

        torch = _torch_among(pins)
        had = minors(re.findall(r'\btorch-[^/"]+\.whl', exact_text(self.project.lock) or ""))
        supported = read_toml(self.project.file).get("project", {}).get("requires-python", "")
        had = {minor for minor in had if allows(supported, f"3.{minor}") or allows(supported, f"3.{minor}.99")}
        has = torch and minors(self._files("torch", torch), torch.version)
        if not (had and has):
            return Scope.of(plan.platform)
        oldest = f"3.{min(has)}" if min(had) < min(has) else None
        return Scope.of(plan.platform, oldest, f"3.{max(has) + 1}" if max(had) > max(has) else None)

    def will_edit(self, plan: Plan) -> bool:
        """Say whether the project's files change together with this plan."""
        pins = self.pins(plan)
        return self.may_edit and bool(pins) and not any(map(self._is_turned_off, pins))

    def texts(self, plan: Plan, pins: Sequence[ProjectPin]) -> dict[Path, tuple[str, str]]:
        """Return each pyproject.toml that has to change, with its text before and after."""
        from torchfix.lockfiles.pyproject import ProjectEditor  # It loads tomlkit, which is slow to import.

        root = self.project.file
        folders = workspace_members(root.parent, uv_table_in(root.parent).get("workspace", {}))
        files = filter(Path.is_file, (folder / root.name for folder in folders))
        before = {file: exact_text(file) or "" for file in files}
        written = [*pins, *self._companions(pins)]
        written = [replace(pin, index=pin.index and without_login(redact(pin.index))) for pin in written]
        torch = self.environment.version_of("torch")
        indexes = [each.index or "" for each in self.project.locked if (each.name, each.version) == ("torch", torch)]
        try:
            scope = self._scope(plan, pins)
            editors = {file: ProjectEditor(text, scope, indexes) for file, text in before.items()}
            for editor in editors.values():
                if self.project.tool == "uv":
                    editor.pin_for_uv(written, editors[root])
                else:
                    editor.pin_for_poetry(written)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise BadInputError("bad-file", f"Cannot edit {root}: {error}", "Correct it, and try again.") from error
        return {file: (text, editors[file].text) for file, text in before.items() if editors[file].text != text}

    def findings(self, plan: Plan) -> list[Finding]:
        """Show the edit that keeps a plan: as part of it, or else as one for the user to make."""
        pins = self.pins(plan)
        if not pins:
            return []
        diff = tuple(line for file, texts in self.texts(plan, pins).items() for line in _diff(file, *texts))
        tool = self.project.tool
        if self.will_edit(plan):
            summary = f"So that {tool} keeps the repair, the project is edited too, and locked again"
            return [Finding("managed-project", summary, diff, severity="note")]
        locked = _versions_for(self.project.locked, plan)
        old = join_words(f"{pin.name} {locked[pin.name][0]}" for pin in pins if pin.name in locked)
        remedy = f"Make this edit, and run `{tool} lock`."
        if not self.may_edit:
            remedy += " `torchfix repair` does both."
        return [Finding("managed-project", f"{_COMMANDS[tool]} will put {old} back", diff, remedy, severity="warning")]

    def edits(self, plan: Plan) -> list[Edit]:
        """Have the project's tool lock the edited project in a copy. Nothing of the user's is written to."""
        if not (self.backends and self.will_edit(plan)):
            return []
        pins = self.pins(plan)
        lock = self.project.lock
        before = exact_text(lock) or ""
        texts = self.texts(plan, pins)
        if blocked := [file.parent for file in (*texts, lock) if not os.access(file.resolve().parent, os.W_OK)]:
            raise BadInputError("read-only", f"Cannot write in {blocked[0]}", _NO_EDIT)
        self.context.reporter.phase("resolve", f"Having {self.project.tool} lock the project again")
        with temporary_folder() as scratch:
            written = {self.project.file: exact_text(self.project.file) or "", lock: before}
            copy = _mirror(lock.parent, written | {file: after for file, (_, after) in texts.items()}, scratch)
            self._lock_in(copy, pins, plan, offline=self.backends.sources.offline)
            texts[lock] = (before, exact_text(copy / lock.name) or "")
            self._check_lock(locked_versions(copy / lock.name) or (), pins, plan)
        if any(not change.after for change in plan.changes or ()):
            # They share files with the new ones, so removing them afterwards would break torch.
            sync = f"`{self.project.tool} sync`"
            self.context.reporter.note(f"In other checkouts run {sync} first, which removes the old torch's libraries.")
        return [Edit.between(file, *pair) for file, pair in texts.items() if pair[0] != pair[1]]

    def _check_lock(self, releases: Sequence[Origin], pins: Sequence[ProjectPin], plan: Plan) -> None:
        """The tool may have other settings now than when it last locked, and would take a namesake without a word."""
        tool = self.project.tool
        recipes = self.context.recipes
        locked = _versions_for(releases, plan)
        if missed := [pin for pin in pins if pin.version not in locked.get(pin.name, ())]:
            message = f"With the edit, {tool} still does not lock {missed[0].name} {missed[0].version}"
            raise TorchfixError("managed-project", message, _NO_EDIT)
        homes = {(old.name, old.index) for old in self.project.locked}
        staying = {name for name, _ in homes} - {*recipes.family, *(pin.name for pin in pins if pin.index or pin.url)}
        moved = {new.name for new in releases if new.name in staying and (new.name, new.index) not in homes}
        if names := sorted(name for name in moved if not recipes.is_listed("torch_runtime", name)):
            message = f"Locking again, {tool} would take {join_words(names)} from another index than before"
            raise TorchfixError("managed-project", message, f"Name that index in pyproject.toml. {_NO_EDIT}")
        if extra := [package.name for package in plan.incoming if package.name not in locked]:
            self.context.reporter.note(
                f"The project does not ask for {join_words(extra)}. To keep that, use `{tool} add`."
            )

    def _logins(self, pins: Sequence[ProjectPin]) -> dict[str, str]:
        """An index's login is not written into the project, so its tool gets that from variables."""
        logins = {}
        for url in {pin.index for pin in pins if pin.index and split_url(pin.index).password}:
            address = split_url(url)
            prefix = f"{_LOGIN_PREFIXES[self.project.tool]}_{index_name(url).upper().replace('-', '_')}"
            logins[f"{prefix}_USERNAME"] = unquote(address.username or "")
            logins[f"{prefix}_PASSWORD"] = unquote(address.password or "")
            self.context.reporter.note(f"For {without_login(url)}, set {prefix}_USERNAME and {prefix}_PASSWORD.")
        return logins

    def _lock_in(self, folder: Path, pins: Sequence[ProjectPin], plan: Plan, *, offline: bool) -> None:
        """The user's own tool and settings do it, so that they find the result up to date."""
        tool = self.project.tool
        layout = self.environment.layout
        variables = environ_without(*_REDIRECTING) | self._logins(pins)
        program = shutil.which(tool)
        if tool == "uv":
            from uv import find_uv_bin

            python = layout.interpreter if layout.interpreter.exists() else plan.candidate.python.path
            command = [program or find_uv_bin(), "lock", "--no-python-downloads", f"--python={python}"]
            command += ["--offline"] * offline
        elif program and not offline:
            command = [program, "lock", "--no-interaction"]
            if "(version 1." in run([program, "--version"], timeout=60, cwd=folder).stdout:
                command.append("--no-update")
            variables |= {
                "POETRY_VIRTUALENVS_CREATE": "false",
                "PATH": f"{layout.scripts}{os.pathsep}{variables.get('PATH', '')}",
            }
        else:
            message = "Poetry has to lock this project again, and for that it must be on the PATH and online"
            raise TorchfixError("managed-project", message, _NO_EDIT)
        finished = run(command, timeout=_SECONDS_TO_LOCK, env=variables, cwd=folder)
        output = (finished.stdout + finished.stderr).replace(str(folder), str(self.project.lock.parent))
        self.context.reporter.detail(output)
        if not finished.ok:
            message = f"{tool} cannot lock the edited project, so nothing was changed"
            failure = Finding("managed-project", message, last_lines(output))
            is_passing = finished.timed_out or re.search("Failed to fetch|connection|timed out", output, re.IGNORECASE)
            raise (TryAgainError if is_passing else TorchfixError)("managed-project", message, _NO_EDIT, [failure])


def check_change(project: ManagedProject, plan: Plan) -> Iterator[Finding]:
    """Warn of a change other than a repair that the project's tool would take back."""
    locked = _versions_for(project.locked, plan)
    added = [package.name for package in plan.incoming if package.version not in locked.get(package.name, ())]
    removed = [change.name for change in plan.changes or () if change.name in locked and not change.after]
    if added or removed:
        summary = f"{project.tool} manages this environment, and its next sync takes this change back"
        evidence = f"{short_path(project.lock)} disagrees on {join_words([*added, *removed])}."
        remedy = f"Use `{project.tool} add` or `{project.tool} remove`, and then `torchfix repair` if torch needs it."
        yield Finding("managed-project", summary, (evidence,), remedy, severity="warning")


def _torch_among(pins: Sequence[ProjectPin]) -> ProjectPin | None:
    return next((pin for pin in pins if pin.name == "torch"), None)


def _versions_for(releases: Sequence[Origin], plan: Plan) -> dict[str, list[str]]:
    """Return the versions that a lock has for the plan's platform and Python. Markers on extras count as true."""
    versions: dict[str, list[str]] = {}
    for release in releases:
        extras = re.findall(r"""extra == ["']([^"']+)""", release.marker or "")
        if holds(release.marker, plan.platform, plan.candidate.python.version, extras):
            versions.setdefault(release.name, []).append(release.version)
    return versions


def _diff(file: Path, before: str, after: str) -> Iterator[str]:
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=1)
    yield f"{short_path(file)}:"
    yield from (line for line in list(lines)[2:] if not line.startswith("@@"))


def _mirror(project: Path, texts: Mapping[Path, str], scratch: Path) -> Path:
    """Make a project's likeness: these files as given, and links to all else, since its paths and settings lead up."""
    # uv's search upward must end here. Anyone can write to the folder above.
    (scratch / "uv.toml").touch()
    (scratch / "pyproject.toml").write_text('[project]\nname = "none"\nversion = "0"\n')
    real = {folder for file in texts for folder in file.parents}
    for folder in sorted(real):
        copy = scratch / "root" / folder.relative_to(folder.anchor)
        copy.mkdir(exist_ok=True)
        for entry in folder.glob("*"):
            if entry in texts:
                (copy / entry.name).write_bytes(texts[entry].encode(errors="surrogateescape"))
            elif entry not in real and entry.name != ".venv":
                _link(entry, copy / entry.name, or_copy=folder.is_relative_to(project) or entry.name == "uv.toml")
    return scratch / "root" / project.relative_to(project.anchor)


def _link(target: Path, link: Path, *, or_copy: bool) -> None:
    """Windows lets few users make links. Locking most projects takes only the small files beside theirs."""
    try:
        link.symlink_to(target, os.path.isdir(target))
    except OSError:
        if or_copy and target.is_file() and target.stat().st_size < 1 << 20:
            shutil.copy(target, link)
