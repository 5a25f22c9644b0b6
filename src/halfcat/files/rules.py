"""Rules, which say how the shards of each tensor fit together."""

import math
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from operator import index
from typing import NamedTuple

from halfcat.errors import ShapeError

#: Texts of the form ``GLOB=HOW``, or a mapping from GLOB to HOW.
Rules = Iterable[str] | Mapping[str, int | str]

_HOW = re.compile(r"same|(?P<dim>-?\d+)(:(?P<sections>[1-9]\d*(,[1-9]\d*)*))?")


class Rule(NamedTuple):
    glob: str
    how: str
    dim: int | None  # None for a replicated tensor
    sections: tuple[int, ...]  # proportions in lowest terms

    def units(self, size: int, owner: str) -> int:
        """How many times the sections' proportions go into ``size``."""
        units, rest = divmod(size, sum(self.sections))
        if rest:
            raise ShapeError(
                f"{owner} has size {size} in dim {self.dim}, but the sections of rule "
                f"'{self.glob}={self.how}' need a multiple of {sum(self.sections)}"
            )
        return units


def _parsed(text: str) -> Rule:
    glob, _, how = text.rpartition("=")
    how = how.replace(" ", "")
    if not glob.strip() or not (found := _HOW.fullmatch(how)):
        raise ValueError(
            f"the rule {text!r} is not GLOB=HOW, "
            "where HOW is a dim (0), same, or a dim with sections (0:2,1,1)"
        )
    sections = [int(section) for section in (found["sections"] or "1").split(",")]
    divisor, dim = math.gcd(*sections), int(found["dim"]) if found["dim"] else None
    return Rule(glob.strip(), how, dim, tuple(section // divisor for section in sections))


class RuleBook:
    """The rules of a job in order, with ``dim`` as the last."""

    def __init__(self, rules: Rules, dim: int | None) -> None:
        if isinstance(rules, Mapping):
            rules = [f"{glob}={how}" for glob, how in rules.items()]
        self._given = [_parsed(text) for text in ([rules] if isinstance(rules, str) else rules)]
        self._all = self._given + ([] if dim is None else [_parsed(f"*={index(dim)}")])
        self._used: set[Rule] = set()

    def rule_for(self, key: str) -> Rule | None:
        for rule in self._all:
            if key == rule.glob or fnmatchcase(key, rule.glob):
                self._used.add(rule)
                return rule
        return None

    def unused(self) -> list[str]:
        """A warning for each rule that no key has reached, which is how a mistyped one shows."""
        idle = (rule for rule in self._given if rule not in self._used and rule.glob != "*")
        return [f"the rule '{rule.glob}={rule.how}' is the first match for no tensor" for rule in idle]
