"""A model's inputs: fitted from the user's arrays, or drawn at random."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnxruntime as ort

from qnn_ep._util.files import check_readable
from qnn_ep._util.text import did_you_mean
from qnn_ep.errors import InputError
from qnn_ep.ir.source import DTYPES
from qnn_ep.ir.source.messages import data_locations
from qnn_ep.ir.tensor import Array, DType
from qnn_ep.options import Options
from qnn_ep.tools.model.array_files import load_arrays
from qnn_ep.tools.model.files import FilePath

Feed: TypeAlias = dict[str, Array]
InputSource: TypeAlias = Mapping[str, Any] | FilePath | None

_ORT_TYPE_NAMES = {"float": "float32", "double": "float64"}
# Keys that say only which input an array is for, by position.
_POSITIONAL_KEY = re.compile(r"(?:arr|input)_(\d+)")


@dataclass(frozen=True, slots=True)
class InputSpec:
    name: str
    dtype: DType
    shape: tuple[int | str, ...]  # A string is a symbol, and may be empty.

    @property
    def symbols(self) -> list[str]:
        return [size for size in self.shape if isinstance(size, str)]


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


def read_outline(model: Path | bytes) -> tuple[list[InputSpec], bool]:
    """The inputs of a model that is not open yet, and whether it has external data."""
    import onnx

    if isinstance(model, Path):
        check_readable(model, "model")
    content = model.read_bytes() if isinstance(model, Path) else model
    name = f"'{model}'" if isinstance(model, Path) else "the model"
    if content[4:8] == b"ORTM":
        raise InputError(
            f"{name} is in ONNX Runtime's .ort format, which cannot be edited; give the .onnx file "
            "that it was made from"
        )
    try:
        proto = onnx.load_model_from_string(content)
    except Exception as error:  # Protobuf raises its own kinds.
        raise InputError(f"{name} is not an ONNX model: {error}") from None
    constants = {tensor.name for tensor in proto.graph.initializer}
    specs = [
        InputSpec(
            info.name,
            DTYPES.get(info.type.tensor_type.elem_type, DTYPES[1]),
            tuple(
                dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
                for dim in info.type.tensor_type.shape.dim
            ),
        )
        for info in proto.graph.input
        if info.name not in constants
    ]
    return specs, any(data_locations(proto))


def settings_for(
    dims: Mapping[str, int] | None = None, config: Mapping[str, object] | None = None
) -> ort.SessionOptions:
    """With these dimensions fixed, and no log: failures are raised, and need not be printed."""
    settings = ort.SessionOptions()
    settings.log_severity_level = 4
    for name, size in (dims or {}).items():
        settings.add_free_dimension_override_by_name(name, size)
    for key, value in (config or {}).items():
        settings.add_session_config_entry(key, str(value))
    return settings


def given_arrays(inputs: InputSource) -> Mapping[str, Any] | None:
    return load_arrays(inputs) if isinstance(inputs, str | os.PathLike) else inputs


def planned_for(
    model: Path | bytes, arrays: Mapping[str, Any] | None, dims: Mapping[str, int], options: Options
) -> Options:
    """The options with which a dynamic model is planned for these sizes, and not for a guess."""
    if (arrays is None and not dims) or options.precompile_shapes:
        return options
    try:
        specs = read_outline(model)[0]
        feed = draw_inputs(specs, dims) if arrays is None else fit_inputs(specs, arrays)
    except InputError:  # Opening the model, or feeding it, says what is wrong.
        return options
    shapes = {spec.name: feed[spec.name].shape for spec in specs if spec.symbols}
    return replace(options, precompile_shapes=(shapes,)) if shapes else options


def fit_inputs(specs: Sequence[InputSpec], arrays: Mapping[str, Any]) -> Feed:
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
) -> Feed:
    """Seeded inputs. A symbolic size that `dims` does not give is 1.

    Integers are 0 or 1, which any index, mask or token id can be.
    """
    dims = dims or {}
    symbols = {symbol for spec in specs for symbol in spec.symbols if symbol}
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
