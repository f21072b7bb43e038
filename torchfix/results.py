"""What the commands return: plain data with no credentials. Attributes are named as the keys of the JSON output."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from packaging.utils import canonicalize_name

from torchfix.model.errors import TorchfixError
from torchfix.model.finding import Confidence, Finding, Scope, Severity
from torchfix.model.machine import Gpu, Machine
from torchfix.model.plan import Change, LockedPackage, Plan, Tool
from torchfix.model.redaction import redact
from torchfix.model.request import Request
from torchfix.model.text import sanitize
from torchfix.system.files import short_path

if TYPE_CHECKING:
    from torchfix.model.environment import Environment
    from torchfix.model.evidence import CapabilityStatus, Level
    from torchfix.system.cache import CacheUsage


NOT_IN_JSON = {"json": False}


@dataclass(frozen=True)
class FindingInfo:
    """One root cause, with its evidence and its fix."""

    code: str
    severity: Severity
    scope: Scope
    confidence: Confidence
    summary: str
    evidence: tuple[str, ...]
    remedy: str
    package: str | None
    plain_command: str | None
    file: str | None = None
    """For a finding about the user's code, its first place there."""
    line: int | None = None

    @classmethod
    def of_all(cls, findings: Iterable[Finding]) -> tuple["FindingInfo", ...]:
        """Describe findings, without repeats."""
        described = (
            cls(
                code=finding.code,
                severity=finding.severity,
                scope=finding.scope,
                confidence=finding.confidence,
                summary=redact(finding.summary),
                evidence=tuple(map(redact, finding.evidence)),
                remedy=redact(finding.remedy),
                package=finding.package,
                plain_command=redact(finding.plain_command) or None,
                file=finding.uses[0].file if finding.uses else None,
                line=finding.uses[0].line if finding.uses else None,
            )
            for finding in findings
        )
        return tuple(dict.fromkeys(described))


@dataclass(frozen=True)
class MachineInfo:
    """A machine that the environment must fit. None means unknown."""

    platform: str
    gpus: tuple[Gpu, ...]
    glibc: str | None
    macos: str | None
    driver: str | None
    cuda: str | None
    described: bool
    node: str | None
    gpu_hint: str | None
    verified: "Level | None"
    wsl: bool | None = None

    @classmethod
    def of(cls, machine: Machine, verified: "Level | None" = None) -> "MachineInfo":
        """Describe a machine, with the level that was proven on it."""
        return cls(
            platform=machine.platform,
            gpus=machine.gpus,
            glibc=machine.glibc,
            macos=machine.macos,
            driver=machine.driver,
            cuda=machine.cuda,
            described=machine.described,
            node=machine.node,
            gpu_hint=machine.gpu_hint,
            wsl=machine.wsl,
            verified=verified,
        )

    @classmethod
    def of_all(cls, machines: Iterable[Machine]) -> tuple["MachineInfo", ...]:
        """Describe machines on which nothing has been proven."""
        return tuple(map(cls.of, machines))


@dataclass(frozen=True)
class PackageInfo:
    """One package of a plan or an environment. Only conda packages have a build and a channel."""

    name: str
    version: str
    build: str | None = None
    channel: str | None = None

    @classmethod
    def of(cls, package: LockedPackage) -> "PackageInfo":
        """Describe a locked package."""
        return cls(package.name, package.version, package.build, package.channel and redact(package.channel))


@dataclass(frozen=True)
class ChangeInfo:
    """One package's step. `before` is None when it is added, and `after` when it is removed."""

    name: str
    manager: str
    before: str | None
    after: str | None

    @classmethod
    def of(cls, change: Change) -> "ChangeInfo":
        """Describe a change."""
        return cls(change.name, change.manager, change.before, change.after.label if change.after else None)


@dataclass(frozen=True)
class ToolInfo:
    """nvcc, a compiler, Python's headers or FFmpeg, which a plan brings from conda-forge."""

    name: str
    version: str
    label: str
    why: str
    size: int
    in_environment: bool
    packages: tuple[PackageInfo, ...]

    @classmethod
    def of(cls, tool: Tool) -> "ToolInfo":
        """Describe a tool."""
        packages = tuple(map(PackageInfo.of, tool.packages))
        return cls(tool.name, tool.version, tool.label, tool.why, tool.size, tool.in_environment, packages)


