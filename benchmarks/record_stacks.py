"""Records what decides the plans of docs/benchmarks.md, so that tests/planner/test_recorded.py can make them offline.

    python benchmarks/stacks.py --keep FOLDER
    python benchmarks/record_stacks.py FOLDER

Set TORCHFIX_CACHE_DIR for both: GPU code is recorded only for the wheels that those plans had to read.
To stay small, the recording has only the packages that are requested or that decide a plan. Of each it has the planned
releases and the last of each series since, with their requirements on one another.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from torchfix.backends.registry import Backends
from torchfix.catalog.gpu_code import GpuCodeReader
from torchfix.context import Context
from torchfix.machine.described import TargetSpec
from torchfix.model.machine import Python
from torchfix.model.request import Sources
from torchfix.system.cache import Cache
from torchfix.system.files import cache_dir
from torchfix.targets import find_targets

FOLDER = Path(__file__).parent.parent / "tests/planner/recorded"
FAMILY = ("torch", "torchvision", "torchaudio")
DECIDING = {*FAMILY, "numpy", "ctranslate2", "huggingface-hub"}
LEFT_OUT = ("sglang", "jax[cuda12]")
"""Their plans rest on dozens of other packages."""
PYTHON = Python("3.11.9")
MOST_SERIES = 8


def names_in(case):
    return [canonicalize_name(Requirement(spec).name) for spec in case["request"].split()]


def versions_in(case):
    return {row["name"]: row["version"].partition("+")[0] for row in (case["plan"] or {}).get("packages", ())}


def answer_to(case):
    if not case["plan"]:
        return case["error"]["code"]
    return " ".join(f"{name}=={versions_in(case)[name]}" for name in dict.fromkeys(["torch", *names_in(case)]))


class Recorder:
    def __init__(self, cases):
        context = Context()
        targets = find_targets(context, TargetSpec(gpus=("H100",), driver="580"))
        self.machine = targets.machines[0]
        self.backends = Backends(context, targets.platform, Sources(torch_index="none"), Cache(cache_dir()))
        indexes = self.backends.indexes
        self.gpu_code = GpuCodeReader(indexes.http, indexes.cache, context.recipes, offline=True)
        self.releases = self.backends.pip.locker.releases
        self.plans = sorted(filter(None, map(versions_in, cases)), key=len)
        self.planned = defaultdict(set)
        for plan in self.plans:
            for name, version in plan.items():
                self.planned[name].add(Version(version))
        self.recorded = {name: self.chosen(name) for name in DECIDING.union(*map(names_in, cases))}

    def packages(self):
        """NVIDIA's wheels are recorded by their versions alone. The recipes know their files."""
        libraries = [name for name in self.planned if name.startswith("nvidia-")]
        packages = {name: {str(version): {} for version in sorted(self.planned[name])} for name in libraries}
        for name, releases in self.recorded.items():
            packages[name] = {str(release.version): self.facts(release) for release in releases}
        return dict(sorted(packages.items()))

    def chosen(self, name):
        """Take the planned releases, the newest series, and the series next to each planned release."""
        releases = [each for each in self.releases.of(name) if not each.version.is_prerelease]
        releases = [
            each for each in releases if each.wheel_for(self.machine, PYTHON) or each.version in self.planned[name]
        ]
        series = list({each.version.release[:2]: each for each in reversed(releases)}.values())
        if name.startswith("torch"):
            return sorted(
                {*series, *(each for each in releases if each.version in self.planned[name])},
                key=lambda each: each.version,
            )
        taken = set(series[-MOST_SERIES:])
        for version in self.planned[name]:
            taken.update(each for each in releases if each.version == version)
            taken.update([each for each in series if each.version > version][:2])
        return sorted(taken, key=lambda each: each.version)

    def facts(self, release):
        wheel = release.wheel_for(self.machine, PYTHON)
        if wheel is None:
            return {}
        contents = self.backends.indexes.reader.read(wheel.artifact)
        needs = {library for binary in self.gpu_code.read(wheel).binaries for library in binary.needs}
        needs = {library for library in needs if library.startswith("libcu")}  # TensorRT's are optional.
        # A package such as bitsandbytes has a binary for each CUDA, and loads one of them.
        is_for_one_cuda = sum(library.startswith("libcudart") for library in needs) < 2
        facts = {
            "requires": [*self.requirements(wheel), *self.libraries_of(release)],
            "variant": contents.variant,
            "archs": " ".join(arch[3:] for arch in contents.archs or () if arch.startswith("sm_")),
            "needs": sorted(needs) * is_for_one_cuda,
        }
        return {key: value for key, value in facts.items() if value}

    def requirements(self, wheel):
        """Leave out a requirement that no recorded release meets, unless it is on the torch family."""
        lines = set()
        for need in self.releases.requirements(wheel, self.machine.platform, PYTHON):
            name = canonicalize_name(need.name)
            if name in FAMILY or any(each.version in need.specifier for each in self.recorded.get(name, ())):
                lines.add(f"{name}{need.specifier}")
        return sorted(lines)

    def libraries_of(self, release):
        """Take NVIDIA's wheels from the smallest plan with this torch, which spares their metapackage."""
        plans = (plan for plan in self.plans if release.name == "torch" and plan["torch"] == str(release.version))
        return [f"{name}=={version}" for name, version in next(plans, {}).items() if name.startswith("nvidia-")]


def write(name, table):
    """Write one line for each innermost entry, so that a change is easy to read."""
    parts = []
    for key, rows in table.items():
        lines = ",\n".join(f"  {json.dumps(row)}: {json.dumps(value)}" for row, value in rows.items())
        parts.append(f"{json.dumps(key)}: {{\n{lines}\n}}")
    (FOLDER / name).write_text("{\n" + ",\n".join(parts) + "\n}\n")


def main():
    cases = [{"plan": None, **json.loads(path.read_text())} for path in sorted(Path(sys.argv[1]).glob("*.json"))]
    cases = [case for case in cases if case["request"] not in LEFT_OUT]
    answers = defaultdict(dict)
    for case in cases:
        answers[case["request"]][case["machine"]] = answer_to(case)
    write("answers.json", answers)
    write("packages.json", Recorder(cases).packages())


if __name__ == "__main__":
    main()
