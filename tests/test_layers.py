"""Imports run one way, as docs/architecture.md says."""

import ast
import re
from pathlib import Path

import mlnood

ROOT = Path(__file__).parents[1]


def test_a_part_imports_only_from_the_layers_above_it():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    lines = page.split("| Layer | Job |")[1].split("\n\n")[0].splitlines()[2:]
    layers = [re.findall(r"`(\w+)/?`", line.split("|")[1]) for line in lines]
    depth = {part: level for level, parts in enumerate(layers) for part in parts}
    depth |= {name: depth[home] for name, home in mlnood._HOMES.items()}
    upward = set()
    for path in (ROOT / "mlnood").rglob("*.py"):
        part = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if part.startswith("__") or not isinstance(node, ast.ImportFrom):
                continue
            for alias in node.names:
                top, other, *_ = f"{node.module}.{alias.name}".split(".")
                if top == "mlnood" and other != part and 0 < depth[other] >= depth[part]:
                    upward.add((part, other))
    assert upward == set()
