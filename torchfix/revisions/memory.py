"""What an environment remembers of earlier requests, and which of that gives way to a new one.

A request's `specs` and `constraints` are in force. Its `typed` and `stated` say who asked for what. They also keep the
pins that have given way, so that those can hold again.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

from packaging.utils import canonicalize_name

from torchfix.machine.host import bare_host
from torchfix.model.environment import Environment
from torchfix.model.request import Request, Stated, name_of, unpinned
from torchfix.model.specs import (
    as_requirement,
    conda_name_of,
    contradict,
    has_conda_spec,
    holds,
    parsed,
)
from torchfix.rules.requirements import is_met

_COMMAND_LINE = "the command line"


def remembered(environment: Environment) -> Request:
    """Return the environment's own request, as far as it still holds."""
    request = merged(Request(("torch",)), environment)
    if environment.record is None:
        return request
    old = environment.record.request
    return replace(request, cpu=old.cpu, variant=old.variant, cuda_range=old.cuda_range)


def merged(new: Request, environment: Environment) -> Request:
    """Return the new request over what the environment remembers, and the companions that it has."""
    old = _earlier(new, environment)
    kept = [spec for spec in old.specs if not _gives_way(spec, old, new, environment)]
    known = set(map(name_of, kept))
    specs = [*kept, *(spec for spec in new.specs if spec not in known)]
    limits = [line for line in old.constraints if not _gives_way(line, old, new, environment)]
    request = replace(
        new,
        specs=_with_names(specs, old.specs),
        constraints=tuple(dict.fromkeys((*limits, *new.constraints))),
        stated=(*old.stated, *new.stated),
        typed=_typed(old, new, environment),
        python=None,
        route=environment.layout.route,
    )
    request = with_companions(request, environment)
    if environment.record is None:
        return request
    return _with_remembered_options(request, old, environment)


def with_companions(request: Request, environment: Environment, leaving: Collection[str] = ()) -> Request:
    """Name the installed torch family in a request, so that they move together."""
    names = {build.name for build in environment.builds}.difference(request.names, leaving)
    return replace(request, specs=(*request.specs, *sorted(names)))


def without_implied(request: Request, environment: Environment) -> Request:
    """Take out the companions that only `with_companions` named."""
    if environment.record is None:
        return request
    lines = ("torch", *environment.record.request.specs, *request.typed, *(line.text for line in request.stated))
    asked = set(map(name_of, lines))
    return replace(request, specs=tuple(spec for spec in request.specs if spec in asked or not environment.build(spec)))


def contradictions(new: Request, environment: Environment) -> Iterator[tuple[Stated, Stated]]:
    """Yield each earlier line that still holds, with the new one that contradicts it. One of them is a file's."""
    old = _earlier(new, environment)
    in_force = {*old.in_force, *map(as_requirement, old.conda_specs)}

    def is_contradicted(earlier: str, later: str) -> bool:
        if parsed(earlier).url:
            return _displaces(later, earlier, environment)
        return earlier in in_force and name_of(earlier) not in old.movable and is_against(earlier, later)

    for earlier, later in product(_pins_by_asker(old, environment), _pins_by_asker(new, environment)):
        if (earlier.file or later.file) and is_contradicted(earlier.text, later.text):
            yield earlier, later


def _pins_by_asker(request: Request, environment: Environment) -> list[Stated]:
    lines = (*request.stated, *(Stated(text, "", _COMMAND_LINE) for text in request.without_files))
    return [line for line in lines if _is_pin(line.text) and _applies(line.text, environment)]


def is_against(line: str, other: str) -> bool:
    """Say whether a requirement cannot hold together with a later one."""
    return name_of(line) == name_of(other) and (bool(parsed(other).url) or contradict(line, other))


def without_packages(request: Request, names: Collection[str]) -> Request:
    """Forget that these packages were asked for. The limits on them stay."""
    return replace(
        request,
        specs=tuple(spec for spec in request.specs if name_of(spec) not in names),
        conda_specs=tuple(spec for spec in request.conda_specs if _conda_name(spec) not in names),
        wheels=tuple(name for name in request.wheels if name not in names),
        stated=tuple(line for line in request.stated if name_of(line.text) not in names or line.is_constraint),
        typed=tuple(spec for spec in request.typed if name_of(spec) not in names),
    )


