"""A module imports only from its own layer and those before it, as docs/architecture.md says."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def layers():
    rows = re.findall(r"^\| (\d+) \| (.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    return {name: int(layer) for layer, names in rows for name in re.findall(r"`(\w+)/?`", names)}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module == "qnn_ep":
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("qnn_ep."):
            yield node.module.split(".")[1]


def test_no_module_imports_from_a_later_layer():
    package, layer = ROOT / "qnn_ep", layers()
    wrong = set()
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        part = path.relative_to(package).parts[0].removesuffix(".py")
        wrong |= {
            f"{path.relative_to(package)} imports {other}"
            for other in imported_parts(path)
            if other in layer and other != part and layer[other] >= layer[part]
        }
    assert not wrong
