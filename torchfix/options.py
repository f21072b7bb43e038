"""The table of options. The flags, the variables, the API's keywords and [tool.torchfix] all come from it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from torchfix.model.errors import BadInputError, contradiction
from torchfix.model.machine import CAPABILITIES, PLATFORMS

if TYPE_CHECKING:
    from torchfix.system.process import Attachment

EXPORT_FORMATS = ("requirements", "environment", "explicit", "uv", "poetry", "dockerfile", "apptainer")
TRUE = ("1", "true", "t", "yes", "y", "on")
FALSE = ("0", "false", "f", "no", "n", "off")

# The commands that take an option.
_INSTALLS = ("install", "sync")
_REVISES = (*_INSTALLS, "add", "remove", "upgrade")
_MAKES = (*_REVISES, "setup")
_CHANGES = (*_MAKES, "repair")
_PLANS = (*_CHANGES, "plan", "lock", "run")
_READS_FILES = (*_INSTALLS, "add", "plan", "lock")
_CHOOSES = (*_READS_FILES, "setup")
_LOCKS = (*_MAKES, "plan")
_FITS = (*_PLANS, "doctor", "explain", "export", "detect")
_ALL = (*_FITS, "list", "undo", "cache")


@dataclass(frozen=True)
class Option:
    """How one option is spelt and read. Its default says whether it is a flag, takes a value, or can be repeated."""

    commands: tuple[str, ...]
    help: str
    metavar: str = ""
    short: tuple[str, ...] = ()
    parse: Callable[[str], Any] = str
    """Raises ValueError with the rule that the text breaks, such as 'must be a number above 0'."""
    choices: tuple[str, ...] = ()
    separator: str = ","
    """What stands between repeated values in its variable."""
    in_project: bool = False
    """Whether [tool.torchfix] may set it. A clone's file must not give consent, start a launcher or delete."""
    keyword: str = ""
    """Its name for users, where another command's option has that name and takes something else."""
    alone: str | None = None
    """What it stands for when its value is left out."""


def _option(default: Any, commands: tuple[str, ...], help: str, metavar: str = "", **details: Any) -> Any:
    return field(default=default, metadata={"option": Option(commands, help, metavar, **details)})


def _truth(text: str) -> bool:
    word = text.strip().lower()
    if word not in (*TRUE, *FALSE):
        raise ValueError("must be true or false")
    return word in TRUE


def _above_zero(kind: Callable[[str], float]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if kind(text) > 0:
                return kind(text)
        except ValueError:
            pass
        raise ValueError("must be a number above 0")

    return parse


def _address(text: str) -> str:
    if os.path.isdir(text):
        return Path(text).absolute().as_uri()
    try:
        parts = urlsplit(text)
        if parts.scheme == "file" or (parts.scheme in ("http", "https") and parts.hostname and parts.port != 0):
            return text
    except ValueError:
        pass
    raise ValueError(
        "must be a folder, or a URL that begins with https://, http:// or file:// (in a password, / is %2F)"
    )


def _address_or_none(text: str) -> str:
    if text.lower() == "none":
        return "none"
    return _address(text)


def _address_or_name(text: str) -> str:
    if text.isalnum() and not os.path.isdir(text):
        return text
    return _address(text)


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
        if len(text) <= len("2021-06-30"):
            moment += timedelta(days=1)  # A date includes the whole of that day.
    except (ValueError, OverflowError):
        raise ValueError("must be a date such as 2021-06-30") from None
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc)


