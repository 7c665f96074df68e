"""What a suite found, and its wording in Markdown. It measures nothing."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

RELATIONS = {
    "at least": operator.ge,
    "at most": operator.le,
    "above": operator.gt,
    "under": operator.lt,
}

# By panel, then by contender: (bytes, seconds).
Curves = dict[str, dict[str, list[tuple[int, float]]]]


@dataclass
class Target:
    case: str
    value: float | None  # None: not measured
    relation: str
    bound: float
    unit: str = "x"

    def cells(self) -> list[str]:
        goal = f"{self.relation} {self.bound:.3g}{self.unit}"
        if self.value is None:
            return [self.case, goal, "", "not measured"]
        met = RELATIONS[self.relation](self.value, self.bound)
        return [self.case, goal, figure(self.value) + self.unit, "met" if met else "**missed**"]


@dataclass
class Findings:
    tables: list[str] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    curves: Curves = field(default_factory=dict)


def figure(value: float | None, scale: float = 1) -> str:
    """Three significant digits, and never an exponent."""
    if value is None:
        return ""
    value *= scale
    if value == 0:
        return "0"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def ratio(top: float | None, bottom: float | None) -> float | None:
    """None unless both were measured."""
    return None if top is None or bottom is None else top / bottom


def speed(value: float | None) -> str:
    """A ratio, in bold if it is a loss."""
    if value is None:
        return ""
    return f"{figure(value)}x" if value >= 1 else f"**{figure(value)}x**"


def size_name(size: int) -> str:
    for unit, name in ((1 << 20, "MiB"), (10**6, "MB"), (1 << 10, "KiB"), (10**3, "kB")):
        if size and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """Padded, so that it reads well in a terminal too. Figures go to the right."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows)]
    rule = ["-" * w if i < text_columns else "-" * (w - 1) + ":" for i, w in enumerate(widths)]

    def line(cells: Sequence[str]) -> str:
        padded = (
            cell.ljust(width) if i < text_columns else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(cells, widths))
        )
        return "| " + " | ".join(padded) + " |"

    return "\n".join(map(line, [header, rule, *rows]))
