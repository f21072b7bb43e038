"""Where wheels come from: pip's configuration, joined with uv's and with what the dependency files name."""

import configparser
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import chain
from pathlib import Path
from urllib.parse import urljoin

from packaging.requirements import InvalidRequirement

from torchfix.catalog.pages import Pages, below, connect, default_index
from torchfix.inputs.requirements import DEEPEST_INCLUDE, logical_lines
from torchfix.inputs.tool_indexes import parse_cutoff, users_uv_files, uv_variables
from torchfix.inputs.values import (
    LARGEST_DEPENDENCY_FILE,
    URL_HINT,
    absolute_path,
    as_url,
    decode,
    home_folder,
    is_valid_proxy,
    is_valid_url,
    parse_requirement,
    read_input,
)
from torchfix.model.declared import Declared, merge
from torchfix.model.errors import BadInputError, UnreachableError
from torchfix.model.redaction import redact
from torchfix.model.request import Sources, name_of
from torchfix.model.settings import ALL_PACKAGES, DEFAULT_INDEX, Connection, Format, Index, PipSettings
from torchfix.model.specs import parsed
from torchfix.model.text import join_words
from torchfix.system.cache import Cache
from torchfix.system.files import cache_dir, read_text
from torchfix.system.urls import expand_variables, local_path

_ALIASES = {"default-timeout": "timeout", "pypi-url": "index-url"}
_TRUE = ("1", "true", "yes", "on", "y", "t")
_WHERE_HINT = "Run `pip config debug` to see where it is set."
_LONGEST_TIMEOUT = 1_000_000
_FILE = "the dependency file"
_PIP = "pip's settings"
_UV = "uv's settings"

_INCLUDE = re.compile(r"(?:-[cr]|--constraint|--requirement)[= ]*(.+)")
_UNSET_HINT = "or remove it from PIP_CONSTRAINT, UV_CONSTRAINT or `constraint` in pip's configuration."
_NOT_APPLIED = ("UV_PRERELEASE", "UV_OVERRIDE", "UV_RESOLUTION")


def read_pip_settings(
    index_url: str | None = None, *, offline: bool = False, files: Declared | None = None, prefix: Path | None = None
) -> PipSettings:
    """Read pip's and uv's files and variables.

    `index_url`, from the command line, replaces the main index. `files` is what the dependency files say, and `prefix`
    is the environment that is to change, which may have a configuration of its own.
    """
    files = files or Declared()
    options = _merged_options(prefix)
    connection = _connection(options)
    pips = PipSettings(
        index_url=next(iter(_urls("index-url", options)), None),
        extra_index_urls=_urls("extra-index-url", options),
        find_links=_urls("find-links", options),
        no_index=not index_url and options.get("no-index", "").lower() in _TRUE,
        connection=connection,
    )
    stored = users_uv_files()
    variables = uv_variables([*files.sources, *stored.sources])
    everything = merge([variables, files, stored])
    cutoffs = _cutoffs(everything, options)
    locations = f"{options.get('constraint', '')} {os.environ.get('UV_CONSTRAINT', '')}".split()
    constraints = read_constraints(locations, connection, offline=offline)
    limits = merge([stored, _pips_limits(options), variables, files])
    if any(index.tool not in ("pip", "uv") for index in files.sources):
        # That project's tool does not read uv's settings.
        everything = files
    typed = index_url and _checked_url(index_url, "--index-url")
    settings = _joined(pips, typed, files, everything)
    return replace(
        settings,
        constraints=(*constraints, *(line.text for line in stored.constraints)),
        cutoffs=cutoffs,
        formats=_formats(limits.formats),
        requires_hashes=limits.requires_hashes,
        notes=(*settings.notes, *_not_applied(options)),
    )


def _pips_limits(options: Mapping[str, str]) -> Declared:
    formats = (
        Format.listed([options.get(key, "")], is_wheel=key == "only-binary", where=_label(key))
        for key in ("no-binary", "only-binary")
    )
    is_required = options.get("require-hashes", "").lower() in _TRUE
    return Declared(formats=tuple(chain(*formats)), requires_hashes=_label("require-hashes") if is_required else None)


def _formats(given: Iterable[Format]) -> dict[str, Format]:
    """A later entry for a package wins, and `:none:` empties its own option."""
    formats: dict[str, Format] = {}
    for entry in given:
        if entry.package:
            formats[entry.package] = entry
        else:
            formats = {name: kept for name, kept in formats.items() if kept.is_wheel != entry.is_wheel}
    return formats


