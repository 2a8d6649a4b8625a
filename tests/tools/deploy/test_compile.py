"""`compile_model` does all that the command does."""

import onnx
import pytest
from support import Model, assert_outputs, normal, open_session, python, reference, single

import qnn_ep

pytestmark = pytest.mark.slow


@pytest.fixture
def layer(tmp_path):
    m = Model()
    m.MatMul(m.input(normal(3, 8), "x", ["rows", 8]), normal(8, 8))
    m.save(tmp_path / "m.onnx")
    return m


def test_a_script_with_no_main_guard_compiles_for_several_chips(layer, tmp_path):
    (tmp_path / "script.py").write_text(
        "import qnn_ep\nprint('started')\n"
        "first = qnn_ep.compile_model('m.onnx', 'c.onnx', dims={'rows': 3}, socs=['sm8650', 69])\n"
        "print(*(f'{x.files[0]}:{x.soc_model}' for x in (first, *first.others)))\n"
    )
    printed = python("import runpy; runpy.run_path('script.py', run_name='__main__')", cwd=tmp_path)
    assert printed.split() == ["started", "c_SM8650.onnx:57", "c_SM8750.onnx:69"]
    session = open_session(tmp_path / "c_SM8650.onnx", soc_model=57)
    assert_outputs(session, layer.feed, reference(layer))


def test_shapes_are_a_list_of_dicts(layer, tmp_path):
    shapes = [{"rows": 3}, {"rows": 5}]
    first = qnn_ep.compile_model(
        tmp_path / "m.onnx", tmp_path / "c.onnx", shapes=shapes, share_weights=False
    )
    assert [x.files[0].name for x in (first, *first.others)] == ["c_rows3.onnx", "c_rows5.onnx"]
    assert_outputs(open_session(first.files[0]), layer.feed, reference(layer))


def test_inputs_of_other_sizes_are_made_to_fit(layer, tmp_path):
    compiled = qnn_ep.compile_model(
        tmp_path / "m.onnx", tmp_path / "c.onnx", inputs=layer.feed, dims={"rows": 4}
    )
    assert (compiled.checked_on, compiled.sizes) == ("given inputs", {"rows": "4"})
    assert "cut off or repeated" in compiled.notes[0]


def test_a_copy_with_other_names_finds_its_binary_and_its_inputs(tmp_path):
    m, original, copy = Model(), tmp_path / "c.onnx", tmp_path / "elsewhere" / "c.onnx"
    m.Sub(m.MatMul(m.input(normal(4, 8), "x"), normal(8, 8)), m.input(normal(4, 8, seed=1), "b"))
    qnn_ep.compile_model(m.save(tmp_path / "m.onnx"), original)
    copy.parent.mkdir()
    onnx.save(onnx.compose.add_prefix(onnx.load(original), "p_"), copy)
    session = open_session(copy, config={"ep.context_file_path": original})
    assert_outputs(session, {f"p_{name}": x for name, x in m.feed.items()}, reference(m))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"socs": [57], "soc_model": 57}, "not both"),
        ({"socs": ["SM865O"]}, "did you mean"),
        ({"shapes": []}, "a size for each"),
    ],
)
def test_bad_arguments(layer, tmp_path, keywords, message):
    with pytest.raises(qnn_ep.InputError, match=message):
        qnn_ep.compile_model(tmp_path / "m.onnx", tmp_path / "c.onnx", **keywords)


def test_a_child_process_would_lack_the_users_builders(break_relu, tmp_path):
    break_relu()
    source = single("Relu", normal(4)).save(tmp_path / "m.onnx")
    with pytest.raises(qnn_ep.InputError, match="lacks your builders"):
        qnn_ep.compile_model(source, tmp_path / "c.onnx", socs=[57, 69])
