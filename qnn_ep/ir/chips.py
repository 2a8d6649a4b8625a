"""Qualcomm's chips, by the numbers that QNN gives them, and what differs between them."""

from __future__ import annotations

import re
from typing import NamedTuple

# HTP keeps a tensor in tiles of this many rows by this many channels, and works on whole tiles.
TILE_HEIGHT, TILE_DEPTH = 8, 32


_WITHOUT_HALF = frozenset({
    45, 46, 50, 54, 58, 61, 64, 68, 70, 73, 74, 76, 78, 85, 86, 91, 95, 96, 100, 101, 102, 108, 110,
    111,
})  # fmt: skip


class Chip(NamedTuple):
    number: int
    name: str  # The part's, or else the number.
    architecture: int  # HTP's version. 0 if it is not known.
    products: tuple[str, ...] = ()
    vtcm_mb: int = 8  # On-chip memory, as the emulator has it.
    has_estimates: bool = False  # The compiler reports its cycle estimate.
    slow_8_bit_softmax: bool = False  # Its 16-bit Softmax is the faster one.

    @property
    def has_half(self) -> bool:
        """For v68 the emulator computes floats in float32. For the others it refuses them."""
        return self.architecture != 68 and self.number not in _WITHOUT_HALF

    @property
    def has_wide_weights(self) -> bool:
        """Whether it can multiply two 16-bit operands."""
        return self.architecture not in (68, 69)


def _snapdragon(*names: str) -> tuple[str, ...]:
    return tuple(f"Snapdragon {name}" for name in names)


# Of these, only the architecture and the memory are known.
_UNNAMED = {
    (0, 4): (0,),
    (68, 8): (63,),
    (73, 2): (76, 78, 100, 101),
    (73, 4): (91, 102),
    (73, 8): (89, 119, 120),
    (75, 8): (90,),
    (79, 8): (104, 105),
    (81, 2): (115, 117),
    (81, 3): (108,),
    (81, 4): (110, 111, 123),
    (81, 8): (92, 94, 99, 109),
    (85, 8): (112, 113),
    (85, 12): (103,),
    (85, 16): (114,),
}
CHIPS = (
    Chip(30, "SM8350", 68, _snapdragon("888", "888+"), vtcm_mb=4),
    Chip(32, "SM7350", 68, _snapdragon("780G"), vtcm_mb=2),
    Chip(34, "SM8325", 68, vtcm_mb=4),
    Chip(35, "SM7325", 68, _snapdragon("778G", "778G+"), vtcm_mb=2),
    Chip(36, "SM8450", 69, _snapdragon("8 Gen 1")),
    Chip(37, "SC8280X", 68, _snapdragon("8cx Gen 3"), vtcm_mb=4),
    Chip(38, "SM7315", 68, vtcm_mb=2),
    Chip(39, "SA8295", 68, ("SA8295P",)),
    Chip(41, "SM7450", 69, _snapdragon("7 Gen 1"), vtcm_mb=2),
    Chip(42, "SM8475", 69, _snapdragon("8+ Gen 1")),
    Chip(43, "SM8550", 73, _snapdragon("8 Gen 2"), slow_8_bit_softmax=True),
    Chip(45, "SXR1230P", 73, vtcm_mb=2),
    Chip(46, "SSG2115P", 73, vtcm_mb=2),
    Chip(50, "SM6450", 73, _snapdragon("6 Gen 1"), vtcm_mb=2),
    Chip(52, "SA8255", 73, has_estimates=True, slow_8_bit_softmax=True),
    Chip(53, "SXR2230P", 69, _snapdragon("XR2 Gen 2")),
    Chip(54, "SM7475", 69, _snapdragon("7+ Gen 2"), vtcm_mb=4),
    Chip(57, "SM8650", 75, _snapdragon("8 Gen 3")),
    Chip(58, "SSG2125P", 73, vtcm_mb=2),
    Chip(
        60, "SC8380XP", 73, (*_snapdragon("X Elite", "X Plus"), "SC8340XP"), slow_8_bit_softmax=True
    ),
    Chip(61, "SM7435", 73, _snapdragon("7s Gen 2"), vtcm_mb=2),
    Chip(62, "SA8540", 68, has_estimates=True),
    Chip(64, "SM7550", 73, _snapdragon("7 Gen 3"), vtcm_mb=2),
    Chip(66, "QCS8550", 73, slow_8_bit_softmax=True),
    Chip(67, "SA8620P", 75),
    Chip(68, "SM8635", 73, _snapdragon("8s Gen 3"), vtcm_mb=4),
    Chip(69, "SM8750", 79, _snapdragon("8 Elite")),
    Chip(70, "SM7675", 73, _snapdragon("7+ Gen 3"), vtcm_mb=4),
    Chip(72, "SA8797", 81, vtcm_mb=16, has_estimates=True),
    Chip(73, "SM7635", 73, _snapdragon("7s Gen 3"), vtcm_mb=2),
    Chip(74, "SM6650", 73, _snapdragon("6 Gen 4"), vtcm_mb=2),
    Chip(75, "SXR2330P", 79),
    Chip(
        77,
        "QCS9100",
        73,
        ("Dragonwing IQ-9075", "QCS9075"),
        has_estimates=True,
        slow_8_bit_softmax=True,
    ),
    Chip(82, "QCS8300", 75, ("Dragonwing IQ-8275", "QCS8275")),
    Chip(85, "SM8735", 73, _snapdragon("8s Gen 4")),
    Chip(86, "SM7750", 73, _snapdragon("7 Gen 4"), vtcm_mb=4),
    Chip(87, "SM8850", 81, _snapdragon("8 Elite Gen 5")),
    Chip(88, "SC8480XP", 81, _snapdragon("X2 Elite", "X2 Elite Extreme")),
    Chip(93, "QCS6490", 68, ("QCM6490",), vtcm_mb=2),
    Chip(95, "SAR2230P", 81, vtcm_mb=4),
    Chip(96, "SW6100", 81, vtcm_mb=4),
    Chip(97, "SM8845", 81, _snapdragon("8 Gen 5")),
    *(
        Chip(number, str(number), architecture, vtcm_mb=vtcm_mb)
        for (architecture, vtcm_mb), numbers in _UNNAMED.items()
        for number in numbers
    ),
)
# By part and by product.
SOC_NUMBERS = {
    name: each.number
    for each in CHIPS
    for name in (each.name, *each.products)
    if not name.isdigit()
}