@dataclass(frozen=True)
class Options:
    """All that one call was given. An option that its command does not take has its default."""

    # Where
    prefix: Path | None = _option(
        None,
        (*_MAKES, "run", "explain"),
        "The environment's folder.",
        "PATH",
        short=("-p",),
        parse=Path,
        in_project=True,
    )
    name: str | None = _option(
        None, (*_MAKES, "run"), "The name of a conda environment.", "NAME", short=("-n",), in_project=True
    )

    # Of one command
    replace: bool = _option(False, ("install", "setup"), "Start from empty. The old environment is kept for `undo`.")
    from_lock: Path | None = _option(
        None, _INSTALLS, "Install a lock, or the lock in a folder that fits this machine.", "PATH", parse=Path
    )
    heal: bool = _option(False, ("run",), "If the installation made the job fail, repair it and run the job again.")
    quick: bool = _option(False, ("doctor",), "Check only the files. Nothing from the environment is run.")
    full: bool = _option(False, ("doctor",), "Also run the slow checks, such as torch.compile.")
    hashes: bool = _option(False, ("doctor", "repair"), "Compare the hash of every file, and not only its size.")
    into: str | None = _option(None, ("repair",), "Leave ENV as it is, and rebuild it there.", "PATH|NAME")
    hook: bool = _option(False, ("repair",), "Fix the shell's variables whenever ENV is activated.")
    no_edit: bool = _option(
        False, ("repair", "undo"), "Leave a uv or Poetry project's files alone, and only print the edit."
    )
    discard: bool = _option(False, ("undo",), "Delete the previous state instead, to free its disk space.")
    upgrade: tuple[str, ...] = _option(
        (), ("lock",), "Move this package, or with no name all, to the newest version.", "[PACKAGE]", alone="true"
    )
    check_lock: bool = _option(False, ("lock",), "Write nothing, and exit 1 if the lock is stale.", keyword="check")
    format: str | None = _option(
        None, ("export",), "Default: requirements, or environment for conda.", "NAME", choices=EXPORT_FORMATS
    )

    # The request
    editable: tuple[str, ...] = _option(
        (), ("install", "add", "plan"), "Install a project in editable mode.", "PATH", short=("-e",)
    )
    file: tuple[Path, ...] = _option(
        (),
        (*_READS_FILES, "remove"),
        "requirements.txt, pyproject.toml, environment.yml, or a lock whose versions to keep.",
        "FILE",
        short=("-f", "-r"),
        parse=Path,
    )
    extra: tuple[str, ...] = _option(
        (), _CHOOSES, "Include these optional dependencies of the project.", "NAME", in_project=True
    )
    group: tuple[str, ...] = _option(
        (), _CHOOSES, "Include this dependency group of the project.", "NAME", in_project=True
    )
    python: str | None = _option(
        None, _CHOOSES, "The Python to use. It is downloaded if this machine lacks it.", "X.Y|PATH", in_project=True
    )
    keep_torch: bool = _option(
        False,
        ("install", "plan", "setup"),
        "Use the torch that --python, or the Python on PATH, already has. The environment holds no copy.",
    )
    route: str = _option(
        "auto",
        _CHOOSES,
        "Make a virtual environment (pip) or a conda environment.",
        "NAME",
        choices=("auto", "pip", "conda"),
        in_project=True,
    )
    lock: Path | None = _option(None, _LOCKS, "Write pylock.toml or conda-lock.yml into DIR.", "DIR", parse=Path)
    download: Path | None = _option(
        None, _LOCKS, "Download everything that `install --from-lock --offline` needs.", "DIR", parse=Path
    )
    exclude_newer: datetime | None = _option(
        None,
        (*_LOCKS, "lock"),
        "Use only packages that were published by DATE.",
        "DATE",
        parse=_moment,
        in_project=True,
    )

    # The machines
    gpu: tuple[str, ...] = _option(
        (), _FITS, "A GPU to fit: A100, 'rtx 4090', sm_80, gfx1100, p4d.24xlarge.", "NAME", in_project=True
    )
    driver: tuple[str, ...] = _option((), _FITS, "The NVIDIA driver, such as 535.104.", "VERSION", in_project=True)
    platform: tuple[str, ...] = _option(
        (), _FITS, "Default: this machine's.", "NAME", choices=PLATFORMS, in_project=True
    )
    glibc: tuple[str, ...] = _option((), _FITS, "The version of glibc on that machine.", "X.Y", in_project=True)
    target: tuple[Path, ...] = _option(
        (), _FITS, "The output of `detect --json` on another machine.", "FILE", parse=Path, in_project=True
    )
    via: tuple[str, ...] = _option(
        (), _FITS, "Detect and verify through this command, such as 'srun --gres=gpu:1'.", "LAUNCHER", separator="\n"
    )
    cpu: bool = _option(False, _FITS, "Use a CPU-only build.", in_project=True)
    probe_timeout: float | None = _option(
        None, _FITS, "Stop a check of torch or the driver after this long.", "SECONDS", parse=_above_zero(float)
    )

    # The change
    dry_run: bool = _option(False, _CHANGES, "Show the plan and change nothing.")
    reinstall: tuple[str, ...] = _option(
        (), (*_INSTALLS, "add", "repair"), "Put this package's files back as they were published.", "PACKAGE"
    )
    attempts: int = _option(
        4, _PLANS, "How many plans to try, or to show. Default: 4.", "N", parse=_above_zero(int), in_project=True
    )
    check: tuple[str, ...] = _option(
        (), _CHANGES, "A command that must pass in the environment.", "COMMAND", separator="\0", in_project=True
    )
    no_undo: bool = _option(False, _CHANGES, "Do not keep the previous state.")
    no_cache: bool = _option(False, _CHANGES, "Do not read or write the cache.")
    in_place: bool = _option(
        False, _CHANGES, "Change a folder that cannot be renamed, such as conda's base, file by file."
    )
    system: bool = _option(
        False,
        ("add", "upgrade", "remove", "repair", "undo"),
        "Change the Python on PATH in place, as on Colab, on Kaggle or in a container.",
    )
    even_if_in_use: bool = _option(
        False, (*_CHANGES, "undo"), "Change the environment even if programs are running from it."
    )
    require_level: str | None = _option(
        None,
        (*_CHANGES, "doctor"),
        "Fail unless verification reaches this level.",
        "LEVEL",
        choices=("files", "import", "device"),
        in_project=True,
    )
    require: tuple[str, ...] = _option(
        (), (*_PLANS, "doctor"), "Fail unless this works.", "CAPABILITY", choices=CAPABILITIES, in_project=True
    )

    # The choice, and the sources
    variant: str | None = _option(
        None, _PLANS, "Use only this variant: cu126, rocm7.2, xpu, cpu.", "TAG", in_project=True
    )
    relax: bool = _option(False, _PLANS, "If the pinned versions cannot work, use the nearest that do.")
    installer: str | None = _option(
        None, _PLANS, "Default: uv, then pip if uv fails.", "NAME", choices=("uv", "pip"), in_project=True
    )
    index_url: str | None = _option(
        None,
        _PLANS,
        "The package index, instead of the one in pip's configuration.",
        "URL",
        parse=_address,
        in_project=True,
    )
    torch_index: str | None = _option(
        None,
        (*_PLANS, "export", "undo", "cache"),
        "The index that holds cpu/, cu126/ and so on. Default: PyTorch's own.",
        "URL|none",
        parse=_address_or_none,
        in_project=True,
    )
    extension_index: tuple[str, ...] = _option(
        (),
        _PLANS,
        "An index, page or folder with prebuilt extensions. Or: astral, miropsota, mjun0812, makers.",
        "URL",
        parse=_address_or_name,
        in_project=True,
    )
    channel: tuple[str, ...] = _option(
        (), _PLANS, "A conda channel, instead of the default ones.", "NAME|URL", short=("-c",), in_project=True
    )
    offline: bool = _option(False, (*_PLANS, "undo", "cache"), "Do not use the network.")
    no_fetch_tools: bool = _option(
        False, _PLANS, "Do not download nvcc, a compiler or FFmpeg. Use only this machine's own.", in_project=True
    )

    yes: bool = _option(
        False, _ALL, "Do not ask for confirmation. Needed for any change when there is no terminal.", short=("-y",)
    )

    specs: tuple[str, ...] = ()
    """The requirements on the command line."""
    env: str | Path | None = None
    """The environment that a command's argument names. Only a string can be a conda name."""
    attachment: "Attachment | None" = None
    """How a caller of the API's `run` wants the job started."""
    given: frozenset[str] = frozenset()
    """The options that a keyword, a flag or a variable set."""
    from_project: frozenset[str] = frozenset()
    """The options that [tool.torchfix] set."""

    @classmethod
    def of(cls, command: str, keywords: Mapping[str, Any], specs: tuple[str, ...] = (), env: Any = None) -> "Options":
        """Read a command's keywords, and the variable of each option that they leave out."""
        if unknown := keywords.keys() - set(map(keyword_of, options_of(command))):
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        values = {}
        for name, option in options_of(command).items():
            keyword = keyword_of(name)
            variable = f"TORCHFIX_{keyword.upper()}"
            text = os.environ.get(variable)
            if keywords.get(keyword) is not None:
                values[name] = _read(name, keywords[keyword], "bad-usage", "Correct the value.")
            elif text and (keyword == name or text.lower() in TRUE):
                value = list(map(str.strip, text.split(option.separator))) if is_repeated(name) else text
                values[name] = _read(name, value, "bad-usage", f"Correct {variable}, or unset it.")
        editable = tuple(f"-e {path}" for path in values.get("editable", ()))
        if isinstance(env, os.PathLike):
            env = Path(env)
        return cls(**values, specs=(*specs, *editable), env=env, given=frozenset(values))

    def __post_init__(self) -> None:
        if self.need_device and self.cpu:
            raise contradiction("--cpu", "--require-level device")
        if self.keep_torch and (self.from_lock or self.lock_dir or self.platform):
            raise contradiction("--keep-torch", "--platform" if self.platform else "a lock")

    def with_project(self, table: Mapping[str, Any]) -> "Options":
        """Return these options with more from a project's [tool.torchfix]."""
        hint = "Correct it under [tool.torchfix] in pyproject.toml."
        values = {name: _read(name, value, "bad-file", hint) for name, value in table.items()}
        return replace(self, **values, from_project=frozenset(values))

    @property
    def place(self) -> str | Path | None:
        """The environment that the call names, in any of the three ways."""
        return self.env or self.prefix or self.name

    @property
    def lock_dir(self) -> Path | None:
        """Where a lock goes. A download for an offline install includes one."""
        return self.lock or self.download

    @property
    def need_device(self) -> bool:
        """Whether the GPUs themselves must run the checks."""
        return self.require_level == "device"


