"""Which of an environment's earlier pins give way to a new request."""

from dataclasses import replace
from pathlib import Path

import pytest
from packaging.version import Version

from torchfix.model.build import Artifact, Build
from torchfix.model.environment import Dist, Environment, EnvironmentRecord, Layout
from torchfix.model.machine import Python
from torchfix.model.request import Request, Stated
from torchfix.model.variant import CPU
from torchfix.revisions import memory

LAYOUT = Layout(Path("env"), "venv", Path("env/bin/python"), Python("3.11.7"), (Path("env/site"),))
INSTALLED = {"torch": "2.5.1", "torchvision": "0.20.1", "low": "1.0"}


def typed(*specs):
    return Request(specs, typed=specs)


def file(name, *lines):
    return Request(lines, stated=tuple(Stated(line, name, name) for line in lines), files=(name,))


def holding(request, origin=None, **versions):
    dists = tuple(Dist(name, version, Path(name), origin=origin) for name, version in (INSTALLED | versions).items())
    builds = tuple(Build(name, Version(INSTALLED[name]), CPU, source="installed") for name in ("torch", "torchvision"))
    return Environment(LAYOUT, dists, builds=builds, record=EnvironmentRecord("", request, ()))


def after(first, *later):
    for request in later:
        first = memory.merged(request, holding(first))
    return first


def in_force(request):
    return set(request.specs) - {"torch", "torchvision"}


@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([typed("low<2"), typed("low")], {"low<2"}),
        ([typed("low<2"), typed("low<3")], {"low<3"}),
        ([typed("low<2"), file("a", "low>=1")], {"low<2", "low>=1"}),
        ([typed("low<2"), file("a", "low>=2")], {"low>=2"}),
        ([file("a", "low<2"), typed("low>=1")], {"low<2", "low>=1"}),
        ([file("a", "low<2"), typed("low>=2")], {"low>=2"}),
        ([file("a", "low<2"), file("a", "low<3")], {"low<3"}),
        ([file("a", "low<2"), file("a")], {"low"}),
        ([file("a", "low<2"), file("b", "low<2"), file("a")], {"low<2"}),
        ([typed("low[fast]"), typed("low<3"), typed("low<4")], {"low[fast]", "low<4"}),
        ([file("a", "low[fast]<2"), file("b", "low>=2")], {"low[fast]", "low>=2"}),
        ([file("a", "low[fast]"), file("a", "low")], {"low"}),
        ([typed("low<2"), file("a", "low>=2; python_version < '3'")], {"low<2", "low>=2; python_version < '3'"}),
        ([file("a", "new; python_version > '3.11'"), typed("torch")], {"new; python_version > '3.11'"}),
        ([typed("gone==1", "low==0.9"), typed("torch")], set()),
        ([typed("torch==2.5.1", "torchvision==0.20.1"), typed("torch>=2.5")], {"torch>=2.5"}),
        ([typed("torchvision==0.20.1"), file("a", "torch>=2")], {"torch>=2", "torchvision==0.20.1"}),
        ([typed("torchvision==0.20.1"), file("a", "torch>=2.6")], {"torch>=2.6"}),
    ],
)
def test_what_is_in_force(requests, expected):
    assert in_force(after(*requests)) == expected


def test_a_files_pin_outlasts_an_uninstall_by_another_tool():
    request = after(file("a", "gone[fast]<2"), typed("torch"))
    assert in_force(request) == set() and request.constraints == ("gone<2",)


def test_a_line_that_left_its_file_is_still_that_files():
    request = after(file("a", "low<2"), file("a"), file("a"))
    assert request.stated == (Stated("low", "a", "a"),) and "low" not in request.without_files
    assert in_force(memory.without_lines(request, request.stated)) == set()


@pytest.mark.parametrize(
    ("earlier", "later", "is_contradicted"),
    [
        (file("a", "low<2"), file("b", "low>=2"), True),
        (file("a", "low<2"), file("a", "low>=2"), False),
        (typed("low<2"), file("b", "low>=2"), True),
        (typed("low<2"), typed("low>=2"), False),
        (file("a", "low<1; python_version < '3'"), file("b", "low>=1"), False),
        (file("a", "low @ file:///low-1.0.zip"), file("b", "low>=2"), True),
        (file("a", "low @ file:///low-1.0.zip"), file("b", "low<2"), False),
        (replace(file("a", "low==1.0.*"), specs=(), conda_specs=("low=1.0",)), file("b", "low>=2"), True),
    ],
)
def test_contradictions(earlier, later, is_contradicted):
    environment = holding(earlier, Artifact("file:///low-1.0.zip", kind="archive"))
    assert bool(list(memory.contradictions(later, environment))) == is_contradicted


def test_a_typed_pin_holds_again_when_the_last_file_against_it_goes():
    request = memory.merged(file("a", "low>=1"), holding(typed("low<1"), low="0.9"))
    request = after(request, file("b", "low>=1.0"))
    for expected in ({"low>=1.0"}, {"low<1"}):
        lines = request.stated[:1]
        request = memory.with_pins_restored(memory.without_lines(request, lines), lines)
        assert in_force(request) == expected
