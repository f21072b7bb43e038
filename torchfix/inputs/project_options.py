"""The options that a project keeps under [tool.torchfix] in its pyproject.toml."""

from pathlib import Path
from typing import Any

from torchfix.model.errors import BadInputError
from torchfix.system.files import parse_toml, text_if_any

MACHINE = ("gpu", "driver", "platform", "glibc", "target", "cpu")
PLACE = ("prefix", "name")
# A file in a cloned repository must not give consent, start a launcher, or delete anything. So these are all.
_ALLOWED = (
    *MACHINE,
    *PLACE,
    *("python", "variant", "route", "extra", "group", "exclude_newer"),
    *("require", "require_level", "check", "attempts", "no_fetch_tools"),
    *("installer", "index_url", "torch_index", "channel"),
)
_PATHS = ("prefix", "target")


def read_project_options(path: Path) -> dict[str, Any]:
    """Return the table by the names of the API's keywords. It is empty if the file or the table is absent."""
    text = text_if_any(path)
    if "torchfix" not in text:
        return {}
    try:
        table = parse_toml(text).get("tool", {}).get("torchfix", {})
        options = {key.replace("-", "_"): value for key, value in table.items()}
    except (ValueError, AttributeError) as error:
        raise BadInputError("bad-file", f"Cannot read {path}: {error}", "Fix that line and try again.") from error
    for name, value in options.items():
        _check(name, value, path)
    return options | {name: _from_project(options[name], path.parent) for name in _PATHS if name in options}


def _check(name: str, value: object, path: Path) -> None:
    key = name.replace("_", "-")
    if name not in _ALLOWED:
        keys = [allowed.replace("_", "-") for allowed in _ALLOWED]
        import difflib

        close = "".join(f"Did you mean {other}? " for other in difflib.get_close_matches(key, keys, n=1))
        message = f"[tool.torchfix] in {path} cannot have the key {key!r}"
        raise BadInputError("bad-file", message, f"{close}It takes {', '.join(keys)}.")
    values = value if isinstance(value, list) else [value]
    # TOML reads python = 3.10 as the number 3.1.
    if any(isinstance(each, float | dict | list) for each in values):
        message = f"{key} under [tool.torchfix] in {path} must be text, or a list of texts"
        raise BadInputError("bad-file", message, 'Put it in quotes, as in python = "3.10".')


def _from_project(value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [_from_project(each, folder) for each in value]
    if str(value).startswith("~"):
        return value
    return folder / str(value)
