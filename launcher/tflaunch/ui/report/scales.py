"""An axis: where a value lies, and which round values to mark."""

import math
from dataclasses import dataclass

# From each largest value on: the divisor, and what follows the number.
_UNITS: dict[str, list[tuple[float, float, str]]] = {
    "seconds": [(0, 1, " s"), (180, 60, " min"), (3 * 3600, 3600, " h"), (4 * 86400, 86400, " d")],
    "bytes": [(0, 2**20, " MiB"), (2**31, 2**30, " GiB")],
    "percent": [(0, 1, "%")],
    "count": [(0, 1, ""), (1e4, 1e3, "k"), (1e6, 1e6, "M")],
    "": [(0, 1, "")],
}
_INTERVALS = 5


@dataclass
class Ruler:
    low: float
    high: float
    start: float  # in the picture
    end: float
    ticks: list[tuple[float, str]]

    def place(self, value: float) -> float:
        return self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start)


def fit(low: float, high: float, span: tuple[float, float], unit: str = "", *, widen: bool = False) -> Ruler:
    """With `widen`, both ends move out to a mark."""
    if high - low <= max(abs(low), abs(high)) * 1e-6 or high - low < 1e-300:
        margin = 1.0 if unit or abs(high) < 1e-290 else abs(high) / 10
        low, high = low if unit else low - margin, high + margin
    *_, (_, divisor, suffix) = (entry for entry in _UNITS[unit] if entry[0] <= abs(high))
    rough = (high - low) / divisor / _INTERVALS
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999) * divisor
    step = max(step, 1.0) if unit == "count" else step
    if widen:
        low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    marks = range(math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6) + 1)
    return Ruler(low, high, *span, [(mark * step, f"{mark * step / divisor:.8g}{suffix}") for mark in marks])
