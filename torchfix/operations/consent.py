"""Nothing is changed, and no stranger's code is run, without --yes or a yes at the terminal.

Standing in a folder is not consent. A project's [tool.torchfix] applies only to that project's environment and
requests, and what it would run is agreed to first. So is an environment that came with the folder.
"""

import difflib
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchfix.context import Context
from torchfix.environment.layout import expand_home, kind_of, python_at_hand, real
from torchfix.environment.moved import was_made_here
from torchfix.environment.places import active_prefix, default_prefix, environment_inside, locate, named_place
from torchfix.inputs.pip_config import may_break_system_packages
from torchfix.machine.pythons import is_version
from torchfix.model.environment import Layout
from torchfix.model.errors import BadInputError, InterruptError
from torchfix.model.events import Reporter
from torchfix.model.text import join_words
from torchfix.options import TABLE, Options, as_texts, options_of
from torchfix.system.files import nearest_existing, parse_toml, short_path, text_if_any

_MACHINE = {"gpu", "driver", "platform", "glibc", "target", "cpu", "via"}
_PLACE = {"prefix", "name"}
_SOURCES = ("index_url", "torch_index", "extension_index", "channel")
_MAKE_AN_ENVIRONMENT = ("install", "sync")
_RUN_NO_PYTHON = ("export", "list", "undo")


def require_a_way_to_ask(reporter: Reporter, action: str, *, yes: bool, hint: str = "Add --yes.") -> None:
    """Fail if consent is needed and cannot be asked for. Call it before any work, so that a script fails at once."""
    if not (yes or reporter.interactive):
        raise BadInputError("needs-yes", f"This would {action}, and there is no terminal to ask on", hint)


def require_consent(reporter: Reporter, action: str, *, yes: bool, hint: str = "Add --yes.") -> None:
    """Ask before `action`, unless --yes was given."""
    require_a_way_to_ask(reporter, action, yes=yes, hint=hint)
    if not yes and not reporter.confirm(f"{action[0].upper()}{action[1:]}?"):
        raise InterruptError("Stopped. Nothing was changed")


def require_trust(reporter: Reporter, prefix: Path, *, yes: bool) -> None:
    """Ask before running another user's environment, whose code would run with this user's rights."""
    if sys.platform == "win32" or yes or prefix.stat().st_uid in (0, os.geteuid()):
        return
    risk = f"{prefix} belongs to another user, and checking it runs its code as you"
    if not (reporter.interactive and reporter.confirm(f"{risk}. Continue?")):
        raise BadInputError("needs-yes", risk, "Add --yes to allow that. `doctor --quick` runs none of it.")


def require_leave_to_remember(reporter: Reporter, prefix: Path, options: Options) -> None:
    """Ask before a request enters the record of an environment outside the project, if only the project chose that.

    [tool.torchfix], the name in a conda file and a link named env can each lead to any environment of the user's.
    """
    if options.env or options.system or options.given & _PLACE:
        return
    active = active_prefix()
    if prefix in (default_prefix(), Path("env").absolute(), active and real(active)):
        return
    folders = [file if os.path.isdir(file) else file.parent for file in options.file] or [Path()]
    if any(_is_inside(prefix, folder.resolve()) for folder in folders):
        return
    action = f"add this project's requirements to the record of {short_path(prefix)}, which lies outside it"
    hint = f"If that environment is for this project, add --yes, or name it with `--prefix {short_path(prefix)}`."
    require_consent(reporter, action, yes=options.yes, hint=hint)


def require_system_option(layout: Layout, options: Options) -> None:
    """Refuse to change a Python that is no environment, unless --system was given."""
    if layout.kind != "system" or options.system:
        return
    hint = "To change it in place, give --system to `add`, `upgrade`, `remove`, `repair` or `undo`."
    if why_not_in_place(layout):
        hint = "Make an environment with `torchfix install`, or rebuild this one with `torchfix repair --into PATH`."
    raise BadInputError("system-python", f"{layout.interpreter} is a system Python, and no environment", hint)


def require_leave_to_change(layout: Layout, options: Options) -> None:
    """Refuse to change a system's Python without --system, or against the will of its manager."""
    require_system_option(layout, options)
    if layout.kind == "system" and (obstacle := why_not_in_place(layout)):
        hint = "Make an environment on top of its torch: `torchfix install --keep-torch PACKAGE...`."
        raise BadInputError("system-python", f"{layout.interpreter} cannot be changed: {obstacle}", hint)


