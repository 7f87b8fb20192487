"""Imports point one way."""

import ast
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from itertools import takewhile

import pytest

from tests.helpers import ROOT

PACKAGE = ROOT / "sb3_ppo_variants"
# From the top down. Modules that lie directly in the package form the last layer.
PACKAGES = "cli studies reports runs config algorithms training engines objectives policies envs"
LAYERS = [*([name] for name in PACKAGES.split()), [path.stem for path in PACKAGE.glob("[!_]*.py")]]


def imported_names(source, package=None):
    """Wherever they stand: inside functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports_within(folder):
    """Pairs of dotted paths below the package. Its own `__init__` only hands names on, from any layer."""
    for file in folder.rglob("*.py"):
        path = file.relative_to(folder).with_suffix("").parts
        for name in imported_names(file.read_text("utf-8"), ".".join([folder.name, *path[:-1]])):
            top, *target = name.split(".")
            if top == folder.name and path[0] not in ("__init__", "__main__") and target != ["__version__"]:
                yield path, tuple(target)


def upward(imports, layers):
    """A name that is in no layer, such as one of the package's own exports, counts as above them all."""
    depth = {name: index for index, names in enumerate(layers) for name in names}
    return [(source, target) for source, target in imports if depth.get(target[0], -1) < depth[source[0]]]


def cycles(imports):
    """Among the modules and subpackages of each package."""
    graphs = defaultdict(lambda: defaultdict(set))
    for source, target in imports:
        shared = len([*takewhile(lambda pair: pair[0] == pair[1], zip(source, target, strict=False))])
        if shared < min(len(source), len(target)):
            graphs[source[:shared]][source[shared]].add(target[shared])
    for package, graph in graphs.items():
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            yield package, error.args[1]


IMPORTS = list(imports_within(PACKAGE))


def test_each_part_of_the_package_has_a_layer():
    present = {path.stem for path in PACKAGE.iterdir() if not path.name.startswith(("_", ".", "py.typed"))}
    assert {name for names in LAYERS for name in names} == present


def test_no_module_imports_from_a_layer_above_it():
    assert len(IMPORTS) > 500
    assert upward(IMPORTS, LAYERS) == []


def test_no_package_has_a_cycle_inside_it():
    assert list(cycles(IMPORTS)) == []


def test_neither_engine_imports_the_other():
    engines = {("engines", "eager"), ("engines", "fused")}
    assert [(source, target) for source, target in IMPORTS if {source[:2], target[:2]} == engines] == []


@pytest.mark.parametrize(
    "line", ["import app.top.a", "from app import top", "from ..top import a", "def f():\n    from app.top.a import x"]
)
def test_the_checks_see_each_kind_of_import(line, tmp_path):
    for name, source in {"top/a.py": "from app.low import b", "low/b.py": line}.items():
        (tmp_path / "app" / name).parent.mkdir(parents=True)
        (tmp_path / "app" / name).write_text(source)
    imports = list(imports_within(tmp_path / "app"))
    assert [source for source, _ in upward(imports, [["top"], ["low"]])] == [("low", "b")]
    assert len(list(cycles(imports))) == 1