def _not_applied(options: Mapping[str, str]) -> Iterator[str]:
    names = [_label(key) for key in ("pre", "no-deps") if options.get(key, "").lower() in _TRUE]
    for name in (*names, *filter(os.environ.get, _NOT_APPLIED)):
        yield f"{name} is ignored."


def may_break_system_packages(prefix: Path) -> bool:
    """Say whether pip or uv has been told to change an externally managed Python, as many images do."""
    settings = (_merged_options(prefix).get("break-system-packages"), os.environ.get("UV_BREAK_SYSTEM_PACKAGES"))
    return any((setting or "").lower() in _TRUE for setting in settings)


def lists_torch(sources: Sources, index: Index, files: Declared) -> bool | None:
    """Ask an index whether it has torch. None means that it cannot be asked."""
    if sources.torch_index and index.url.startswith(sources.torch_index.rstrip("/") + "/"):
        return True
    settings = read_pip_settings(offline=sources.offline)
    hosts = (*settings.connection.trusted_hosts, *files.trusted_hosts)
    http = partial(connect, replace(settings.connection, trusted_hosts=hosts), settings.urls)
    pages = Pages(http, Cache(cache_dir()), offline=sources.offline)
    page = index.url if index.is_flat else below(index.url, "torch")
    try:
        return any(link.filename.startswith("torch-") for link in pages.links(page, quick=True, flat=index.is_flat))
    except UnreachableError:
        return None


def _cutoffs(declared: Declared, options: Mapping[str, str]) -> dict[str, datetime | None]:
    """People set these to keep fresh malware out, so where pip and uv both have a date, the earlier one counts."""
    cutoffs = dict(reversed(declared.cutoffs))
    if written := options.get("uploaded-prior-to"):
        pips = parse_cutoff(written, _label("uploaded-prior-to"), includes_the_day=False)
        cutoffs[ALL_PACKAGES] = min(filter(None, [pips, cutoffs.get(ALL_PACKAGES)]), default=None)
    return cutoffs


def _joined(pips: PipSettings, typed: str | None, files: Declared, everything: Declared) -> PipSettings:
    """Add the indexes of the other tools and of the files to pip's."""
    indexes = _by_strategy(_by_name(everything.sources), everything.index_strategy)
    mains = _main_indexes(pips, typed, files, [index for index in indexes if index.kind == "main"])
    label, main = mains[0]
    default = next((index.url for name, index in mains if name != _FILE and index.url), "")
    others = [index for index in indexes if index.kind != "main"]
    extras = pips.extra_index_urls
    if label == _FILE and main.url != DEFAULT_INDEX:
        # Neither pip nor any other tool would pool these with the index that a file puts in the default's place.
        others += [Index(url, "last") for url in extras]
        extras = ()
    ruled = [main] if main != Index(main.url, "main", name=main.name, tool=main.tool) else []
    wanted = {}
    if everything.index_strategy == "unsafe-first-match":
        wanted = {name_of(line.text): str(parsed(line.text).specifier) for line in (*files.indirect, *files.pip)}
    hosts = (*pips.connection.trusted_hosts, *everything.trusted_hosts)
    return replace(
        pips,
        index_url=main.url or default or None,
        extra_index_urls=(*extras, *(line.text for line in files.extra_index_urls)),
        find_links=(*(line.text for line in files.find_links), *pips.find_links),
        no_index=pips.no_index or (everything.no_index and not typed),
        connection=replace(pips.connection, trusted_hosts=hosts),
        indexes=tuple(_with_default([*ruled, *others], default, pips)),
        wanted=wanted,
        notes=tuple(_notes(pips, mains, others)),
    )


def _by_name(indexes: Iterable[Index]) -> list[Index]:
    """For uv, the first index of a name counts. So a variable can give a project's index another address."""
    first: dict[str, Index] = {}
    kept = []
    for index in indexes:
        if index.tool != "uv" or not index.name:
            kept.append(index)
        elif index.packages:
            given = first.get(index.name, index)
            kept.append(replace(index, url=given.url))
        elif first.setdefault(index.name, index) is index:
            kept.append(index)
    return kept


def _by_strategy(indexes: list[Index], strategy: str | None) -> list[Index]:
    if strategy != "unsafe-best-match":
        return indexes
    return [replace(index, kind="pooled") if index.kind in ("first", "extra") else index for index in indexes]


