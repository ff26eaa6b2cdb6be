"""The schema of a space file, and operations on its dimensions."""

import math
from collections.abc import Callable
from statistics import NormalDist

from pydantic import BaseModel, ConfigDict

from msa_search.data.formatting import format_value
from msa_search.data.read_options import ReadOptions
from msa_search.models.settings import Value

_LOCAL_STANDARD_DEVIATION = 0.2  # of `get_value_near`, as a fraction of the range


class FrozenModel(BaseModel):
    # JSON has no NaN, so an undefined score is written as the string "NaN".
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Range(FrozenModel):
    """`low` and `high` are inclusive. They are integers for an integer setting."""

    low: int | float
    high: int | float
    log: bool = False
    step: int | float | None = None

    def __str__(self) -> str:
        log_suffix = ", log" if self.log else ""
        step_suffix = f", step {self.step}" if self.step else ""
        return f"{self.low} to {self.high}{log_suffix}{step_suffix}"

    @property
    def spacing(self) -> float | None:
        return self.step or (1 if isinstance(self.low, int) else None)

    def get_value(self, fraction: float) -> Value:
        """Interpolate between `low` (`fraction` 0) and `high` (`fraction` 1)."""
        if self.log:
            return self.round_to_grid(self.low * (self.high / self.low) ** fraction)
        margin = (self.spacing or 0) / 2  # so that `low` and `high` are as probable as the other grid values
        return self.round_to_grid(self.low - margin + fraction * (self.high - self.low + 2 * margin))

    def get_fraction(self, value: float) -> float:
        """Normalise `value` to [0, 1], where 0 is `low` and 1 is `high`."""
        scale: Callable[[float], float] = math.log if self.log else float
        low, high = scale(self.low), scale(self.high)
        return (scale(min(self.high, max(self.low, value))) - low) / (high - low)

    def round_to_grid(self, value: float) -> Value:
        """Round to the grid or, in a continuous range, to the significant digits that a table can display."""
        if self.spacing:
            value, digits = self.low + round((value - self.low) / self.spacing) * self.spacing, 12
        else:
            digits = 4 + max(0, int(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))))
        value = min(self.high, max(self.low, float(f"{value:.{digits}g}")))
        return round(value) if isinstance(self.low, int) else value


Dimension = Range | list[Value]


def contains_value(dimension: Dimension, value: Value) -> bool:
    if isinstance(dimension, list):
        return value in dimension
    number = float(value)
    return dimension.low <= number <= dimension.high and (
        not dimension.spacing or dimension.round_to_grid(number) == number
    )


def get_value_at(dimension: Dimension, fraction: float) -> Value:
    if isinstance(dimension, list):
        return dimension[min(int(fraction * len(dimension)), len(dimension) - 1)]
    return dimension.get_value(fraction)


def get_value_near(dimension: Dimension, centre: Value, fraction: float) -> Value:
    """Like `get_value_at`, but a uniform `fraction` gives values concentrated at `centre`, clamped to the range."""
    if isinstance(dimension, list):
        centre_copies = [centre] * len(dimension) if centre in dimension else []
        return get_value_at(centre_copies + dimension, fraction)
    distribution = NormalDist(dimension.get_fraction(float(centre)), _LOCAL_STANDARD_DEVIATION)
    low, high = distribution.cdf(0), distribution.cdf(1)
    return dimension.get_value(distribution.inv_cdf(low + fraction * (high - low)))


def get_grid_size(dimension: Dimension) -> int | None:
    """The number of values, or None for a continuous range."""
    if isinstance(dimension, list):
        return len(dimension)
    return round((dimension.high - dimension.low) / dimension.spacing) + 1 if dimension.spacing else None


def get_grid_value(dimension: Dimension, index: int) -> Value:
    if isinstance(dimension, list):
        return dimension[index]
    return dimension.round_to_grid(dimension.low + index * (dimension.spacing or 0))


def format_dimension(dimension: Dimension) -> str:
    return ", ".join(map(format_value, dimension)) if isinstance(dimension, list) else str(dimension)


class Space(FrozenModel):
    name: str
    model: str
    metric: str = "mae"
    trials: int = 50
    prune: bool = True
    data: str | None = None
    preset: str | None = None
    read_options: ReadOptions = ReadOptions()
    fixed: dict[str, Value] = {}
    space: dict[str, Dimension] = {}
