"""The indexes of uv, Poetry, PDM, Pipenv and pixi, each with the rule and the login that its own tool gives it."""

import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from pathlib import Path
from urllib.parse import quote

import platformdirs
from packaging.utils import canonicalize_name

from torchfix.inputs.values import (
    Document,
    Table,
    as_url,
    bad_line,
    checked_requirement,
    checked_url,
    home_folder,
    is_default_index,
    reading,
    real_path,
    strings,
)
from torchfix.model.declared import Declared, Line, merge
from torchfix.model.settings import ALL_PACKAGES, DEFAULT_INDEX, Format, Index, IndexKind
from torchfix.system.files import parse_toml, text_if_any
from torchfix.system.urls import expand_shell_variables, expand_variables, with_login

UV_KEYS = (
    *("index", "index-url", "extra-index-url", "find-links", "no-index", "index-strategy"),
    *("exclude-newer", "exclude-newer-package", "allow-insecure-host", "pip"),
    *("no-binary", "no-binary-package", "no-build", "no-build-package"),
)
"""The settings of uv that say where packages come from."""
_STRATEGIES = ("first-index", "unsafe-first-match", "unsafe-best-match")
_SECONDS = {"w": 7 * 24 * 3600, "d": 24 * 3600, "h": 3600, "m": 60, "s": 1}
_AMOUNT = re.compile(r"(\d{1,9}) *(w(?:eeks?|ks?)?|d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)")


@dataclass(frozen=True)
class Pin:
    """A project's statement that a package comes from the index of this name or address."""

    package: str
    index: str
    marker: str
    where: str


def parse_cutoff(value: object, where: str, *, includes_the_day: bool) -> datetime | None:
    """Read a limit on upload dates: a date, a moment, an age such as `7 days` or `P7D`, or `false` for none."""
    text = str(value).strip().lower()
    if text == "false":
        return None
    try:
        if not re.match(r"\d{4}-", text):
            return datetime.now(timezone.utc) - _age(text)
        moment = datetime.fromisoformat(re.sub(r"\.\d+", "", text.upper()).replace("Z", "+00:00"))
        if includes_the_day and len(text) == len("2021-06-30"):
            moment += timedelta(days=1)
        return moment.astimezone()
    except (ValueError, OverflowError, OSError):
        hint = "Write it as 2026-06-30, 2026-06-30T12:00:00Z or P7D."
        raise bad_line(where, f"{text[:60]!r} is not a date or an age", hint) from None


def _age(text: str) -> timedelta:
    has_months = re.match(r"p[^t]*m", text)
    if has_months or not _AMOUNT.search(text) or not re.fullmatch(r"p?[t, ]*(ago)?", _AMOUNT.sub("", text)):
        raise ValueError(text)
    return timedelta(seconds=sum(int(count) * _SECONDS[unit[0]] for count, unit in _AMOUNT.findall(text)))


def tied(pins: Iterable[Pin], defined: Sequence[Index]) -> Declared:
    """Return an index for each pin, which serves that package alone."""
    indexes = []
    for pin in pins:
        index = next((index for index in defined if index.name.lower() == pin.index.lower()), None)
        if index is None:
            problem = f"{pin.package} is to come from the index `{pin.index}`, which the project does not define"
            raise bad_line(pin.where, problem, "Define that index, or correct its name.")
        package = canonicalize_name(pin.package)
        indexes.append(replace(index, kind="explicit", packages=(package,), excluded=(), marker=pin.marker or None))
    return Declared(sources=tuple(indexes))


def _address(location: str, folder: Path, where: str) -> str:
    return checked_url(as_url(location, folder), where)


def _address_or_default(location: str | None, folder: Path, where: str) -> str:
    """A tool writes the default index's address by itself, so the user's mirror of that serves as well."""
    if not location or is_default_index(location):
        return DEFAULT_INDEX
    return _address(location, folder, where)


def _with_stored_login(url: str, variables: str, stored: Table) -> str:
    """Add the login from the variables with this prefix, or else from a tool's configuration."""
    if "${" in url:
        return url
    login = []
    for part in ("username", "password"):
        name = re.sub(r"\W", "_", f"{variables}_{part}".upper())
        login.append(f"${{{name}}}" if os.environ.get(name) else quote(stored.get(part, ""), safe=""))
    return expand_variables(with_login(url, *login))


