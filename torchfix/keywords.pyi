"""The keywords of each function of the API, for type checkers. scripts/write_keywords.py writes this file."""

import os
import threading
from collections.abc import Callable, Sequence
from datetime import date
from typing import Literal, TypeAlias, TypedDict

from torchfix.api import Event
from torchfix.model.events import Reporter

Text: TypeAlias = str | os.PathLike[str] | None
Texts: TypeAlias = Text | Sequence[str | os.PathLike[str]]

class Common(TypedDict, total=False):
    on_event: Callable[[Event], object] | None
    cancel: threading.Event | None
    reporter: Reporter | None

class Install(Common, total=False):
    prefix: Text
    name: Text
    replace: bool | None
    from_lock: Text
    editable: Texts
    file: Texts
    extra: Texts
    group: Texts
    python: Text
    keep_torch: bool | None
    route: Literal["auto", "pip", "conda"] | None
    lock: Text
    download: Text
    exclude_newer: str | date | None
    gpu: Texts
    driver: Texts
    platform: Texts
    glibc: Texts
    target: Texts
    via: Texts
    cpu: bool | None
    probe_timeout: float | None
    dry_run: bool | None
    reinstall: Texts
    attempts: float | None
    check: Texts
    no_undo: bool | None
    no_cache: bool | None
    in_place: bool | None
    even_if_in_use: bool | None
    require_level: Literal["files", "import", "device"] | None
    require: Texts
    variant: Text
    relax: bool | None
    installer: Literal["uv", "pip"] | None
    index_url: Text
    torch_index: Text
    extension_index: Texts
    channel: Texts
    offline: bool | None
    no_fetch_tools: bool | None
    yes: bool | None

class Sync(Common, total=False):
    prefix: Text
    name: Text
    from_lock: Text
    extra: Texts
    group: Texts
    python: Text
    route: Literal["auto", "pip", "conda"] | None
    lock: Text
    download: Text
    exclude_newer: str | date | None
    gpu: Texts
    driver: Texts
    platform: Texts
    glibc: Texts
    target: Texts
    via: Texts
    cpu: bool | None
    probe_timeout: float | None
    dry_run: bool | None
    reinstall: Texts
    attempts: float | None
    check: Texts
    no_undo: bool | None
    no_cache: bool | None
    in_place: bool | None
    even_if_in_use: bool | None
    require_level: Literal["files", "import", "device"] | None
    require: Texts
    variant: Text
    relax: bool | None
    installer: Literal["uv", "pip"] | None
    index_url: Text
    torch_index: Text
    extension_index: Texts
    channel: Texts
    offline: bool | None
    no_fetch_tools: bool | None
    yes: bool | None

class Add(Common, total=False):
    prefix: Text
    name: Text
    editable: Texts
    file: Texts
    extra: Texts
    group: Texts
    python: Text
    route: Literal["auto", "pip", "conda"] | None
    lock: Text
    download: Text
    exclude_newer: str | date | None
    gpu: Texts
    driver: Texts
    platform: Texts
    glibc: Texts
    target: Texts
    via: Texts
    cpu: bool | None
    probe_timeout: float | None
    dry_run: bool | None
    reinstall: Texts
    attempts: float | None
    check: Texts
    no_undo: bool | None
    no_cache: bool | None
    in_place: bool | None
    system: bool | None
    even_if_in_use: bool | None
    require_level: Literal["files", "import", "device"] | None
    require: Texts
    variant: Text
    relax: bool | None
    installer: Literal["uv", "pip"] | None
    index_url: Text
    torch_index: Text
    extension_index: Texts
    channel: Texts
    offline: bool | None
    no_fetch_tools: bool | None
    yes: bool | None

class Remove(Common, total=False):
    prefix: Text
    name: Text
    file: Texts
    lock: Text
    download: Text
    exclude_newer: str | date | None
    gpu: Texts
    driver: Texts
    platform: Texts
    glibc: Texts
    target: Texts
    via: Texts
    cpu: bool | None
    probe_timeout: float | None
    dry_run: bool | None
    attempts: float | None
    check: Texts
    no_undo: bool | None
    no_cache: bool | None
    in_place: bool | None
    system: bool | None
    even_if_in_use: bool | None
    require_level: Literal["files", "import", "device"] | None
    require: Texts
    variant: Text
    relax: bool | None
    installer: Literal["uv", "pip"] | None
    index_url: Text
    torch_index: Text
    extension_index: Texts
    channel: Texts
    offline: bool | None
    no_fetch_tools: bool | None
    yes: bool | None

class Upgrade(Common, total=False):
    prefix: Text
    name: Text
    lock: Text
    download: Text
    exclude_newer: str | date | None
    gpu: Texts
    driver: Texts
    platform: Texts
    glibc: Texts
    target: Texts
    via: Texts
    cpu: bool | None
    probe_timeout: float | None
    dry_run: bool | None
    attempts: float | None
    check: Texts
    no_undo: bool | None
    no_cache: bool | None
    in_place: bool | None
    system: bool | None
    even_if_in_use: bool | None
    require_level: Literal["files", "import", "device"] | None
    require: Texts
    variant: Text
    relax: bool | None
    installer: Literal["uv", "pip"] | None
    index_url: Text
    torch_index: Text
    extension_index: Texts
    channel: Texts
    offline: bool | None
    no_fetch_tools: bool | None
    yes: bool | None

