"""Rules, which say how the shards of each tensor fit together."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate
from operator import index
from typing import NamedTuple

from halfcat.errors import ShapeError
from halfcat.files.placement import Shares

#: Texts of the form ``GLOB=HOW``, or a mapping from GLOB to HOW.
Rules = Iterable[str] | Mapping[str, int | str]

_HOW = re.compile(r"same|(?P<dim>-?\d+)((?P<mark>[:/])(?P<sections>[1-9]\d*(,[1-9]\d*)*))?")


class Rule(NamedTuple):
    glob: str
    how: str
    dim: int | None  # None for a replicated tensor
    sections: tuple[int, ...]  # proportions in lowest terms, or with ``has_units`` each one's units
    has_units: bool  # such as attention heads, which are never cut

    def __str__(self) -> str:
        return f"rule '{self.glob}={self.how}'"

    def divide(self, size: int, owner: str) -> int:
        """How many times the sum of the sections goes into ``size``."""
        times, rest = divmod(size, sum(self.sections))
        if rest:
            raise ShapeError(
                f"{owner} has size {size} in dim {self.dim}, but the {self} "
                f"needs a multiple of {sum(self.sections)}"
            )
        return times

    def shares(self, lengths: Sequence[int]) -> Shares:
        """What parts of these lengths hold, if each has its proportion of every section."""
        total = sum(self.sections)
        times = [length // total for length in lengths]
        sections = list(zip(accumulate(self.sections, initial=0), self.sections, strict=False))
        whole = sum(times)
        return [
            [(before * whole + earlier * section, own * section) for before, section in sections]
            for earlier, own in zip(accumulate(times, initial=0), times, strict=False)
        ]

    def unit_shares(self, parts: int, unit: int, owner: str) -> Shares:
        """Equal shares of units of size ``unit``. Where there are too few, neighbouring parts repeat one."""
        for count in self.sections:
            if count % parts and parts % count:
                raise ShapeError(
                    f"{owner} has {count} units by {self}, which {parts} parts can neither divide nor "
                    "repeat evenly"
                )
        sections = list(zip(accumulate(self.sections, initial=0), self.sections, strict=False))
        return [
            [
                ((before + count * part // parts) * unit, max(count // parts, 1) * unit)
                for before, count in sections
            ]
            for part in range(parts)
        ]


def share_length(ranges: Sequence[tuple[int, int]]) -> int:
    return sum(length for _, length in ranges)


def matches(key: str, glob: str) -> bool:
    return key == glob or fnmatchcase(key, glob)


def _parsed(text: str) -> Rule:
    glob, _, how = text.rpartition("=")
    how = how.replace(" ", "")
    if not glob.strip() or not (found := _HOW.fullmatch(how)):
        raise ValueError(
            f"the rule {text!r} is not GLOB=HOW, where HOW is a dim (0), same, "
            "a dim with sections (0:2,1,1), or a dim with whole units (0/8)"
        )
    sections, has_units = [int(size) for size in (found["sections"] or "1").split(",")], found["mark"] == "/"
    divisor, dim = 1 if has_units else math.gcd(*sections), int(found["dim"]) if found["dim"] else None
    return Rule(glob.strip(), how, dim, tuple(section // divisor for section in sections), has_units)


class RuleBook:
    """The rules of a job in order, with ``dim`` as the last."""

    def __init__(self, rules: Rules, dim: int | None) -> None:
        if isinstance(rules, Mapping):
            rules = [f"{glob}={how}" for glob, how in rules.items()]
        self._given = [_parsed(text) for text in ([rules] if isinstance(rules, str) else rules)]
        self._last = None if dim is None else _parsed(f"*={index(dim)}")
        self._used: set[Rule] = set()

    def rule_for(self, key: str) -> Rule | None:
        for rule in self._given:
            if matches(key, rule.glob):
                self._used.add(rule)
                return rule
        return self._last

    def unused(self) -> list[str]:
        """A warning for each rule that no key has reached: it is probably mistyped."""
        idle = (rule for rule in self._given if rule not in self._used and rule.glob != "*")
        return [f"the {rule} is the first match for no tensor" for rule in idle]