def _toml_in(path: Path) -> Table:
    with reading(path, "TOML file"):
        return parse_toml(text_if_any(path))


def uv_settings(settings: Table, folder: Path, where: str) -> Declared:
    """Read the content of a uv.toml or of [tool.uv]. The part for `uv pip` comes first."""
    return merge(_uv_table(table, folder, where) for table in (settings.get("pip", {}), settings))


def _uv_table(table: Table, folder: Path, where: str) -> Declared:
    def unnamed(location: str, kind: IndexKind) -> Index:
        return Index(_address(location, folder, where), kind, is_flat=kind == "everywhere", tool="uv")

    indexes = [_uv_index(index, folder, where) for index in table.get("index", ())]
    indexes += [unnamed(location, "main") for location in filter(None, [table.get("index-url")])]
    indexes += [unnamed(location, "extra") for location in strings(table, "extra-index-url")]
    indexes += [unnamed(location, "everywhere") for location in strings(table, "find-links")]
    dates = {str(canonicalize_name(name)): date for name, date in table.get("exclude-newer-package", {}).items()}
    if "exclude-newer" in table:
        dates[ALL_PACKAGES] = table["exclude-newer"]
    return Declared(
        sources=tuple(indexes),
        index_strategy=_strategy(table.get("index-strategy"), where),
        cutoffs=tuple((name, parse_cutoff(date, where, includes_the_day=True)) for name, date in dates.items()),
        formats=tuple(_uv_formats(table, where)),
        requires_hashes=where if table.get("require-hashes") else None,
        no_index=bool(table.get("no-index")),
        trusted_hosts=tuple(host.split("://")[-1].rstrip("/") for host in strings(table, "allow-insecure-host")),
    )


def _uv_formats(table: Table, where: str) -> Iterator[Format]:
    for key in ("no-binary", "no-binary-package", "no-build", "no-build-package", "only-binary"):
        if table.get(key):
            names = [":all:"] if table[key] is True else strings(table, key)
            yield from Format.listed(names, is_wheel=not key.startswith("no-binary"), where=where)


def _strategy(name: str | None, where: str) -> str | None:
    if name not in (None, *_STRATEGIES):
        raise bad_line(where, f"{name!r} is not an index strategy", f"Choose from {', '.join(_STRATEGIES)}.")
    return name


def _uv_index(table: Table, folder: Path, where: str) -> Index:
    name = table.get("name", "")
    url = _address(table["url"], folder, where)
    index = Index(
        _with_stored_login(url, f"UV_INDEX_{name}", {}) if name else url,
        "first",
        is_flat=table.get("format") == "flat",
        name=name,
        tool="uv",
        may_deny=403 in table.get("ignore-error-codes", ()),
        is_dated=table.get("exclude-newer") is not False,
    )
    if table.get("default"):
        return replace(index, kind="main", excluded=(ALL_PACKAGES,) if table.get("explicit") else ())
    if table.get("explicit"):
        return replace(index, kind="explicit")
    return index


def uv_variables(configured: Sequence[Index]) -> Declared:
    """Read uv's variables. An index there is `URL`, `NAME=URL`, or the name of a configured one."""
    names = {index.name: index.url for index in reversed(configured) if index.name}

    def index(entry: str, **more: bool) -> Table:
        named = re.fullmatch(r"([\w.-]+)=(.+)", entry)
        if named:
            return {"name": named[1], "url": expand_variables(named[2]), **more}
        if entry in names:
            return {"name": entry, "url": names[entry], **more}
        return {"url": expand_variables(entry), **more}

    def words(name: str, separator: str | None = None) -> list[str]:
        return list(filter(None, expand_variables(os.environ.get(name, "")).split(separator)))

    tables: dict[str, Table] = {
        "UV_INDEX": {"index": list(map(index, words("UV_INDEX")))},
        "UV_DEFAULT_INDEX": {"index": [index(entry, default=True) for entry in words("UV_DEFAULT_INDEX")]},
        "UV_INDEX_URL": {"index-url": "".join(words("UV_INDEX_URL"))},
        "UV_EXTRA_INDEX_URL": {"extra-index-url": words("UV_EXTRA_INDEX_URL")},
        "UV_FIND_LINKS": {"find-links": words("UV_FIND_LINKS", ",")},
        "UV_INDEX_STRATEGY": {"index-strategy": os.environ.get("UV_INDEX_STRATEGY")},
        "UV_EXCLUDE_NEWER": {"exclude-newer": os.environ.get("UV_EXCLUDE_NEWER")},
        "UV_INSECURE_HOST": {"allow-insecure-host": words("UV_INSECURE_HOST")},
        "UV_NO_BINARY": {"no-binary": _is_on("UV_NO_BINARY")},
        "UV_NO_BINARY_PACKAGE": {"no-binary-package": words("UV_NO_BINARY_PACKAGE")},
        "UV_NO_BUILD": {"no-build": _is_on("UV_NO_BUILD")},
        "UV_NO_BUILD_PACKAGE": {"no-build-package": words("UV_NO_BUILD_PACKAGE")},
        "UV_REQUIRE_HASHES": {"require-hashes": _is_on("UV_REQUIRE_HASHES")},
    }
    return merge(_uv_table(table, Path(), name) for name, table in tables.items() if os.environ.get(name))


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on", "y", "t")


