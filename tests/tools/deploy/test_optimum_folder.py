"""A folder as Optimum exports it, run by the example's loop on Qualcomm's stock provider."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import normal

import qnn_ep
from qnn_ep.ir.source.cpu import cpu_session

LOOP = Path(__file__).parents[3] / "examples" / "seq2seq_loop.py"
SOURCE, TOKENS = "batch_size, encoder_sequence_length", "batch_size, decoder_sequence_length"
IDS, STATES = f"int64[{TOKENS}] input_ids", f"float[{SOURCE}, 32] encoder_hidden_states"
PAST = f"""float[batch_size, past_decoder_sequence_length, 32] "past_key_values.0.decoder.key",
    float[{SOURCE}, 32] "past_key_values.0.encoder.key" """
LOGITS = f'float[{TOKENS}, 50] logits, float[batch_size, total, 32] "present.0.decoder.key"'
CROSS = f'float[{SOURCE}, 32] "present.0.encoder.key"'
HEAD = """x = Gather(table, input_ids) new = MatMul(x, w) {own} = {append}
    all = Concat<axis=1>({cross}, {own}) keys = Transpose<perm=[0,2,1]>(all) s = MatMul(x, keys)
    p = Softmax(s) h = MatMul(p, all) {logits} = MatMul(h, head)"""


def first_step(logits, own, cross):
    step = HEAD.format(logits=logits, own=own, cross=cross, append="Identity(new)")
    return f"{cross} = MatMul(encoder_hidden_states, w) {step}"


def later_step(logits, own):
    append = 'Concat<axis=1>("past_key_values.0.decoder.key", new)'
    return HEAD.format(
        logits=logits, own=own, cross='"past_key_values.0.encoder.key"', append=append
    )


def save(path, text):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')
    weights = {
        "table": normal(50, 32),
        "w": normal(32, 32, scale=0.1),
        "head": normal(32, 50, seed=1),
    }
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x, name) for name, x in weights.items()
    )
    onnx.save(model, path)


@pytest.fixture
def export(tmp_path):
    (folder := tmp_path / "export").mkdir()
    (folder / "config.json").write_text(
        json.dumps({"decoder_start_token_id": 0, "eos_token_id": -1})
    )
    save(
        folder / "encoder_model.onnx",
        f"""(int64[{SOURCE}] input_ids) => (float[{SOURCE}, 32] last_hidden_state) {{
        x = Gather(table, input_ids) last_hidden_state = MatMul(x, w) }}""",
    )
    own, cross = '"present.0.decoder.key"', '"present.0.encoder.key"'
    body = first_step("logits", own, cross)
    save(folder / "decoder_model.onnx", f"({IDS}, {STATES}) => ({LOGITS}, {CROSS}) {{ {body} }}")
    body = later_step("logits", own)
    save(folder / "decoder_with_past_model.onnx", f"({IDS}, {PAST}) => ({LOGITS}) {{ {body} }}")
    results = "(float[?,?,?] a, float[?,?,?] b, float[?,?,?] c)"
    save(
        folder / "decoder_model_merged.onnx",
        f"""({IDS}, {STATES}, {PAST}, bool[1] use_cache_branch) => ({LOGITS}, {CROSS}) {{
        logits, {own}, {cross} = If(use_cache_branch) <
            then_branch = t () => {results} {{
                {later_step("a", "b")} c = Constant<value = float[0,1,32] {{}}>() }},
            else_branch = e () => {results} {{ {first_step("a", "b", "c")} }}> }}""",
    )
    return folder


def greedy_tokens(folder, ids, count):
    (states,) = cpu_session(folder / "encoder_model.onnx").run(None, {"input_ids": ids})
    decoder, tokens = cpu_session(folder / "decoder_model.onnx"), [0]
    for _ in range(count):
        feed = {"input_ids": np.array([tokens]), "encoder_hidden_states": states}
        tokens.append(int(decoder.run(["logits"], feed)[0][0, -1].argmax()))
    return tokens[1:]


@pytest.mark.parametrize("only_merged", [False, True])
def test_the_loop_gives_the_cpu_providers_tokens(export, tmp_path, only_merged):
    ids, out = np.array([[4, 9, 2, 30, 17]]), tmp_path / "out"
    expected = greedy_tokens(export, ids, 8)
    for name in ("decoder_model.onnx", "decoder_with_past_model.onnx") * only_merged:
        (export / name).unlink()
    first = qnn_ep.compile_model(
        export, out, dims={"encoder_sequence_length": "1..12"}, allow_cpu=False
    )
    assert [each.stock_sqnr_db > 40 for each in (first, *first.others)] == [True] * 3
    assert first.others[1].sizes["encoder_sequence_length"] == "1..12"
    np.savez(tmp_path / "x.npz", input_ids=ids)
    done = subprocess.run(
        [sys.executable, LOOP, out, tmp_path / "x.npz", "0"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout.splitlines()[-1].split()[:8] == list(map(str, expected)), done.stderr


def test_a_folder_is_not_compiled_over_itself_and_a_wrong_name_is_refused(export, tmp_path):
    with pytest.raises(qnn_ep.InputError, match="would overwrite"):
        qnn_ep.compile_model(export, export)
    with pytest.raises(qnn_ep.InputError, match="did you mean 'batch_size'"):
        qnn_ep.compile_model(export, tmp_path / "out", dims={"batchsize": 1})
