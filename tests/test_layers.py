"""The package has the shape that docs/architecture.md gives it."""

import ast
import re
from pathlib import Path

import networkx

import mlnood

ROOT = Path(__file__).parents[1]
# These start with an underscore, but named tuples and notebooks make them public.
PUBLIC = {"_replace", "_asdict", "_fields", "_make", "_repr_html_"}
PUBLIC |= {"_embedding_bag", "_embedding_bag_forward_only", "_unsafe_view"}  # torch's operators
PUBLIC |= {"_buffers"}  # which every torch module inherits


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


TREES = {
    module_name(path): ast.parse(path.read_text(encoding="utf-8"))
    for path in (ROOT / "mlnood").rglob("*.py")
}


def part_of(module):
    return module.removeprefix("mlnood.").partition(".")[0]


def imports(module):
    """Each (module, name) that it imports, also inside functions and for type checking."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "mlnood":
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                if node.module == "mlnood" and alias.name in mlnood._HOMES:
                    inner = f"mlnood.{mlnood._HOMES[alias.name]}"
                yield inner if inner in TREES else node.module, alias.name


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC


def is_own(node):
    """Whether an attribute is read from the object whose method is running."""
    return ast.unparse(node.value) in ("self", "cls", "super()")


def defined_names(module):
    """The methods, class attributes and instance attributes that a module defines."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node):
            yield node.attr


def test_a_part_imports_only_from_the_layers_above_it():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    lines = page.split("| Layer | Job |")[1].split("\n\n")[0].splitlines()[2:]
    layers = [re.findall(r"`(\w+)/?`", line.split("|")[1]) for line in lines]
    depth = {part: level for level, parts in enumerate(layers) for part in parts}
    upward = set()
    for module in TREES.keys() - {"mlnood", "mlnood.__main__"}:
        part = part_of(module)
        for other in {part_of(imported) for imported, _ in imports(module)} - {part}:
            if 0 < depth[other] >= depth[part]:
                upward.add((part, other))
    assert upward == set()


def test_no_files_import_each_other_in_a_circle():
    graph = networkx.DiGraph(
        (module, imported) for module in TREES for imported, _ in imports(module)
    )
    circles = [files for files in networkx.strongly_connected_components(graph) if len(files) > 1]
    assert circles == []


def test_private_state_stays_in_its_file():
    """A subclass in the same part may use what it inherits."""
    defined = {module: set(defined_names(module)) for module in TREES}
    trespasses = set()
    for module, tree in TREES.items():
        siblings = [other for other in TREES if part_of(other) == part_of(module)]
        inherited = set().union(*(defined[other] for other in siblings))
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                allowed = inherited if is_own(node) else defined[module]
                if node.attr not in allowed:
                    trespasses.add((module, ast.unparse(node)))
        trespasses |= {(module, name) for _, name in imports(module) if is_private(name)}
    assert trespasses == set()