@dataclass(frozen=True)
class PlanInfo:
    """A torch build that fits, with everything that goes with it."""

    route: str
    torch: str
    variant: str | None
    python: str
    archs: tuple[str, ...] | None
    min_driver: str | None
    reasons: tuple[str, ...]
    pins: tuple[str, ...] | None
    packages: tuple[PackageInfo, ...]
    changes: tuple[ChangeInfo, ...] | None
    """None when the environment starts from empty."""
    complete: bool
    """False when only torch and its companions are known, or a source package has yet to be run."""
    download_bytes: int | None
    cached_bytes: int | None
    """The part of `download_bytes` that was on this machine already."""
    disk_bytes: int | None
    builds: tuple[str, ...]
    """torch and its companions, such as 'torch 2.10.0+cu128'."""
    torch_route: str
    """Where torch itself comes from. A conda environment may hold a wheel of it."""
    compiled: tuple[str, ...]
    """The packages that are compiled against this torch."""
    fetches_python: bool
    requested: tuple[PackageInfo, ...]
    """Those of the packages that the request names."""
    tools: tuple[ToolInfo, ...]

    @classmethod
    def of(cls, plan: Plan, request: Request | None = None) -> "PlanInfo":
        """Describe a plan, as the answer to a request."""
        candidate = plan.candidate
        changes = None
        if plan.changes is not None:
            changes = tuple(map(ChangeInfo.of, plan.changes))
        return cls(
            route=plan.route,
            torch=str(candidate.torch.version),
            variant=_text(candidate.torch.variant),
            python=candidate.python.minor,
            archs=candidate.torch.archs,
            min_driver=candidate.min_driver,
            reasons=tuple(map(redact, candidate.reasons)),
            pins=candidate.pins or None,
            packages=tuple(map(PackageInfo.of, plan.packages)),
            changes=changes,
            complete=plan.complete and not plan.unread,
            download_bytes=plan.download_size if plan.complete else None,
            cached_bytes=plan.cached_size if plan.complete else None,
            disk_bytes=plan.disk_size if plan.complete else None,
            builds=tuple(map(str, candidate.builds)),
            torch_route=candidate.torch.route,
            compiled=tuple(package.name for package in plan.incoming if package.against_torch),
            fetches_python=plan.route == "pip" and candidate.python.path is None,
            requested=_requested(plan, request or Request(())),
            tools=tuple(map(ToolInfo.of, plan.tools)),
        )


@dataclass(frozen=True)
class LockInfo:
    """One lock of a team's set, and the machines that it is for."""

    path: Path
    machines: tuple[MachineInfo, ...]
    plan: PlanInfo


@dataclass(frozen=True)
class AttemptInfo:
    """One plan that was built and checked."""

    plan: PlanInfo
    ok: bool
    findings: tuple[FindingInfo, ...]


@dataclass(frozen=True)
class RequirementInfo:
    """A requirement, and where it comes from. With neither a file nor a package, it was given to a command."""

    requirement: str
    file: Path | None = None
    line: int | None = None
    package: str | None = None

    def __str__(self) -> str:
        return f"{self.requirement} ({self.asker})"

    @property
    def asker(self) -> str:
        """The file and line, the package, or "you"."""
        if self.file is None:
            return self.package or "you"
        return ":".join(map(str, filter(None, (short_path(self.file), self.line))))


@dataclass(frozen=True)
class ListedPackage:
    """An installed package, and why it is there at this version."""

    name: str
    version: str
    manager: str
    requested: bool
    requested_by: tuple[RequirementInfo, ...]
    needed_by: tuple[str, ...]
    held_by: tuple[RequirementInfo, ...]
    """The requirements that set an upper limit on its version."""
    unmet: tuple[RequirementInfo, ...]
    """The lines of files that its version does not meet, as after --relax."""


