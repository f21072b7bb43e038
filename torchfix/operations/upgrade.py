"""`upgrade`: move packages to the newest versions that work on the environment's machines."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from packaging.specifiers import SpecifierSet

from torchfix.context import Context
from torchfix.environment.layout import layout_at
from torchfix.model.errors import BadInputError
from torchfix.model.finding import Finding
from torchfix.model.request import Request
from torchfix.model.specs import parsed
from torchfix.model.text import join_words
from torchfix.operations.change import ways
from torchfix.operations.change.job import Outcome
from torchfix.operations.change.opening import (
    examined,
    existing_place,
    installed_names,
    open_environment,
    remembered_request,
)
from torchfix.operations.change.retry import install_with_retries
from torchfix.operations.list import limits_on_packages
from torchfix.operations.request import load_request
from torchfix.options import Options
from torchfix.planner.goal import Setting
from torchfix.results import ChangeResult, RequirementInfo
from torchfix.revisions import existing
from torchfix.revisions.exact import Upgrade
from torchfix.system.process import map_concurrently

_Limits = dict[str, list[RequirementInfo]]


def upgrade(context: Context, options: Options, names: tuple[str, ...]) -> ChangeResult:
    """Upgrade these packages, or all, within the versions that the user pinned."""
    if options.system and not names:
        raise BadInputError("bad-usage", "No package was named", "With --system, name the packages to upgrade.")
    context.start_detecting()
    loaded = load_request(context, replace(options, specs=("torch",)), context.host.platform)
    live = existing_place(context, options)
    with open_environment(context, live, options, loaded) as opened:
        layout = layout_at(live)
        request = remembered_request(context, layout, opened.request)
        job, base = examined(opened.job, layout, request)
        wanted = installed_names(context, names, base.environment)
        if "torch" in wanted:
            job = replace(job, keeps_torch=None)
        goal = existing.goal_for(context, request, base, base.errors)
        planner = ways.planner_for(job, options, base.environment)
        strategy = Upgrade(ways.planner_for(job, options, freed=wanted), planner, base.environment, wanted)
        outcome = install_with_retries(job, planner, goal, Outcome(request, tuple(base.errors)), strategy)
        held = _held_by(_limits(planner.setting, request, outcome, wanted), planner.setting)
        return ways.finish(job, replace(outcome, findings=(*outcome.findings, *held)))


def _limits(setting: Setting, request: Request, outcome: Outcome, names: Collection[str]) -> _Limits:
    """Return the pins on the named packages or, with no names, the user's own. The planner explains all else."""
    assert setting.base is not None
    moved = {change.name for change in (outcome.plan and outcome.plan.changes) or ()}
    explained = {finding.package for finding in outcome.findings if finding.code == "package-held-back"}
    return {
        package.name: [each for each in limits if each.package is None or (names and each.package not in moved)]
        for package, limits in limits_on_packages(setting.base, request, setting.platform).items()
        if package.name in (names or [package.name]) and package.manager != "conda" and package.name not in explained
    }


def _held_by(limits: _Limits, setting: Setting) -> Iterator[Finding]:
    """Warn of the pins that rule out a package's newest release."""

    def against_newest(name: str) -> str | None:
        for newest in setting.releases.allowed_by(name, SpecifierSet())[:1] if limits[name] else ():
            if against := [each for each in limits[name] if newest.version not in parsed(each.requirement).specifier]:
                return f"{newest} is ruled out by {join_words(against, limit=3)}."
        return None

    lines = zip(limits, map_concurrently(against_newest, list(limits)), strict=True)
    if held := {name: line for name, line in lines if line}:
        summary = f"Pins keep {join_words(held, limit=5)} from the newest release"
        remedy = "To lift a pin of yours, `torchfix add` another version, or change its file and add that again."
        package = min(held) if len(held) == 1 else None
        yield Finding("package-held-back", summary, tuple(held.values()), remedy, "warning", package=package)
