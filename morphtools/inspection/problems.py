"""What `check` returns."""

import collections
import dataclasses
from typing import Any

from rich.table import Table

from morphtools._util import tables
from morphtools.errors import abridge, printable

FORMAT, VERSION = "morphtools.check", 1
ERROR, WARNING = "error", "warning"


@dataclasses.dataclass(frozen=True)
class Problem:
    """One finding. `severity` is "error" or "warning". `layer` is "" for the model as a whole."""

    severity: str
    layer: str
    cause: str
    remedy: str

    def __str__(self) -> str:
        return printable(
            f"{self.severity}: {self.layer or 'the model'}: {self.cause} {self.remedy}"
        )


@dataclasses.dataclass(frozen=True)
class Block:
    """A convolution, dense layer or merge, with what follows it.

    Attributes:
        steps: What it does, in the words that patterns use.
        pattern: The name of the pattern that it matched, or else of the nearest one.
    """

    layers: tuple[str, ...]
    steps: tuple[str, ...]
    pattern: str
    matched: bool


@dataclasses.dataclass(frozen=True)
class Report:
    """Everything that a check found. Its `str` is the readable report.

    Attributes:
        blocks: For a target with block patterns, the model's blocks.
        lowest_cost: For "prunable", the lowest cost that can be reached.
        notes: What else there is to know, such as what was not checked.
    """

    model: str
    target: str
    problems: tuple[Problem, ...]
    blocks: tuple[Block, ...] = ()
    lowest_cost: float | None = None
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether there is no error. There may be warnings."""
        return all(each.severity != ERROR for each in self.problems)

    def to_dict(self) -> dict[str, Any]:
        """Returns what `morphtools check --json` prints."""
        return {"format": FORMAT, "version": VERSION, "ok": self.ok} | dataclasses.asdict(self)

    def _verdict(self) -> str:
        counts = collections.Counter(each.severity for each in self.problems)
        tally = " and ".join(f"{counts[s]} {s}{'s' * (counts[s] != 1)}" for s in (ERROR, WARNING))
        return f"{self.model} {'passes' if self.ok else 'fails'} for {self.target}, with {tally}."

    def _repr_html_(self) -> str:
        problems = Table("Severity", "Layer", "Cause", "Remedy")
        for each in sorted(self.problems, key=lambda problem: problem.severity):
            problems.add_row(each.severity, each.layer or "the model", each.cause, each.remedy)
        blocks = Table("Block", "Steps", "Pattern")
        for block in self.blocks:
            pattern = block.pattern if block.matched else f"none, nearest is {block.pattern}"
            blocks.add_row(abridge(block.layers), " ".join(block.steps), pattern)
        shown = "".join(tables.html(each) for each in (problems, blocks) if each.rows)
        return tables.paragraphs([self._verdict()]) + shown + tables.paragraphs(self.notes)

    def __str__(self) -> str:
        lines = [self._verdict()]
        alike: dict[tuple[str, str, str], list[str]] = {}
        for each in sorted(self.problems, key=lambda problem: problem.severity):
            alike.setdefault((each.severity, each.cause, each.remedy), []).append(each.layer)
        for (severity, cause, remedy), names in alike.items():
            where = ", ".join(filter(None, names)) or "the model"
            lines += ["", f"{severity}: {where}", f"  {cause}", f"  {remedy}"]
        lines += ["", "Blocks:"] if self.blocks else []
        for block in self.blocks:
            verdict = "matches" if block.matched else "no match, nearest is"
            steps = " ".join(block.steps)
            lines.append(f"  {abridge(block.layers)}: {steps} ({verdict} {block.pattern})")
        return "\n".join(map(printable, [*lines, *([""] if self.notes else []), *self.notes]))
