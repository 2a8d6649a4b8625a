"""Qualcomm's chips, by the numbers that QNN gives them."""

from __future__ import annotations

SOC_NUMBERS = {
    "SM8350": 30, "SM7350": 32, "SM8325": 34, "SM7325": 35, "SM8450": 36, "SC8280X": 37,
    "SM7315": 38, "SA8295": 39, "SM7450": 41, "SM8475": 42, "SM8550": 43, "SM6450": 50,
    "SA8255": 52, "SXR2230P": 53, "SM7475": 54, "SM8650": 57, "SC8380XP": 60, "SM7435": 61,
    "SA8540": 62, "SM7550": 64, "QCS8550": 66, "SA8620P": 67, "SM8635": 68, "SM8750": 69,
    "SM7675": 70, "SA8797": 72, "SM7635": 73, "SM6650": 74, "SXR2330P": 75, "QCS9100": 77,
    "QCS8300": 82, "SM8735": 85, "SM7750": 86, "SM8850": 87, "SC8480XP": 88,
}  # fmt: skip

# With no SoC named, the emulator models a chip that cannot finalize most float operators.
# So we name one, by the `htp_arch` option, where 0 is unset.
DEFAULT_ON_EMULATOR = SOC_NUMBERS["SC8380XP"]
EMULATED_BY_ARCHITECTURE = {0: DEFAULT_ON_EMULATOR, 68: 30, 69: 36, 73: 60, 75: 57, 79: 69, 81: 87}

# The compiler reports its cycle estimate for these alone.
WITH_ESTIMATES = (52, 62, 72, 77)


# Megabytes of on-chip memory, as the emulator has them, for the chips that do not have 8.
_VTCM_MB = {
    2: (32, 35, 38, 41, 45, 46, 50, 58, 61, 64, 73, 74, 76, 78, 93, 100, 101, 115, 117),
    3: (108,),
    4: (0, 30, 34, 37, 54, 68, 70, 86, 91, 95, 96, 102, 110, 111, 123),
    12: (103,),
    16: (72, 114),
}


def vtcm_mb(number: int) -> int:
    return next((size for size, numbers in _VTCM_MB.items() if number in numbers), 8)


def soc_name(number: int) -> str:
    return next((name for name, n in SOC_NUMBERS.items() if n == number), str(number))
