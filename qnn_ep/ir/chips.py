"""Qualcomm's chips, by the numbers that QNN gives them, and what differs between them."""

from __future__ import annotations

from typing import NamedTuple

# HTP keeps a tensor in tiles of this many rows by this many channels, and works on whole tiles.
TILE_HEIGHT, TILE_DEPTH = 8, 32


class Chip(NamedTuple):
    number: int
    name: str
    vtcm_mb: int = 8  # On-chip memory, as the emulator has it.
    has_half: bool = True  # Without half precision, the emulator computes floats in float32.
    has_estimates: bool = False  # The compiler reports its cycle estimate.
    slow_8_bit_softmax: bool = False  # Its 16-bit Softmax is the faster one.
    has_wide_weights: bool = True


CHIPS = (
    Chip(30, "SM8350", vtcm_mb=4, has_half=False),
    Chip(32, "SM7350", vtcm_mb=2, has_half=False),
    Chip(34, "SM8325", vtcm_mb=4, has_half=False),
    Chip(35, "SM7325", vtcm_mb=2, has_half=False),
    Chip(36, "SM8450"),
    Chip(37, "SC8280X", vtcm_mb=4, has_half=False),
    Chip(38, "SM7315", vtcm_mb=2, has_half=False),
    Chip(39, "SA8295", has_half=False),
    Chip(41, "SM7450", vtcm_mb=2),
    Chip(42, "SM8475"),
    Chip(43, "SM8550", slow_8_bit_softmax=True),
    Chip(50, "SM6450", vtcm_mb=2),
    Chip(52, "SA8255", has_estimates=True, slow_8_bit_softmax=True),
    Chip(53, "SXR2230P"),
    Chip(54, "SM7475", vtcm_mb=4),
    Chip(57, "SM8650"),
    Chip(60, "SC8380XP", slow_8_bit_softmax=True),
    Chip(61, "SM7435", vtcm_mb=2),
    Chip(62, "SA8540", has_half=False, has_estimates=True),
    Chip(64, "SM7550", vtcm_mb=2),
    Chip(66, "QCS8550", slow_8_bit_softmax=True),
    Chip(67, "SA8620P"),
    Chip(68, "SM8635", vtcm_mb=4),
    Chip(69, "SM8750"),
    Chip(70, "SM7675", vtcm_mb=4),
    Chip(72, "SA8797", vtcm_mb=16, has_estimates=True),
    Chip(73, "SM7635", vtcm_mb=2),
    Chip(74, "SM6650", vtcm_mb=2),
    Chip(75, "SXR2330P"),
    Chip(77, "QCS9100", has_estimates=True, slow_8_bit_softmax=True),
    Chip(82, "QCS8300"),
    Chip(85, "SM8735"),
    Chip(86, "SM7750", vtcm_mb=4),
    Chip(87, "SM8850"),
    Chip(88, "SC8480XP"),
    # Of these, only the memory is known.
    *(Chip(n, str(n), vtcm_mb=2) for n in (45, 46, 58, 76, 78, 93, 100, 101, 115, 117)),
    *(Chip(n, str(n), vtcm_mb=4) for n in (0, 91, 95, 96, 102, 110, 111, 123)),
    Chip(103, "103", vtcm_mb=12),
    Chip(108, "108", vtcm_mb=3),
    Chip(114, "114", vtcm_mb=16),
)
SOC_NUMBERS = {each.name: each.number for each in CHIPS if not each.name.isdigit()}

# With no SoC named, the emulator models a chip that cannot finalize most float operators.
# So we name one, by the `htp_arch` option, where 0 is unset.
DEFAULT_ON_EMULATOR = SOC_NUMBERS["SC8380XP"]
EMULATED_BY_ARCHITECTURE = {0: DEFAULT_ON_EMULATOR, 68: 30, 69: 36, 73: 60, 75: 57, 79: 69, 81: 87}


def chip(number: int) -> Chip:
    return next((each for each in CHIPS if each.number == number), Chip(number, str(number)))


def with_estimates(wanted: Chip) -> Chip:
    """The chip itself, or one like it for which the compiler reports cycles."""
    alike = (each for each in (wanted, *CHIPS) if each.has_half == wanted.has_half)
    return next(each for each in alike if each.has_estimates)
