"""Imports point one way, as docs/architecture.md lists the layers."""

import ast

from tests.helpers import ROOT

PACKAGE = ROOT / "sb3_ppo_variants"
LAYERS = ["cli", "experiments", "algorithms", "training", "engines", "objectives", "policies", "envs"]


def depth(parts):
    return LAYERS.index(parts[0]) if parts[0] in LAYERS else len(LAYERS)


def test_no_module_imports_from_a_layer_above_it():
    imports = [
        (file.relative_to(PACKAGE), node.module)
        for file in PACKAGE.rglob("*.py")
        if file.parent != PACKAGE or not file.name.startswith("__")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith(f"{PACKAGE.name}.")
    ]
    assert len(imports) > 100
    assert [(file, module) for file, module in imports if depth(module.split(".")[1:]) < depth(file.parts)] == []
