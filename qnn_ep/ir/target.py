"""What a graph is being built for."""

from __future__ import annotations

from dataclasses import dataclass

from qnn_ep.ir.chips import chip

BACKEND_KINDS = {2: "saver", 3: "cpu", 6: "htp", 9: "ir"}
BACKEND_IDS = {kind: number for number, kind in BACKEND_KINDS.items()}


@dataclass(frozen=True, slots=True)
class Target:
    backend: str  # "htp", "cpu", ...
    soc: int = 0
    arch: int = 0
    api_version: tuple[int, int, int] = (2, 0, 0)
    vtcm_limit: int = 0  # In MB, where a graph gets less than the chip has.
    weight_goal: str = "fastest"  # Or "smallest", for weights of a few bits.
    rounds_block_scales: bool = False  # They may be rounded to a faster form.
    is_on_device: bool = False
    fuses_activations: bool = True  # HTP may run one inside the op before it, less exactly.

    @property
    def vtcm_mb(self) -> int:
        return self.vtcm_limit or chip(self.soc).vtcm_mb

    @property
    def known_vtcm_mb(self) -> int:
        """0 for a chip that is not in our table."""
        return self.vtcm_mb if self.vtcm_limit or chip(self.soc).architecture else 0

    @property
    def is_htp(self) -> bool:
        """HTP computes floats in half precision."""
        return self.backend == "htp"

    @property
    def is_emulated(self) -> bool:
        return self.is_htp and not self.is_on_device
