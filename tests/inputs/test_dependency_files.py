"""Every ordinary form of a file gives the request that the clean file gives."""

from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.wheels import torch_wheel, wheel
from torchfix.model.errors import BadInputError

CASES = Path(__file__).parent / "cases"
YML = (CASES / "b.yml").read_text()
WHL = "https://download.pytorch.org/whl"
LOOPBACK = {"TORCHFIX_TORCH_INDEX": "http://127.0.0.1:1"}


@pytest.mark.parametrize(
    "form",
    [
        YML.replace("\n", "\r\n").encode("utf-16"),
        YML.encode("utf-16-le"),
        YML.encode("utf-8-sig"),
        YML + "prefix: C:\\Users\\me\\envs\\vision\n",
        YML.replace("- ", "\u2022 "),
        YML.replace("- ", "* "),
        "\n".join(line.strip() for line in YML.splitlines()),
        YML.replace("  - ", "\t- "),
        YML.replace(" ", "\xa0"),
        YML.replace("      - ", "  - "),
        YML.replace("      - ", "    - ").replace("  - pip\n", "  - pip  # the installer\n\n"),
        YML.replace("pytorch==2.0.1", "pytorch::pytorch == 2.0.1").replace("cuda=11.7", "cuda=11.7.0"),
        "```yaml\n" + YML + "```\n",
    ],
)
def test_forms_of_an_environment_yml(request_of, form):
    clean = request_of(YML, "environment.yml")
    assert (clean.specs, str(clean.variant), clean.python) == (
        ("torch==2.0.1", "torchvision", "torchaudio", "numpy==1.23.5", "numpy", "tqdm==4.65.0"),
        "cu117",
        "3.10.9",
    )
    assert replace(request_of(form, "environment.yml"), stated=clean.stated) == clean


@pytest.mark.parametrize(
    "form",
    [
        "torch==2.0.1+cu118\r\nsix==1.16.0\r\n".encode("utf-16"),
        "torch == 2.0.1+cu118  # pinned\n\nsix == 1.16.0",
        "torch==2.0.1+cu118 six==1.16.0",
        "pip install torch==2.0.1+cu118 six==1.16.0",
        "torch==2.0.1+cu118\nsix==1.16.0\nsix==1.16.0\ntriton==2.0.0\nnvidia-cudnn-cu11==8.5.0.96\npkg_resources==0.0.0",
        f"torch==2.0.1+cu118\nsix==1.16.0\n-f {WHL}/torch_stable.html",
        f"torch==2.0.1+cu118 --extra-index-url {WHL}/cu118\nsix==1.16.0",
        f"{WHL}/cu118/torch-2.0.1%2Bcu118-cp310-cp310-linux_x86_64.whl\nsix==1.16.0",
        "torch==2.0.1+cu118\nsix @ file:///croot/six_1/six-1.16.0-py3-none-any.whl",
        "torch==2.0.1+cu118 \\\n    --hash=sha256:ab \\\n    --hash=sha256:cd\nsix==1.16.0",
        "torch==2.0.1+cu118\ntorch==2.0.1; sys_platform == 'darwin'\nsix==1.16.0\npywin32; os_name == 'nt'",
        "Package    Version\n---------- -------\ntorch      2.0.1+cu118\nsix        1.16.0\n",
    ],
)
def test_forms_of_a_requirements_file(request_of, form):
    request = request_of(form)
    assert (request.specs, request.route) == (("torch==2.0.1+cu118", "six==1.16.0"), "auto")


@pytest.mark.parametrize(
    "line",
    [
        f"-i {WHL}/cu118",
        f"--extra-index-url={WHL}/cu118/",
        f"-f {WHL}/cu118/torch_stable.html",
        f"--find-links {WHL}/cu118/torch/",
    ],
)
def test_the_variant_only_in_an_index_line(request_of, line):
    assert str(request_of(f"torch==2.0.1\n{line}\n").variant) == "cu118"


def test_markers_are_judged_for_the_target(request_of):
    text = "torch==2.2.2; sys_platform == 'darwin'\ntorch==2.5.1+cu124; sys_platform != 'darwin'\n"
    assert [spec[:12] for spec in request_of(text, platform="macos-x86_64").specs] == ["torch==2.2.2"]


def test_includes_constraints_and_places(request_of, tmp_path):
    (tmp_path / "sub dir").mkdir()
    (tmp_path / "sub dir/setup.py").touch()
    (tmp_path / "sub dir/base.txt").write_text("six\n-c ../limits.txt\n-e .[dev]\n")
    (tmp_path / "limits.txt").write_text("six<2\n")
    request = request_of('-r "sub dir/base.txt"\ngit+https://example.org/a.git@v1#egg=a\n')
    assert (request.specs, request.constraints) == (("torch", "six"), ("six<2",))
    assert request.direct == (f"-e {(tmp_path / 'sub dir').as_uri()}[dev]", "git+https://example.org/a.git@v1#egg=a")


