"""Every tool takes any collection for an option that is a list."""

import pytest

import qnn_ep

NAMES = ["/block.0/Relu", "/block.1/Relu"]
COLLECTIONS = [list, tuple, set, iter, lambda names: dict.fromkeys(names).keys()]


@pytest.mark.parametrize("kind", COLLECTIONS, ids=["list", "tuple", "set", "iterator", "keys"])
def test_compile_model(mlp, tmp_path, kind):
    source = mlp(2).save(tmp_path / "m.onnx")
    compiled = qnn_ep.compile_model(source, tmp_path / "c.onnx", cpu_nodes=kind(NAMES))
    assert compiled.cpu_nodes.keys() >= set(NAMES)


def test_an_iterator_lasts_for_every_session_of_a_report(mlp, tmp_path):
    report = qnn_ep.report(mlp(2).bytes(), out=tmp_path / "r.html", cpu_nodes=iter(NAMES))
    assert {node.name for node in report.explanation.nodes if not node.partition} >= set(NAMES)
    assert {layer.name for layer in report.comparison.layers if not layer.partition} >= set(NAMES)
    assert {node.name for node in report.profile.nodes}.isdisjoint(NAMES)


def test_an_iterator_reaches_the_child_processes(mlp, tmp_path):
    source = mlp(2).save(tmp_path / "m.onnx")
    first = qnn_ep.compile_model(source, tmp_path / "c.onnx", socs=[57, 69], cpu_nodes=iter(NAMES))
    assert [x.cpu_nodes.keys() >= set(NAMES) for x in (first, *first.others)] == [True, True]
