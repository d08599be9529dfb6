"""The package's layering."""

import ast

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "softrl_jax"
# Each may import only those before it.
LAYERS = [
    *("errors", "runtime", "data", "objectives", "models", "policy", "tasks", "verifiers", "reporting", "training"),
    *("rewards", "sverl", "jobs", "recipes", "api", "cli"),
]


def imports(path):
    """Every module and name that a file imports, at any depth, as dotted paths."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", sorted(set(PACKAGE.iterdir()) - set(PACKAGE.glob("__*"))), ids=lambda path: path.stem)
def test_imports_run_one_way(path):
    found = {name for file in ([path] if path.is_file() else path.rglob("*.py")) for name in imports(file)}
    layers = {name.split(".")[1] for name in found if name.startswith("softrl_jax.")}
    assert layers <= set(LAYERS[: LAYERS.index(path.stem) + 1])
    assert path.stem == "recipes" or not any(name.startswith("ml_collections") for name in found)