def users_uv_files() -> Declared:
    """Read the user's uv.toml and then the system's. One in the working folder is not the user's."""
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        if not os.path.exists(chosen):
            raise bad_line("UV_CONFIG_FILE", f"{chosen} does not exist", "Correct the variable, or unset it.")
        return _uv_file(Path(chosen))
    if _is_on("UV_NO_CONFIG"):
        return Declared()
    if sys.platform == "win32":
        user = Path(os.environ.get("APPDATA", home_folder()))
        system = [os.environ.get("PROGRAMDATA", "C:/ProgramData")]
    else:
        user = Path(os.environ.get("XDG_CONFIG_HOME") or home_folder() / ".config")
        system = [*(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc"]
    shared = [path for folder in system if folder and os.path.isfile(path := Path(folder, "uv/uv.toml"))]
    return merge(map(_uv_file, [user / "uv/uv.toml", *shared[:1]]))


def _uv_file(path: Path) -> Declared:
    with reading(path, "uv.toml"):
        settings = parse_toml(text_if_any(path))
        needs = (checked_requirement(line, str(path)) for line in strings(settings, "constraint-dependencies"))
        constraints = tuple(Line(str(need), str(path)) for need in needs)
        return replace(uv_settings(settings, path.parent, str(path)), constraints=constraints)


def uv_settings_around(file: Path) -> Declared:
    """Read the settings of the project that a dependency file belongs to, and those that uv finds above it."""
    folders = real_path(file).parents
    project = next(filter(_settings_files, folders), None)
    if project is None:
        return Declared()
    root = workspace_root(project) or project
    # uv takes the nearest folder that has settings for it, also above the top of a repository.
    nearest = next(filter(_has_uv_settings, (root, *root.parents)), project)
    return merge(_uv_settings_for(folders[0], folder) for folder in dict.fromkeys([project, nearest]))


def _settings_files(folder: Path) -> list[Path]:
    return list(filter(os.path.isfile, (folder / "uv.toml", folder / "pyproject.toml")))


def _has_uv_settings(folder: Path) -> bool:
    """Even an empty [tool.uv] ends uv's search."""
    with reading(folder / "pyproject.toml", "pyproject.toml"):
        return os.path.isfile(folder / "uv.toml") or "uv" in _tools_in(folder)


def _uv_settings_for(start: Path, folder: Path) -> Declared:
    """Anybody may have put a file into a shared folder above, such as /tmp."""
    if sys.platform != "win32" and folder != start and folder.stat().st_mode & stat.S_IWOTH:
        file = _settings_files(folder)[0]
        if file.lstat().st_uid not in (0, os.geteuid(), start.stat().st_uid):
            return Declared(notes=(f"{file} is not used: another user has put it where anybody can write.",))
    return _uv_settings_in(folder)


def _uv_settings_in(folder: Path) -> Declared:
    """As for uv, a uv.toml takes the place of [tool.uv]."""
    if os.path.isfile(folder / "uv.toml"):
        return _uv_file(folder / "uv.toml")
    with reading(folder / "pyproject.toml", "pyproject.toml"):
        return uv_settings(uv_table_in(folder), folder, str(folder / "pyproject.toml"))


def uv_table_in(folder: Path) -> Table:
    """Return [tool.uv] of the project in a folder. It is empty if there is none."""
    table: Table = _tools_in(folder).get("uv", {})
    return table


def _tools_in(folder: Path) -> Table:
    """A pyproject.toml that does not mention uv is not parsed."""
    text = text_if_any(folder / "pyproject.toml")
    tools: Table = parse_toml(text).get("tool", {}) if re.search(r"\buv\b", text) else {}
    return tools


def workspace_root(project: Path) -> Path | None:
    """Return the folder of the uv workspace that has this project as a member."""
    for root in real_path(project).parents:
        with reading(root / "pyproject.toml", "pyproject.toml"):
            workspace = uv_table_in(root).get("workspace")
            if workspace is not None and real_path(project) in workspace_members(root, workspace):
                return root
    return None


def workspace_members(root: Path, workspace: Table) -> Iterator[Path]:
    """List the folders of a uv workspace."""
    yield root
    for pattern in strings(workspace, "members"):
        if Path(pattern).parts:
            yield from sorted(root.glob(pattern))


def uv_project(document: Document, pins: Iterable[Pin]) -> Declared:
    """Read the indexes of a pyproject.toml for uv. Its pins find them there even if a uv.toml takes over."""
    folder = document.path.parent
    own = uv_settings(document.table("tool", "uv"), folder, str(document.path))
    pins = list(pins)
    defined = list(own.sources)
    if pins and (root := workspace_root(folder)):
        defined += uv_settings(uv_table_in(root), root, str(root / "pyproject.toml")).sources
    if os.path.isfile(folder / "uv.toml"):
        own = _uv_file(folder / "uv.toml")
    return merge([own, tied(pins, [*defined, *own.sources])])


def poetry_project(document: Document, pins: Iterable[Pin]) -> Declared:
    """Poetry pools its primary sources, which replace the default index. A supplemental one is asked if they fail."""
    tables = document.table("tool", "poetry").get("source", ())
    indexes = [_poetry_index(table, document) for table in tables]
    default = Index(DEFAULT_INDEX, name="pypi", tool="poetry")
    pinned = tied(pins, [*indexes, default])
    if not indexes:
        return pinned
    if not any(index.kind == "pooled" or index.name.lower() == "pypi" for index in indexes):
        indexes.insert(0, default)
    return merge([Declared(sources=_with_main(indexes), index_strategy="unsafe-first-match"), pinned])


def _poetry_index(table: Table, document: Document) -> Index:
    name = table["name"]
    folder = os.environ.get("POETRY_CONFIG_DIR") or platformdirs.user_config_path("pypoetry", False, roaming=True)
    stored = _toml_in(Path(folder, "auth.toml")).get("http-basic", {}).get(name, {})
    url = _address_or_default(table.get("url"), document.path.parent, document.where(name))
    kinds: dict[str, IndexKind] = {"explicit": "explicit", "supplemental": "last", "secondary": "last"}
    priority = table.get("priority", "secondary" if table.get("secondary") else "primary")
    return Index(
        _with_stored_login(url, f"POETRY_HTTP_BASIC_{name}", stored),
        kinds.get(priority, "pooled"),
        is_flat=url.endswith(".html"),
        name=name,
        tool="poetry",
    )


def _with_main(indexes: Sequence[Index]) -> tuple[Index, ...]:
    """Make one of the pooled indexes the main one, which takes the default index's place."""
    pool = sorted((index for index in indexes if index.kind == "pooled"), key=lambda index: index.url != DEFAULT_INDEX)
    if not pool:
        return (*indexes, Index(DEFAULT_INDEX, "main", excluded=(ALL_PACKAGES,), tool=indexes[0].tool))
    return tuple(replace(index, kind="main") if index is pool[0] else index for index in indexes)


def pdm_project(document: Document) -> Declared:
    """PDM pools its sources, unless it is told to keep their order. The one named `pypi` is the default index."""
    pdm = document.table("tool", "pdm")
    folder = document.path.parent
    has_files = any(os.path.isfile(folder / name) for name in ("pdm.lock", "pdm.toml"))
    if not (has_files or pdm.keys() & {"source", "resolution", "distribution", "dev-dependencies"}):
        return Declared()
    tables = {table["name"]: table for table in pdm.get("source", ())}
    for name, stored in _stored_pdm_sources(folder):
        tables[name] = stored | tables.get(name, {})
    if "pypi" not in (table["name"] for table in pdm.get("source", ())):
        tables = {"pypi": {}} | tables
    indexes = [_pdm_index(name, table, document) for name, table in tables.items() if name == "pypi" or "url" in table]
    resolution = pdm.get("resolution", {})
    cutoffs = []
    if date := resolution.get("exclude-newer"):
        cutoffs.append((ALL_PACKAGES, parse_cutoff(date, str(document.path), includes_the_day=False)))
    if not resolution.get("respect-source-order"):
        return Declared(sources=tuple(indexes), cutoffs=tuple(cutoffs))
    main = [index.kind for index in indexes].index("main")
    before = [replace(index, kind="first") for index in indexes[:main]]
    after = [replace(index, kind="last") for index in indexes[main + 1 :]]
    ordered = (*before, indexes[main], *after)
    return Declared(sources=ordered, index_strategy="unsafe-first-match", cutoffs=tuple(cutoffs))


def _stored_pdm_sources(folder: Path) -> Iterator[tuple[str, Table]]:
    """List the sources in PDM's variables and configuration files, the most important first."""
    keys = ("url", "username", "password")
    yield "pypi", {key: value for key in keys if (value := os.environ.get(f"PDM_PYPI_{key.upper()}"))}
    user = os.environ.get("PDM_CONFIG_FILE") or platformdirs.user_config_path("pdm") / "config.toml"
    for path in (folder / "pdm.toml", Path(user)):
        stored = _toml_in(path).get("pypi", {})
        yield "pypi", {key: stored[key] for key in keys if key in stored}
        yield from ((name, table) for name, table in stored.items() if isinstance(table, dict))


def _pdm_index(name: str, table: Table, document: Document) -> Index:
    folder = real_path(document.path).parent
    location = table.get("url", "").replace("file:///${PROJECT_ROOT}", folder.as_uri())
    user, password = (quote(table.get(key, ""), safe="${}") for key in ("username", "password"))
    url = _address_or_default(expand_variables(location), folder, document.where(name))
    return Index(
        expand_variables(with_login(url, user, password)),
        "main" if name == "pypi" else "pooled",
        is_flat=table.get("type") == "find_links",
        packages=tuple(strings(table, "include_packages")),
        excluded=tuple(strings(table, "exclude_packages")),
        name=name,
        tool="pdm",
    )


def pipenv_project(document: Document, pins: Iterable[Pin]) -> Declared:
    """The first source is the main index. Pipenv uses any other only for the packages that name it."""
    indexes: list[Index] = []
    for table in document.data.get("source", ()):
        url = _address_or_default(expand_shell_variables(table["url"]), document.path.parent, str(document.path))
        kind: IndexKind = "explicit" if indexes else "main"
        indexes.append(Index(url, kind, name=table.get("name", ""), tool="pipenv"))
    pins = list(pins)
    defined = [*indexes, Index(DEFAULT_INDEX, name="pypi", tool="pipenv"), *_at_addresses(pins, document, "pipenv")]
    return merge([Declared(sources=tuple(indexes)), tied(pins, defined)])


def _at_addresses(pins: Iterable[Pin], document: Document, tool: str) -> Iterator[Index]:
    """Define the indexes that pins give by their addresses."""
    for pin in pins:
        if "/" in pin.index:
            yield Index(_address_or_default(pin.index, document.path.parent, pin.where), name=pin.index, tool=tool)


def pixi_pins(document: Document, pins: Sequence[Pin]) -> Declared:
    """Read the packages of a pixi manifest that name their own index."""
    return tied(pins, list(_at_addresses(pins, document, "pixi")))


def pixi_options(document: Document, options: Table) -> Declared:
    """Read `pypi-options`. pixi resolves with uv, so its extra indexes come before the main one."""
    links = [place.get("url") or place["path"] for place in options.get("find-links", ())]
    table = {
        "index-url": options.get("index-url"),
        "extra-index-url": strings(options, "extra-index-urls"),
        "find-links": links,
        "index-strategy": options.get("index-strategy"),
    }
    declared = _uv_table(table, document.path.parent, str(document.path))
    return replace(declared, sources=tuple(replace(index, tool="pixi") for index in declared.sources))
