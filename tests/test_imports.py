"""Imports point one way, among the package's files and among its folders. Tests do not import tests."""

import ast
import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import fastdil

ROOT = Path(__file__).parents[1]


def sources():
    """Each module's name and text."""
    yield "fastdil.backends._cpu", ""  # the compiled extension
    for folder, package in (("fastdil", "fastdil"), ("kernels", "fastdil.kernels")):
        for file in (ROOT / folder).rglob("*.py"):
            name = ".".join((package, *file.relative_to(ROOT / folder).with_suffix("").parts))
            yield name.removesuffix(".__init__"), file.read_text()


def names_in(text):
    """The dotted names that a module imports: at its top, in functions, or by a string."""
    nodes = list(ast.walk(ast.parse(text)))
    strings = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    packages = ["", *(one for one in strings if re.fullmatch(r"fastdil(\.\w+)*\.", one))]  # as in f-strings
    yield from (package + one.partition(":")[0] for package in packages for one in strings)
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "fastdil":
            yield f"fastdil.{node.attr}"


def imports(modules):
    """Pairs of modules. A public name such as `fastdil.freeze` counts as the module that it comes from."""
    homes = {f"fastdil.{name}": f"fastdil.{home}" for name, home in fastdil._HOMES.items()}
    for importer, text in modules.items():
        for name in names_in(text):
            name = homes.get(name, name)
            name = name if name in modules else name.rpartition(".")[0]
            if name in modules and name not in ("fastdil", importer):
                yield importer, name


def sort_each_folder(pairs):
    """Raises CycleError unless the files and subfolders of each folder can be put in order."""
    graph = defaultdict(set)
    for pair in pairs:
        importer, imported = (f"{name}.__init__".split(".") for name in pair)
        depth = next(i for i, (a, b) in enumerate(zip(importer, imported, strict=False)) if a != b) + 1
        graph[".".join(importer[:depth])].add(".".join(imported[:depth]))
    TopologicalSorter(graph).prepare()


def test_no_files_or_folders_import_each_other():
    sort_each_folder(imports(dict(sources())))


@pytest.mark.parametrize(
    "back",
    [
        "from fastdil.a import one",
        "def later():\n    from fastdil.a.two import name",
        "import_module('fastdil.a.two')",
        "import_module(f'fastdil.a.{name}'); name = 'two'",
    ],
)
def test_a_circle_is_found(back):
    modules = {"fastdil.a.one": "import fastdil.b", "fastdil.a.two": "", "fastdil.b": back}
    with pytest.raises(CycleError):
        sort_each_folder(imports(modules))


def test_no_test_imports_another():
    files = ROOT.glob("tests/**/*.py")
    is_test = re.compile(r"tests\.(\w+\.)*(test|slow)_").match
    assert not [file.name for file in files if any(map(is_test, names_in(file.read_text())))]
