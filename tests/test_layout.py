"""Imports point one way, as docs/architecture.md lists the parts."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "bifurdgl"
PARTS = """__main__ __init__ cli train datasets init optim theory filters nn spectrum ops reference
graph activations bases runtime checks"""
TOP_DOWN = PARTS.split()


def imported_parts(path):
    depth = len(path.relative_to(PACKAGE).parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from (name.split(".")[0] for name in names if name != "__version__")


def test_imports_point_down():
    upward = [
        (str(path.relative_to(PACKAGE)), part)
        for path in PACKAGE.rglob("*.py")
        for part in imported_parts(path)
        if TOP_DOWN.index(part) < TOP_DOWN.index(Path(path.relative_to(PACKAGE).parts[0]).stem)
    ]
    assert upward == []
