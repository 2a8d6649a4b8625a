"""`compile` for a chat model's folder, which onnxruntime-genai then runs on Qualcomm's provider."""

import json

import onnx
import pytest
from support import command, python
from support.chat import chat_folder

import qnn_ep

pytestmark = pytest.mark.slow

SIZES = {"prompt": 4, "context": 32}
CHATS = [
    [[3, 4, 5], 2],
    [[3, 4, 5, 6, 7, 8, 9, 10, 11], [12, 13], [14], 1],  # Several windows, and a system prompt.
    [[3, 4, 5, 6], 3, [7, 8, 9, 10, 11], 2, [12], 2],  # Each turn stops at a token not yet run.
    [list(range(3, 33)), 1],  # To the end of the context.
]


def compiled(folder, out, **keywords):
    given = {"dims": SIZES, "share_weights": False, "allow_cpu": False} | keywords
    first = qnn_ep.compile_model(folder, out, **given)
    results = first, *first.others
    assert all(x.checked_on and not x.repairs and not x.cpu_nodes for x in results)
    return results


def least_db(source, out):
    code = f"from support.chat import *; compare_chats({str(source)!r}, {str(out)!r}, {CHATS})"
    printed = python(code, env={"ORT_DISABLE_TELEMETRY": "1"})
    return min(json.loads(next(line for line in printed.splitlines() if line.startswith("["))))


@pytest.mark.parametrize(
    ("traits", "is_quantized"),
    [
        (["int4", "head_norms", "two_tables", "interleaved"], False),
        (["head_norms", "key_bias"], True),
        (["layer_norm", "partial", "window", "two_tables"], True),
        (["interleaved", "partial"], True),
    ],
    ids=str,
)
def test_a_chat_of_several_turns_is_right(tmp_path, traits, is_quantized):
    source = chat_folder(tmp_path / "chat", *traits)
    if is_quantized:
        qnn_ep.quantize_chat(source, tmp_path / "text.txt", source := tmp_path / "small", max_kl=1)
    compiled(source, tmp_path / "out")
    assert least_db(source, tmp_path / "out") > 25
    (node,) = onnx.load(tmp_path / "out" / "token.onnx").graph.node
    assert sum(name.endswith("new_rows") for name in node.output) == 4 == len(node.output) - 1


def test_a_model_is_cut_into_binaries_under_the_limit(tmp_path):
    source = chat_folder(tmp_path / "chat", layers=14, words=10_000)
    flags = "--dim", "prompt=4", "--dim", "context=32", "--no-share", "--max-binary-mb", "1"
    done = command("compile", source, *flags, "--json")
    assert done.returncode == 0, done.stderr
    result, out = json.loads(done.stdout), tmp_path / "chat_ctx"
    sizes = {file.name: file.stat().st_size for file in out.glob("*.bin")}
    assert {"prompt_2_qnn.bin", "token_2_qnn.bin", "head_2_qnn.bin"} <= sizes.keys()
    assert max(sizes.values()) <= 10**6
    parts = [x["estimate"] for x in result["compiled"] if "/prompt" not in x["files"][0]]
    step = result["token_step"]
    assert step["cycles"] == sum(part["cycles"] for part in parts) > step["floor"] > 0
    assert least_db(source, out) > 25


def test_prompt_and_token_share_a_binary_and_stay_private(tmp_path):
    source, out = chat_folder(tmp_path / "chat", "lengths_as_inputs", layers=1), tmp_path / "out"
    for file in source.iterdir():
        file.chmod(0o600)
    prompt, token, head = compiled(source, out, share_weights=True)
    assert [x.files[0].name for x in (prompt, token)] == ["prompt.onnx", "token.onnx"]
    assert prompt.files[1:] == token.files[1:] != head.files[1:]
    assert {file.stat().st_mode & 0o777 for file in out.iterdir()} == {0o600}
    shapes = {tuple(x.dims) for x in onnx.load(out / "embedding.onnx").graph.initializer}
    assert (1, 32, 1, 32) in shapes  # The source's rotary tables have 256 rows.
    assert not any(256 in shape for shape in shapes)


def test_a_chip_before_v73_shares_no_weights(tmp_path):
    source = chat_folder(tmp_path / "chat", layers=1)
    prompt, token, _ = compiled(source, tmp_path / "out", share_weights=True, soc_model="SM8450")
    assert prompt.files[1:] != token.files[1:]
    assert "cannot share weights" in token.notes[-1]


@pytest.mark.parametrize(("dims", "context"), [({}, "32"), ({"context": 64, "prompt": 4}, "64")])
def test_the_context_decides_between_two_rotary_tables(tmp_path, dims, context):
    source = chat_folder(tmp_path / "chat", "two_tables", layers=1)
    first, *_ = compiled(source, tmp_path / "out", dims=dims)
    assert first.sizes["context"] == context
    assert any("more than 32 tokens" in note for note in first.notes) == bool(dims)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dims": {"context": 512}}, "at most the model's 256"),
        ({"dims": {"promt": 4}}, "did you mean 'prompt'"),
        ({"out": "chat"}, "would overwrite"),
        ({"max_binary_mb": 4000}, "at most 3,000 MB"),
    ],
)
def test_bad_arguments(tmp_path, monkeypatch, keywords, message):
    chat_folder(tmp_path / "chat")
    monkeypatch.chdir(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(qnn_ep.InputError, match=message):
        qnn_ep.compile_model("chat", **{"out": "out"} | keywords)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("typed", ['"32"', "32.0", "true"])
def test_a_size_of_another_type_is_named(tmp_path, typed):
    config = chat_folder(tmp_path / "chat") / "genai_config.json"
    text = config.read_text().replace('"head_size": 32', f'"head_size": {typed}')
    config.write_text(text, "utf-8-sig")
    with pytest.raises(qnn_ep.InputError, match=f"head_size must be a whole number.* not {typed}"):
        qnn_ep.compile_model(config.parent, tmp_path / "out")
