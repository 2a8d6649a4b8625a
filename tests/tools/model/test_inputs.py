import numpy as np
import onnx
import pytest

from qnn_ep import InputError
from qnn_ep.ir.sqnr import sqnr
from qnn_ep.tools.model.array_files import load_arrays
from qnn_ep.tools.model.inputs import InputSpec, draw_inputs, fit_inputs

SPECS = [InputSpec("ids", np.dtype("i8"), ("n", 2)), InputSpec("x", np.dtype("f4"), (2, 3))]
IDS, X = np.array([[1, 2]]), np.arange(6, dtype="f4").reshape(2, 3)


def assert_fits(arrays):
    feed = fit_inputs(SPECS, arrays)
    for name, want in (("ids", IDS), ("x", X)):
        np.testing.assert_array_equal(feed[name], want, strict=True)
        assert feed[name].flags.c_contiguous


def test_harmless_casts_and_any_memory_order(tmp_path):
    np.savez(tmp_path / "a.npz", ids=IDS.astype("i4"), x=np.asfortranarray(X, ">f8"))
    assert_fits(load_arrays(tmp_path / "a.npz"))


def test_nameless_arrays_go_by_position(tmp_path):
    np.savez(tmp_path / "a.npz", IDS, X)
    assert_fits(load_arrays(tmp_path / "a.npz"))
    np.save(tmp_path / "x.npy", X)
    assert (fit_inputs(SPECS[1:], load_arrays(tmp_path / "x.npy"))["x"] == X).all()


@pytest.mark.parametrize("names", [("ids", "x"), ("", "")])
def test_an_onnx_test_data_folder(tmp_path, names):
    folder = tmp_path / "test_data_set_0"
    folder.mkdir()
    for index, (array, name) in enumerate(zip((IDS, X), names, strict=True)):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), folder / f"input_{index}.pb")
    assert_fits(load_arrays(folder))
    assert_fits(load_arrays(tmp_path))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"ids": IDS + 0.5, "x": X}, "'ids' is float64.*would change it"),
        ({"ids": IDS, "x": X * np.float64(1e300)}, "'x' is float64.*would change it"),
        ({"ids": IDS, "x": X.T}, r"\[3, 2\]; expected \[2, 3\]"),
        ({"ids": IDS}, "no array is given for the input 'x'"),
        ({"idz": IDS, "x": X}, "no input 'idz'; did you mean 'ids'"),
    ],
)
def test_inputs_that_do_not_fit(arrays, message):
    with pytest.raises(InputError, match=message):
        fit_inputs(SPECS, arrays)


@pytest.mark.parametrize("content", [b"1,2,3\n", b"PK\x03\x04short", b"", b"<html></html>"])
def test_a_file_that_holds_no_arrays(tmp_path, content):
    (tmp_path / "a.npz").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.npz"):
        load_arrays(tmp_path / "a.npz")


def test_drawn_inputs_are_seeded_and_sized():
    first, second = (draw_inputs(SPECS, {"n": 5}) for _ in range(2))
    assert first["ids"].shape == (5, 2)
    np.testing.assert_array_equal(first["x"], second["x"], strict=True)


def test_sqnr():
    assert sqnr(X, X) == np.inf
    assert sqnr(X, X * 1.01) == pytest.approx(40, abs=0.01)
    assert sqnr(X, X * np.nan) == sqnr(X, X.T) == -np.inf