def without_lines(request: Request, lines: Collection[Stated]) -> Request:
    """Take files' lines out of a request, with the pins that --relax has put in their place."""
    typed = tuple(dict.fromkeys((*request.typed, *request.without_files)))
    rest = replace(request, stated=tuple(line for line in request.stated if line not in lines), typed=typed)
    names = {name_of(line.text) for line in lines}
    wanted = {*typed, *(line.text for line in rest.stated)}

    def staying(texts: Iterable[str]) -> tuple[str, ...]:
        return tuple(text for text in texts if name_of(text) not in names or text in wanted)

    listed = names.intersection(request.names)
    asked = [spec for spec in ("torch", *rest.askers) if name_of(spec) in listed]
    gone = names.difference(map(name_of, rest.askers))
    return replace(
        rest,
        specs=_with_names(staying(request.specs), asked),
        conda_specs=tuple(spec for spec in request.conda_specs if _conda_name(spec) not in gone),
        constraints=staying(request.constraints),
    )


def with_pins_restored(request: Request, removed: Sequence[Stated]) -> Request:
    """Put back in force the pins that had given way only to the removed lines."""
    for line in (*request.stated, *(Stated(text, "", _COMMAND_LINE) for text in request.typed)):
        is_limit = line.is_constraint or name_of(line.text) in request.names
        gave_way = parsed(line.text).specifier and any(is_against(line.text, each.text) for each in removed)
        if is_limit and gave_way and not any(is_against(line.text, text) for text in request.in_force):
            request = _with_line(request, line)
    return request


def with_relaxed_pins_stated(request: Request, old: Request) -> Request:
    """Where --relax has moved an earlier file's pin for a new file, count the new pin as that file's."""
    known = {*old.in_force, *request.askers, *(line.text for line in request.stated)}
    held = {name_of(line.text) for line in old.stated if line.text in old.in_force and line.file not in request.files}
    moved = [text for text in request.in_force if text not in known and name_of(text) in held and _is_pin(text)]
    lines = [Stated(text, file, f"--relax for {file}", True) for file in request.files[-1:] for text in moved]
    return replace(request, stated=(*request.stated, *lines))


def _with_line(request: Request, line: Stated) -> Request:
    if line.is_constraint:
        return replace(request, constraints=(*request.constraints, line.text))
    return replace(request, specs=(*(spec for spec in request.specs if spec != name_of(line.text)), line.text))


def _earlier(new: Request, environment: Environment) -> Request:
    """Return what still holds of the remembered request. A file that is read again speaks for itself.

    A package that such a file no longer lists stays, and goes with that file.
    """
    old = _still_holding(environment)
    files = {*new.files, *(line.file for line in new.stated)}
    again = {(name_of(line.text), line.file) for line in new.stated if not line.is_constraint}
    stale = [line for line in old.stated if line.file in files]
    dropped = [line for line in stale if not line.is_constraint and (name_of(line.text), line.file) not in again]
    names = {name_of(line.text): line.file for line in dropped if _is_installed(line.text, environment)}
    left = [Stated(name, file, file) for name, file in names.items()]
    old = without_lines(replace(old, stated=(*left, *old.stated)), [line for line in stale if line not in left])
    return replace(old, stated=tuple(dict.fromkeys(old.stated)))


def _still_holding(environment: Environment) -> Request:
    """What the user has since removed or changed with another tool is forgotten. A line for another Python is not."""
    if environment.record is None:
        return Request(())
    old = environment.record.request
    unmet = {line for line in old.in_force if _is_unmet(line, environment)}
    forgotten = {spec for spec in unmet if not environment.build(name_of(spec))}
    typed = [unpinned(spec) if parsed(spec).url else spec for spec in old.typed if spec not in forgotten]
    return replace(
        old,
        specs=tuple(spec for spec in old.specs if spec not in forgotten and not parsed(spec).url),
        constraints=_limits_left(old, unmet, environment),
        typed=tuple(spec for spec in typed if spec in old.specs or _is_installed(spec, environment)),
    )


def _limits_left(old: Request, unmet: Collection[str], environment: Environment) -> tuple[str, ...]:
    """A file's pin still limits a package that was uninstalled, in case it comes back as a dependency."""
    pins = [line.text for line in old.stated if line.text in unmet and parsed(line.text).specifier]
    limits = [line for line in (*old.constraints, *pins) if line not in unmet or not _is_installed(line, environment)]
    return tuple(dict.fromkeys(map(_without_extras, limits)))


def _without_extras(spec: str) -> str:
    return re.sub(r"\[.*?\]", "", spec, count=1)