def test_condas_lists(request_of):
    export = request_of(
        "# platform: linux-64\npython=3.10.9=h7a1_0\npytorch=2.0.1=py3.10_cuda11.7_0\nzlib=1.2.13=h5_0\nsix=1.16.0=pypi_0\n"
    )
    assert (export.specs, export.conda_specs, str(export.variant), export.wheels) == (
        ("torch==2.0.1", "six==1.16.0"),
        ("zlib=1.2.13=h5_0",),
        "cu117",
        ("six",),
    )
    urls = (
        f"file:///c/linux-64/{name}.conda#0a"
        for name in ("python-3.10.9-h7a1_0", "pytorch-2.0.1-py3.10_cuda11.7_0", "zlib-1.2.13-h5_0")
    )
    explicit = replace(request_of("\n".join(["@EXPLICIT", *urls])), stated=())
    assert explicit == replace(export, specs=("torch==2.0.1",), wheels=(), stated=())


def test_pyproject(request_of):
    uv = f'[project]\nrequires-python = ">=3.10"\ndependencies = ["torch>=2.1"]\n[tool.uv.sources]\ntorch = {{ index = "t" }}\n[[tool.uv.index]]\nname = "t"\nurl = "{WHL}/cu121"\nexplicit = true\n'
    request = request_of(uv, "pyproject.toml")
    assert (request.specs, str(request.variant), request.python_range) == (("torch>=2.1",), "cu121", ">=3.10")
    poetry = request_of(
        '[tool.poetry.dependencies]\npython = "^3.9"\ntorch = "~2.1.0"\nsix = { version = "^0.4.1", extras = ["x"] }\n',
        "pyproject.toml",
    )
    assert (poetry.specs, poetry.python_range) == (("torch<2.2,>=2.1.0", "six[x]<0.5,>=0.4.1"), ">=3.9,<4")


@pytest.mark.parametrize(
    ("poetry", "pip"),
    [
        ("^1.15 || ^2", "<3,>=1.15"),
        (">=3.9,<3.9.7 || >3.9.7,<3.12", "<3.12,>=3.9"),
        ("<2 || >=3", ""),
        ("1.2.* || 1.4.1", "<=1.4.1,>=1.2"),
        (">= 1.0 <2.0", "<2.0,>=1.0"),
        ("^2.0.0, !=2.0.1", "!=2.0.1,<3,>=2.0.0"),
        ("=1.0", "==1.0"),
    ],
)
def test_poetrys_ranges(request_of, poetry, pip):
    assert request_of(f'[tool.poetry.dependencies]\nsix = "{poetry}"\n', "pyproject.toml").specs[1] == f"six{pip}"


@pytest.mark.parametrize(("platform", "variant"), [("linux-x86_64", "None"), ("windows-x86_64", "cu128")])
def test_an_index_counts_only_where_a_source_names_it(request_of, platform, variant):
    sources = """torch = [{ index = "cu128", marker = "sys_platform == 'win32'" }, { index = "cpu", extra = "cpu" }]"""
    indexes = "".join(
        f'[[tool.uv.index]]\nname = "{n}"\nurl = "{WHL}/{n}"\nexplicit = true\n' for n in ("cpu", "cu128")
    )
    text = f'[project]\ndependencies = ["torch"]\n[tool.uv.sources]\n{sources}\n{indexes}'
    assert str(request_of(text, "pyproject.toml", platform).variant) == variant


@pytest.mark.parametrize(("platform", "specs"), [("linux-x86_64", "gxx make six"), ("windows-x86_64", "pywin32 six")])
def test_selectors_are_judged_for_the_target(request_of, platform, specs):
    text = "dependencies:\n  - sel(linux): gxx\n  - pywin32  # [win]\n  - make  # [not win]\n  - six  # [1]\n"
    assert request_of(text, "e.yml", platform).conda_specs == tuple(specs.split())


def test_a_label_of_a_channel_is_that_channel(torchfix):
    (torchfix.folder / "e.yml").write_text(
        "channels: [pytorch, nvidia/label/cuda-11.8.0]\ndependencies: [pytorch=2.5.1, pytorch-cuda=11.8]\n"
    )
    assert torchfix("explain", "e.yml").codes == []


