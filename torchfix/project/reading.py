"""Joins what a project states with what its code imports. What is stated comes first."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchfix.inputs.instructions import named_python
from torchfix.model.declared import Declared, Line
from torchfix.model.errors import BadInputError
from torchfix.model.finding import Finding
from torchfix.model.project import Link, Project, Script, Use, weakest
from torchfix.model.recipes import Recipes
from torchfix.model.request import name_of
from torchfix.model.specs import parsed
from torchfix.model.text import counted, join_words
from torchfix.project.folder import Listing, Sources, last_change, list_files, unfetched_submodules
from torchfix.project.stated import LocalPackage, Statements, instructions_in, local_package, repository_name
from torchfix.rules.modules import is_standard, missing_module, places, providers_of, pythons_with
from torchfix.system.files import short_path

_PYTHONS = [f"3.{minor}" for minor in range(7, 30)]
_PYTHON_3_12 = datetime(2023, 10, 2, tzinfo=timezone.utc).timestamp()
"""Until then every environment had setuptools, so nobody stated it."""


@dataclass(frozen=True)
class Reading:
    """A project, the requirements that come of it, and what is wrong with it whatever is installed."""

    project: Project
    declared: Declared
    findings: tuple[Finding, ...]


def read_project(folder: Path, recipes: Recipes, *, extras: Sequence[str] = (), groups: Sequence[str] = ()) -> Reading:
    """Read a folder. Raises BadInputError if it holds nothing that Python 3 could run."""
    if not os.path.isdir(folder):
        raise BadInputError("bad-file", f"{folder} is not a folder", "Give the folder that holds the project.")
    listing = list_files(folder)
    statements = Statements(folder, recipes)
    instructions = instructions_in(folder, listing.files)
    statements.read(listing.files, instructions, extras, groups)
    sources = Sources(
        folder, listing.files, lambda use: is_standard(use.top, recipes) or bool(providers_of(use, recipes))
    )
    if not (sources.code or statements.files):
        message = f"{short_path(folder.absolute())} has no Python code and no dependency file"
        raise BadInputError("bad-file", message, "Give the folder that holds the project.")
    return _Reader(folder, recipes, listing, statements, sources, instructions).reading()


@dataclass(frozen=True)
class _Reader:
    folder: Path
    recipes: Recipes
    listing: Listing
    stated: Statements
    sources: Sources
    instructions: dict[str, str]

    def reading(self) -> Reading:
        self._require_python_3()
        lines = self._stated_lines
        inferred = list(
            self._inferred_lines({*map(_name, lines), *(repository_name(line.text) for line in self._direct)})
        )
        needed = {name for use in self._uses if use.weight == "required" for name in self._packages_for(use)}
        project = Project(
            folder=os.path.realpath(self.folder),
            uses=tuple(self._uses),
            scripts=tuple(self._scripts),
            date=self._date,
            python=self.stated.python or next(filter(None, map(named_python, self.instructions.values())), None),
            links=tuple(self._links()),
            needed=frozenset(needed),
            inferred=frozenset(map(_name, inferred)),
            versions=tuple(each for file in self._started for each in self.sources.code[file].versions),
            runs_ffmpeg=self._runs_ffmpeg(),
        )
        declared = replace(
            self.stated.primary,
            pip=(*lines, *inferred),
            direct=tuple(self._direct),
            python=self._pythons(),
            notes=tuple(self._notes(lines, inferred)),
        )
        return Reading(project, declared, tuple(self._findings()))

    @cached_property
    def _own(self) -> LocalPackage | None:
        return local_package(Path(os.path.realpath(self.folder)))

    @cached_property
    def _scripts(self) -> list[Script]:
        """A script that alone needs another framework, such as a converter from TensorFlow, is a side script.

        So is a file that was copied out of another package, and whose relative imports lead nowhere.
        """
        modules = []
        packages = []
        if self._own:
            modules = [target.partition(":")[0] for _, target in self._own.link.commands]
            inits = (re.fullmatch(r"(?:src/)?(\w+)/__init__\.py", file) for file in self.sources.code)
            packages = [match[1] for match in inits if match and not re.match("test|doc|script|example|tool", match[1])]
            packages.sort(key=lambda name: canonicalize_name(name) not in self._own.link.name if self._own else False)
        stated = {_name(line) for line in self.stated.primary.pip}

        def needs_another_framework(script: Script) -> bool:
            uses = (use for file in script.files for use in self.sources.foreign_uses(file) if use.weight == "required")
            wanted = (providers_of(use, self.recipes) for use in uses if use.is_import)
            return any(names and self._is_framework(names[0]) and stated.isdisjoint(names) for names in wanted)

        def is_a_copy(script: Script) -> bool:
            return any(use.module.startswith(".") for use in self.sources.broken_imports(script.file))

        scripts = self.sources.scripts(self.instructions.values(), modules, packages)
        return [each for each in scripts if each.is_main or not (needs_another_framework(each) or is_a_copy(each))]

    def _is_framework(self, name: str) -> bool:
        return self.recipes.is_listed("other_frameworks", name)

    @cached_property
    def _started(self) -> list[str]:
        return sorted({file for script in self._scripts for file in script.files})

    @cached_property
    def _uses(self) -> list[Use]:
        uses = map(self._unless_too_large, self.sources.weighed_uses(self._scripts))
        return sorted(uses, key=lambda use: use.weight != "required")

    def _unless_too_large(self, use: Use) -> Use:
        """Another framework is not installed for the sake of a function that may never be called."""
        if use.weight == "wanted" and any(map(self._is_framework, providers_of(use, self.recipes))):
            return replace(use, weight="optional")
        return use

    @cached_property
    def _imports(self) -> dict[str, Use]:
        """The weightiest import of each module that is not Python's."""
        imports: dict[str, Use] = {}
        for use in self._uses:
            if use.is_import and not is_standard(use.top, self.recipes) and not use.file.endswith("setup.py"):
                key = next(iter(providers_of(use, self.recipes)), use.top)
                if key not in imports or weakest(use.weight, imports[key].weight) != use.weight:
                    imports[key] = use
        return imports

    def _packages_for(self, use: Use) -> list[str]:
        """List the packages that may serve a use: the well-known ones, its namesake, and what it needs unstated."""
        unstated = [name for row in self.recipes.unstated if use.is_within(row.name) for name in row.packages]
        return [*providers_of(use, self.recipes), canonicalize_name(use.top), *unstated]

    @cached_property
    def _imported(self) -> set[str]:
        uses = {use.path: use for use in self._uses if use.counts and not is_standard(use.top, self.recipes)}
        return {name for use in uses.values() for name in self._packages_for(use)}

    @cached_property
    def _unknown(self) -> set[str]:
        """The imported modules that no table has, and that no package of the best file is named after."""
        names = {_name(line) for line in self.stated.primary.pip}
        unknown = (use.top for use in self._imports.values() if use.counts and not providers_of(use, self.recipes))
        return {str(canonicalize_name(module)) for module in unknown} - names

    def _is_called_for(self, name: str) -> bool:
        return name in self._imported or any(len(module) > 2 and module in name for module in self._unknown)

    @cached_property
    def _stated_lines(self) -> list[Line]:
        """Take the best file, and from the other places the packages that it lacks and the pins that it leaves open."""
        own = {package.link.name for package in (self._own, *self.stated.packages.values()) if package}
        # An export of conda lists all that its packages depend on, under conda's own version numbers.
        primary = [line for line in self.stated.primary.pip if self._is_of_use(line) and _name(line) not in own]
        chosen: dict[str, list[Line]] = defaultdict(list)
        for line in primary:
            chosen[_name(line)].append(line)
        for line in (*self._asserted(), *self.stated.others):
            name = _name(line)
            is_open = name in chosen and not any(map(_is_limited, chosen[name]))
            if (is_open and _is_limited(line)) or (name not in own and self._is_lacking(line, chosen)):
                chosen[name] = [line]
        return [line for lines in chosen.values() for line in lines]

    def _is_lacking(self, line: Line, chosen: Collection[str]) -> bool:
        name = _name(line)
        alternatives = (providers_of(use, self.recipes) for use in self._imports.values())
        if name in chosen or any(name in names and not set(names).isdisjoint(chosen) for names in alternatives):
            return False
        is_in_the_manual = os.path.basename(line.where).lower().startswith(("readme", "install"))
        return self._is_called_for(name) or (is_in_the_manual and not self.stated.files)

    def _is_of_use(self, line: Line) -> bool:
        is_exported = line.is_locked and not self.stated.files[0].endswith((".lock", ".toml"))
        return not is_exported or _name(line) in self._imported

    def _asserted(self) -> Iterator[Line]:
        for file in self._started:
            for use, version in self.sources.code[file].versions:
                if (names := providers_of(use, self.recipes)) and re.fullmatch(r"\d+(\.\d+)*", version):
                    yield Line(f"{names[0]}=={version}", use.where)

    @cached_property
    def _direct(self) -> list[Line]:
        lines = {repository_name(line.text): line for line in reversed(self.stated.repositories)}
        others = [line for name, line in lines.items() if self._is_called_for(name)]
        taken = {*(repository_name(line.text) for line in self.stated.primary.direct), *map(_name, self._stated_lines)}
        return [*self.stated.primary.direct, *(line for line in others if repository_name(line.text) not in taken)]

    def _inferred_lines(self, stated: set[str]) -> Iterator[Line]:
        for use in (use for use in self._uses if use.counts):
            choices: list[tuple[str, ...]] = [
                (name,) for row in self.recipes.unstated if use.is_within(row.name) for name in row.packages
            ]
            if use.is_import and not is_standard(use.top, self.recipes):
                choices.insert(0, providers_of(use, self.recipes))
            elif use.top == "distutils":
                choices.append(("setuptools",))
            for names in filter(None, choices):
                if stated.isdisjoint(names):
                    stated.add(names[0])
                    yield Line(names[0], use.where)

        if self._date and self._date < _PYTHON_3_12 and "setuptools" not in stated:
            yield Line("setuptools", "every environment of its time")

    def _links(self) -> Iterator[Link]:
        """The project's package is linked, and so is its root if a script in a folder below imports from there."""
        packages = [package for package in (self._own, *self.stated.packages.values()) if package]
        links = {
            package.link.name: package.link for package in packages if package is self._own or not package.is_compiled
        }
        yield from links.values()
        root = os.path.realpath(self.folder)
        for script in self._scripts:
            homes = {home for file in script.files for home in self.sources.roots_used[file]}
            outside = sorted(homes & {"", "src"} - {os.path.dirname(script.file)})
            if outside and not self._own:
                name = re.sub(r"[^a-z0-9]+", "-", os.path.basename(root).lower()).strip("-")
                yield Link(f"{name}-project".lstrip("-"), root, os.path.join(root, outside[0]).rstrip(os.sep))
                return

    def _pythons(self) -> str | None:
        """Each limit counts if some Python meets it together with the weightier ones."""
        syntax = max((self.sources.code[file].python for file in self._started), default=0)
        names = [
            pythons_with(use, self.recipes) for use in self._uses if use.counts and is_standard(use.top, self.recipes)
        ]
        newer = [file for file in self._started if _has_newer_syntax(self.sources.code[file].error)]
        limits = SpecifierSet()
        for limit in dict.fromkeys(
            [f">=3.{syntax}" * bool(syntax), *names, self.stated.primary.python, ">=3.12" * bool(newer)]
        ):
            if limit and any(f"{python}.99" in limits & limit for python in _PYTHONS):
                limits &= limit
        return str(limits) or None

    @cached_property
    def _date(self) -> float | None:
        """An import of another package states a dependency too."""
        modules = "|".join(
            sorted({re.escape(use.top) for use in self._imports.values() if use.counts and use.top.isascii()})
        )
        dates = [last_change(self.folder, f"-G^ *(import|from) +({modules})([ .,]|$)", "--", "*.py", "*.ipynb")]
        if self.stated.files:
            dates.append(last_change(self.folder, "--", f":(literal){self.stated.files[0]}"))
        else:
            dates.append(last_change(self.folder, "-G(pip3?|conda) +install", "--", ":(icase)readme*"))
        return max(filter(None, dates), default=None)

    def _runs_ffmpeg(self) -> bool:
        rows = [row for row in self.recipes.unstated if row.ffmpeg]
        if any(use.counts and use.is_within(row.name) for row in rows for use in self._uses):
            return True
        return any(self.sources.code[file].runs_ffmpeg for file in self._started)

    def _require_python_3(self) -> None:
        main = [script for script in self._scripts if script.is_main]
        old = [[file for file in sorted(script.files) if self.sources.code[file].is_python_2] for script in main]
        if old and all(old):
            error = self.sources.code[old[0][0]].error
            message = f"This is Python 2 code ({old[0][0]}, line {error and error.lineno}), and torch needs Python 3"
            raise BadInputError("bad-file", message, "Convert it first, for example with `fissix -w .`.")

    def _findings(self) -> Iterator[Finding]:
        broken = defaultdict(list)
        for file in self._started:
            for use in self.sources.broken_imports(file):
                if use.weight == "required" and use.line not in self.sources.code[file].main_lines:
                    broken[use.top or file].append(use)
        submodules = unfetched_submodules(self.folder)
        for uses in broken.values():
            yield self._own_module_missing(uses, submodules)
        if submodules:
            summary = f"Submodules that were not fetched could not be read: {join_words(submodules, limit=5)}"
            remedy = "Run `git submodule update --init --recursive`, and then this command again."
            yield Finding("module-missing", summary, (), remedy, "warning")
        builds = [file for file in self.sources.code if os.path.basename(file) == "setup.py" and file.count("/") < 5]
        packages = filter(None, (local_package((self.folder / file).parent.absolute()) for file in builds))
        compiled = [package.link.folder for package in packages if package.is_compiled]
        for folder in dict.fromkeys(compiled):
            summary = f"{short_path(Path(folder))} has code to compile, which would mean running its setup.py"
            remedy = f"If you trust it, run `torchfix add -e {short_path(Path(folder))}`."
            yield Finding("source-unread", summary, (), remedy, "warning")

    def _own_module_missing(self, uses: list[Use], submodules: list[str]) -> Finding:
        if providers_of(uses[0], self.recipes):
            summary = f"The project's own {uses[0].top} hides the package of that name"
            evidence = tuple(places(uses, self.recipes))
            return Finding("package-shadowed", summary, evidence, "Rename the project's.", "warning", uses=tuple(uses))
        why = "It should be part of the project, and no such file is there."
        remedy = "See whether the project's instructions have you download, generate or compile it."
        return missing_module(uses, self.recipes, why, "Fetch the submodules." if submodules else remedy)

    def _notes(self, lines: Sequence[Line], inferred: Sequence[Line]) -> Iterator[str]:
        code = self.sources.code
        scripts = join_words((script.file for script in self._scripts), limit=4)
        yield f"Read {counted(len(code), 'Python file')}" + f", for {scripts}" * bool(scripts) + "."
        by_file = defaultdict(list)
        for line in (*lines, *self._direct):
            by_file[re.sub(r"(, line |:)\d+$", "", line.where)].append(line.text)
        for file, texts in by_file.items():
            yield f"From {file}: {join_words(texts, limit=8)}."
        if inferred:
            yield f"From its imports: {join_words((f'{line.text} ({line.where})' for line in inferred), limit=30)}."
        taken = {*map(_name, (*lines, *inferred))}
        for weight, title in (("optional", "Optional"), ("side", "Only for side scripts")):
            left = [
                use
                for use in self._imports.values()
                if use.weight == weight and taken.isdisjoint(self._packages_for(use))
            ]
            if left:
                modules = join_words((f"{use.top} ({use.where})" for use in left), limit=8)
                yield f"{title}, and not asked for: {modules}."
        skipped = {
            "virtual environment": self.listing.environments,
            "data folder": self.listing.data_folders,
        }
        if counts := [counted(count, what) for what, count in skipped.items() if count]:
            yield f"Skipped {join_words(counts)}."
        if unparsed := sum(bool(each.error) for each in code.values()):
            yield f"Read only the import lines of {counted(unparsed, 'file')} with a syntax error."
        yield from self.stated.notes


def _name(line: Line) -> str:
    return name_of(line.text)


def _is_limited(line: Line) -> bool:
    return bool(parsed(line.text).specifier or parsed(line.text).url)


def _has_newer_syntax(error: SyntaxError | None) -> bool:
    """Python 3.12 brought nested quotes in f-strings, type parameters and `type` statements."""
    text = (error and error.text) or ""
    return error is not None and bool("f-string" in error.msg or re.match(r"\s*((def|class) \w+\[|type \w+)", text))