def _is_installed(spec: str, environment: Environment) -> bool:
    return bool(environment.version_of(name_of(spec)) or environment.conda_package(name_of(spec)))


def _is_unmet(spec: str, environment: Environment) -> bool:
    return _applies(spec, environment) and not is_met(parsed(spec), environment)


def _applies(spec: str, environment: Environment) -> bool:
    marker, python = parsed(spec).marker, environment.layout.python
    return marker is None or python is None or holds(marker, bare_host().platform, python.version)


def _displaces(later: str, earlier: str, environment: Environment) -> bool:
    """Say whether a line would replace what an earlier one took from a folder, an archive or a repository."""
    dist = environment.dist(name_of(earlier))
    if dist is None or dist.origin is None or dist.name != name_of(later):
        return False
    if parsed(later).url:
        return parsed(later).url != parsed(earlier).url
    return _is_unmet(later, environment)


def _is_pin(spec: str) -> bool:
    return bool(parsed(spec).specifier or parsed(spec).url)


def _typed_pins(request: Request) -> list[str]:
    return list(filter(_is_pin, request.without_files))


def _gives_way(line: str, old: Request, new: Request, environment: Environment) -> bool:
    """Say whether a remembered spec or constraint gives way to a new request.

    Any line does where it is contradicted. A typed pin also does to the next that is typed, and a lock's to any other.
    """
    name = name_of(line)
    pins = list(filter(_is_pin, new.in_force))
    if any(is_against(line, pin) and _applies(pin, environment) for pin in pins):
        return True
    if line not in old.specs:
        return False
    if name in map(name_of, pins if name in old.movable else _typed_pins(new)):
        return not _is_a_files(line, old)
    return bool(environment.build(name)) and _frees_companion(line, old, new, environment)


def _is_a_files(line: str, request: Request) -> bool:
    return any(each.text == line for each in request.stated) and name_of(line) not in request.movable


def _frees_companion(line: str, old: Request, new: Request, environment: Environment) -> bool:
    """The torch family moves together, so a pin on one of them lifts those on the others. No file lifts a file's."""
    others = [pin for pin in filter(_is_pin, new.specs) if environment.build(name_of(pin))]
    others = [pin for pin in others if name_of(pin) != name_of(line)]
    if not set(others).isdisjoint(_typed_pins(new)):
        return True
    return not _is_a_files(line, old) and any(_is_unmet(pin, environment) for pin in others)


def _typed(old: Request, new: Request, environment: Environment) -> tuple[str, ...]:
    """A typed pin that gives way to a file is kept for when that file goes. Another typed pin ends it."""
    by_hand = Request(new.without_files)
    earlier = (*old.typed, *old.without_files)
    retyped = set(map(name_of, _typed_pins(new)))

    def is_replaced(spec: str) -> bool:
        return name_of(spec) in retyped or _gives_way(spec, old, by_hand, environment)

    kept = (unpinned(spec) if is_replaced(spec) else spec for spec in earlier)
    return tuple(dict.fromkeys((*kept, *new.without_files)))


def _with_names(specs: Sequence[str], wanted: Iterable[str]) -> tuple[str, ...]:
    """Add the packages and the extras that these specs lack, with no pin."""
    have = {(name_of(spec), extra) for spec in specs for extra in ("", *parsed(spec).extras)}
    lacking = [spec for spec in wanted if any((name_of(spec), each) not in have for each in ("", *parsed(spec).extras))]
    return tuple(dict.fromkeys((*specs, *map(unpinned, lacking))))


def _conda_name(spec: str) -> str:
    return canonicalize_name(conda_name_of(spec))


def _with_remembered_options(new: Request, old: Request, environment: Environment) -> Request:
    def stays(spec: str) -> bool:
        pin = as_requirement(spec)
        if pin and any(is_against(pin, other) for other in new.specs):
            return False
        return has_conda_spec(spec, environment) and conda_name_of(spec) not in map(conda_name_of, new.conda_specs)

    overridden = set(map(name_of, new.overrides))
    return replace(
        new,
        conda_specs=(*filter(stays, old.conda_specs), *new.conda_specs),
        overrides=(*(line for line in old.overrides if name_of(line) not in overridden), *new.overrides),
        wheels=tuple(name for name in dict.fromkeys((*old.wheels, *new.wheels)) if name in new.names),
        require=tuple(dict.fromkeys((*old.require, *new.require))),
    )
