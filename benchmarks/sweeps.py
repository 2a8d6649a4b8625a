"""The evidence for the compiler's thresholds: cycles with a form over cycles without, by size.

    python benchmarks/sweeps.py [NAME ...]

Each sweep forces one constant both ways, so it also shows the sizes at which the form is not used.
"""

from __future__ import annotations

import argparse
import importlib
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import sweep_models as models
from isolated import Died, run_isolated

SOCS = 52, 72
TIMEOUT_SECONDS = 120
HUGE = 1 << 40
OPTIONS = {"profiling_level": "basic", "worker_process": 0, "offload_graph_io_quantization": 0}


class Sweep(NamedTuple):
    constant: str  # Its module in `qnn_ep.compiler`, and its name.
    always: object  # The values with which the form is used at every size, and at none.
    never: object
    model: Callable[[int], bytes]
    unit: str
    sizes: Sequence[int]


SWEEPS = {
    "tile_rows": Sweep(
        "optimize.rows._LEAST_ROWS", 2, HUGE, models.wide_signal, "steps", (20, 28, 36, 68, 260)
    ),
    "16_bit_norms": Sweep(
        "optimize.rows._NORM_ELEMENTS", 0, HUGE, partial(models.quantized_encoder, bits=16),
        "tokens of 256", (16, 24, 32, 64, 128, 512),
    ),
    "8_bit_norms": Sweep(
        "optimize.rows._NORM_ROWS", 2, HUGE, partial(models.quantized_encoder, bits=8),
        "tokens of 256", (8, 16, 32, 64, 128, 512),
    ),
    "longer_float": Sweep(
        "optimize.effort._FLOAT_BOUND", HUGE, 0, models.encoder, "tokens of 384",
        (16, 32, 64, 128, 256, 512),
    ),
    "longer_quantized": Sweep(
        "optimize.effort._QUANTIZED_BOUND", HUGE, 0,
        partial(models.quantized_encoder, width=768, bits=8), "tokens of 768", (8, 32, 64, 128),
    ),
    "split_heads": Sweep(
        "optimize.attention._TOKENS", range(HUGE), (), models.attention, "tokens",
        (16, 32, 64, 128, 512, 1024, 2048),
    ),
    "stacked_queries": Sweep(
        "optimize.grouped_queries._FEW_QUERIES", HUGE, 0, models.grouped_queries, "queries",
        (1, 4, 16, 32, 128),
    ),
    "cache_queries": Sweep(
        "optimize.caches._FEW_QUERIES", HUGE, 0, models.cached_attention, "queries",
        (1, 4, 16, 32, 128),
    ),
    "cache_rows": Sweep(
        "optimize.caches._LONG_CACHE", 0, HUGE, partial(models.cached_attention, 1), "rows",
        (32, 64, 128, 256, 512, 2048),
    ),
    "shuffle_channels": Sweep(
        "optimize.columns._WIDEST_SHUFFLE", HUGE, 0, models.rotation, "channels",
        (32, 64, 128, 256, 512),
    ),
    "space_to_depth": Sweep(
        "optimize.phases._IMAGE_SIDE", 0, HUGE, models.stem, "pixels a side", (32, 64, 80, 224, 640)
    ),
    "strided_signal": Sweep(
        "optimize.phases._SIGNAL_CHANNELS", HUGE, 0, models.signal, "channels, stride 4",
        (1, 4, 8, 16, 32),
    ),
    "table_lookups": Sweep(
        "optimize.tables._LARGE_FLOAT", 0, HUGE, models.embedding, "rows of 256",
        (2048, 8192, 32768, 131072),
    ),
    "float_blocks": Sweep(
        "optimize.low_bit._FEW_ROWS", HUGE, 0, models.float_blocks, "rows", (1, 16, 64, 128, 256)
    ),
    "joined_gates": Sweep(
        "builders.recurrent._FEW_INPUT_WEIGHTS", HUGE, 0, models.recurrent, "inputs, 256 units",
        (64, 256, 512, 1024, 2048),
    ),
    "int16_weights": Sweep(
        "quantize.operands._SMALL_PRODUCT", HUGE, 0, models.wide_product, "rows of 32 by 32",
        (4, 16, 64, 256, 1024),
    ),
    "int16_kernels": Sweep(
        "quantize.operands._SMALL_CONVOLUTION", HUGE, 0, partial(models.wide_product, kernel=3),
        "pixels of 32 by 32", (16, 64, 256, 1024),
    ),
}  # fmt: skip


def ratio(job: tuple[str, int, int]) -> float:
    import qnn_ep
    from qnn_ep.api import provider_of
    from qnn_ep.backend.profile import ESTIMATED_CYCLES

    name, soc, size = job
    sweep, cycles = SWEEPS[name], []
    module_name, _, constant = sweep.constant.rpartition(".")
    module, model = importlib.import_module(f"qnn_ep.compiler.{module_name}"), sweep.model(size)
    usual = getattr(module, constant)
    for value in (sweep.always, sweep.never):
        setattr(module, constant, value)
        session = qnn_ep.session(model, soc_model=soc, **OPTIONS)
        events = provider_of(session).take_events()
        cycles.append(sum(event.value for event in events if event.type == ESTIMATED_CYCLES))
    setattr(module, constant, usual)
    return cycles[0] / cycles[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SWEEPS))
    names = parser.parse_args().names or list(SWEEPS)
    if unknown := set(names) - set(SWEEPS):
        parser.error(f"there is no sweep '{min(unknown)}'")
    results = {}
    for soc in SOCS:  # A process emulates one size of on-chip memory.
        jobs = [(name, soc, size) for name in names for size in SWEEPS[name].sizes]
        results |= run_isolated(ratio, jobs, os.cpu_count() or 1, TIMEOUT_SECONDS)
    for name in names:
        sweep = SWEEPS[name]
        print(f"\n{name}: {sweep.constant}")
        print(f"{sweep.unit:>20}" + "".join(f"{size:>8}" for size in sweep.sizes))
        for soc in SOCS:
            found = (results[name, soc, size] for size in sweep.sizes)
            cells = ("failed" if isinstance(each, Died) else f"{each:.2f}" for each in found)
            print(f"{f'SoC {soc}':>20}" + "".join(f"{cell:>8}" for cell in cells))


if __name__ == "__main__":
    main()