def why_not_in_place(layout: Layout) -> str | None:
    """Say why a system's Python cannot be changed. As for pip, a setting can overrule its marker (PEP 668)."""
    if not layout.site_dirs or layout.home not in layout.site_dirs[0].parents:
        return "its torch was installed with `pip install --user`"
    library = f"lib*/python{layout.python.abi}" if layout.python and os.name != "nt" else "Lib"
    if any(layout.prefix.glob(f"{library}/EXTERNALLY-MANAGED")) and not may_break_system_packages(layout.prefix):
        return "it is externally managed"
    for folder in map(nearest_existing, (layout.site_dirs[0], layout.prefix, layout.prefix.parent)):
        if not os.access(folder, os.W_OK):
            return f"you cannot write in {folder}"
    return None


def in_this_folder(context: Context, command: str, options: Options) -> Options:
    """Return the options with what the working folder adds: its project's options, and the default environment."""
    files = (path / "pyproject.toml" if os.path.isdir(path) else path for path in options.file)
    file = next((file for file in files if file.name == "pyproject.toml"), Path("pyproject.toml"))
    folder = Path(os.path.realpath(file.parent))
    table = _not_outranked(_read_table(file), options)
    if inside := _venv_inside(options):
        _require_own(context.reporter, command, inside, folder, options)
    if options.place and not table:
        return options
    place, is_from_table = _place(context, command, options, table, folder)
    settings = {name: value for name, value in table.items() if name in options_of(command) and name not in _PLACE}
    if settings and (is_from_table or _is_for_project(options, place, folder)):
        options = options.with_project(settings)
        _agree_to(context.reporter, options, file)
    elif settings:
        context.reporter.note(f"[tool.torchfix] in {file} was not used: it is for that project's own environment.")
    if place is None or options.place:
        return options
    _require_own(context.reporter, command, place, folder, options)
    if command in _MAKE_AN_ENVIRONMENT:
        # With neither, a conda file may still name the environment.
        return replace(options, prefix=table.get("prefix"), name=table.get("name") and str(table["name"]))
    return replace(options, prefix=place)


def _place(
    context: Context, command: str, options: Options, table: Mapping[str, Any], folder: Path
) -> tuple[Path | None, bool]:
    """Return the environment that a command is about, and whether it is so because the table names it."""
    if command in ("plan", "lock"):
        return None, False
    if options.place:
        return locate(context, options.place)[0], False
    if options.system:
        return python_at_hand()[0], False
    declared = _declared_place(context, table)
    if command == "setup":
        # Many projects have a package of their own named env.
        is_taken = kind_of(folder / "env") is None and any(folder.glob("env/*"))
        return declared or real(folder / (".venv" if is_taken else "env")), declared is not None
    if command in _MAKE_AN_ENVIRONMENT:
        return declared or real(Path("env")), declared is not None
    active = active_prefix()
    if declared and (active is None or (active / "condabin").exists() or _is_torchfixs(declared, folder)):
        return declared, True
    return default_prefix(), False


def _declared_place(context: Context, table: Mapping[str, Any]) -> Path | None:
    if "prefix" in table:
        return real(Path(table["prefix"]))
    if "name" in table:
        return real(named_place(context, str(table["name"])))
    return None


def _is_torchfixs(declared: Path, folder: Path) -> bool:
    """Say whether torchfix made this environment inside the project. Only that comes before the active one."""
    has_workspace = (declared.parent / ".torchfix" / declared.name).is_dir()
    return declared.is_relative_to(folder) and has_workspace and was_made_here(declared)


def _is_for_project(options: Options, place: Path | None, folder: Path) -> bool:
    """Say whether the request comes from the project's files, or the environment lies in its folder."""
    files = [*options.file, *filter(None, [options.from_lock])]
    projects = [
        Path(spec.removeprefix("-e ").partition("[")[0]) for spec in options.specs if spec.startswith((".", "-e"))
    ]
    if options.extra or options.group or any(_is_inside(path, folder) for path in (*files, *projects)):
        return True
    if place is None:
        return not files
    return _is_inside(place, folder)


