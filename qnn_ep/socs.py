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


def has_half(number: int) -> bool:
    """False for the chips that the emulator computes in true float32."""
    return number not in (0, 30)


def soc_name(number: int) -> str:
    return next((name for name, n in SOC_NUMBERS.items() if n == number), str(number))
