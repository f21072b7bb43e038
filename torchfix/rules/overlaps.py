"""Distributions that install the same modules, as onnxruntime and onnxruntime-gpu do, and which of them to keep.

No installer notices such an overlap. The one that is installed last overwrites the other, and removing either breaks
both. Unrelated packages can also have one module, as PyJWT and jwt do: that is a collision.

Paths here are relative to site-packages, with forward slashes.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import combinations

from packaging.utils import canonicalize_name

from torchfix.model.evidence import Collision, Provider
from torchfix.model.finding import Finding, Refetch
from torchfix.model.recipes import Recipes
from torchfix.model.variant import ACCELERATORS, Variant, cuda_in_name

# Wheels ship these at the top level by mistake, and importing one may start a build or a test run.
_NOT_LIBRARY = re.compile(
    r"(tests?|testing|docs?|examples?|samples?|demos?|benchmarks?|scripts?|tools|build|setup|conftest)|tests?_.*|.*_tests?"
)
_MODULE_FILE = re.compile(r"(?P<module>(?:\w+/)*\w+)(?:\.pyi?|(?:\.[\w-]+)?\.(?:so|pyd|dll|dylib)[.\d]*)")
_ENTRY_FILE = re.compile(r"(?P<module>\w+)(/__init__)?\.(py|[^/]*(so|pyd))")
_NEEDS_DISPLAY = re.compile(r"libQt|libqxcb")
_Hashes = dict[str, str | None]


def is_library(module: str) -> bool:
    """Say whether a module's name is that of a library, and not of tests, examples or a build script."""
    return not _NOT_LIBRARY.fullmatch(module)


def is_module_file(path: str) -> bool:
    """Say whether a file is a library's Python source, type stub or compiled code."""
    return _MODULE_FILE.fullmatch(path) is not None and is_library(re.split("[/.]", path, maxsplit=1)[0])


def top_level_modules(paths: Collection[str]) -> tuple[str, ...]:
    """Return the outermost packages, such as google.protobuf, and the modules that lie in no package."""
    packages = {path.removesuffix("/__init__.py") for path in paths if path.endswith("/__init__.py")}
    outermost = [package for package in packages if packages.isdisjoint(_folders_of(package))]
    inside = tuple(f"{package}/" for package in outermost)
    others = (_MODULE_FILE.fullmatch(path) for path in paths if not path.startswith(inside))
    loose = [match["module"] for match in others if match and match[0].endswith((".py", ".so", ".pyd"))]
    names = {name.replace("/", ".") for name in (*outermost, *loose)} - {"__init__"}
    return tuple(sorted(name for name in names if all(map(str.isidentifier, name.split(".")))))


