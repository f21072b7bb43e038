"""The dependency graph of an installed environment, across both managers, and how two sets of packages differ."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchfix.model.environment import CondaPackage, Dist, Environment
from torchfix.model.finding import Finding, Remove
from torchfix.model.plan import Plan
from torchfix.model.recipes import allows
from torchfix.model.request import Request, unpinned
from torchfix.model.specs import device_packages, holds, valid_requirements
from torchfix.model.text import counted

Package = Remove
"""An installed package is named as its removal is: by its name and its manager."""

# Every environment keeps these, although nothing has to depend on them.
_BASICS = ("python", "pip")


def needs_of(dist: Dist, environment: Environment, platform: str, extras: Iterable[str] = ()) -> list[Requirement]:
    """Return the requirements of a distribution that apply in this environment, with these extras."""
    extras = tuple(extras)
    if dist.name.startswith("torch"):
        extras += tuple(f"device-{arch}" for arch in installed_devices(dist.requires, environment.dists))
    return _applying(
        (line for line in dist.requires if extras or "extra ==" not in line), environment, platform, extras
    )


def installed_devices(requires: Iterable[str], dists: Iterable[Dist]) -> tuple[str, ...]:
    """Return the AMD GPUs for which a build of AMD's has its packages of kernels beside it."""
    packages = device_packages(requires)
    names = {dist.name for dist in dists} if packages else ()
    return tuple(arch for arch in packages if all(canonicalize_name(need.name) in names for need in packages[arch]))


def _applying(
    lines: Iterable[str], environment: Environment, platform: str, extras: Iterable[str] = ()
) -> list[Requirement]:
    python = environment.layout.python
    version = python.version if python else "3.0"
    return list(_parsed_for(tuple(lines), platform, version, tuple(extras)))


@lru_cache(maxsize=8192)
def _parsed_for(lines: tuple[str, ...], platform: str, python: str, extras: tuple[str, ...]) -> list[Requirement]:
    """Each walk of the graph asks for them again."""
    return [need for need in valid_requirements(lines) if holds(need.marker, platform, python, extras)]


def conda_dependencies(package: CondaPackage) -> Iterator[tuple[str, str]]:
    """List what a conda package needs at run time, each as a name and a whole spec."""
    for spec in package.depends:
        name = spec.replace("[", " ").split()[0]
        # Names with two underscores describe the machine. Solvers add pip to Python, which runs without it.
        if not name.startswith("__") and (package.name, name) != ("python", "pip"):
            yield name, spec


def provider_of(name: str, environment: Environment) -> str:
    """Return the name of the package that serves for a distribution. Most serve for themselves."""
    name = canonicalize_name(name)
    substitute = environment.substitute(name)
    return substitute.provider if substitute else name


def closure(names: Iterable[str], environment: Environment, platform: str) -> Iterator[tuple[Dist, Requirement]]:
    """Yield every requirement that these distributions lead to, each with the distribution that states it."""
    dists = {dist.name: dist for dist in reversed(environment.dists)}
    queue = [Requirement(name) for name in names]
    seen = set()
    for wanted in queue:
        name = provider_of(wanted.name, environment)
        key = (name, frozenset(wanted.extras))
        if key in seen or name not in dists:
            continue
        seen.add(key)
        for need in needs_of(dists[name], environment, platform, wanted.extras):
            queue.append(need)
            yield dists[name], need


def is_met(need: Requirement, environment: Environment) -> bool:
    """Return whether the environment has a version that meets this requirement, or a package that serves for one."""
    version = environment.version_of(canonicalize_name(need.name))
    return version is not None and allows(str(need.specifier), version)


def unmet(names: Iterable[str], environment: Environment, platform: str) -> list[tuple[Dist, Requirement]]:
    """Return the requirements in the closure of these names that the environment does not meet.

    Those of conda packages are skipped: conda has checked them, and their Python metadata is often wrong.
    """
    pairs = closure(names, environment, platform)
    return [(dist, need) for dist, need in pairs if not dist.conda_owner and not is_met(need, environment)]


def bare(need: Requirement) -> str:
    """Return a requirement as text, without its marker."""
    return str(need).partition(";")[0].strip()


