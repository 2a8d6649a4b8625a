import importlib
import pkgutil
import runpy
from collections import Counter
from pathlib import Path

import pytest
from support import normal, open_session, single

from qnn_ep import OptionError, compiler
from qnn_ep.compiler import pipeline
from qnn_ep.compiler.fusions.matcher import Fusion
from qnn_ep.compiler.quantize.fold_qdq import unsigned_edges
from qnn_ep.compiler.registry import builtin_builders
from qnn_ep.compiler.rule import FINAL, LEGALIZE, OPTIMIZE, Rule, Step
from qnn_ep.options import parse_options

TESTS = Path(__file__).parent


def test_everything_that_is_declared_has_one_place_in_the_pipeline():
    names = (module.name for module in pkgutil.walk_packages(compiler.__path__, "qnn_ep.compiler."))
    modules = map(importlib.import_module, names)
    declared = {x for m in modules for x in vars(m).values() if isinstance(x, Step | Fusion)}
    stages = {
        LEGALIZE: [*pipeline.LEGALIZING, unsigned_edges],
        OPTIMIZE: pipeline.OPTIMIZATIONS,
        FINAL: pipeline.FINAL,
    }
    listed = Counter([*pipeline.FUSIONS, *(step for steps in stages.values() for step in steps)])
    assert listed == Counter(declared)
    for stage, steps in stages.items():
        assert all(step.stage is stage for step in steps if isinstance(step, Rule))


def test_no_builder_depends_on_the_order_of_imports():
    keys = Counter((builder.op, builder.domain, builder.since) for builder in builtin_builders())
    assert [key for key, times in keys.items() if times > 1] == []


@pytest.mark.parametrize("rule", pipeline.WORKAROUNDS, ids=lambda rule: rule.name)
def test_a_workaround_has_a_test_in_the_file_named_after_its_own(rule):
    module = rule.function.__module__.rpartition(".")[2]
    text = (TESTS / "workarounds" / f"test_{module}.py").read_text()
    assert f'"{rule.name}"' in text or f"def test_{rule.name}" in text


def optimizations(given):
    return {step.name for step in pipeline.chosen_optimizations(parse_options({"rewrites": given}))}


def workarounds_off(given):
    return pipeline.disabled_workarounds(parse_options({"disable_quirks": given}))


def test_the_later_name_holds():
    assert optimizations("-all") == optimizations("tile_rows,-all") == set()
    assert optimizations("-ALL, Tile_Rows") == {"tile_rows"}
    assert optimizations("all") == optimizations("")
    assert optimizations("") == {
        s.name for s in pipeline.OPTIMIZATIONS if s not in pipeline.TIDYING
    }
    assert optimizations("") - optimizations("-tile_rows") == {"tile_rows"}
    assert workarounds_off("all") == pipeline.WORKAROUNDS
    assert len(workarounds_off("all,-edge_pad")) == len(pipeline.WORKAROUNDS) - 1


@pytest.mark.parametrize(
    ("option", "value", "meant"),
    [("rewrites", "-tile_row", "tile_rows"), ("disable_quirks", "edgepad", "edge_pad")],
)
def test_a_misspelt_name_is_an_error(option, value, meant):
    with pytest.raises(OptionError, match=rf"'{value}' for option '{option}'.*'{meant}'"):
        open_session(single("Relu", normal(4)), **{option: value})


def test_the_manual_has_the_current_table():
    script = runpy.run_path(str(TESTS.parents[1] / "docs" / "generate_optimizations.py"))
    assert script["render"]() == script["PAGE"].read_text(encoding="utf-8")
