"""What the user asked for, and where packages may come from."""

from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import PurePath

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchfix.model.project import Project
from torchfix.model.variant import Variant

DEFAULT_SPECS = ("torch", "torchvision", "numpy")


@cache
def name_of(spec: str) -> str:
    """Return the normalized package name of a PEP 508 requirement."""
    return canonicalize_name(Requirement(spec).name)


def unpinned(spec: str) -> str:
    """Return a requirement with its extras and its marker, for any version from any place."""
    need = Requirement(spec)
    need.name, need.specifier, need.url = name_of(spec), SpecifierSet(), None
    return str(need)


@dataclass(frozen=True)
class Stated:
    """A requirement or a constraint, with the dependency file that has it."""

    text: str
    file: str
    """The absolute path of the file that was named. The line may be in one that it includes."""
    where: str
    """The file and the line, for messages."""
    is_constraint: bool = False

    @property
    def is_included(self) -> bool:
        """Whether the line is in another file than the one that was named."""
        name, _, number = self.where.rpartition(", line ")
        return number.isdigit() and PurePath(name).name != PurePath(self.file).name


@dataclass(frozen=True)
class Request:
    """The packages, Python and PyTorch variant that the user asked for."""

    specs: tuple[str, ...] = DEFAULT_SPECS
    """PEP 508 requirements. torch is always among them."""
    python: str | None = None
    """A version, or the path of an interpreter."""
    variant: Variant | None = None
    route: str = "auto"
    cpu: bool = False
    constraints: tuple[str, ...] = ()
    """Limits from a constraints file or a lock. They install nothing."""
    overrides: tuple[str, ...] = ()
    """PEP 508 lines that replace whatever other packages require of the same name. They install nothing."""
    conda_specs: tuple[str, ...] = ()
    """Specs that only conda can read, such as `zlib=1.2.11=h7b6447c_3`."""
    conda_builds: tuple[str, ...] = ()
    """Build strings that were given for the torch family. The plan uses them if it can."""
    python_range: str | None = None
    """The allowed Python versions, as a PEP 440 specifier such as `<3.11`."""
    wheels: tuple[str, ...] = ()
    """In a conda environment, the packages that pip installs."""
    direct: tuple[str, ...] = ()
    """Folders, archives and repositories, as lines of a requirements file."""
    hashes: tuple[str, ...] = ()
    """One line for each package: its name, then the sha256 values that its file may have."""
    variables: tuple[str, ...] = ()
    """NAME=value, for conda to set on activation."""
    cuda_range: str | None = None
    """The allowed CUDA versions, as in `cuda-version=12`. Empty means any CUDA build, as in `pytorch-gpu`."""
    require: tuple[str, ...] = ()
    """The capabilities that must work, such as `compile`."""
    movable: tuple[str, ...] = ()
    """The packages whose pins come from a lock file. They may move without consent where torch needs it."""
    stated: tuple[Stated, ...] = ()
    """The specs and constraints that come from files."""
    typed: tuple[str, ...] = ()
    """The specs that were asked for without a file."""
    files: tuple[str, ...] = ()
    """The absolute paths of the dependency files that this run has read. They are not stored."""
    project: Project | None = None
    """The folder whose code the environment is to run. It is not stored."""

    @property
    def without_files(self) -> tuple[str, ...]:
        """The specs that would stand if every file were taken away."""
        from_files = {name_of(line.text) for line in self.stated if not line.is_constraint}
        unstated = (spec for spec in self.specs if name_of(spec) not in from_files)
        specs, names = set(self.specs), set(self.names)
        typed = (spec if spec in specs else unpinned(spec) for spec in self.typed if name_of(spec) in names)
        return tuple(dict.fromkeys((*typed, *unstated)))

    @property
    def in_force(self) -> tuple[str, ...]:
        """The specs and the constraints."""
        return (*self.specs, *self.constraints)

    @property
    def askers(self) -> tuple[str, ...]:
        """Every requirement that was typed or that a file has, whether or not its pin is in force."""
        return (*self.typed, *(line.text for line in self.stated if not line.is_constraint))

    def extras_of(self, name: str) -> set[str]:
        """Return the extras of a package that were typed, or that a file has."""
        return {extra for spec in self.askers if name_of(spec) == name for extra in Requirement(spec).extras}

    @property
    def lasting_constraints(self) -> tuple[str, ...]:
        """The constraints that the user wrote. A lock's versions hold for one run."""
        return tuple(line for line in self.constraints if name_of(line) not in self.movable)

    @property
    def names(self) -> tuple[str, ...]:
        """The normalized names of the requested packages, without repeats."""
        return tuple(dict.fromkeys(name_of(spec) for spec in self.specs))


@dataclass(frozen=True)
class Sources:
    """Where packages come from, and which installer fetches them."""

    index_url: str | None = None
    torch_index: str | None = None
    """None means PyTorch's own index, and 'none' means that no PyTorch index is used."""
    extension_indexes: tuple[str, ...] = ()
    """More places that have prebuilt extensions: addresses, or the names of the recipes' rows."""
    channels: tuple[str, ...] = ()
    also_default_channels: bool = False
    """Set when the channels come from a file, which may lack the ones that torch needs."""
    has_projects_channels: bool = False
    """Set when the channels come from [tool.torchfix]."""
    offline: bool = False
    installer: str | None = None
    exclude_newer: datetime | None = None
    fetch_tools: bool = True
    """Whether nvcc, a compiler or FFmpeg may come from conda-forge where this machine has none that suits."""
