"""The record that an environment keeps of its request and its targets."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchfix import __version__
from torchfix.model.codec import ShapeError, decode, encode
from torchfix.model.environment import Dist, Environment, EnvironmentRecord, Layout, Origin
from torchfix.model.errors import BadInputError
from torchfix.model.redaction import redact
from torchfix.system.files import read_json, replace_file, text_if_any
from torchfix.system.urls import expand_variables

FOLDER = "torchfix-meta"
FORMAT = 1
_WITH_ADDRESSES = ("specs", "direct", "conda_specs", "constraints", "overrides", "typed")


def record_data(record: EnvironmentRecord) -> dict[str, Any]:
    """Turn a record into the JSON that is stored, without credentials."""
    record = replace(
        record, request=replace(record.request, constraints=record.request.lasting_constraints, project=None)
    )
    data: dict[str, Any] = {"format": FORMAT, "torchfix": __version__, **encode(_with_addresses(record, redact))}
    # These belong to one run, and variables may be secrets.
    for key in ("hashes", "variables", "files"):
        del data["request"][key]
    for target in data["targets"]:
        del target["findings"]
    return data


def record_from(data: Any, where: Path) -> EnvironmentRecord | None:
    """Turn stored JSON into a record. None means that it is damaged."""
    if not isinstance(data, dict):
        return None
    if isinstance(data.get("format"), int) and data["format"] > FORMAT:
        message = f"{where} was written by a newer torchfix (format {data['format']})"
        raise BadInputError("newer-format", message, "Upgrade torchfix.")
    try:
        return _with_addresses(decode(EnvironmentRecord, data, strict=False), expand_variables)
    except ShapeError:
        return None


def _with_addresses(record: EnvironmentRecord, convert: Callable[[str], str]) -> EnvironmentRecord:
    lines: dict[str, Any] = {key: tuple(map(convert, getattr(record.request, key))) for key in _WITH_ADDRESSES}

    def converted(origin: Origin) -> Origin:
        file = origin.file and replace(origin.file, url=convert(origin.file.url))
        return replace(origin, file=file, index=origin.index and convert(origin.index))

    origins = record.origins and tuple(map(converted, record.origins))
    return replace(record, request=replace(record.request, **lines), origins=origins)


def contents_of(dist: Dist) -> str:
    """Return a digest of the files that a wheel brought, without those that its installer made."""
    rows = text_if_any(dist.info / "RECORD").splitlines()
    own = [row for row in rows if "sha256=" in row and not row.startswith("..") and ".pyc," not in row]
    shipped = sorted(row for row in own if ".dist-info/" not in row or "/METADATA," in row)
    return hashlib.sha256("\n".join(shipped).encode()).hexdigest()[:16]


def is_installed_from(origin: Origin, environment: Environment) -> bool:
    """Say whether an environment still holds what was installed from this origin."""
    dist = environment.dist(origin.name)
    if dist is None or dist.conda_owner or origin.version not in (dist.version, "0"):
        return False
    if dist.origin and origin.file and dist.origin.sha256 not in (None, origin.file.sha256):
        return False
    return origin.contents in (None, contents_of(dist))


def read_record(prefix: Path) -> EnvironmentRecord | None:
    """Read what an environment remembers, if torchfix has changed it before."""
    path = prefix / FOLDER / "record.json"
    return record_from(read_json(path), path)


def record_in(layout: Layout) -> EnvironmentRecord | None:
    """Read what an environment remembers. A system's prefix may hold the record of another of its Pythons."""
    record = read_record(layout.prefix)
    if record and layout.kind == "system" and layout.python and record.request.python != layout.python.minor:
        return None
    return record


def write_record(prefix: Path, record: EnvironmentRecord) -> None:
    """Store a record in an environment."""
    replace_file(prefix / FOLDER / "record.json", json.dumps(record_data(record), indent=1) + "\n", durable=True)
