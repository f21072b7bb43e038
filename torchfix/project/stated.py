"""What a project says that it needs: in a lock, in dependency files, or in the install lines of its instructions."""

import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchfix.inputs.dependency_files import read_files
from torchfix.inputs.instructions import read_install_lines
from torchfix.inputs.requirements import RequirementsReader, describe_setup_py, logical_lines
from torchfix.inputs.values import split_extras
from torchfix.model.declared import Declared, Line, merge
from torchfix.model.errors import BadInputError
from torchfix.model.project import Link
from torchfix.model.recipes import Recipes
from torchfix.model.request import name_of
from torchfix.model.specs import conda_range, parse_conda_spec, parsed, valid_requirements
from torchfix.project.folder import content_of, notebook_text
from torchfix.rules.modules import import_table, is_standard
from torchfix.system.files import parse_toml
from torchfix.system.urls import local_path

_DEPENDENCY_FILES = (
    r"uv\.lock|poetry\.lock|pdm\.lock|pipfile\.lock|pylock\.toml",
    r"requirements\.txt",
    r"pyproject\.toml",
    r"setup\.(py|cfg)",
    r"environment\.ya?ml|pipfile|pixi\.toml",
    r"(requirements/(base|main|core|runtime|common|requirements)|req(uirement|s)?|[^/]+/requirements)\.txt",
    r"([^/]+/)?[\w.-]*requirements?[\w.-]*\.txt",
    r"([^/]+/)?([\w.-]*(env|conda)[\w.-]*)\.ya?ml",
)
"""From the most telling to the least."""
_FOR_SOMETHING_ELSE = re.compile(
    r"(?<![a-z])(dev|tests?|docs?|lint|style|ci|build|optional|mac(os)?|win(dows)?|rocm|amd|npu|tpu)(?![a-z])"
)
_INSTRUCTIONS = (
    r"readme[^/]*",
    r"([^/]+/)?(install|setup|getting.?started|get.?started|quick.?start|usage)[^/]*\.(md|rst|txt)",
    r"([^/]+/)?[^/]*dockerfile[^/]*",
    r"([^/]+/)?[^/]+\.sh",
    r"([^/]+/)?[^/]+\.ipynb",
)
_COMPILES = re.compile(r"CUDAExtension|CppExtension|cythonize|ext_modules|cmake")
_INSTALLERS = ("pip", "wheel", "uv", "python", "conda", "poetry")


