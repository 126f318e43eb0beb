"""The ranges that `tune` searches, from the command line or a file."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from plainrl.errors import UserError, read_json
from plainrl.records.identity import Settings
from plainrl.sweep import flags

NUMBER = r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*"


@dataclass
class Range:
    """Either the numbers between two `values`, or a choice among them."""

    name: str
    values: list[object]
    scale: str  # linear, log or choice

    def distribution(self, resolved: list[Settings]) -> BaseDistribution:
        """`resolved` is what the script made of the values: it knows which settings are counts."""
        if self.scale == "choice":
            return CategoricalDistribution([json.dumps(value) for value in self.values])
        low, high = (settings.get(self.name.replace("-", "_")) for settings in resolved)
        if type(low) is int and type(high) is int:
            return IntDistribution(low, high, log=self.scale == "log")
        if isinstance(low, int | float) and isinstance(high, int | float):
            return FloatDistribution(low, high, log=self.scale == "log")
        raise UserError(f"{self.name} is not a number, so list its values between commas")

    def value(self, drawn: object) -> object:
        if isinstance(drawn, float):  # short enough for a label, and still within the range
            low, high = (float(str(value)) for value in self.values)
            return min(max(float(f"{drawn:.5g}"), low), high)
        return json.loads(drawn) if isinstance(drawn, str) else drawn


def make_range(name: str, given: object) -> Range:
    if match := re.fullmatch(rf"{NUMBER}:{NUMBER}(:\s*log\s*)?", str(given)):
        low, high = float(match[1]), float(match[2])
        if low >= high or (match[3] and low <= 0):
            raise UserError(f"the range {name}={given} must rise, and with log start above 0")
        return Range(name, [match[1], match[2]], "log" if match[3] else "linear")
    values = flags.split_values(given) if isinstance(given, str) else given
    if not isinstance(values, list) or len(values) < 2:
        forms = "LOW:HIGH, LOW:HIGH:log, or two or more choices"
        raise UserError(f"the range {name}={given} must be {forms}")
    return Range(name, values, "choice")


def read_ranges(path: Path | None, typed: list[str]) -> list[Range]:
    """A typed range replaces the file's for that setting."""
    given = {flags.varied_name(name): x for name, x in (read_json(path) if path else {}).items()}
    given |= dict(flags.split_name(text, "--range") for text in typed)
    if not given:
        raise UserError("give a --range, such as learning-rate=1e-5:1e-2:log, or --ranges FILE")
    return [make_range(name, given[name]) for name in sorted(given)]
