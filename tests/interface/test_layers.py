"""Imports run one way."""

import ast
import graphlib
from pathlib import Path

import jboot

LAYERS = [
    {"tuning", "version"},
    {"_core"},
    {"stats", "datasets"},
    {"_resampling"},
    {"schemes", "_simulation"},
    {"_robust"},
    {"bandwidth"},
    {"smoothing"},
    {"plot", "formula", "sklearn"},
]
ROOT = Path(jboot.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in ROOT.rglob("[!_]*.py")
}


def list_imports(tree):
    names = {
        f"{node.module}{suffix}".removeprefix("jboot.")
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jboot")
        for suffix in ["", *(f".{alias.name}" for alias in node.names)]
    }
    return names & set(MODULES)


def get_layer(module):
    return next(k for k, members in enumerate(LAYERS) if module.split(".")[0] in members)


def test_no_module_imports_a_higher_layer_or_joins_a_cycle():
    graph = {name: list_imports(tree) for name, tree in MODULES.items()}
    assert not [(a, b) for a, used in graph.items() for b in used if get_layer(b) > get_layer(a)]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)
