"""Prints the rows of docs/benchmarks.md.

    python benchmarks/run.py [quick] [plans] [conda] [wheels]

It needs Linux, about 35 GB of disk, and micromamba for `conda`. Run nothing else meanwhile.
"""

import random
import sys
import tempfile
from pathlib import Path

from measure import TORCHFIX, UV, Job, compare, isolate, remove

SPECS = ["torch==2.10.0", "torchvision==0.25.0", "numpy"]
INSTALL = [TORCHFIX, "install", *SPECS, "--gpu", "V100", "--driver", "530.30", "--python", sys.executable, "-p", "ours"]


def first_import(prefix):
    return [f"{prefix}/bin/python", "-c", "import torch, torchvision"]


def by_uv(*flags):
    install = [UV, "pip", "install", "-p", "theirs", *SPECS, *flags]
    return [[UV, "venv", "-p", sys.executable, "theirs"], install, first_import("theirs")]


def wheels():
    compare(
        "Cold install; uv and first import",
        Job([INSTALL], ("ours", ".cache/torchfix")),
        Job(by_uv(), ("theirs", ".cache/uv")),
    )
    # Without --offline, uv downloads everything again from a mirror that sends no caching headers.
    compare("Warm install; uv and first import", Job([INSTALL], ("ours",)), Job(by_uv("--offline"), ("theirs",)))
    compare("Repeated install; one warm import", Job([INSTALL]), Job([first_import("theirs")]))
    doctors()
    changes()
    remove("ours", "theirs", "more", ".cache", ".torchfix")


def doctors():
    doctor = [TORCHFIX, "doctor", "--quick"]
    collect_env = ["ours/bin/python", "-m", "torch.utils.collect_env"]
    compare("`doctor --quick`; collect_env", Job([[*doctor, "ours"]]), Job([collect_env]), 11)
    Job([[*INSTALL[:-1], "more"]]).run()
    add_copies(next(Path("more").glob("lib/*/site-packages")))
    compare("`doctor --quick` on ten times the packages; as it was", Job([[*doctor, "more"]]), Job([[*doctor, "ours"]]))


def changes():
    ours = [[TORCHFIX, verb, "six", "-p", "ours"] for verb in ("install", "remove")]
    torch = ["theirs/bin/python", "-c", "import torch"]
    theirs = [
        [UV, "pip", "install", "-p", "theirs", "six"],
        torch,
        [UV, "pip", "uninstall", "-p", "theirs", "six"],
        torch,
    ]
    Job([*ours, *theirs]).run()
    compare("Adding and removing six; uv and `import torch`", Job(ours), Job(theirs))
    Job([[*INSTALL[:-1], "data"]]).run()
    add_data(Path("data/images"))
    with_data = [[*command[:-1], "data"] for command in ours]
    Job(with_data).run()
    copies = [["cp", "-al", "data", name] for name in ("copy1", "copy2")]
    compare(
        "The same with 200,000 other files; `cp -al` and the change without them",
        Job(with_data),
        Job([*copies, *ours], ("copy1", "copy2")),
    )
    remove("data", "copy1", "copy2")


def add_data(folder):
    for number in range(200_000):
        file = folder / str(number // 1000) / f"{number}.txt"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(number))


def plans():
    ours = [TORCHFIX, "plan", "vllm", "--gpu", "H100", "--driver", "580", "--python", "3.11"]
    Path("vllm.in").write_text("vllm")
    theirs = [
        UV,
        "pip",
        "compile",
        "vllm.in",
        "--python-version",
        "3.11",
        "--python",
        sys.executable,
        "--only-binary=:all:",
    ]
    compare("Cold `plan vllm`; `uv pip compile`", Job([ours], (".cache/torchfix",)), Job([theirs], (".cache/uv",)))
    compare("Warm `plan vllm`; `uv pip compile`", Job([ours]), Job([theirs]))
    remove(".cache")


def add_copies(site):
    """Nine more distributions for each, with as many files."""
    counts = [len(record.read_text().splitlines()) for record in site.glob("*.dist-info/RECORD")]
    for number, count in enumerate(counts * 9):
        name, files = f"more{number}", [f"more{number}/m{n}.py" for n in range(count)]
        (site / name).mkdir(), (site / f"{name}-1.dist-info").mkdir()
        for file in files:
            (site / file).touch()
        (site / f"{name}-1.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (site / f"{name}-1.dist-info/RECORD").write_text("".join(f"{file},,0\n" for file in files))


def conda():
    specs = ["pytorch=2.13.0=cpu*", "torchvision", "numpy"]
    request = [*specs, "--route", "conda", "--cpu", "--python", "3.12"]
    create = ["micromamba", "create", "-y", "--override-channels", "-c", "conda-forge", *specs, "python=3.12"]
    create += ["-p", Path("theirs").absolute()]
    install = [TORCHFIX, "install", *request, "-p", "ours"]
    Job([install, create]).run()
    dry_run = Job([[*create, "--dry-run"]], ("theirs",))
    plan = [TORCHFIX, "plan", *request]
    compare(
        "Conda: warm solve (`plan --attempts 1`); `micromamba create --dry-run`",
        Job([[*plan, "--attempts=1"]]),
        dry_run,
        9,
    )
    by_micromamba = Job([create, first_import("theirs")], ("theirs",))
    compare("Conda: warm install; micromamba and first import", Job([install], ("ours",)), by_micromamba)
    remove("ours", "theirs", "mamba", ".cache")


def write_log(name, size):
    seeded = random.Random(0)
    with open(name, "w") as log:
        while log.tell() < size:
            log.writelines(f"[rank0]: step {n} loss {seeded.random():.4f} lr 0.001\n" for n in range(200))
            log.write("UserWarning: torch.cuda.amp.autocast is deprecated\n")
        log.write("RuntimeError: CUDA error: no kernel image is available\n")
    return Job([[TORCHFIX, "explain", name]], status=1)


def quick():
    bare = [sys.executable, "-c", "pass"]
    compare("`--help`; `python -c pass`", Job([[TORCHFIX, "--help"]]), Job([bare]), 31)
    plan = [TORCHFIX, "plan", "--offline", "--gpu", "A100", "--python", "3.11"]
    compare("`plan --offline`; `python -c pass`", Job([plan]), Job([bare]), 31)
    compare("`explain` on 50 MB; on 5 MB", write_log("large.log", 49_900_000), write_log("small.log", 5_000_000))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        isolate(Path(folder))
        for part in (quick, plans, conda, wheels):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part()