class Setup(Common, total=False):
    prefix: Text
    name: Text
    replace: bool | None
    extra: Texts
    group: Texts
    python: Text
    keep_torch: bool | None
    route: Literal["auto", "pip", "conda"] | None
    lock: Text
    download: Text
    exclude_newer: str | date | None
    gpu: Texts
    driver: Texts
    platform: Texts
    glibc: Texts
    target: Texts
    via: Texts
    cpu: bool | None
    probe_timeout: float | None
    dry_run: bool | None
    attempts: float | None
    check: Texts
    no_undo: bool | None
    no_cache: bool | None
    in_place: bool | None
    even_if_in_use: bool | None
    require_level: Literal["files", "import", "device"] | None
    require: Texts
    variant: Text
    relax: bool | None
    installer: Literal["uv", "pip"] | None
    index_url: Text
    torch_index: Text
    extension_index: Texts
    channel: Texts
    offline: bool | None
    no_fetch_tools: bool | None
    yes: bool | None

class Repair(Common, total=False):
    hashes: bool | None
    into: Text
    hook: bool | None
    no_edit: bool | None
    gpu: Texts
    driver: Texts
    platform: Texts
    glibc: Texts
    target: Texts
    via: Texts
    cpu: bool | None
    probe_timeout: float | None
    dry_run: bool | None
    reinstall: Texts
    attempts: float | None
    check: Texts
    no_undo: bool | None
    no_cache: bool | None
    in_place: bool | None
    system: bool | None
    even_if_in_use: bool | None
    require_level: Literal["files", "import", "device"] | None
    require: Texts
    variant: Text
    relax: bool | None
    installer: Literal["uv", "pip"] | None
    index_url: Text
    torch_index: Text
    extension_index: Texts
    channel: Texts
    offline: bool | None
    no_fetch_tools: bool | None
    yes: bool | None

class Plan(Common, total=False):
    editable: Texts
    file: Texts
    extra: Texts
    group: Texts
    python: Text
    keep_torch: bool | None
    route: Literal["auto", "pip", "conda"] | None
    lock: Text
    download: Text
    exclude_newer: str | date | None
    gpu: Texts
    driver: Texts
    platform: Texts
    glibc: Texts
    target: Texts
    via: Texts
    cpu: bool | None
    probe_timeout: float | None
    attempts: float | None
    require: Texts
    variant: Text
    relax: bool | None
    installer: Literal["uv", "pip"] | None
    index_url: Text
    torch_index: Text
    extension_index: Texts
    channel: Texts
    offline: bool | None
    no_fetch_tools: bool | None
    yes: bool | None

class Lock(Common, total=False):
    upgrade: bool | Texts
    check: bool | None
    file: Texts
    extra: Texts
    group: Texts
    python: Text
    route: Literal["auto", "pip", "conda"] | None
    exclude_newer: str | date | None
    gpu: Texts
    driver: Texts
    platform: Texts
    glibc: Texts
    target: Texts
    via: Texts
    cpu: bool | None
    probe_timeout: float | None
    attempts: float | None
    require: Texts
    variant: Text
    relax: bool | None
    installer: Literal["uv", "pip"] | None
    index_url: Text
    torch_index: Text
    extension_index: Texts
    channel: Texts
    offline: bool | None
    no_fetch_tools: bool | None
    yes: bool | None

class Run(Common, total=False):
    prefix: Text
    name: Text
    heal: bool | None
    gpu: Texts
    driver: Texts
    platform: Texts
    glibc: Texts
    target: Texts
    via: Texts
    cpu: bool | None
    probe_timeout: float | None
    attempts: float | None
    require: Texts
    variant: Text
    relax: bool | None
    installer: Literal["uv", "pip"] | None
    index_url: Text
    torch_index: Text
    extension_index: Texts
    channel: Texts
    offline: bool | None
    no_fetch_tools: bool | None
    yes: bool | None

class Doctor(Common, total=False):
    quick: bool | None
    full: bool | None
    hashes: bool | None
    gpu: Texts
    driver: Texts
    platform: Texts
    glibc: Texts
    target: Texts
    via: Texts
    cpu: bool | None
    probe_timeout: float | None
    require_level: Literal["files", "import", "device"] | None
    require: Texts
    yes: bool | None

class Explain(Common, total=False):
    prefix: Text
    gpu: Texts
    driver: Texts
    platform: Texts
    glibc: Texts
    target: Texts
    via: Texts
    cpu: bool | None
    probe_timeout: float | None
    yes: bool | None

class Export(Common, total=False):
    format: Literal["requirements", "environment", "explicit", "uv", "poetry", "dockerfile", "apptainer"] | None
    gpu: Texts
    driver: Texts
    platform: Texts
    glibc: Texts
    target: Texts
    via: Texts
    cpu: bool | None
    probe_timeout: float | None
    torch_index: Text
    yes: bool | None

class Detect(Common, total=False):
    gpu: Texts
    driver: Texts
    platform: Texts
    glibc: Texts
    target: Texts
    via: Texts
    cpu: bool | None
    probe_timeout: float | None
    yes: bool | None

class List(Common, total=False):
    yes: bool | None

class Undo(Common, total=False):
    no_edit: bool | None
    discard: bool | None
    system: bool | None
    even_if_in_use: bool | None
    torch_index: Text
    offline: bool | None
    yes: bool | None

class Cache(Common, total=False):
    torch_index: Text
    offline: bool | None
    yes: bool | None
