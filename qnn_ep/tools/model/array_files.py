"""Reads arrays from the files that people have, and writes them."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from qnn_ep._util.files import Sources, check_readable
from qnn_ep.errors import InputError
from qnn_ep.ir.tensor import Array
from qnn_ep.tools.model.files import FilePath, output_file


def load_arrays(path: FilePath) -> dict[str, Array]:
    """Read a .npz, a .npy, a .pb or an ONNX test-data folder. Nameless arrays get `arr_N`."""
    path = Path(path).expanduser()
    if path.is_dir():
        return _load_test_data(path)
    check_readable(path, "inputs")
    if path.suffix.lower() == ".pb":
        return dict([_load_tensor(path, 0)])
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"arr_0": loaded}
        with loaded:
            return {name: np.asarray(loaded[name]) for name in loaded.files}
    except Exception as error:  # Damage shows in zipfile, in zlib, or in the header's parser.
        detail = "it holds Python objects, or is no NumPy file" if "pickle" in str(error) else error
        raise InputError(f"cannot read '{path}' as .npz or .npy: {detail}") from None


def _load_test_data(folder: Path) -> dict[str, Array]:
    for place in (folder, folder / "test_data_set_0"):
        numbered = {
            int(found[1]): file
            for file in place.glob("input_*.pb")
            if (found := re.fullmatch(r"input_(\d+)", file.stem))
        }
        if numbered:
            return dict(_load_tensor(numbered[index], index) for index in sorted(numbered))
    raise InputError(f"the folder '{folder}' has no input_0.pb")


def _load_tensor(path: Path, index: int) -> tuple[str, Array]:
    import onnx

    try:
        tensor = onnx.load_tensor(path)
        return tensor.name or f"arr_{index}", onnx.numpy_helper.to_array(tensor)
    except Exception as error:  # Protobuf and onnx raise many kinds.
        raise InputError(f"'{path}' is not an ONNX tensor: {error}") from None


def save_arrays(path: Path, arrays: Mapping[str, Array], sources: Sources = ()) -> None:
    # Not `np.savez`, whose own keywords an array's name could be.
    with output_file(path, sources) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array)