def _folders_of(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def may_be_substituted(name: str, recipes: Recipes) -> bool:
    """Say whether another package could serve for this one. The choice of torch decides its family and NVIDIA's."""
    name = recipes.python_name(name)
    is_part_of_cuda = any(row.distribution == name for row in recipes.gpu_library)
    return not (name in recipes.family or is_part_of_cuda or any(name in row.names for row in recipes.same_files))


def named_like(name: str, modules: Collection[str]) -> list[str]:
    """Find the module that has the distribution's name: python-dateutil has dateutil, and PyYAML has yaml."""
    for spelling in (name, re.sub(r"^(python|py)-?|-(python|py)$", "", name)):
        if found := [module for module in modules if canonicalize_name(module) == spelling]:
            return found[:1]
    return []


def are_alternatives(one: Provider, other: Provider) -> bool:
    """Say whether two packages are builds of one library: they share most of their modules, with different content."""
    if _are_managed_together(one, other):
        return False
    ours, theirs = _modules(one), _modules(other)
    if all(ours[name] == theirs[name] for name in ours.keys() & theirs.keys()) or _is_patch(ours, theirs):
        return False
    have_one_library = _library(one) <= _public_roots(theirs).keys() and _library(other) <= _public_roots(ours).keys()
    return have_one_library and (_is_mostly_in(ours, theirs) or _is_mostly_in(theirs, ours))


def _are_managed_together(one: Provider, other: Provider) -> bool:
    return one.distribution == other.distribution or one.owner.manager == other.owner.manager == "conda"


def _modules(provider: Provider) -> _Hashes:
    """Key the hashes by module, since the name of a compiled file depends on who built it."""
    return {path.partition(".")[0]: digest for path, digest in provider.files.items() if not path.endswith(".pyi")}


def _library(provider: Provider) -> set[str]:
    """Return the top-level module that a package is about: the one with its name, or else the largest."""
    sizes = _public_roots(_modules(provider))
    largest = (root for root, size in sizes.items() if size == max(sizes.values()))
    return set(named_like(provider.distribution or "", sizes) or largest)


def _is_patch(ours: _Hashes, theirs: _Hashes) -> bool:
    """A few files that go on top of a large library are a patch to it, and neither can serve for the other."""
    small, large = sorted((ours, theirs), key=len)
    return 10 * len(small.keys() & large.keys()) < len(large) and _is_mostly_in(small, large)


def _is_mostly_in(part: Collection[str], whole: Collection[str]) -> bool:
    """The `__init__.py` of a folder that holds other modules does not count: all parts of a namespace have it."""
    if not _public_roots(part).keys() <= _public_roots(whole).keys():
        return False
    both = (*part, *whole)
    parents = {f"{folder}/__init__" for name in both for folder in _folders_of(name) if name != f"{folder}/__init__"}
    own = set(part) - parents
    return 2 * len(own.intersection(whole)) >= len(own) > 0


def _public_roots(modules: Iterable[str]) -> Counter[str]:
    return Counter(name.partition("/")[0] for name in modules if not name.startswith("_"))


class _Claim(IntEnum):
    """How far a top-level module is a package's own."""

    STRAY = 0
    LARGEST = 1
    NAMED = 2

    @classmethod
    def of(cls, provider: Provider, module: str) -> "_Claim":
        if _library(provider) != {module}:
            return cls.STRAY
        return cls.NAMED if named_like(provider.distribution or "", [module]) else cls.LARGEST


def collisions_among(providers: Iterable[Provider]) -> Iterator[Collision]:
    """Find the packages that have different code for one's library, starting with the file that `import` runs."""
    by_entry = defaultdict(list)
    for provider in providers:
        for entry in filter(None, map(_ENTRY_FILE.fullmatch, provider.files)):
            if provider.files[entry[0]]:
                by_entry[entry["module"], entry[0]].append(provider)
    for (module, path), group in sorted(by_entry.items()):
        for one, other in combinations(sorted(group, key=lambda each: each.owner.name), 2):
            if one.files[path] != other.files[path] and (collision := _collision(module, one, other)):
                yield collision


def _collision(module: str, one: Provider, other: Provider) -> Collision | None:
    """None means that it is harmless or deliberate: a name such as `utils`, a namespace, or a patch."""
    first, second = sorted((one, other), key=lambda each: _Claim.of(each, module), reverse=True)
    claims = _Claim.of(first, module), _Claim.of(second, module)
    ours, theirs = _inside(module, first), _inside(module, second)
    if claims[0] == _Claim.STRAY or _is_namespace(ours, theirs, claims) or _is_patch(ours, theirs):
        return None
    if _are_managed_together(one, other) or are_alternatives(one, other):
        return None
    if claims[1] != _Claim.STRAY or (claims[0] == _Claim.NAMED and _is_another_library(theirs, ours)):
        return Collision(module, (one, other))
    return Collision(module, (one, other), first)


def _is_another_library(bundled: _Hashes, named: _Hashes) -> bool:
    """pymongo has a bson of its own, which the package of that name cannot replace."""
    return not _is_mostly_in(bundled, named) and (_differ_in_code(bundled, named) or len(bundled) > len(named))


def _inside(module: str, provider: Provider) -> _Hashes:
    return {name: digest for name, digest in _modules(provider).items() if name.partition("/")[0] == module}


def _differ_in_code(ours: _Hashes, theirs: _Hashes) -> bool:
    """Look at a module's own file and those right inside it. Deeper ones may belong to the parts of a namespace."""
    shared = (name for name in ours.keys() & theirs.keys() if name.count("/") < 2 and not name.endswith("/__init__"))
    return any(ours[name] != theirs[name] for name in shared)


def _is_namespace(ours: _Hashes, theirs: _Hashes, claims: tuple[_Claim, _Claim]) -> bool:
    """Where only `__init__.py` differs, a folder is a library only for a package that has its name, and fills it."""
    if _differ_in_code(ours, theirs) or claims[1] == _Claim.NAMED:
        return False
    return claims != (_Claim.NAMED, _Claim.STRAY) or len(ours) == 1 < len(theirs)


def collision_warning(collision: Collision) -> Finding:
    """Describe a collision. Only a stray copy can be repaired: otherwise the user must choose."""
    one, other = (provider.owner for provider in collision.providers)
    summary = f"{one} and {other} both write the module {collision.module}"
    finding = Finding("packages-overlap", summary, severity="warning")
    if collision.rightful:
        name = collision.rightful.owner.name
        evidence = f"It belongs to {name}, whose files have been overwritten by the other's copy."
        return replace(finding, evidence=(evidence,), constraints=(Refetch(name),), package=name)
    evidence = "They are not builds of one library. Python imports a mix of their files, so either may fail."
    remedy = f"Keep one: run `torchfix remove {one.name}` or `torchfix remove {other.name}`."
    return replace(finding, evidence=(evidence,), remedy=remedy)


def alternatives_among(providers: Sequence[Provider]) -> list[Provider]:
    """Return those of the packages that have an alternative among the rest."""
    pairs = [pair for pair in combinations(providers, 2) if are_alternatives(*pair)]
    return [provider for provider in providers if any(provider in pair for pair in pairs)]


@dataclass(frozen=True)
class Preference:
    """What decides between alternatives."""

    gpu: Variant | None
    """The variant of torch, if a target has a GPU."""
    has_opengl: Callable[[], bool]
    unwanted: Collection[str] = ()
    needed_by_torch: Collection[str] = ()
    direct: Collection[str] = ()
    """The packages that come from a file, a folder or a repository that the user named."""
    requested: Collection[str] = ()
    installed: Collection[str] = ()

    def merits(self, provider: Provider) -> dict[str, int]:
        """Return a package's score on each count, the weightiest first. A count is named by its reason."""
        name = provider.owner.name
        return {
            "the other is to be removed": name not in self.unwanted,
            # Its libraries may serve other conda packages, and it has no distribution that a wheel could cover.
            "it is conda's": provider.distribution is None,
            "torch requires it": name in self.needed_by_torch,
            "it is built for the GPU": self.gpu is not None and _is_built_for(provider, self.gpu),
            "you named its source": name in self.direct,
            "it imports without libGL": not any(map(_NEEDS_DISPLAY.search, provider.files)) or self.has_opengl(),
            "it has more modules": sum(not _is_plain_library(path) for path in provider.files),
            "it also runs on a GPU": any(_is_built_for(provider, Variant(backend)) for backend in ACCELERATORS),
            "you asked for it": name in self.requested,
            "it is installed already": name in self.installed,
            "it has more libraries": len(provider.files),
        }

    def reason(self, kept: Provider, other: Provider) -> str:
        """Say why one package is kept in the place of another."""
        theirs = self.merits(other)
        return next((why for why, score in self.merits(kept).items() if score > theirs[why]), "either would do")

    def choose(self, providers: Iterable[Provider]) -> dict[Provider, Provider]:
        """Map each package that has a better alternative to that alternative."""
        by_name = sorted(providers, key=lambda provider: provider.owner.name)
        kept: list[Provider] = []
        served = {}
        for provider in sorted(by_name, key=lambda each: tuple(self.merits(each).values()), reverse=True):
            if better := next((other for other in kept if are_alternatives(other, provider)), None):
                served[provider] = better
            else:
                kept.append(provider)
        return served


def _is_plain_library(path: str) -> bool:
    return path.rpartition("/")[2].startswith("lib") and not path.endswith((".py", ".pyi"))


def _is_built_for(provider: Provider, variant: Variant) -> bool:
    """Go by the names of the package and of its compiled files. A build for another CUDA major than torch's is not."""
    accelerator = ACCELERATORS.get(variant.backend)
    cuda = cuda_in_name(provider.owner.name)
    if accelerator is None or (cuda and variant.version and cuda != variant.version[0]):
        return False
    binaries = [path.rpartition("/")[2] for path in provider.files if not path.endswith((".py", ".pyi"))]
    words = {word for name in (provider.owner.name, *binaries) for word in re.findall("[a-z]+", name.lower())}
    return not words.isdisjoint(accelerator.words)