# With no SoC named, the emulator models a chip that cannot finalize most float operators.
# So we name one, by the `htp_arch` option, where 0 is unset. No chip of v89 is known to it.
DEFAULT_ON_EMULATOR = SOC_NUMBERS["SC8380XP"]
EMULATED_BY_ARCHITECTURE = {
    0: DEFAULT_ON_EMULATOR, 68: 30, 69: 36, 73: 60, 75: 57, 79: 69, 81: 87, 85: 112, 89: 0,
}  # fmt: skip
_DECORATIONS = re.compile(r"qualcomm|snapdragon|dragonwing|mobile|platform|for galaxy|\((r|tm)\)")


def chip(number: int) -> Chip:
    return next((each for each in CHIPS if each.number == number), Chip(number, str(number), 0))


def _essence(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", _DECORATIONS.sub("", name.lower()).replace("+", "plus"))


def chip_named(name: str) -> Chip | None:
    """By its part or its product, however that is spaced. A suffix such as `-AB` is a speed bin."""
    numbers = {_essence(known): number for known, number in SOC_NUMBERS.items()}
    spellings = map(_essence, (name, re.sub(r"(?<=\d{4})(-\w+)+$", "", name.strip())))
    return next((chip(numbers[each]) for each in spellings if each in numbers), None)


def with_estimates(wanted: Chip) -> Chip:
    """The chip itself, or one like it for which the compiler reports cycles."""
    alike = (x for x in (wanted, *CHIPS) if (x.architecture == 68) == (wanted.architecture == 68))
    return next(each for each in alike if each.has_estimates)
