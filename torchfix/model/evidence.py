"""The facts that are gathered on an environment and a driver, before any rule judges them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from torchfix.model.machine import Gpu


@dataclass(frozen=True)
class Binary:
    """One compiled file that uses CUDA."""

    path: str
    """Its path in the wheel, or below site-packages."""
    needs: tuple[str, ...] = ()
    """The GPU libraries that the loader must find for it, such as libcudart.so.12."""
    archs: tuple[str, ...] | None = None
    """The architectures of its kernels, such as sm_80 and compute_90. None if they are unknown."""
    finds_wheels: bool = False
    """Its own search path leads to the folders of NVIDIA's wheels."""


@dataclass(frozen=True)
class GpuCode:
    """What one package needs from CUDA, and what it brings. Most packages have only a name and a version."""

    name: str
    version: str
    binaries: tuple[Binary, ...] = ()
    provides: tuple[str, ...] = ()
    """The GPU libraries among its files."""
    is_wheel: bool = True
    """False for a package that conda manages."""
    found: tuple[str, ...] = ()
    """For an installed package: the GPU libraries that the loader finds for it, the system's included."""
    is_local_build: bool = False
    """For an installed package: it was not built for an index, so it is likely to have been compiled here."""


Level = Literal["files", "import", "device"]
ProblemKind = Literal["library", "symbol", "version", "stack"]
DamageKind = Literal["missing", "cut short", "changed", "overwritten"]
FileRole = Literal["code", "data", "optional"]
CapabilityStatus = Literal["passed", "failed", "unsupported", "not-checked"]

CAPABILITY_PACKAGES = {"image": "torchvision", "audio": "torchaudio", "video": "torchcodec"}
"""The package that provides each capability that torch itself does not."""


@dataclass(frozen=True)
class Owner:
    """The package that installed a file."""

    name: str
    version: str
    manager: str

    def __str__(self) -> str:
        suffix = {"conda": " (conda)"}.get(self.manager, "")
        return f"{self.name} {self.version}{suffix}"


@dataclass(frozen=True)
class Provider:
    """A package, installed or planned, as a source of modules."""

    owner: Owner
    distribution: str | None
    """Its name for pip. A conda package may have none."""
    modules: tuple[str, ...]
    """Its top-level modules."""
    files: Mapping[str, str | None] = field(default_factory=dict, compare=False)
    """The sha256 of each file of its modules, by its path from site-packages."""


@dataclass(frozen=True)
class Overlap:
    """Installed packages that are builds of one library."""

    providers: tuple[Provider, ...]
    overwritten: tuple[Owner, ...]
    """Those whose files have been replaced by another's."""


@dataclass(frozen=True)
class Collision:
    """Two packages that write different code into one module, and cannot serve for one another."""

    module: str
    providers: tuple[Provider, Provider]
    rightful: Provider | None = None
    """The one that the module belongs to, if the other has only a stray copy."""

    @property
    def paths(self) -> list[str]:
        """The module's files that both have."""
        one, other = self.providers
        shared = one.files.keys() & other.files.keys()
        return sorted(path for path in shared if path.startswith((f"{self.module}/", f"{self.module}.")))


@dataclass(frozen=True)
class Damage:
    """A file that is not as its package recorded it."""

    owner: Owner
    path: str
    kind: DamageKind
    role: FileRole
    """Optional files are tests, headers and documents, which people delete to save space."""
    by: Owner | None = None
    """The package that overwrote it."""

    @property
    def is_lost(self) -> bool:
        """Whether its content is gone, which a deliberate edit would not explain."""
        return self.kind in ("missing", "cut short")


@dataclass(frozen=True)
class Move:
    """Signs that an environment was moved or copied from another path."""

    old_prefix: str
    files: tuple[str, ...]
    """Files that still name that path."""
    baked: tuple[str, ...] = ()
    """The conda packages that had the path written into their files when they were installed."""


@dataclass(frozen=True)
class Library:
    """A file that the loader would load."""

    path: str
    owner: Owner | None = None
    variable: str | None = None
    """The shell variable that led the loader to it, if one did."""
    inside: bool = True


@dataclass(frozen=True)
class LinkProblem:
    """Something that a library needs and the loader would not provide."""

    kind: ProblemKind
    wanted: str
    """The name of the library, symbol or symbol version that is missing."""
    needed_by: Library
    root: str
    """The distribution whose import leads here."""
    supplier: Library | None = None
    """The file that was loaded and should have held it."""
    better: Library | None = None
    """A file in the environment that does hold it."""
    lazy: bool = False
    """The library is loaded on first use, and not on import."""


@dataclass(frozen=True)
class Links:
    """What the loader would do with torch and the packages that are compiled against it."""

    problems: tuple[LinkProblem, ...] = ()
    displaced: tuple[tuple[Library, Library], ...] = ()
    """Libraries that a variable supplies, each with the environment's own copy."""
    extensions: tuple[str, ...] = ()
    """Other distributions with code that is compiled against torch."""


@dataclass(frozen=True)
class Shell:
    """The settings of the user's shell that change what is loaded."""

    variables: tuple[tuple[str, str], ...] = ()
    """Those of the loader's and Python's variables that are set."""
    modules: tuple[tuple[str, str], ...] = ()
    """Folders on those search paths, each with the loaded module that put it there."""
    is_windows: bool = False

    @property
    def separator(self) -> str:
        """What stands between the entries of a search path."""
        return ";" if self.is_windows else ":"


@dataclass(frozen=True)
class Shadow:
    """Another copy of a package that Python would import first."""

    name: str
    path: str
    cause: Literal["PYTHONPATH", "user site", "working folder"]