def foundation(environment: Environment, platform: str) -> set[str]:
    """Return torch, its companions, NumPy, and every pip or conda package that they depend on."""
    roots = (*(build.name for build in environment.builds), "torch", "numpy", "python")
    return DependencyGraph(environment, platform, roots).of_request - {"pip", "setuptools", "wheel"}


@dataclass(frozen=True)
class DependencyGraph:
    """Which installed packages need which, and which of them a request leads to."""

    environment: Environment
    platform: str
    specs: tuple[str, ...] = ()
    """The request, as names or whole requirements. An extra counts only if it or a package asks for it."""
    overridden: tuple[str, ...] = ()
    """Packages whose version the user chose, whatever other packages require."""

    @classmethod
    def of(cls, environment: Environment, platform: str, request: Request) -> "DependencyGraph":
        """Make the graph for a request."""
        return cls(environment, platform, (*request.specs, *map(unpinned, request.askers)))

    @cached_property
    def of_torch(self) -> set[str]:
        """The names of torch, its companions and everything that they depend on."""
        return foundation(self.environment, self.platform)

    @cached_property
    def named(self) -> set[str]:
        """The normalized names in the request, and those of the packages that serve for them."""
        return self._with_providers(_applying(self.specs, self.environment, self.platform))

    @cached_property
    def of_request(self) -> set[str]:
        """The names of the requested packages and everything that they depend on, in either manager."""
        return self._distributions | {package.name for package in self.conda_packages}

    @cached_property
    def requirements(self) -> list[tuple[Dist, Requirement]]:
        """Every requirement that the request leads to, each with the distribution that states it."""
        return list(closure(map(str, self._roots), self.environment, self.platform))

    @cached_property
    def conda_packages(self) -> list[CondaPackage]:
        """The conda packages that the request leads to. One that a wheel covers is a dead end."""
        covered = self.environment.overlaid().values()
        remaining = {package.name: package for package in self.environment.conda if package not in covered}
        queue = sorted(package.name for package in self.find_all(self._distributions) if package.manager == "conda")
        found = []
        for name in queue:
            if package := remaining.pop(name, None):
                queue += dict(conda_dependencies(package))
                found.append(package)
        return found

    @cached_property
    def needs(self) -> dict[Package, set[Package]]:
        """Every installed package, with those that it needs directly."""
        environment = self.environment
        needs = {
            Package(each.name, "conda"): self.find_all(dict(conda_dependencies(each))) for each in environment.conda
        }
        wheels = [dist for dist in environment.dists if not dist.conda_owner]
        needs |= {self._package(dist): set() for dist in wheels}
        for dist, need in closure([*self.specs, *(dist.name for dist in wheels)], environment, self.platform):
            if not dist.conda_owner:
                needs[self._package(dist)] |= self.find(need.name)
        return needs

    def is_overridden(self, name: str) -> bool:
        """Say whether the user chose this package's version, in this run or in the remembered request."""
        overrides = self.overridden
        if record := self.environment.record:
            overrides += record.request.overrides
        return any(canonicalize_name(override.name) == name for override in valid_requirements(overrides))

    def find(self, name: str) -> set[Package]:
        """Return the installed packages that go by a name, as pip or conda spells it, or that serve for it."""
        return set(self._by_name.get(canonicalize_name(name), ()))

    def find_all(self, names: Iterable[str]) -> set[Package]:
        """Return the installed packages that go by any of these names."""
        return set().union(*map(self.find, names))

    def distributions_in(self, packages: Collection[Package]) -> set[str]:
        """Return the names of the Python distributions that these packages hold."""
        return {dist.name for dist in self.environment.dists if self._package(dist) in packages}

    def reachable(self, roots: Iterable[Package]) -> set[Package]:
        """Return these packages and everything that they need."""
        return _walk(roots, lambda package: self.needs.get(package, ()))

    def affected_by(self, roots: Iterable[Package]) -> set[Package]:
        """Return these packages and everything that needs them."""
        return _walk(roots, self.dependents)

    def dependents(self, package: Package) -> Iterator[Package]:
        """Yield the packages that need this one directly."""
        return (other for other, needs in self.needs.items() if package in needs and other != package)

    def needed_only_by(self, leaving: Collection[Package], requested: Iterable[str]) -> set[Package]:
        """Return the packages that can go with `leaving`. `requested` names those that the user still wants."""
        candidates = {package for package in self.reachable(leaving) if package.manager != "system"}
        staying = (self.needs.keys() - candidates) | self.find_all((*requested, *_BASICS))
        return candidates - self.reachable(staying - set(leaving))

    def unrequested_roots(self, requested: Iterable[str]) -> list[Package]:
        """Return what the user added with another tool: packages that were not requested, and that nothing needs."""
        explained = self.reachable(self.find_all((*requested, *_BASICS)))
        needed = set().union(*self.needs.values())
        return [package for package in self.needs if package not in explained and package not in needed]

    def _package(self, dist: Dist) -> Package:
        if dist.conda_owner:
            return Package(dist.conda_owner, "conda")
        if self.environment.layout.holds(dist):
            return Package(dist.name, "pip")
        return Package(dist.name, "system")

    @cached_property
    def _by_name(self) -> dict[str, set[Package]]:
        environment = self.environment
        index: dict[str, set[Package]] = defaultdict(set)
        for name, package in (*((each.name, each) for each in environment.conda), *environment.overlaid().items()):
            index[canonicalize_name(name)].add(Package(package.name, "conda"))
        for dist in environment.dists:
            index[dist.name].add(self._package(dist))
        for substitute in environment.substitutes:
            index[substitute.name] |= index[canonicalize_name(substitute.provider)]
        return index

    @cached_property
    def _roots(self) -> list[Requirement]:
        """Leave out a package that is installed at another version. It will be replaced, with what it requires."""
        environment = self.environment
        needs = _applying(self.specs, environment, self.platform)
        return [
            need for need in needs if is_met(need, environment) or not environment.dist(canonicalize_name(need.name))
        ]

    @cached_property
    def _distributions(self) -> set[str]:
        return self._with_providers([*self._roots, *(need for _, need in self.requirements)])

    def _with_providers(self, needs: Iterable[Requirement]) -> set[str]:
        names: set[str] = {canonicalize_name(need.name) for need in needs}
        return names | {provider_of(name, self.environment) for name in names}