def matching(files: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Return the files that match one of some patterns, in the order of the patterns."""
    files = [file for file in files if file.count("/") < 2]
    return list(dict.fromkeys(file for pattern in patterns for file in files if re.fullmatch(pattern, file.lower())))


def instructions_in(root: Path, files: Iterable[str]) -> dict[str, str]:
    """Return the text of each file that may say how the project is installed and run, the README first."""
    texts = {}
    for file in matching(files, _INSTRUCTIONS):
        is_notebook = file.endswith(".ipynb")
        text = notebook_text(root / file) if is_notebook else content_of(root / file).decode(errors="replace")
        texts[file] = unicodedata.normalize("NFKC", text)
    return texts


def _is_vendored(file: str, files: Sequence[str]) -> bool:
    """Say whether a dependency file lies with code of its own, in a folder below the project's scripts."""
    folder = posixpath.dirname(file)
    with_code = {posixpath.dirname(each) for each in files if each.endswith(".py") and each != "setup.py"}
    return bool(folder) and {folder, ""} <= with_code


@dataclass(frozen=True)
class LocalPackage:
    """A folder with a setup.py or a pyproject.toml, as far as those can be read."""

    link: Link
    is_compiled: bool


def local_package(folder: Path) -> LocalPackage | None:
    """Describe the package in a folder, if it is one."""
    script = describe_setup_py(folder / "setup.py")
    try:
        document = parse_toml(content_of(folder / "pyproject.toml").decode("utf-8-sig", errors="replace"))
        table = dict(document.get("project") or document.get("tool", {}).get("poetry", {}))
        commands = {name: str(target) for name, target in table.get("scripts", {}).items()}
    except (ValueError, AttributeError, TypeError):
        table, commands = {}, {}
    if not (table or (folder / "setup.py").is_file()):
        return None
    commands |= dict(re.findall(r"""['"]([\w-]+) *= *([\w.]+:[\w.]+)['"]""", script.code))
    version = str(table.get("version") or "".join(re.findall(r"\bversion='(\d[\w.]*)'", script.code)[:1]))
    link = Link(
        re.sub(r"[^a-z0-9]+", "-", str(table.get("name") or script.name or folder.name).lower()).strip("-")
        or "project",
        str(folder),
        str(folder / "src" if (folder / "src").is_dir() and not (folder / "src/__init__.py").exists() else folder),
        version if re.fullmatch(r"\d+(\.\d+)*", version) else "0",
        tuple(item for item in commands.items() if re.fullmatch(r"\w[\w.-]* [\w.]+:[\w.]+", " ".join(item))),
    )
    return LocalPackage(link, bool(_COMPILES.search(script.code)))


@dataclass
class Statements:
    """All that a project states, with conda's names and the folders inside it taken apart from the rest."""

    root: Path
    recipes: Recipes
    primary: Declared = field(default_factory=Declared)
    """The best dependency file. All of it counts."""
    others: list[Line] = field(default_factory=list)
    """The requirements of the other files and of the instructions. One counts if the code needs it."""
    repositories: list[Line] = field(default_factory=list)
    """The same for the addresses that they give."""
    files: list[str] = field(default_factory=list)
    python: str | None = None
    packages: dict[str, LocalPackage] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def read(
        self, files: Sequence[str], instructions: dict[str, str], extras: Sequence[str], groups: Sequence[str]
    ) -> None:
        """Read the dependency files, then the instructions, and last the files of projects that were copied in."""
        candidates = [
            file for file in matching(files, _DEPENDENCY_FILES) if not _FOR_SOMETHING_ELSE.search(file.lower())
        ]
        if extras or groups:
            candidates.sort(key=lambda file: file not in ("uv.lock", "pyproject.toml", "setup.py"))
        vendored = [file for file in candidates if _is_vendored(file, files)]
        for file in (file for file in candidates if file not in vendored):
            selection = {} if self.files else {"extras": extras, "groups": groups}
            declared = self._normalized(self._read_file(file, **selection))
            if not self.files and (declared.pip or declared.direct):
                self.primary = declared
            else:
                self._add_to_others(declared)
            self.files += [file] * bool(declared.pip or declared.direct)
        for file, text in instructions.items():
            self._add_to_others(self._normalized(read_install_lines(text, self.root / file)))
        for file in vendored:
            self._add_to_others(self._normalized(self._read_file(file)))

    def _add_to_others(self, declared: Declared) -> None:
        self.others += declared.pip
        self.repositories += declared.direct
        if declared.python and not self.primary.python:
            self.primary = replace(self.primary, python=declared.python)

    def _read_file(self, file: str, extras: Sequence[str] = (), groups: Sequence[str] = ()) -> Declared:
        path = self.root / file
        try:
            return read_files([path], extras=extras, groups=groups)
        except BadInputError as error:
            if error.code == "bad-usage":
                raise
            if file.endswith(".txt"):
                return merge(self._usable_lines(path))
            if file.endswith("setup.py"):
                needs = valid_requirements(describe_setup_py(path).requires)
                return Declared(pip=tuple(Line(str(need), str(path)) for need in needs))
            if file.lower().startswith(("environment", "pipfile")) or file.endswith(".lock"):
                self.notes.append(f"{file} was not used. {error.message}.")
            return Declared()

    def _usable_lines(self, path: Path) -> Iterator[Declared]:
        """One bad line does not spoil the others, because the imports say what is missing."""
        for number, line in logical_lines(content_of(path).decode("utf-8-sig", errors="replace")):
            try:
                yield RequirementsReader(path).read_line(line, f"{path}, line {number}")
            except BadInputError as error:
                self.notes.append(f"A line is left out. {error.message}.")

    def _normalized(self, declared: Declared) -> Declared:
        """Turn conda's specs into requirements, and take out what is not to be installed from an index."""
        direct = [line for line in declared.direct if not self._is_local_package(line.text)]
        named = [
            line for line in (*declared.pip, *declared.indirect) if not self._is_local_package(parsed(line.text).url)
        ]
        lines = filter(None, map(self._corrected, [*named, *self._from_conda(declared.conda)]))
        return replace(
            declared,
            pip=tuple(lines),
            direct=tuple(direct),
            indirect=(),
            conda=(),
            is_conda=False,
            channels=(),
            name=None,
            variables={},
        )

    def _is_local_package(self, address: str | None) -> bool:
        path = local_path(split_extras((address or "").removeprefix("-e "))[0].partition("#")[0])
        if path is None or not path.is_dir():
            return False
        if package := local_package(path):
            self.packages.setdefault(str(path), package)
        return True

    def _from_conda(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Conda's other packages are libraries that wheels bring themselves, or may be strangers on Python's index."""
        known = {name for names in import_table(self.recipes).values() for name in names}
        for line in lines:
            spec = parse_conda_spec(line.text)
            name = canonicalize_name(self.recipes.python_name(spec.name)) if spec else ""
            if name == "python" or (name in known and name != "ffmpeg"):
                yield replace(line, text=name + (conda_range(line.text) or ""), is_locked=bool(spec and spec.build))

    def _corrected(self, line: Line) -> Line | None:
        """People list modules for packages, such as `sklearn` and `argparse`. The machine decides torch's variant."""
        need = Requirement(line.text)
        name = canonicalize_name(need.name)
        if name == "python":
            self.python = self.python or next(iter(re.findall(r"[=~]=(3\.\d+)", line.text)), None)
        if name in _INSTALLERS or (is_standard(name, self.recipes) and name != "dataclasses"):
            return None
        if name in self.recipes.family and need.url:
            version = re.search(r"-(\d+\.\d+\.\d+)", unquote(need.url).rpartition("/")[2])
            need.specifier = SpecifierSet(f"=={version[1]}" if version else "")
            need.url = None
        if name in self.recipes.family:
            need.specifier = SpecifierSet(re.sub(r"\+[\w.]+|\.dev\d+|a0|(?<===)=", "", str(need.specifier)))
        elif meant := _MEANT.get(name):
            need = Requirement(meant + str(need.specifier) * (name == "pytorch"))
        return replace(line, text=str(need))


_MEANT = {"sklearn": "scikit-learn", "skimage": "scikit-image", "pil": "pillow", "cv2": "opencv-python"}
_MEANT |= {"opencv": "opencv-python", "yaml": "pyyaml", "pytorch": "torch"}


def repository_name(text: str) -> str:
    """Return the name that an address most likely installs: that of `#egg=`, or else its last part."""
    if parsed_name := re.match(r"([\w.-]+) *@", text):
        return name_of(parsed_name[1])
    egg = re.search(r"egg=([\w.-]+)", text)
    return canonicalize_name(egg[1] if egg else re.split(r"\.git\b|[@#]", text.rstrip("/").rpartition("/")[2])[0])
