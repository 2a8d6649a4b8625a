"""A module imports only from its own layer and those before it, as docs/architecture.md says."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "qnn_ep"
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def layers():
    rows = re.findall(r"^\| (\d+) \| (.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    return {name: int(layer) for layer, names in rows for name in re.findall(r"`(\w+)/?`", names)}


def imports(module):
    """Also those inside functions, but not those that are only for annotations."""
    tree = ast.parse(MODULES[module].read_text())
    tree.body = [n for n in tree.body if "if TYPE_CHECKING" not in ast.unparse(n).split(":")[0]]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("qnn_ep"):
            source = node.module.removeprefix("qnn_ep").lstrip(".")
            for alias in node.names:
                inner = f"{source}.{alias.name}".lstrip(".")
                yield from [name for name in (inner, source) if name in MODULES][:1]


def test_no_module_imports_from_a_later_layer():
    layer = {module: layers()[module.split(".")[0]] for module in MODULES}
    assert [(a, b) for a in MODULES for b in imports(a) if layer[b] > layer[a]] == []


def test_there_is_no_circle_of_imports():
    order = graphlib.TopologicalSorter({module: set(imports(module)) for module in MODULES})
    assert len(list(order.static_order())) == len(MODULES)


def test_the_layout_stays_small():
    assert len(set(layers().values())) <= 5
    assert len(list(PACKAGE.glob("*.py"))) <= 4
