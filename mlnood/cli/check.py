"""`mlnood check RULES [DATA]`: mistakes in a rule file, and how its rules fare on data."""

import argparse
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mlnood.cli import inputs
from mlnood.cli.common import add_json, show
from mlnood.display import Records, Tabular, counted
from mlnood.logic import Rule
from mlnood.logic.counterexample import Counterexample, chosen_rules, counterexample
from mlnood.logic.formula import does_not_apply
from mlnood.logic.lint import Finding, failed_examples, lint
from mlnood.logic.reader import Reader, locate
from mlnood.logic.rules import Rules
from mlnood.logic.source import Source

if TYPE_CHECKING:
    from mlnood.data import Table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rules", metavar="RULES", help="a .rules file")
    parser.add_argument(
        "data", metavar="DATA", nargs="*", help="rows on which to count how often each rule breaks"
    )
    parser.add_argument("--data", dest="more", action="append", default=[], help=argparse.SUPPRESS)
    parser.add_argument("--strict", action="store_true", help="fail on warnings too")
    parser.add_argument(
        "--counterexample",
        metavar="RULE",
        help="print a smallest world that breaks the rule with this name, text or line number",
    )
    inputs.add_annotations(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    path = locate(args.rules)
    source, reader = Source.read(path), Reader()
    # Rules.load would stop at a conflict, which here is one finding among the others.
    rules = Rules(*reader.read(source, path.parent))
    world = None
    if args.counterexample is not None:
        world = counterexample(rules.with_rules(chosen_rules(rules, source, args.counterexample)))
    findings = lint(rules) + failed_examples(reader)
    failed = any(args.strict or finding.kind in ("conflict", "example") for finding in findings)
    data = args.data + args.more
    usage = _usage(rules, inputs.read(args, data, rules=rules)) if data and len(rules) else []
    show(Checked(rules, findings, usage, len(reader.examples), world), args)
    return int(failed)


@dataclass(repr=False)
class Checked(Tabular):
    rules: Rules
    findings: list[Finding]
    usage: Records
    examples: int
    world: Counterexample | None

    def records(self) -> Records:
        return self.usage

    def notes(self) -> list[str]:
        lines = [f"{where}: {kind}: {message}" for where, kind, message in self.findings]
        verdict = counted(len(lines), "finding") if lines else "no mistakes found"
        if self.world:
            lines.append(f"{self.world.where}: {self.world.message}")
        lines += self.rules.notes()
        if self.examples:
            passed = self.examples - sum(finding.kind == "example" for finding in self.findings)
            lines.append(f"{passed:,} of {counted(self.examples, 'example')} passed")
        return [*lines, verdict]

    def to_dict(self) -> dict[str, Any]:
        findings = [finding._asdict() for finding in self.findings]
        return {
            "rules": len(self.rules),
            "examples": self.examples,
            "findings": findings,
            "counterexample": self.world._asdict() if self.world else None,
            "table": list(self.usage),
        }


def _tally(rules: Rules, table: "Table") -> tuple[int, np.ndarray]:
    """The number of rows, and in how many each rule is broken at their most likely values."""
    from mlnood.memory import LARGE, rows_at_once
    from mlnood.mln import MLN

    mln = MLN(rules)

    def count(chunk: "Table") -> tuple[int, np.ndarray]:
        return chunk.rows, (mln.violations(chunk, "hard") > 0).sum(0).numpy()

    rows, tally = 0, np.zeros(len(rules), np.int64)
    chunk_rows = rows_at_once(len(rules) / 2, LARGE, at_least=64)
    if not rules.detections:
        chunk_rows = min(chunk_rows, mln.compiled.chunk_rows(table))
    for more, counts in table.map(count, chunk_rows, "checking"):
        rows += more
        tally += counts
    return rows, tally


def _usage(rules: Rules, table: "Table") -> Records:
    """The rows where each rule applies, and those where it is broken."""
    idle = [Rule(does_not_apply(rule.formula)) for rule in rules]
    rows, tally = _tally(rules.with_rules([*rules, *idle]), table)
    broken, applies = tally.reshape(2, -1).tolist()
    return [
        {
            "rule": rule.label,
            "applies": applies[i],
            "applies_%": 100 * applies[i] / rows,
            "broken": broken[i],
            "broken_%_of_applies": 100 * broken[i] / applies[i] if applies[i] else None,
        }
        for i, rule in enumerate(rules)
    ]