TABLE: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Options) if each.metadata}


def options_of(command: str) -> dict[str, Option]:
    """Return the options that a command takes, by the names of their fields."""
    return {name: option for name, option in TABLE.items() if command in option.commands}


def keyword_of(name: str) -> str:
    """Return an option's name in the API."""
    return TABLE[name].keyword or name


def flag_of(name: str) -> str:
    """Return an option's name on the command line."""
    return f"--{keyword_of(name).replace('_', '-')}"


def is_flag(name: str) -> bool:
    """Say whether an option takes no value."""
    return getattr(Options, name) is False


def is_repeated(name: str) -> bool:
    """Say whether an option can be given several times."""
    return isinstance(getattr(Options, name), tuple)


def as_texts(values: Any) -> tuple[str, ...]:
    """Return a list as strings. One value on its own counts as a list of one."""
    if isinstance(values, list | tuple | set | frozenset):
        return tuple(map(str, values))
    return (str(values),)


def _read(name: str, value: Any, code: str, hint: str) -> Any:
    texts = list(filter(None, as_texts(value)))
    if TABLE[name].choices and is_repeated(name):
        texts = list(dict.fromkeys(filter(None, ",".join(texts).split(","))))
    try:
        if isinstance(value, list | tuple) and not is_repeated(name):
            raise ValueError("takes one value")
        values = tuple(_parse(name, text) for text in texts)
    except ValueError as error:
        raise BadInputError(code, f"{flag_of(name)} {error}", hint) from None
    if is_repeated(name):
        return values
    return next(iter(values), getattr(Options, name))


def _parse(name: str, text: str) -> Any:
    option = TABLE[name]
    if is_flag(name):
        return _truth(text)
    if option.choices and text not in option.choices:
        raise ValueError(f"must be one of {', '.join(option.choices)}, not {text!r}")
    return option.parse(text)