def _main_indexes(pips: PipSettings, typed: str | None, files: Declared, named: list[Index]) -> list[tuple[str, Index]]:
    """List the candidates for the main index, each with who names it. The first one counts."""
    of_uv = [(_FILE if index in files.sources else _UV, index) for index in named if index.tool == "uv"]
    of_pip = [(_PIP, Index(url, "main")) for url in filter(None, [pips.index_url])]
    mains = [("--index-url", Index(url, "main")) for url in filter(None, [typed])]
    mains += [(_FILE, Index(line.text, "main")) for line in filter(None, [files.index_url])]
    mains += [(_FILE, index) for index in named if index.tool != "uv"]
    if any(index.tool == "uv" for index in files.sources):
        mains += [*of_uv, *of_pip]
    else:
        mains += [*of_pip, *of_uv]
    return [*mains, ("", Index(DEFAULT_INDEX, "main"))]


def _with_default(indexes: Iterable[Index], default: str, pips: PipSettings) -> Iterator[Index]:
    """Where a project names the default index, use what the user has in its place."""
    for index in indexes:
        if index.url != DEFAULT_INDEX:
            yield index
            continue
        yield replace(index, url=default or default_index())
        if index.packages:
            yield from (replace(index, kind="explicit", url=url) for url in pips.extra_index_urls)
            yield from (replace(index, kind="explicit", url=url, is_flat=True) for url in pips.find_links)


def _notes(pips: PipSettings, mains: list[tuple[str, Index]], others: list[Index]) -> Iterator[str]:
    """Say which index counted, where both tools name one."""
    named = [(label, redact(index.url).rstrip("/")) for label, index in mains if index.url]
    if len({url for label, url in named if label in (_PIP, _UV)}) > 1:
        unused = next(f"{url}, from {label}," for label, url in named if label in (_PIP, _UV) and url != named[0][1])
        yield f"The main index is {named[0][1]}, from {named[0][0]}. {unused} is not used."
    ahead = [redact(index.url) for index in others if index.tool == "uv" and index.kind in ("first", "extra")]
    if ahead and (pips.index_url or pips.extra_index_urls):
        yield f"As for uv, a package that is on {join_words(ahead, 'or')} comes from there, and not from pip's indexes."


def _urls(key: str, options: Mapping[str, str]) -> tuple[str, ...]:
    locations = options.get(key, "").split()
    if key == "index-url" and locations:
        locations = [options[key]]
    return tuple(_checked_url(location, _label(key)) for location in locations)


def _checked_url(location: str, label: str) -> str:
    url = as_url(expand_variables(location.strip()))
    if not is_valid_url(url):
        # The value is not quoted: a password cannot be found and removed in a malformed URL.
        raise BadInputError("pip-config", f"{label} is not a valid URL", URL_HINT)
    return url


def _label(key: str) -> str:
    """Name an option in the form in which the user set it."""
    variable = "PIP_" + key.upper().replace("-", "_")
    if os.environ.get(variable):
        return variable
    return f"`{key}` in pip's configuration"


def _connection(options: Mapping[str, str]) -> Connection:
    proxy = options.get("proxy")
    if proxy and not is_valid_proxy(proxy):
        raise BadInputError("pip-config", f"{_label('proxy')} is not a valid URL", URL_HINT)
    return Connection(
        cert=_existing_path("cert", options),
        client_cert=_existing_path("client-cert", options),
        proxy=proxy,
        trusted_hosts=tuple(options.get("trusted-host", "").split()),
        timeout=_timeout(options.get("timeout", "30")),
        retries=_retries(options.get("retries", "3")),
    )


