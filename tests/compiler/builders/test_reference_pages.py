import re
import runpy
from pathlib import Path

from support import check, check_declined, normal, single

import qnn_ep

DOCS = Path(__file__).parents[3] / "docs"


def test_operator_reference_is_current():
    expected = runpy.run_path(DOCS / "generate_operators.py")["render"]()
    page = (DOCS / "operators.md").read_text(encoding="utf-8")
    assert page == expected, "run: python docs/generate_operators.py"


def test_example_builder_puts_its_operator_on_the_backend(backend):
    attributes = {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, -1.0], "domain": "ai.onnx.ml"}
    model = single("Scaler", normal(4, 3), **attributes)
    check_declined(model, "no builder", backend_type=backend)
    example = {"__name__": "example"}
    exec(re.search(r"```python\n(.*?)```", (DOCS / "builders.md").read_text(), re.S)[1], example)
    try:
        check(model, backend_type=backend)
    finally:
        qnn_ep.remove_builder(example["scaler"])


def test_documented_emitter_methods_exist():
    names = set(re.findall(r"`b\.(\w+)\(", (DOCS / "builders.md").read_text()))
    assert names
    assert names <= set(dir(qnn_ep.Emitter))
