"""No command writes over what it reads, or replaces a link or a special file."""

import os
import stat

import numpy as np
import onnx
import pytest
from support import Model, assert_outputs, normal, open_session, reference

import qnn_ep
from qnn_ep.cli import main

X = normal(4, 16)


@pytest.fixture
def model(tmp_path, monkeypatch):
    """In the working folder: `m.onnx`, its weights `m.data`, and the inputs `x.npz`."""
    monkeypatch.chdir(tmp_path)
    m = Model()
    m.MatMul(m.MatMul(m.input(X), normal(16, 16)), normal(16, 8), name="last")
    save_apart(m, "m.onnx", "m.data")
    np.savez("x.npz", x0=X)
    return m


def save_apart(m, path, data):
    onnx.save(m.proto(), path, save_as_external_data=True, location=data, size_threshold=0)


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("out", ["m.onnx", "m.data", "x.npz", "link"])
@pytest.mark.parametrize("name", ["run", "compile", "report"])
def test_an_output_that_is_an_input_is_refused(model, tmp_path, capfd, name, out):
    (tmp_path / "link").symlink_to("m.data")
    before = contents(tmp_path)
    assert main([name, "m.onnx", "--inputs", "x.npz", "--out", out]) == 2
    assert "would overwrite" in capfd.readouterr().err
    assert contents(tmp_path) == before


def test_weights_that_stay_on_the_cpu_do_not_take_the_name_of_the_originals(model, tmp_path):
    save_apart(model, "original.onnx", "new.onnx.data")
    before = contents(tmp_path)
    qnn_ep.compile_model("original.onnx", "new.onnx", cpu_nodes="last")
    assert before.items() <= contents(tmp_path).items()
    assert_outputs(open_session("new.onnx", allow_cpu=True), model.feed, reference(model))


def test_a_link_and_a_fifo_stay_and_get_the_content(model, tmp_path):
    (tmp_path / "link.npz").symlink_to("real.npz")
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        assert [main(["run", "m.onnx", "--out", out]) for out in ("link.npz", "pipe")] == [0, 0]
        assert pipe.read().startswith(b"PK")
    assert stat.S_ISFIFO((tmp_path / "pipe").lstat().st_mode)
    assert (tmp_path / "link.npz").is_symlink()
    assert np.load("real.npz")["last_out0"].shape == (4, 8)


@pytest.mark.parametrize(("out", "written"), [("build/", "build/m_ctx.onnx"), ("bare", "bare")])
def test_compile_takes_a_folder_or_a_name_without_a_suffix(model, tmp_path, out, written):
    assert main(["compile", "m.onnx", "--out", out]) == 0
    assert_outputs(open_session(tmp_path / written), model.feed, reference(model))


def test_a_model_in_the_layout_of_a_hubs_cache_is_compared(model, tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    for name, blob in (("m.onnx", "aa"), ("m.data", "bb")):
        (tmp_path / name).rename(f"blobs/{blob}")
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    assert qnn_ep.compare("snapshot/m.onnx").sqnr_db > 50


def test_a_damaged_compressed_npz_is_one_line(model, tmp_path, capfd):
    np.savez_compressed("x.npz", x0=X)
    data = (tmp_path / "x.npz").read_bytes()
    (tmp_path / "x.npz").write_bytes(data[:56] + b"\xff" * 20 + data[76:])
    assert main(["run", "m.onnx", "--inputs", "x.npz"]) == 2
    assert "cannot read 'x.npz'" in capfd.readouterr().err
