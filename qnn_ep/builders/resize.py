"""Resampling."""

from __future__ import annotations

from qnn_ep.lowering import Const, Emitter, Op, Tensor, builder, require


@builder("Resize", since=11)
def resize(
    b: Emitter,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Const | None = None,
    sizes: Const | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    if sizes is None or not sizes.size:
        assert scales is not None
        sizes = (scales * x.shape).astype(int)
    require(x.rank == 4 and tuple(sizes[:2]) == x.shape[:2], "only two spatial axes are resized")
    plain = mode == "linear" and not antialias and keep_aspect_ratio_policy == "stretch"
    require(plain and coordinate_transformation_mode == "align_corners", "only aligned corners")
    shape = x.shape[0], *sizes[2:], x.shape[1]
    y = b.emit(Op.ResizeBilinear, b.moveaxis(x, 1, -1), shape=shape, align_corners=True)
    return b.moveaxis(y, -1, 1)