@dataclass(frozen=True)
class EnvironmentInfo:
    """What an environment holds."""

    kind: str
    python: str | None
    torch: str | None
    variant: str | None
    archs: tuple[str, ...] | None
    builds: tuple[str, ...]
    python_version: str | None
    scripts: Path
    packages: tuple[PackageInfo, ...] = field(repr=False, metadata=NOT_IN_JSON)

    @classmethod
    def of(cls, environment: "Environment") -> "EnvironmentInfo":
        """Describe an environment."""
        torch = environment.torch
        python = environment.layout.python
        conda = [PackageInfo(each.name, each.version, each.build, redact(each.channel)) for each in environment.conda]
        wheels = [PackageInfo(dist.name, dist.version) for dist in environment.dists if not dist.conda_owner]
        return cls(
            kind=environment.layout.kind,
            python=_text(python and python.minor),
            torch=_text(torch and torch.version),
            variant=_text(torch and torch.variant),
            archs=torch.archs if torch else None,
            builds=tuple(map(str, environment.builds)),
            python_version=_text(python and python.version),
            scripts=environment.layout.scripts,
            packages=(*conda, *wheels),
        )


def _requested(plan: Plan, request: Request) -> tuple[PackageInfo, ...]:
    by_name = {canonicalize_name(package.name): package for package in plan.packages}
    named = [by_name[name] for name in map(canonicalize_name, request.names) if name in by_name]
    projects = [
        package for package in plan.packages if package.artifact and package.artifact.kind in ("directory", "vcs")
    ]
    return tuple(map(PackageInfo.of, dict.fromkeys([*named, *projects])))


def _text(value: object) -> str | None:
    if value is None:
        return None
    return str(value)


