"""Reads and changes which Python a Windows launcher, such as pip.exe, starts."""

import io
import ntpath
import re
import struct

from torchfix.binaries.pe import find_resource

_UV_RESOURCE = "UV_PYTHON_PATH"
_OLD_UV_END = struct.Struct("<I4s")
"""Up to 0.9.0, uv ends the file with the path, its length and a mark."""
_PIP_SHEBANG = re.compile(rb'#!("?)([^"\r\n\0]+?\.exe)\1(?=[^\r\n]*[\r\n]+PK\x03\x04)', re.IGNORECASE)
"""pip's launcher is a program, a shebang and a zip file. It finds the last two from its end."""


def python_of(launcher: bytes) -> str | None:
    """Return the path of the Python that a launcher starts. It may be relative to the launcher's folder."""
    if place := _place_of_path(launcher):
        return launcher[place].decode(errors="surrogateescape")
    return None


def with_python(launcher: bytes, python: str, folder: str) -> bytes:
    """Return a launcher in `folder` that starts another Python.

    uv's gets a relative path. That fits in the room of the old one, and stays right wherever the environment goes.
    """
    place = _place_of_path(launcher)
    if place is None:
        return launcher
    relative = _encoded(ntpath.relpath(python, folder))
    if resource := find_resource(io.BytesIO(launcher), _UV_RESOURCE):
        if len(relative) > resource.length:
            return launcher
        edited = bytearray(launcher)
        edited[place] = relative.ljust(resource.length, b"\0")
        struct.pack_into("<I", edited, resource.length_offset, len(relative))
        return bytes(edited)
    if launcher.endswith(b"UVSC"):
        return launcher[: place.start] + relative + _OLD_UV_END.pack(len(relative), b"UVSC")
    before = launcher[: place.start].removesuffix(b'"')
    after = launcher[place.stop :].removeprefix(b'"')
    return before + b'"' + _encoded(python) + b'"' + after


def _place_of_path(launcher: bytes) -> slice | None:
    if resource := find_resource(io.BytesIO(launcher), _UV_RESOURCE):
        return slice(resource.offset, resource.offset + resource.length)
    if launcher.endswith(b"UVSC") and len(launcher) > _OLD_UV_END.size:
        end = len(launcher) - _OLD_UV_END.size
        length, _ = _OLD_UV_END.unpack_from(launcher, end)
        return slice(end - length, end)
    if shebang := _PIP_SHEBANG.search(launcher):
        return slice(*shebang.span(2))
    return None


def _encoded(path: str) -> bytes:
    return path.encode(errors="surrogateescape")