def _is_inside(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(folder)


def _agree_to(reporter: Reporter, options: Options, file: Path) -> None:
    """Say where the project takes packages from, and ask before a program that it names is run."""
    named = [name for name in _SOURCES if name in options.from_project]
    if places := [place for name in named for place in as_texts(getattr(options, name)) if place != "none"]:
        reporter.note(f"Packages come from {join_words(places)}, as [tool.torchfix] in {file} says.")
    programs = join_words(f"`{program}`" for program in _programs(options))
    if programs and options.yes:
        reporter.note(f"[tool.torchfix] in {file} has torchfix run {programs}.")
    elif programs:
        hint = "If you trust this project, add --yes."
        require_consent(reporter, f"run {programs}, which [tool.torchfix] in {file} names", yes=False, hint=hint)


def _programs(options: Options) -> Iterator[str]:
    if "python" in options.from_project and options.python and not is_version(options.python):
        yield options.python
    if "check" in options.from_project and not options.dry_run:
        yield from options.check


def _venv_inside(options: Options) -> Path | None:
    """Whoever names a project may not know of its .venv. Whoever names a portable application means its Python."""
    inside = environment_inside(options.place) if options.place else None
    return inside.absolute() if inside and inside.name == ".venv" else None


def _require_own(reporter: Reporter, command: str, place: Path, folder: Path, options: Options) -> None:
    """A clone or an archive can bring an environment, whose Python is then a stranger's program."""
    if command in _RUN_NO_PYTHON or options.quick:
        return
    if kind_of(place) is None or options.system or place == active_prefix() or _is_torchfixs(place, folder):
        return
    is_usual = place.name in ("env", ".venv") or not _is_inside(place, folder)
    if is_usual and was_made_here(place):
        return
    action = f"run the Python in {short_path(place)}, which was not made here and may have come with this folder"
    hint = f"If you trust it, name {short_path(place)} in the command, or add --yes."
    require_consent(reporter, action, yes=options.yes, hint=hint)


def _not_outranked(table: Mapping[str, Any], options: Options) -> dict[str, Any]:
    """The machines count as one option, and so does the place: --cpu outranks the project's GPUs."""
    outranked = set(options.given)
    for group in (_MACHINE, _PLACE):
        if group & options.given:
            outranked |= group
    installs_project = any(file.name == "pyproject.toml" or os.path.isdir(file) for file in options.file)
    if not installs_project:
        outranked |= {"extra", "group"}
    if (options.file or options.from_lock) and not installs_project:
        outranked.add("variant")
    return {name: value for name, value in table.items() if name not in outranked}


def _read_table(path: Path) -> dict[str, Any]:
    """Return [tool.torchfix] by the names of the API's keywords. It is empty if the file or the table is absent."""
    text = text_if_any(path)
    if "torchfix" not in text:
        return {}
    try:
        written = parse_toml(text).get("tool", {}).get("torchfix", {})
        table = {key.replace("-", "_"): value for key, value in written.items()}
    except (ValueError, AttributeError) as error:
        raise BadInputError("bad-file", f"Cannot read {path}: {error}", "Fix that line and try again.") from error
    for name, value in table.items():
        _check_entry(name, value, path)
    if "prefix" in table:
        table["prefix"] = path.parent / expand_home(str(table["prefix"]))
    if "target" in table:
        table["target"] = [path.parent / expand_home(name) for name in as_texts(table["target"])]
    return table


def _check_entry(name: str, value: object, path: Path) -> None:
    key = name.replace("_", "-")
    keys = [allowed.replace("_", "-") for allowed, option in TABLE.items() if option.in_project]
    if key not in keys:
        close = "".join(f"Did you mean {other}? " for other in difflib.get_close_matches(key, keys, n=1))
        message = f"[tool.torchfix] in {path} cannot have the key {key!r}"
        raise BadInputError("bad-file", message, f"{close}It takes {', '.join(keys)}.")
    values = value if isinstance(value, list) else [value]
    # TOML reads python = 3.10 as the number 3.1.
    if any(isinstance(each, float | dict | list) for each in values):
        message = f"{key} under [tool.torchfix] in {path} must be text, or a list of texts"
        raise BadInputError("bad-file", message, 'Put it in quotes, as in python = "3.10".')
