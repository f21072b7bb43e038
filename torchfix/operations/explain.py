"""`explain`: diagnose from pasted text or a dependency file. It needs no network and runs nothing."""

from collections.abc import Sequence
from pathlib import Path

from torchfix.context import Context
from torchfix.environment.layout import layout_at
from torchfix.environment.places import locate
from torchfix.explanation.explain import explain_texts
from torchfix.inputs.values import LARGEST_LOG, read_input
from torchfix.model.errors import BadInputError
from torchfix.options import Options
from torchfix.results import ExplainResult, FindingInfo, MachineInfo, PlanInfo
from torchfix.targets import target_spec
from torchfix.verification.verify import inspect


def explain(context: Context, options: Options, inputs: Sequence[str | Path]) -> ExplainResult:
    """Find the causes behind texts and files. A string is the text itself, and a Path is a file.

    With --prefix, the facts of that environment count too. They are read from its files, and nothing is run.
    """
    texts = list(map(_read, inputs))
    if not any(text.strip() for text, _ in texts):
        raise BadInputError("bad-file", "There is no text to explain", "Give a file, or pipe the error in.")
    spec = target_spec(options)
    if options.prefix is None:
        found = explain_texts(context, texts, spec)
    else:
        _, environment = inspect(context, layout_at(*locate(context, str(options.prefix))))
        found = explain_texts(context, texts, spec, environment, context.this_machine)
    return ExplainResult(
        machines=MachineInfo.of_all(found.machines),
        findings=FindingInfo.of_all(found.findings),
        plan=PlanInfo.of(found.plan) if found.plan else None,
        facts=found.facts,
    )


def _read(source: str | Path) -> tuple[str, Path | None]:
    if isinstance(source, str):
        return source, None
    return read_input(source, LARGEST_LOG), source