def _timeout(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not seconds > 0:
        raise BadInputError("pip-config", f"{_label('timeout')} is not a number above 0: {text!r}", _WHERE_HINT)
    return min(seconds, _LONGEST_TIMEOUT)


def _retries(text: str) -> int:
    try:
        return max(0, int(text))
    except ValueError as error:
        message = f"{_label('retries')} is not a whole number: {text!r}"
        raise BadInputError("pip-config", message, _WHERE_HINT) from error


def _existing_path(key: str, options: Mapping[str, str]) -> str | None:
    if key not in options:
        return None
    path = absolute_path(options[key])
    if not os.path.exists(path):
        raise BadInputError("pip-config", f"{_label(key)} names {options[key]}, which does not exist", _WHERE_HINT)
    return str(path)


def _merged_options(prefix: Path | None) -> dict[str, str]:
    """Merge as pip does: later files win, [install] beats [global], and variables beat all files."""
    parser = _parse_files(prefix)
    pairs = []
    for section in filter(parser.has_section, ("global", "install")):
        pairs += parser.items(section)
    pairs += [(name.removeprefix("PIP_"), value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {_option_name(key): value for key, value in pairs if value}


def _option_name(key: str) -> str:
    name = key.lower().replace("_", "-").removeprefix("--")
    return _ALIASES.get(name, name)


def _parse_files(prefix: Path | None) -> configparser.RawConfigParser:
    parser = configparser.RawConfigParser(strict=False)
    for path in _config_files(prefix):
        try:
            parser.read_string(read_text(path), str(path))
        except OSError:
            continue
        except configparser.Error as error:
            message = f"Cannot read pip's configuration in {path}: {str(error).splitlines()[0]}"
            raise BadInputError("pip-config", message, "Fix that file. pip cannot read it either.") from error
    return parser


def _config_files(prefix: Path | None) -> list[Path]:
    """List pip's configuration files, from the lowest priority to the highest."""
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    name = "pip.ini" if sys.platform == "win32" else "pip.conf"
    system, user = _config_folders()
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    environments = [Path(folder) for folder in (sys.prefix, active, prefix) if folder]
    if chosen and os.path.exists(chosen):
        return [*(folder / name for folder in (*system, *environments)), Path(chosen)]
    return [folder / name for folder in (*system, *user, *environments)]


def _config_folders() -> tuple[list[Path], list[Path]]:
    """Return the system's folders and the user's."""
    home = home_folder()
    if sys.platform == "win32":
        system = [Path(os.environ.get("ALLUSERSPROFILE", "C:/ProgramData"), "pip")]
        user = [home / "pip", Path(os.environ.get("APPDATA", home), "pip")]
    elif sys.platform == "darwin":
        system = [Path("/Library/Application Support/pip")]
        user = [home / ".pip", home / "Library/Application Support/pip"]
        if not os.path.isdir(user[-1]):
            user[-1] = home / ".config/pip"
    else:
        shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
        system = [*(Path(folder, "pip") for folder in shared), Path("/etc")]
        user = [home / ".pip", Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "pip")]
    return system, user


def read_constraints(locations: Iterable[str], connection: Connection, *, offline: bool) -> tuple[str, ...]:
    """Return the requirements in these files or URLs, and in the files that they include."""
    constraints: list[str] = []
    for location in locations:
        constraints += _constraints_in(
            _constraints_url(as_url(expand_variables(location))), connection, offline, parents=()
        )
    return tuple(constraints)


def _constraints_in(url: str, connection: Connection, offline: bool, parents: tuple[str, ...]) -> Iterator[str]:
    if url in parents:
        return
    name = str(local_path(url) or redact(url))
    if len(parents) > DEEPEST_INCLUDE:
        message = f"{name}: includes go more than {DEEPEST_INCLUDE} deep"
        raise BadInputError("pip-config", message, "Merge some of the constraints files.")
    for number, written in logical_lines(_constraints_text(url, connection, offline)):
        line = re.sub(r"\s--hash[= ]\S+", "", expand_variables(written)).strip()
        if include := _INCLUDE.match(line):
            target = urljoin(url, _constraints_url(include[1].strip("'\"")))
            yield from _constraints_in(target, connection, offline, (*parents, url))
        elif not line.startswith("-"):
            yield _constraint(line, f"{name}, line {number}")


def _constraints_url(url: str) -> str:
    if not is_valid_url(url):
        raise BadInputError("pip-config", "The address of pip's constraints file is not a valid URL", URL_HINT)
    return url


def _constraint(line: str, where: str) -> str:
    try:
        return str(parse_requirement(line))
    except InvalidRequirement as error:
        message = f"{where}: {redact(line)[:200]!r} is not a requirement"
        raise BadInputError("pip-config", message, "Fix that line of pip's constraints file.") from error


def _constraints_text(url: str, connection: Connection, offline: bool) -> str:
    if path := local_path(url):
        try:
            return read_input(path, LARGEST_DEPENDENCY_FILE)
        except BadInputError as error:
            raise BadInputError("pip-config", error.message, f"Fix this constraints file, {_UNSET_HINT}") from error
    if offline:
        message = f"pip's constraints file {redact(url)} cannot be fetched with --offline"
        hint = "Download the file and set PIP_CONSTRAINT to its path, or run without --offline."
        raise BadInputError("pip-config", message, hint)
    return _fetch_constraints(url, connection)


def _fetch_constraints(url: str, connection: Connection) -> str:
    http = connect(connection)
    with http.request(url) as response:
        if response.status_code != 200:
            answer = f"{response.status_code} {response.reason}"
            message = f"Cannot fetch pip's constraints file {redact(url)}: the server answered {answer}"
            raise BadInputError("pip-config", message, f"Correct the address, {_UNSET_HINT}")
        return decode(http.body(response), redact(url))