@dataclass(frozen=True, kw_only=True)
class Result:
    """What every command returns. `detect` returns nothing more."""

    schema: ClassVar[int] = 1
    machines: tuple[MachineInfo, ...] = ()
    findings: tuple[FindingInfo, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return self.exit_status == 0

    @property
    def exit_status(self) -> int:
        """The status that the command line would exit with: 0, 1 or 3."""
        scopes = {finding.scope for finding in self.findings if finding.severity == "error"}
        if "env" in scopes:
            return 1
        if scopes:
            return 3
        return 0

    def to_json(self) -> dict[str, Any]:
        """Return the object that --json prints."""

        return result_data(self)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """What a notebook shows for a cell's value. The `repr` of a plan has every file of every package."""
        lines = self._summary()
        for finding in self.findings if lines else ():
            lines += [f"{finding.severity}: {finding.summary} ({finding.code})", *filter(None, [finding.remedy])]
        return {"text/plain": "\n".join(map(sanitize, lines))} if lines else {}

    def _summary(self) -> list[str]:
        return []


@dataclass(frozen=True, kw_only=True)
class PlanResult(Result):
    """The best plan and its alternates."""

    plan: PlanInfo | None = None
    alternates: tuple[PlanInfo, ...] = ()
    lock: Path | None = None
    locks: tuple[LockInfo, ...] = ()
    """One for each kind of machine, when no single build serves them all. `lock` is then their folder."""

    def _summary(self) -> list[str]:
        plan = self.plan
        if plan is None:
            return []
        changes = [f"  {each.name}: {each.before or 'new'} -> {each.after or 'removed'}" for each in plan.changes or ()]
        return [f"Plan: {', '.join(plan.builds)}, Python {plan.python}", *changes]


@dataclass(frozen=True, kw_only=True)
class LockResult(PlanResult):
    """What `lock` wrote. `locks` has each lock that was planned, and its plan's `changes` the versions that moved."""

    changed: bool = False


@dataclass(frozen=True, kw_only=True)
class DoctorResult(Result):
    """An environment, and the highest level of proof that it passed."""

    prefix: Path | None = None
    interpreter: Path | None = None
    environment: EnvironmentInfo | None = None
    verified: "Level | None" = None
    capabilities: "Mapping[str, CapabilityStatus] | None" = None
    capability_notes: Mapping[str, str] | None = None
    """Why a capability is unsupported, or was not checked."""
    can_undo: bool | None = None

    def _summary(self) -> list[str]:
        lines = super()._summary()
        if self.environment:
            level = f", verified ({self.verified})" if self.verified else ""
            lines.append(f"{self.prefix} has {', '.join(self.environment.builds) or 'no torch'}{level}")
        return lines


@dataclass(frozen=True, kw_only=True)
class ListResult(DoctorResult):
    """An environment's packages, by name."""

    packages: tuple[ListedPackage, ...] = ()

    def _summary(self) -> list[str]:
        return [f"{package.name} {package.version}" for package in self.packages]


@dataclass(frozen=True, kw_only=True)
class ChangeResult(DoctorResult, PlanResult):
    """What `install`, `repair` or `undo` did."""

    changed: bool = False
    attempts: tuple[AttemptInfo, ...] = ()
    mended: tuple[FindingInfo, ...] = ()
    """What was wrong before the change, and is not now."""
    edited: tuple[Path, ...] | None = None
    """The files outside the environment that changed together with it."""


@dataclass(frozen=True)
class ScriptInfo:
    """One of a project's scripts."""

    file: str
    command: tuple[str, ...]
    """How to start it, in the project's folder."""
    ready: bool
    """Whether all that it imports at its start resolves. In a dry run, whether nothing is known against that."""


@dataclass(frozen=True)
class ProjectInfo:
    """What was read from a project, and what is left."""

    folder: Path
    date: str | None
    scripts: tuple[ScriptInfo, ...]
    """The likeliest first."""
    names: int
    """How many of the modules, names and keywords that it uses resolve."""
    optional: tuple[str, ...]
    """The modules that it can do without, and that were not asked for."""
    patch: Path | None
    """A file for `git apply` that replaces the names which no fitting release has."""


@dataclass(frozen=True, kw_only=True)
class SetupResult(ChangeResult):
    """What `setup` did."""

    project: ProjectInfo | None = None


@dataclass(frozen=True, kw_only=True)
class RunResult(Result):
    """How a job ended. The findings are the causes of its failure that lie in the installation."""

    prefix: Path | None = None
    status: int | None = None
    """The job's exit status, or the negative number of the signal that killed it."""
    repair: ChangeResult | None = None

    @property
    def exit_status(self) -> int:
        """The job's status, as a shell reports it."""
        status = self.status or 0
        if status < 0:
            return 128 - status
        return status


@dataclass(frozen=True, kw_only=True)
class ExplainResult(PlanResult):
    """The causes behind a text, and the facts that were read from it."""

    facts: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ExportResult(Result):
    """An environment or a lock in another tool's format."""

    prefix: Path | None = None
    format: str | None = None
    text: str | None = None


HoldingKind = Literal["undo", "leftover", "unfinished", "kept", "python", "logs"]


@dataclass(frozen=True)
class Holding:
    """Something that torchfix holds outside its cache. A leftover is from an environment that has been deleted."""

    kind: HoldingKind
    path: Path
    environments: tuple[Path, ...]
    """The one that it belongs to or, for a Python, those that are known to run on it."""
    bytes: int
    freeable_bytes: int


@dataclass(frozen=True, kw_only=True)
class CacheResult(Result):
    """What torchfix holds on disk. After `clean`, `cache` is what the cache held before."""

    cache: "CacheUsage | None" = None
    changed: bool | None = None
    held: tuple[Holding, ...] | None = None
    prunable_bytes: int | None = None
    """What `cache prune` would free."""
    freed_bytes: int | None = None


def result_data(result: "Result", error: TorchfixError | None = None) -> dict[str, Any]:
    """Return a result as plain data. With `error`, the result is how far the command got."""
    data = {"schema": result.schema, "ok": result.ok and error is None, **_plain(result)}
    for key in ("machines", "mended", "locks"):
        if not data.get(key):
            data.pop(key, None)
    if "plan" not in data:
        data.pop("alternates", None)
    if "changed" in data:
        data.setdefault("attempts", [])
    if error:
        data["error"] = {"code": error.code, "message": error.message, "hint": error.hint}
    return data


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.metadata.get("json", True)]
        return _plain({name: getattr(value, name) for name in names})
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bool | int | float):
        return value
    return redact(str(value))