@dataclass(frozen=True)
class Step:
    """One thing that the probe tries in the environment's interpreter."""

    kind: Literal["interpreter", "import", "computation", "gpu", "package", "capability"]
    """The last two are trials, which run apart from the rest. 'package' imports one outside torch's family."""
    name: str
    """Words for the user, such as 'import torchvision' or 'matmul'."""
    package: str | None = None
    """The distribution that it tests."""
    modules: tuple[str, ...] = ()
    """The module that it imports, or those that a computation is given."""
    compiles: bool = False
    """On a GPU it compiles a kernel at run time."""

    @classmethod
    def importing(cls, module: str, package: str) -> "Step":
        """Make the step that imports one module of a distribution."""
        return cls("import", f"import {module}", package, (module,))

    @property
    def is_trial(self) -> bool:
        """Whether its failure says nothing about the other steps."""
        return self.kind in ("package", "capability")


@dataclass(frozen=True)
class StepFailure:
    """A step that raised an exception, crashed or hung."""

    step: Step
    device: str
    output: str
    ending: str | None = None
    """How the probe ended, if it crashed or hung in this step."""
    free_mb: int | None = None
    """The GPU's free memory just after the failure."""

    @property
    def on_cpu(self) -> bool:
        """Whether it failed with no GPU involved."""
        return self.device == "cpu"


@dataclass(frozen=True)
class Unsupported:
    """A step that this build, or this device, does not offer."""

    step: Step
    device: str
    reason: str
    by_device: bool = False
    """The same build may offer it on another device."""


@dataclass(frozen=True)
class ProbedGpu:
    """A target GPU, as torch lists it."""

    device: str
    """torch's name for it, such as cuda:1."""
    name: str
    arch: str | None
    device_id: str | None = None
    passed: tuple[Step, ...] = ()


@dataclass(frozen=True)
class Probe:
    """What happened when the environment's own interpreter ran the steps."""

    failures: tuple[StepFailure, ...] = ()
    """The failures of torch and its family. Those of trials are kept apart."""
    passed: tuple[Step, ...] = ()
    """The steps that passed on the CPU."""
    gpus: tuple[ProbedGpu, ...] = ()
    archs: tuple[str, ...] | None = None
    """The GPU architectures that torch says it was built for."""
    strays: tuple[str, ...] = ()
    """Packages that were imported from outside the environment, each with its path."""
    failed_trials: tuple[StepFailure, ...] = ()
    unsupported: tuple[Unsupported, ...] = ()
    processor: str | None = None
    """The processor that the interpreter was built for, such as x86_64."""

    @property
    def failed_on_cpu(self) -> bool:
        """Whether torch or its family failed with no GPU involved."""
        return any(failure.on_cpu for failure in self.failures)

    @property
    def failed_imports(self) -> list[StepFailure]:
        """The imports of other packages that failed."""
        return [failure for failure in self.failed_trials if failure.step.kind == "package"]

    @property
    def working_gpus(self) -> list[ProbedGpu]:
        """The GPUs on which every computation passed."""
        failed = {failure.device for failure in self.failures}
        return [gpu for gpu in self.gpus if gpu.passed and gpu.device not in failed]

    def gpu(self, device: str) -> ProbedGpu | None:
        """Find a GPU by torch's name for it."""
        return next((gpu for gpu in self.gpus if gpu.device == device), None)

    def imported(self, module: str) -> bool:
        """Say whether this module was imported without an error."""
        return any(step.kind in ("import", "package") and module in step.modules for step in self.passed)


@dataclass(frozen=True)
class Evidence:
    """Everything that was gathered. A part that was not gathered is empty, and no rule reports on it."""

    damage: tuple[Damage, ...] = ()
    links: Links = Links()
    """With the loader's variables as the shell has them."""
    clean_links: Links = Links()
    """With none of those variables."""
    shadows: tuple[Shadow, ...] = ()
    probe: Probe | None = None
    shell_probe: Probe | None = None
    """The run that failed in the user's shell, where `probe` is a second run in a clean one."""
    shell: Shell = Shell()
    cached: frozenset[str] = frozenset()
    """Packages that were just installed from a cache. Any difference in them is the cache's."""
    moves: tuple[Move, ...] = ()
    overlaps: tuple[Overlap, ...] = ()
    collisions: tuple[Collision, ...] = ()
    gpu_code: tuple[GpuCode, ...] = ()
    """What each package needs from CUDA, and which kernels it holds."""
    module_owners: tuple[tuple[str, str], ...] = ()
    """Each top-level module with its distribution. Read only if an import failed."""
    worked_before: frozenset[Step] = frozenset()
    """The failed imports that pass in the environment from before the change."""


@dataclass(frozen=True)
class DriverReport:
    """What NVML, libcuda, the kernel and the shell report about the NVIDIA GPUs."""

    gpus: tuple[Gpu, ...] = ()
    """The GPUs that the driver lists."""
    bus_gpus: tuple[Gpu, ...] = ()
    """The GPUs that the kernel lists, with or without a driver."""
    uuids: tuple[str, ...] = ()
    cuda_uuids: tuple[str, ...] = ()
    """The GPUs that libcuda lists, which obeys CUDA_VISIBLE_DEVICES."""
    mig_instances: tuple[int, ...] = ()
    """One count for each GPU that is in MIG mode."""
    driver: str | None = None
    module: str | None = None
    """The kernel module's version."""
    nvml_error: int | None = None
    libcuda: str | None = None
    cuda: str | None = None
    cuda_error: int | None = None
    breakdown: str | None = None
    """What happened to the query, if it hung or crashed."""
    visible_devices: str | None = None
    job: str | None = None
    """The scheduler's job that this process is in."""
    in_container: bool = False
    wsl: bool = False
    shell: Shell = Shell()
