"""What packages are to one another when they have a module in common."""

import pytest

from torchfix.model.evidence import Owner, Provider
from torchfix.rules.overlaps import are_alternatives, collisions_among, top_level_modules

LARGE = " ".join(f"big/m{number}" for number in range(40))


def provider(text):
    """`name: module module`. No file has the content of another package's."""
    name, modules = text.split(": ")
    files = {f"{module}.py": name for module in modules.split()}
    return Provider(Owner(name, "1", "pip"), name, top_level_modules(files), files)


def relation(one, other):
    if are_alternatives(one, other):
        return "alternatives"
    found = [each.rightful.owner.name if each.rightful else "collision" for each in collisions_among([one, other])]
    return " ".join(found)


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ("rt: rt/__init__ rt/a", "rt-gpu: rt/__init__ rt/a rt/b launcher", "alternatives"),
        ("sx: sx", "sx-fast: sx", "alternatives"),
        ("rt: rt/__init__ rt/a", f"rt-all: rt/__init__ rt/a {LARGE.replace('big', 'rt')}", ""),
        ("sx: sx", "old: old/__init__ old/a sx", "sx"),
        ("sx: sx", "old-tool: oldlib sx", "sx"),
        ("sx: sx/__init__ sx/a sx/b", "old: old sx/__init__ sx/a", "sx"),
        ("datasets: datasets/__init__ datasets/load", "paper: paper datasets/__init__ datasets/coco", "datasets"),
        ("pyjwt: jwt/__init__ jwt/utils jwt/a jwt/b", "jwt: jwt/__init__ jwt/utils jwt/c jwt/d", "collision"),
        ("pyserial: serial/__init__ serial/a", "serial: serial/__init__ serial/b", "collision"),
        ("bson: bson/__init__ bson/id bson/a", "pymongo: pymongo bson/__init__ bson/id bson/b bson/c", "collision"),
        ("n0: ns/__init__", "n1: ns/__init__ ns/a", ""),
        ("backports: backports/__init__", "configparser: configparser backports/__init__ backports/a", ""),
        ("census: census/__init__ census/a", "census-ext: census/__init__ census/ext/b", ""),
        ("az-a: az/__init__ az/m/__init__ az/m/a", "az-b: az/__init__ az/m/__init__ az/m/b", ""),
        ("a: a utils/__init__ utils/io", "b: b utils/__init__ utils/io", ""),
        (f"big: big/__init__ {LARGE}", "big-patch: big/__init__ big/m1", ""),
        (f"big: big/__init__ {LARGE}", "speedup: speedup big/__init__ big/m1", ""),
    ],
)
def test_the_relation_of_two_packages(one, other, expected):
    one, other = provider(one), provider(other)
    assert relation(one, other) == relation(other, one) == expected
