"""The sizes that a model is compiled for: from `dims`, from its inputs, and from `shapes`."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from qnn_ep._util.text import did_you_mean
from qnn_ep.errors import InputError, QnnWarning
from qnn_ep.options import kinds, parse_value
from qnn_ep.tools.deploy.writing import ModelToCompile
from qnn_ep.tools.model.files import files_read
from qnn_ep.tools.model.inputs import InputSource, InputSpec, fit_inputs, given_arrays, read_outline


def at_sizes(
    model: Path, out: Path, dims: Mapping[str, int], inputs: InputSource = None
) -> ModelToCompile:
    """The inputs give the sizes that `dims` does not."""
    (specs, has_external_data), arrays = read_outline(model), given_arrays(inputs)
    feed = None if arrays is None else fit_inputs(specs, arrays)
    pairs = (pair for s in specs if feed for pair in zip(s.shape, feed[s.name].shape, strict=False))
    seen = {symbol: size for symbol, size in pairs if isinstance(symbol, str) and symbol}
    sizes = seen | dict(dims)
    _check(specs, sizes)
    if differing := [name for name in seen if seen[name] != sizes[name]]:
        message = f"the inputs have another size for '{differing[0]}', so seeded ones are used"
        warnings.warn(message, QnnWarning, stacklevel=3)
        feed = None
    files, also_read = list(files_read(model)), list(files_read(inputs))
    return ModelToCompile(model, out, sizes, feed, files, also_read, has_external_data)


def at_each_shape(
    model: Path, out: Path, dims: Mapping[str, int], shapes: object
) -> list[ModelToCompile]:
    """Each file is named after its sizes."""
    sets = parse_value("shapes", shapes, kinds.SHAPE_SETS)
    if not sets or any(len(sizes) != 1 for each in sets for sizes in each.values()):
        raise InputError("--shapes takes a size for each dimension, as in 'tokens=32;tokens=128'")
    by_path = {}
    for each in sets:
        own = {name: size for name, (size,) in each.items()}
        name = re.sub(r"\W", "_", "_".join(f"{name}{size}" for name, size in sorted(own.items())))
        by_path[out.with_stem(f"{out.stem}_{name}")] = {**dims, **own}
    return [at_sizes(model, path, sizes) for path, sizes in by_path.items()]


def _check(specs: Sequence[InputSpec], dims: Mapping[str, int]) -> None:
    symbols = dict.fromkeys(symbol for spec in specs for symbol in spec.symbols)
    for name in dims.keys() - symbols.keys():
        raise InputError(f"the model has no dimension '{name}'{did_you_mean(name, symbols)}")
    if "" in symbols:
        name = next(spec.name for spec in specs if "" in spec.shape)
        raise InputError(
            f"the input '{name}' has an open dimension with no name; fix it first, as with "
            "`python -m onnxruntime.tools.make_dynamic_shape_fixed --input_name`"
        )
    if missing := [name for name in symbols if name not in dims]:
        flags = " ".join(f"--dim {name}=SIZE" for name in missing)
        raise InputError(f"a compiled model needs fixed shapes; add {flags}")
