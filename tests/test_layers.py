"""The import graph is acyclic, and no module imports from a higher layer."""

import ast
from graphlib import TopologicalSorter

import pytest

from tests.helpers import ROOT

LAYERS = (
    "errors utils callbacks config audio data features nets checkpoint training inference explain "
    "evaluation reports api cli __main__"
)
# Model.explain and Model.predict(summary=...) import their implementations lazily.
ALLOWED_IMPORTS = {
    ("emocnn.inference.model", "emocnn.explain.occlusion"),
    ("emocnn.inference.model", "emocnn.api.predict"),
}


@pytest.fixture(scope="module")
def import_graph():
    """Map each module to the package modules that it imports, also inside functions."""
    graph = {}
    for path in (ROOT / "emocnn").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        graph[module] = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                graph[module] |= {node.module, *(f"{node.module}.{a.name}" for a in node.names)}
            elif isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
    del graph["emocnn"]  # Its exports are lazy.
    return {
        module: {name for name in names & graph.keys() if (module, name) not in ALLOWED_IMPORTS}
        for module, names in graph.items()
    }


def get_layer(module):
    return module.split(".")[1]


def test_every_module_belongs_to_a_layer(import_graph):
    assert set(map(get_layer, import_graph)) == set(LAYERS.split())


def test_no_module_imports_from_a_higher_layer(import_graph):
    ranks = {layer: index for index, layer in enumerate(LAYERS.split())}
    violations = [
        (module, imported)
        for module, imports in import_graph.items()
        for imported in imports
        if ranks[get_layer(imported)] > ranks[get_layer(module)]
    ]
    assert not violations


def test_import_graph_is_acyclic(import_graph):
    TopologicalSorter(import_graph).prepare()  # Raises CycleError.