@pytest.mark.parametrize(
    ("lines", "machine", "variant"),
    [
        ("pytorch-gpu", (), "cu13"),
        ("pytorch, cuda-version=12", ("--gpu", "H100", "--driver", "580"), "cu12"),
        ("pytorch-gpu, cudatoolkit<12", ("--gpu", "A100"), "cu118"),
        ("pytorch-gpu, cuda-version=12", ("--cpu",), "cpu"),
    ],
)
def test_a_loose_request_for_cuda_is_kept(torchfix, lines, machine, variant):
    (torchfix.folder / "e.yml").write_text(f"dependencies: [{lines}]\n")
    run = torchfix("plan", "-f", "e.yml", "--route", "pip", "--offline", *machine, **LOOPBACK)
    assert run.data["plan"]["variant"].startswith(variant)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("r.txt", "six\nnumpy==1.0\nnumpy==2.0\n", "r.txt, line 3: numpy==2.0 contradicts numpy==1.0"),
        ("r.txt", "torch==2.0.1+cu118\ntorch==2.0.1+cpu\n", "line 2"),
        ("r.txt", "\nnumpy=1.0\n", "r.txt, line 2"),
        ("r.txt", "-r r.txt\n", "leads back"),
        ("r.txt", "-r other.txt\n", "does not exist"),
        ("r.txt", "--frobnicate\n", "not an option"),
        ("r.txt", "install these first\n", "not a requirement"),
        ("r.txt", b"\x7fELF\x02\x01\x01" + bytes(200), "not a text file"),
        ("r.txt", "six\n" * 1_300_000, "limit"),
        ("e.yml", "name: x\n", "no `dependencies:`"),
        ("e.yml", "dependencies:\n  - pytorch=1.12\n  - pip:\n    - torch==1.13.1\n", "e.yml, line 4"),
        ("e.yml", BOMB + "dependencies: *a59\n", "one plain value"),
        ("e.yml", "dependencies: " + "[" * 5000, "nested"),
        ("pyproject.toml", "[project\n", "not a valid"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_ambiguous_or_hostile_file_is_named_with_its_line(request_of, name, text, said):
    with pytest.raises(BadInputError) as caught:
        request_of(text, name)
    assert said in caught.value.message


def test_includes_have_a_depth(request_of, tmp_path):
    for number in range(25):
        (tmp_path / f"{number}.txt").write_text(f"-r {number + 1}.txt\n-r {number + 1}.txt\n")
    with pytest.raises(BadInputError, match="20 deep"):
        request_of("-r 0.txt")


WORDS = [
    "dependencies:",
    "channels:",
    "pip:",
    "- ",
    "  ",
    "\n",
    "\n",
    "torch",
    "pytorch",
    "==",
    "=",
    "1.0",
    "+cu118",
    "-e ",
    "-f ",
    ";",
    "[",
    "]",
    "*",
    "&a",
    " @ ",
    "::",
    "'",
    "#",
    "\\",
    ">",
    "python",
    "x.whl",
    "{",
    ":",
]


@settings(max_examples=600)
@given(st.lists(st.sampled_from(WORDS), max_size=14).map("".join), st.sampled_from(["", "dependencies:\n  - "]))
def test_any_text_gives_a_request_or_a_clear_error(request_of, text, head):
    try:
        assert "torch" in request_of(head + text).names
    except BadInputError as error:
        assert error.message and error.hint


def test_case_b_keeps_its_torch_and_is_told_of_its_channels(torchfix):
    run = torchfix("plan", "--offline", "-f", CASES / "b.yml", "--gpu", "Standard_NC6", TORCHFIX_CHANNEL=None)
    assert (run.chosen, run.data["plan"]["route"], run.codes) == (
        "2.0.1+cu117",
        "conda",
        ["channel-order", "library-mismatch"],
    )
    assert "sm_37" in run.data["plan"]["archs"]


def test_case_a_moves_torch_alone(torchfix):
    run = torchfix(
        "plan", "--offline", "-f", CASES / "a.yml", "--gpu", "Standard_ND96asr_v4", "--glibc", "2.27", **LOOPBACK
    )
    assert (run.chosen, run.data["plan"]["python"]) == ("1.8.1+cu111", "3.7")
    assert (
        run.packages.items()
        >= {"torchtext": "0.9.1", "sentencepiece": "0.1.95", "mkl": "2020.2", "x264": "1!157.2"}.items()
    )


def test_the_torch_index_replaces_the_files_and_its_hashes_hold(torchfix, index):
    index.add(torch_wheel("2.0.1", "cu118", "80"), "cu118")
    index.add(wheel("six", "1.0"))
    file = torchfix.folder / "requirements.txt"
    file.write_text(f"-i {index.simple}\n--extra-index-url {WHL}/cu118\ntorch\nsix==1.0 --hash=sha256:{'0' * 64}\n")
    arguments = ("plan", "-f", file, "--gpu", "A100", "--torch-index", index.whl, "--route", "pip")
    # With the proxy closed, nothing but the loopback index can be reached.
    closed = {"HTTPS_PROXY": "http://127.0.0.1:1"}
    assert torchfix(*arguments, **closed).packages == {"torch": "2.0.1+cu118", "six": "1.0"}
    assert torchfix(*arguments, "--lock", ".", status=1, **closed).data["error"]["code"] == "hash-mismatch"


@pytest.mark.parametrize(
    ("name", "text"), [("r.txt", "# pins\nsix==1.0"), ("pyproject.toml", '[project]\ndependencies = ["six==1.0"]')]
)
@pytest.mark.parametrize("form", ["```text\n{}\n```\n", "\x1b[32m{}\x1b[0m\n"])
def test_a_file_copied_from_a_page_or_a_terminal(request_of, name, text, form):
    assert request_of(form.format(text), name).specs == ("torch", "six==1.0")
