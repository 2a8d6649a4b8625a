"""`compile` with several shapes, and with a folder of onnxruntime-genai's."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper
from support import Model, assert_outputs, command, normal, reference
from support.checks import qualcomm_session

import qnn_ep

NO_CPU = {"session.disable_cpu_ep_fallback": 1}


def layer(path):
    m = Model()
    x = m.input(normal(1, 512), "x", ["rows", 512])
    m.MatMul(x, normal(512, 512, scale=0.05))
    m.save(path)
    return m


def compiled(*arguments):
    done = command("compile", *map(str, arguments), "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["compiled"]


def test_each_shape_gets_a_model_that_qualcomm_runs(tmp_path):
    m = layer(tmp_path / "m.onnx")
    results = compiled(tmp_path / "m.onnx", "--shapes", "rows=2; rows=5; rows=2", "--no-share")
    assert [each["checked_on"] for each in results] == ["seeded inputs"] * 2
    for rows in (2, 5):
        session = qualcomm_session(tmp_path / f"m_ctx_rows{rows}.onnx", NO_CPU)
        feed = {"x": normal(rows, 512)}
        assert_outputs(session, feed, reference(m, feed))


def test_shapes_store_their_weights_once(tmp_path):
    layer(tmp_path / "m.onnx")
    results = compiled(tmp_path / "m.onnx", "--shapes", "rows=8;rows=16;rows=32")
    (binary,) = tmp_path.glob("*.bin")
    assert {each["files"][1] for each in results} == {str(binary)}
    assert binary.stat().st_size < 1.5 * 2 * 512 * 512
    nodes = [onnx.load(each["files"][0]).graph.node[0] for each in results]
    graphs = {helper.get_node_attr_value(node, "partition_name").decode() for node in nodes}
    assert (len(graphs), graphs) == (3, {node.name for node in nodes})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [("rows=2;row=3", "did you mean 'rows'"), ("x=2x512", "a size for each"), ("rows", "expected")],
)
def test_one_bad_shape_writes_nothing(tmp_path, shapes, message):
    layer(tmp_path / "m.onnx")
    done = command("compile", str(tmp_path / "m.onnx"), "--shapes", shapes)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]


@pytest.fixture
def folder(tmp_path):
    """One layer, as the model builder writes it."""
    m = Model()
    ids = m.input(np.zeros((1, 1), "i8"), "input_ids", ["batch", "tokens"])
    mask = m.input(np.zeros((1, 1), "i8"), "attention_mask", ["batch", "total"])
    caches = [f"past_key_values.0.{part}" for part in ("key", "value")]
    past = [m.input(np.float32(0), name, ["batch", 1, "past", 16]) for name in caches]
    last, angles = m.Cast(m.Sub(m.ReduceSum(mask, [1]), 1), to=6), normal(64, 8)
    y, *_ = m.GroupQueryAttention(
        m.Gather(normal(50, 64), ids), None, None, *past, last,
        m.Cast(m.Gather(m.Shape(mask), 1), to=6), np.cos(angles), np.sin(angles),
        num_heads=2, kv_num_heads=1, do_rotary=1, domain="com.microsoft",
        outputs=["y", "present.0.key", "present.0.value"],
    )  # fmt: skip
    m.output(m.MatMul(y, normal(32, 50), outputs=["logits"]), "present.0.key", "present.0.value")
    model, path = m.proto(), tmp_path / "chat"
    for y in model.graph.output:
        shape = ["batch", "tokens", 50] if y.name == "logits" else ["batch", 1, "total", 16]
        y.CopyFrom(helper.make_tensor_value_info(y.name, onnx.TensorProto.FLOAT, shape))
    path.mkdir()
    onnx.save(model, path / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    decoder = {"filename": "model.onnx", "head_size": 16, "num_key_value_heads": 1}
    config = {"model": {"context_length": 64, "decoder": decoder}}
    (path / "genai_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    (path / "tokenizer.json").write_text("{}")
    return path


def test_a_genai_folder_takes_a_prompt_in_windows_and_then_tokens(folder):
    compiled(folder, "--dim", "prompt=4", "--dim", "context=16", "--no-share", "--no-cpu")
    out, ids = folder.with_name("chat_ctx"), np.arange(3, 11)[None]
    config = json.loads((out / "genai_config.json").read_text())["model"]
    assert (out / "tokenizer.json").exists()
    (stages,) = config["decoder"]["pipeline"]
    graphs = {name: qualcomm_session(out / x["filename"], NO_CPU) for name, x in stages.items()}
    names = stages["token"]["inputs"][1:3]
    empty = dict.fromkeys(names, np.zeros((1, 1, 0, 16), "f4"))
    whole = {"input_ids": ids, "attention_mask": np.ones_like(ids), **empty}
    (expected,) = ort.InferenceSession(folder / "model.onnx").run(["logits"], whole)

    cache, pad = dict.fromkeys(names, np.zeros((1, 1, 16, 16), "f4")), config["pad_token_id"]
    for name, start, end in [("prompt", 0, 4), ("prompt", 4, 6), ("token", 6, 7), ("token", 7, 8)]:
        window = [[*ids[0, start:end], pad, pad][:4]] if name == "prompt" else ids[:, start:end]
        lengths = {
            "past_seq_len": np.int32([[start + len(window[0]) - 1]]),
            "total_seq_len": np.int32([16]),
        }
        logits, *present = graphs[name].run(
            None, {"input_ids": np.array(window), **cache, **lengths}
        )
        cache = dict(zip(names, present, strict=True))
        np.testing.assert_allclose(logits[:, : end - start], expected[:, start:end], atol=0.05)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dim", "context=128"], "at most the model's 64"),
        (["--dim", "promt=4"], "did you mean 'prompt'"),
        (["--dim", "prompt=4", "--out", "chat"], "would overwrite"),
    ],
)
def test_bad_arguments_for_a_folder(folder, flags, message):
    before = sorted(folder.parent.rglob("*"))
    done = command("compile", "chat", *flags, cwd=folder.parent)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert sorted(folder.parent.rglob("*")) == before


def test_python_compiles_a_folder_and_keeps_it_private(folder):
    for file in folder.iterdir():
        file.chmod(0o600)
    out = folder.with_name("out")
    first = qnn_ep.compile_model(folder, out, dims={"prompt": 4, "context": 16})
    assert [x.files[0].name for x in (first, *first.others)] == ["prompt.onnx", "token.onnx"]
    assert {file.stat().st_mode & 0o777 for file in out.iterdir()} == {0o600}