def _walk(roots: Iterable[Package], neighbours: Callable[[Package], Iterable[Package]]) -> set[Package]:
    queue = list(roots)
    seen = set(queue)
    for package in queue:
        new = set(neighbours(package)) - seen
        seen |= new
        queue += new
    return seen


_MOST_SHOWN = 12


def check_drift(environment: Environment) -> Iterator[Finding]:
    """Report packages that another tool has added, removed or changed."""
    if environment.record is None or environment.record.packages is None:
        return
    lines = difference(environment.record.packages, environment.package_lines())
    if not lines:
        return
    evidence = lines[:_MOST_SHOWN]
    if len(lines) > _MOST_SHOWN:
        evidence.append(f"and {len(lines) - _MOST_SHOWN} more")
    remedy = "To keep a package, add it with `torchfix add NAME`. `torchfix sync` removes what is not asked for."
    summary = f"The environment differs from its lock in {counted(len(lines), 'package')}"
    yield Finding("lock-drift", summary, tuple(evidence), remedy, severity="warning")


def check_replacement(old: Environment, plan: Plan) -> Iterator[Finding]:
    """Say which packages a new environment in the place of this one would lose or change."""
    lines = difference(old.package_lines(), [f"{package.name} {package.label}" for package in plan.packages])
    if lines and plan.complete:
        yield Finding("packages-replaced", f"{old.prefix} is built again from empty", tuple(lines), severity="note")


def difference(before: Iterable[str], after: Iterable[str]) -> list[str]:
    """Compare two lists of 'name version' lines."""
    old = dict(line.split(" ", 1) for line in before)
    new = dict(line.split(" ", 1) for line in after)
    names = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
    return [change_line(name, old.get(name), new.get(name)) for name in names]


def change_line(name: str, before: str | None, after: str | None) -> str:
    """Write one line of a diff of packages. Version 0 is that of a folder or repository that is yet to be built."""
    if before is None:
        return f"+ {name} {after}".removesuffix(" 0")
    if after == "0":
        return f"~ {name} {before} (built again)"
    if after is None:
        return f"- {name} {before}"
    if before == after:
        return f"~ {name} {before} (reinstalled)"
    return f"~ {name} {before} -> {after}"
