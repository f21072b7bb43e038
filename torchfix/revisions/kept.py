"""The torch that is there already, such as an image's or a vendor's: when it stays, and how to plan around it."""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from torchfix.context import Context
from torchfix.environment.layout import has_torch, layout_at, on_top_of, python_at_hand
from torchfix.machine.pythons import is_version
from torchfix.model.environment import Environment, Layout
from torchfix.model.errors import BadInputError, contradiction
from torchfix.model.machine import Machine
from torchfix.model.request import DEFAULT_SPECS, Request, name_of
from torchfix.model.specs import allows, allows_variant, on, parsed
from torchfix.model.variant import CPU
from torchfix.planner.goal import Goal, KeptTorch
from torchfix.revisions.existing import meets, near_installed, needs_another_python
from torchfix.rules.fit import check_fit, is_vendors
from torchfix.rules.requirements import DependencyGraph
from torchfix.verification.verify import inspect

AS_ASKED = KeptTorch("--keep-torch was given.", "For another torch, leave --keep-torch out.")


def python_beneath(python: str | None) -> Layout:
    """Return the Python whose torch --keep-torch takes: that of --python, or else the one at hand."""
    if python and is_version(python):
        python = "python" + ".".join(python.split(".")[:2])
    return layout_at(*python_at_hand(python))


def on_top(context: Context, beneath: Layout, goal: Goal, live: Path) -> tuple[Environment, Goal]:
    """Return an environment at `live` that has only the packages of another Python, and the goal for it."""
    request = goal.request
    if request.route == "conda" or request.conda_specs:
        raise contradiction("--keep-torch", "a conda environment")
    environment = replace(inspect(context, on_top_of(beneath, live))[1], record=None)
    if beneath.prefix == live or environment.torch is None or beneath.kind == "embedded":
        message = f"--keep-torch needs another Python that has torch, and {beneath.interpreter} is not one"
        raise BadInputError("bad-python", message, "Name one with --python, or leave --keep-torch out.")
    if beneath.python and needs_another_python(request, beneath):
        goal = goal.with_note(f"Another Python was asked for, but this torch is for {beneath.python.minor}.")
    if request.specs == DEFAULT_SPECS:
        request = replace(request, specs=tuple(filter(environment.dist, DEFAULT_SPECS)))
    request = replace(request, python=None, python_range=Request.python_range, route="pip")
    kept = replace(AS_ASKED, reason=f"It is the torch of {beneath.interpreter}, and is not copied.")
    return environment, near_installed(context, replace(goal, request=request, keeps_torch=kept), environment)


def torch_at_hand(context: Context, python: str | None, request: Request, machines: Sequence[Machine]) -> str | None:
    """Say which torch came with this machine or image, if that fits the request and the machines."""
    with contextlib.suppress(BadInputError):
        layout = python_beneath(python)
        if request.route == "conda" or request.conda_specs or not (_came_with_machine(layout) and has_torch(layout)):
            return None
        environment = inspect(context, layout)[1]
        family = tuple(spec for spec in request.specs if name_of(spec) in context.recipes.family)
        if request.specs == DEFAULT_SPECS:
            family = ("torch",)
        wanted = replace(request, specs=family, constraints=(), direct=(), require=())
        is_wanted = meets(wanted, environment, machines[0].platform) and not needs_another_python(request, layout)
        if environment.torch and is_wanted and not check_fit(environment.torch, machines, context.recipes):
            return f"{layout.interpreter} has {environment.torch}"
    return None


def _came_with_machine(layout: Layout) -> bool:
    """Any other environment is one that the user may change or delete, and a poor thing to build on."""
    return layout.kind == "system" or (layout.prefix / "condabin").exists() or layout.prefix.is_relative_to("/opt")


def why_torch_stays(
    context: Context, environment: Environment, request: Request, *, is_sound: bool
) -> KeptTorch | None:
    """A vendor's torch, and one that works in a system's Python or the one beneath, is replaced only on demand."""
    torch = environment.torch
    dist = environment.dist("torch")
    if torch is None or dist is None or not allows_variant(request, torch.variant or CPU):
        return None
    if not allows(on("torch", map(parsed, request.without_files)), torch):
        return None
    if any(need.url for need in on("torch", map(parsed, request.specs))):
        return None
    if is_vendors(torch, context.recipes):
        return KeptTorch(f"torch {dist.version} is a vendor's or your own build, and is not replaced unasked.")
    if is_sound and not environment.layout.holds(dist):
        return KeptTorch(f"This environment uses the torch in {dist.info.parent}, and holds no copy.")
    if is_sound and environment.layout.kind == "system":
        return KeptTorch(f"torch {dist.version} came with this Python and works, so it is not replaced unasked.")
    return None


def with_only_kept_packages(environment: Environment, platform: str, freed: Collection[str] = ()) -> Environment:
    """Return what a plan from empty starts with when torch stays: the Python beneath, and what torch needs.

    The packages in `freed` are left out, so that the plan may take any release of them.
    """
    roots = tuple(build.name for build in environment.builds)
    needed = DependencyGraph(environment, platform, roots).of_request
    layout = environment.layout
    kept = (
        dist for dist in environment.dists if dist.name in needed or layout.kind == "system" or not layout.holds(dist)
    )
    dists = (dist for dist in kept if dist.name in roots or dist.name not in freed)
    return replace(environment, dists=tuple(dists))
