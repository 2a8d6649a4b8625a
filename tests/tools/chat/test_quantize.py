"""`quantize` for a chat model's folder."""

import json

import numpy as np
import onnx
import pytest
from support import command, normal
from support.chat import HEAD, SHARED, chat_folder

import qnn_ep
from qnn_ep.ir.source.cpu import cpu_session
from qnn_ep.ir.sqnr import sqnr
from qnn_ep.tools.chat import cache_encoding, quantize
from qnn_ep.tools.chat.gptq import Gptq

pytestmark = pytest.mark.slow


def quantized(folder, **keywords):
    text, out = folder.with_name("text.txt"), folder.with_name("out")
    return qnn_ep.quantize_chat(folder, text, out, **keywords)


def logits(folder, ids):
    session = cpu_session(folder / "model.onnx")
    empty = {x.name: np.zeros((len(ids), SHARED, 0, HEAD), "f4") for x in session.get_inputs()}
    return session.run(["logits"], empty | {"input_ids": ids, "attention_mask": ids * 0 + 1})[0]


def test_the_report_is_that_of_the_written_model_on_other_text(tmp_path):
    folder = chat_folder(tmp_path / "chat")
    done = command("quantize", "chat", "--text", "text.txt", "--out", "out", "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    result, ids = json.loads(done.stdout), np.random.default_rng(1).integers(96, size=(4, 200))
    want, got = (
        x - np.logaddexp.reduce(x, -1, keepdims=True)
        for x in (logits(folder, ids), logits(tmp_path / "out", ids))
    )
    divergence = (np.exp(want) * (want - got)).sum(-1).mean()
    assert result["quality"]["kl_divergence"] == pytest.approx(divergence, rel=0.25)
    ops = [node.op_type for node in onnx.load(tmp_path / "out" / "model.onnx").graph.node]
    assert ops.count("MatMulNBits") == len(result["in_4_bits"]) > 0
    assert (tmp_path / "out" / "tokenizer.json").exists()


def test_a_lower_limit_gives_more_weights_8_bits(tmp_path):
    folder = chat_folder(tmp_path / "chat")
    loose, wide = quantized(folder, max_kl=1), quantized(folder, weights=8)
    assert (len(loose.in_8_bits), wide.in_4_bits) == (1, ())
    assert wide.quality.kl_divergence < loose.quality.kl_divergence / 20
    between = quantized(folder, max_kl=loose.quality.kl_divergence * 0.7)
    assert between.ok
    assert 0 < len(between.in_4_bits) < len(loose.in_4_bits)


def test_past_the_limit_nothing_is_written(tmp_path):
    chat_folder(tmp_path / "chat")
    flags = "--text", "text.txt", "--out", "out", "--max-kl", "1e-9"
    done = command("quantize", "chat", *flags, cwd=tmp_path)
    assert (done.returncode, "past the limit" in done.stdout) == (1, True)
    assert not list(tmp_path.glob("out/*"))


def test_gptq_beats_plain_rounding_and_gives_lpbq():
    x, w = normal(2000, 24) @ normal(24, 256) + normal(2000, 256), normal(256, 40)
    plain, fitted = (Gptq(h).in_4_bits(w) for h in (np.eye(256, dtype="f4"), x.T @ x))
    assert sqnr(x @ w, x @ fitted.values()) > sqnr(x @ w, x @ plain.values()) + 6
    assert (fitted.steps.min(), fitted.steps.max()) == (-8, 7)
    fractions = (fitted.scales / fitted.scales.max(0))[..., None] * np.arange(1, 17)
    assert np.isclose(fractions, np.rint(fractions), atol=1e-4).all(0).any(-1).all()


@pytest.mark.parametrize(
    ("trait", "module", "name", "off"),
    [
        ("massive", quantize, "rotated", lambda decoder, store: decoder),
        ("key_bias", cache_encoding, "_WORTHWHILE", 0),
    ],
)
def test_outliers_do_not_take_the_range(tmp_path, monkeypatch, trait, module, name, off):
    folder = chat_folder(tmp_path / "chat", trait)
    divergence = quantized(folder, weights=8, max_kl=9).quality.kl_divergence
    monkeypatch.setattr(module, name, off)
    assert divergence < quantized(folder, weights=8, max_kl=9).quality.kl_divergence / 4


def test_text_from_windows_gives_the_same_model(tmp_path):
    folder, text = chat_folder(tmp_path / "chat"), tmp_path / "text.txt"
    text.write_text(lines := text.read_text().replace("w7 ", "w7\n"))
    plain = quantized(folder, weights=8).quality
    text.write_text(lines, "utf-8-sig", newline="\r\n")
    assert quantized(folder, weights=8).quality == plain


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"w1 w2 " * 9, "has only"),
        ("w1 w2".encode("utf-16"), "not text in UTF-8"),
    ],
)
def test_bad_text(tmp_path, content, message):
    folder = chat_folder(tmp_path / "chat")
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(qnn_ep.InputError, match=message):
        quantized(folder)


@pytest.mark.parametrize(
    ("traits", "flags", "message"),
    [
        (["int4"], ["--text", "text.txt", "--out", "out"], "-p fp32"),
        ([], ["--text", "text.txt", "--out", "chat"], "would overwrite"),
        ([], ["--out", "out"], "needs --text"),
        ([], ["--text", "text.txt", "--out", "out", "--min-sqnr", "3"], "does not go with"),
    ],
)
def test_bad_arguments(tmp_path, traits, flags, message):
    chat_folder(tmp_path / "chat", *traits)
    done = command("quantize", "chat", *flags, cwd=tmp_path)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
