"""What a session writes from a model's weights is no more readable than the model."""

import os

import onnx
import onnxruntime as ort
import pytest
from support import normal, single

import qnn_ep


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def model(tmp_path):
    proto = single("MatMul", normal(4, 64), normal(64, 64), inputs=1).proto()
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").chmod(0o644)
    return tmp_path / "model.onnx"


def modes(folder):
    return {file.stat().st_mode & 0o777 for file in folder.rglob("*") if file.is_file()}


PRIVATE_FILES = [(None, 0o644), ("model.onnx", 0o600), ("weights", 0o600)]


@pytest.mark.parametrize(("private", "mode"), PRIVATE_FILES)
def test_the_cache_follows_the_models_files(model, tmp_path, private, mode):
    if private:
        model.with_name(private).chmod(0o600)
    qnn_ep.session(model, cache_dir=tmp_path / "cache")
    assert {file.suffix for file in (tmp_path / "cache").iterdir()} == {".qnn", ".outline"}
    assert modes(tmp_path / "cache") == {mode}


def test_so_does_the_cache_of_a_shape_that_comes_later(tmp_path):
    m = single("MatMul", normal(4, 64), normal(64, 64))
    proto = m.proto()
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    onnx.save(proto, tmp_path / "model.onnx")
    qnn_ep.session(tmp_path / "model.onnx", cache_dir=tmp_path / "cache").run(None, m.feed)
    assert modes(tmp_path / "cache") == {0o644}


def test_the_cache_of_a_model_in_memory_is_private(tmp_path):
    qnn_ep.session(single("MatMul", normal(4, 64), normal(64, 64)).bytes(), cache_dir=tmp_path)
    assert modes(tmp_path) == {0o600}


@pytest.mark.parametrize(("private", "mode"), PRIVATE_FILES[:2])
@pytest.mark.parametrize(
    "keys", [(), ("context_embed_mode",), ("share_ep_contexts", "stop_share_ep_contexts")], ids=str
)
def test_a_compiled_model_follows_them_too(model, tmp_path, keys, private, mode):
    if private:
        model.chmod(0o600)
    (tmp_path / "out").mkdir()
    options = ort.SessionOptions()
    options.add_session_config_entry("ep.context_file_path", str(tmp_path / "out/compiled.onnx"))
    for key in ("context_enable", *keys):
        options.add_session_config_entry(f"ep.{key}", "1")
    qnn_ep.session(model, options)
    assert modes(tmp_path / "out") == {mode}


def test_dumps_are_for_their_owner_alone(model, tmp_path):
    folders = {key: tmp_path / key for key in ("json_qnn_graph_dir", "dump_qnn_ir_dlc_dir")}
    with qnn_ep.record(tmp_path / "dump"):
        qnn_ep.session(model, dump_json_qnn_graph=True, dump_qnn_ir_dlc=True, **folders)
    assert [modes(folder) for folder in (tmp_path / "dump", *folders.values())] == [{0o600}] * 3
