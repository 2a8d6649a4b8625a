"""Model inputs: read from the files that people have, fitted to a model, or drawn at random."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qnn_ep.errors import InputError
from qnn_ep.files import atomic_write, check_readable
from qnn_ep.options import did_you_mean
from qnn_ep.qnn.tensor import Array, DType

_ORT_TYPE_NAMES = {"float": "float32", "double": "float64"}
# Keys that say only which input an array is for, by position.
_POSITIONAL_KEY = re.compile(r"(?:arr|input)_(\d+)")


@dataclass(frozen=True, slots=True)
class InputSpec:
    name: str
    dtype: DType
    shape: tuple[int | str, ...]  # A string is a symbol, and may be empty.


def input_specs(session: Any) -> list[InputSpec]:
    """The inputs of an `onnxruntime.InferenceSession`."""
    specs = []
    for info in session.get_inputs():
        name = info.type.removeprefix("tensor(").removesuffix(")")
        if not re.fullmatch(r"u?int(8|16|32|64)|float(16)?|double|bool", name):
            raise InputError(f"input '{info.name}' is a {info.type}, which cannot be fed from here")
        shape = tuple("" if size is None else size for size in info.shape)
        specs.append(InputSpec(info.name, np.dtype(_ORT_TYPE_NAMES.get(name, name)), shape))
    return specs


def load_arrays(path: str | os.PathLike[str]) -> dict[str, Array]:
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
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        detail = "it holds Python objects, or is no NumPy file" if "pickle" in str(error) else error
        raise InputError(f"cannot read '{path}' as .npz or .npy: {detail}") from None


def _load_test_data(folder: Path) -> dict[str, Array]:
    for place in (folder, folder / "test_data_set_0"):
        numbered = {
            int(found[1]): file
            for file in place.glob("input_*.pb")
            if (found := _POSITIONAL_KEY.fullmatch(file.stem))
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


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    # Not `np.savez`, whose own keywords an array's name could be.
    with atomic_write(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array)


def fit_inputs(specs: Sequence[InputSpec], arrays: Mapping[str, Any]) -> dict[str, Array]:
    """Match arrays to inputs by name or position, and cast them where that is harmless."""
    names = [spec.name for spec in specs]
    by_name = {}
    for key, array in arrays.items():
        numbered = _POSITIONAL_KEY.fullmatch(key)
        if key not in names and not (numbered and int(numbered[1]) < len(names)):
            raise InputError(f"the model has no input '{key}'{did_you_mean(key, names)}")
        by_name[names[int(numbered[1])] if numbered and key not in names else key] = array
    if missing := [name for name in names if name not in by_name]:
        raise InputError(f"no array is given for the input {', '.join(map(repr, missing))}")
    return {spec.name: _fit(spec, np.asarray(by_name[spec.name])) for spec in specs}


def _fit(spec: InputSpec, array: Array) -> Array:
    # ONNX Runtime reports an unknown rank as a scalar's.
    if spec.shape and not (
        array.ndim == len(spec.shape)
        and all(isinstance(s, str) or s == n for s, n in zip(spec.shape, array.shape, strict=True))
    ):
        wanted = [size or "?" if isinstance(size, str) else size for size in spec.shape]
        raise InputError(f"input '{spec.name}' has shape {list(array.shape)}; expected {wanted}")
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            cast = array.astype(spec.dtype, order="C", copy=False)
        if array.dtype.kind == spec.dtype.kind == "f":  # Rounding is harmless; overflow is not.
            harmless = np.array_equal(np.isfinite(cast), np.isfinite(array))
        else:
            harmless = np.array_equal(cast, array)
        if harmless:
            return cast
    raise InputError(
        f"input '{spec.name}' is {array.dtype}, and casting it to {spec.dtype} would change it"
    )


def draw_inputs(
    specs: Sequence[InputSpec], dims: Mapping[str, int] | None = None, seed: int = 0
) -> dict[str, Array]:
    """Seeded inputs. A symbolic size that `dims` does not give is 1.

    Integers are 0 or 1, which any index, mask or token id can be.
    """
    dims = dims or {}
    symbols = {size for spec in specs for size in spec.shape if isinstance(size, str) and size}
    for name in dims.keys() - symbols:
        raise InputError(
            f"the model's inputs have no dimension '{name}'{did_you_mean(name, symbols)}"
        )
    rng = np.random.default_rng(seed)
    feed = {}
    for spec in specs:
        shape = [dims.get(size, 1) if isinstance(size, str) else size for size in spec.shape]
        if spec.dtype.kind == "f":
            values: Array = rng.standard_normal(shape)
        elif spec.dtype.itemsize == 1 and spec.dtype.kind != "b":  # Pixels, or quantized values.
            values = rng.integers(0, 128, shape)
        else:
            values = rng.random(shape) < 0.9
        feed[spec.name] = np.asarray(values, spec.dtype)
    return feed


def sqnr(expected: Array, actual: Array) -> float:
    """Signal over error in dB: infinite when equal, minus infinity when beyond comparison."""
    if expected.shape != actual.shape:
        return -np.inf
    with np.errstate(all="ignore"):
        signal, result = expected.astype(np.float64), actual.astype(np.float64)
        differs = (signal != result) & ~(np.isnan(signal) & np.isnan(result))
        if not differs.any():
            return np.inf
        power = np.square(signal[np.isfinite(signal)]).sum()
        ratio = float(10 * np.log10(power / np.square((signal - result)[differs]).sum()))
    return -np.inf if np.isnan(ratio) else ratio
