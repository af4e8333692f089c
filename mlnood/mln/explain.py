"""Why a row scores as it does: each rule's exact term, the values behind it, and a repair."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlnood.data import Evidence
from mlnood.display import Records, Tabular
from mlnood.logic import Rules
from mlnood.logic.program import Diagram, Grounding
from mlnood.mln import atoms
from mlnood.mln.network import GroundNetwork
from mlnood.mln.readings import WeightedNetwork
from mlnood.mln.wording import Numbers, confidence, fact
from mlnood.schema import Value

_SHOWN = 3  # groundings in a rule's reason, and unchanged values in a repair's sentence
_SPELT = 6  # changes in a repair's sentence
_NEGLIGIBLE = 1e-3  # of the largest term: smaller ones are summed into one line when printed


@dataclass(frozen=True)
class Term:
    rule: int
    label: str
    weight: float  # as scored, so finite for a hard rule
    violations: float
    contribution: float
    objects: list[dict[str, Value]]  # the bindings of its most broken groundings
    reason: str


@dataclass(frozen=True)
class Change:
    atom: str
    old: Value
    new: Value
    probability: float  # that the networks give the new value


@dataclass(frozen=True)
class Repair:
    """The most plausible change to what the networks saw. It is false if there is none."""

    changes: list[Change]
    satisfies: bool  # whether every rule of positive weight then holds
    sentence: str

    def __bool__(self) -> bool:
        return bool(self.changes)

    def __str__(self) -> str:
        return self.sentence


class _Worlds(NamedTuple):
    """Arrays for a batch of rows, which come last."""

    false: np.ndarray  # of each grounding, under the reading
    probs: np.ndarray
    missing: np.ndarray
    seen: np.ndarray  # the most probable world
    counted: np.ndarray  # the world that `hard` and `map` count in
    repaired: np.ndarray
    false_seen: np.ndarray
    false_repaired: np.ndarray
    repair_cost: np.ndarray


class _Batch(NamedTuple):
    """What the explanations of some rows share."""

    rules: Rules
    weighted: WeightedNetwork
    reading: str
    worlds: _Worlds
    numbers: Numbers


@torch.no_grad()
def explain(
    rules: Rules, weighted: WeightedNetwork, evidence: Evidence, reading: str
) -> list["RuleExplanation"]:
    network = weighted.network
    seen, log_ratios = atoms.most_probable_world(evidence), atoms.log_ratios(evidence)
    repaired = weighted.repair(seen, log_ratios)
    if reading == "map":
        false = network.false_in(repaired)
        repair_cost = atoms.least_cost(evidence, seen) - network.total_in(repaired, log_ratios)
    else:
        false = weighted.false_groundings(evidence, reading)
        repair_cost = log_ratios.new_zeros(evidence.rows)
    missing = atoms.missing_atoms(evidence)
    if missing is None:
        missing = torch.zeros_like(seen, dtype=torch.bool)
    seen = torch.where(missing, repaired, seen)
    counted = repaired.clone() if reading == "map" else seen

    # Very confident networks outweigh the rules, and the minimiser keeps what they saw or breaks a
    # hard rule. The useful repair is then the most plausible change that the rules alone want.
    false_seen = network.false_in(seen)
    stuck = (repaired == seen).all(0) & false_seen[weighted.weights > 0].any(0).bool()
    stuck |= weighted.repairer.breaks_hard_rule(repaired)
    if stuck.any():
        faint_evidence = 1e-5 * log_ratios[:, stuck].clamp_min(-1e3)
        _prefer_near_intervals(network, seen[:, stuck], faint_evidence)
        repaired[:, stuck] = weighted.repair(seen[:, stuck], faint_evidence)

    tensors = {
        "false": false,
        "probs": torch.cat(atoms.probabilities(evidence)),
        "missing": missing,
        "seen": seen,
        "counted": counted,
        "repaired": repaired,
        "false_seen": false_seen,
        "false_repaired": network.false_in(repaired),
        "repair_cost": repair_cost,
    }
    worlds = _Worlds(**{name: tensor.numpy(force=True) for name, tensor in tensors.items()})
    batch = _Batch(rules, weighted, reading, worlds, Numbers(network, evidence))
    return [RuleExplanation(batch, row) for row in range(evidence.rows)]


def _prefer_near_intervals(network: GroundNetwork, seen: Tensor, log_ratios: Tensor) -> None:
    """Of the intervals that would do equally well, a repair takes the nearest."""
    for atom in range(network.modelled - len(network.program.quantities), network.modelled):
        values = network.values_of(atom)
        steps = (torch.arange(len(values), device=seen.device)[:, None] - seen[atom]).abs()
        log_ratios[values.start : values.stop] -= 1e-8 * steps


class RuleExplanation(Tabular):
    """One row. The terms' contributions and `repair_cost` sum to `score`, except when `strict`.

    The words are composed only when they are asked for, so explaining many rows stays cheap.
    """

    def __init__(self, batch: _Batch, row: int) -> None:
        self._rules, self._weighted, self.reading, self._worlds, self._numbers = batch
        self._row = row
        self._known_log_probs: dict[int, np.ndarray] = {}

    @cached_property
    def _found(self) -> _Worlds:
        return _Worlds(*(array[..., self._row] for array in self._worlds))

    @cached_property
    def violations(self) -> np.ndarray:
        """False groundings of every rule, in the file's order."""
        return np.bincount(self._weighted.network.rule_of, self._found.false, len(self._rules))

    @property
    def contributions(self) -> np.ndarray:
        return self._weighted.rule_weights * self.violations

    @property
    def repair_cost(self) -> float:
        """−log q of the minimising world under `map`; otherwise zero."""
        return float(self._found.repair_cost)

    @property
    def score(self) -> float:
        if self.reading == "strict":
            return float((self._found.false > 0.5).any())
        return float(self.contributions.sum()) + self.repair_cost

    @property
    def approximate(self) -> bool:
        """Whether the repair, and a `map` score, come from local search."""
        return not self._weighted.network.map_is_exact

    @cached_property
    def terms(self) -> list[Term]:
        """Every rule that is broken at all, largest contribution first."""
        order = np.argsort(-self.contributions, kind="stable")
        return [self._term(rule) for rule in order[self.violations[order] > 0].tolist()]

    def _term(self, rule: int) -> Term:
        network, false = self._weighted.network, self._found.false
        start, stop = np.searchsorted(network.rule_of, [rule, rule + 1])
        order = start + np.argsort(-false[start:stop], kind="stable")
        order = order[false[order] > false[order[0]] / 10]
        shown = [network.program.groundings[index] for index in order[:_SHOWN]]
        reasons = [self._reason(grounding) for grounding in shown]
        if len(order) > _SHOWN:
            reasons.append(f"and {len(order) - _SHOWN} more")
        weight, violations = float(self._weighted.rule_weights[rule]), float(self.violations[rule])
        return Term(
            rule,
            self._rules[rule].label,
            weight,
            violations,
            weight * violations,
            [dict(network.program.groundings[index].binding) for index in order],
            "; ".join(reasons),
        )

    def _reason(self, grounding: Grounding) -> str:
        """The values that break a grounding, each with the networks' probability for it."""
        network, found, atoms = self._weighted.network, self._found, list(grounding.atoms)
        if self.reading == "expected" or found.missing[atoms].any():
            values = _likeliest_failure(grounding.diagram, [self._log_probs(at) for at in atoms])
        else:
            values = found.counted[atoms].tolist()
        layers = _culprits(grounding.diagram, values) if len(atoms) > 4 else range(len(atoms))
        not_masks = [layer for layer in layers if atoms[layer] < network.program.unmasked]
        facts = [self._fact(grounding, layer, values[layer]) for layer in not_masks]
        reason = ", ".join(facts) or "never true"
        binding = ", ".join(f"{variable} = {each}" for variable, each in grounding.binding)
        return f"for {binding}: {reason}" if binding else reason

    def _fact(self, grounding: Grounding, layer: int, value: int) -> str:
        network, atom = self._weighted.network, grounding.atoms[layer]
        if self._found.missing[atom]:
            return f"{fact(network.program, atom, value)} (missing)"
        probs = self._found.probs[network.values_of(atom)]
        if atom in network.program.quantity_at:
            return self._numbers.breach(self._row, grounding, layer, value, probs)
        return fact(network.program, atom, value) + confidence(probs, value)

    def _log_probs(self, atom: int) -> np.ndarray:
        """Of its values. Many rules read the same atom, so they are kept."""
        if atom not in self._known_log_probs:
            found = self._found
            # A missing atom may take any value; its filler says nothing.
            probs = found.probs[self._weighted.network.values_of(atom)] + found.missing[atom]
            self._known_log_probs[atom] = np.log(probs.astype(float) + 1e-300)
        return self._known_log_probs[atom]

    @cached_property
    def repair(self) -> Repair:
        network, found = self._weighted.network, self._found
        atoms = network.program.atoms
        positive = self._weighted.rule_weights[network.rule_of] > 0
        changed = np.flatnonzero(found.repaired != found.seen).tolist()
        satisfies = not found.false_repaired[positive].any()
        if not changed:
            sentence = "No change is needed." if satisfies else "No change satisfies the rules."
            return Repair([], satisfies, sentence)
        changes = [
            Change(
                str(atoms[atom]),
                atoms[atom].concept.values[found.seen[atom]],
                atoms[atom].concept.values[found.repaired[atom]],
                float(found.probs[network.first_value[atom] + found.repaired[atom]]),
            )
            for atom in changed
        ]
        mended = np.flatnonzero(positive & (found.false_seen > found.false_repaired))
        return Repair(changes, satisfies, self._repair_in_words(changed, mended, satisfies))

    def _repair_in_words(self, changed: list[int], mended: np.ndarray, satisfies: bool) -> str:
        """Such as "class = stop, but color = blue: color = red would satisfy the rules"."""
        program, repaired = self._weighted.network.program, self._found.repaired
        read = dict.fromkeys(atom for index in mended for atom in program.groundings[index].atoms)
        context = [atom for atom in read if atom not in changed and atom < program.unmasked]
        seen = self._as_seen(changed)
        if 0 < len(context) <= _SHOWN:
            seen = f"{self._as_seen(context)}, but {seen}"
        instead = _spelt([fact(program, atom, repaired[atom]) for atom in changed])
        outcome = "satisfy the rules" if satisfies and len(mended) else "fit the rules better"
        return f"{seen}: {instead} would {outcome}."

    def _as_seen(self, atoms: list[int]) -> str:
        program, found = self._weighted.network.program, self._found
        return _spelt(
            [
                self._numbers.value(self._row, atom)
                if atom in program.quantity_at and not found.missing[atom]
                else fact(program, atom, found.seen[atom])
                for atom in atoms
            ]
        )

    def records(self, most: int | None = None) -> Records:
        """The terms that matter, then the rest in one line, so that the column still adds up.

        most: keep only so many, the largest in size.
        """
        sizes = np.abs(self.contributions)
        large = (sizes >= _NEGLIGIBLE * sizes.max(initial=0)) & (self.violations > 0)
        if most is not None:
            large[np.argsort(-sizes, kind="stable")[most:]] = False
        order = np.argsort(-self.contributions, kind="stable")
        records: list[dict[str, Any]] = [
            {"rule": term.label, "contribution": term.contribution, "because": term.reason}
            for term in map(self._term, order[large[order]].tolist())
        ]
        if rest := float(self.contributions[~large].sum()):
            records.append({"rule": "(other rules)", "contribution": rest})
        if self.reading == "map":
            records.append({"rule": "(-log q of the repair)", "contribution": self.repair_cost})
        return records

    def notes(self) -> list[str]:
        search = " (found by local search)" if self.approximate else ""
        return [f"Repair{search}: {self.repair}"] if self.repair else []

    def to_dict(self) -> dict[str, Any]:
        return {
            "reading": self.reading,
            "score": self.score,
            "terms": [asdict(term) for term in self.terms],
            "repair": asdict(self.repair),
            "repair_cost": self.repair_cost,
            "approximate": self.approximate,
        }


class RuleExplanations(Tabular, list[RuleExplanation]):
    """A list with one for each row, which is also one table."""

    def records(self) -> Records:
        return [{"row": row, **line} for row, each in enumerate(self) for line in each.records()]

    def notes(self) -> list[str]:
        return [f"Row {row}. {note}" for row, each in enumerate(self) for note in each.notes()]

    def to_dict(self) -> dict[str, Any]:
        return {"rows": [each.to_dict() for each in self]}


def _spelt(facts: list[str]) -> str:
    if len(facts) > _SPELT:
        facts = [*facts[:_SPELT], f"{len(facts) - _SPELT} more"]
    return " and ".join(facts)


def _likeliest_failure(diagram: Diagram, log_probs: list[np.ndarray]) -> list[int]:
    """The most probable values on which the diagram is false (Viterbi)."""
    best, by_layer = np.array([0, -np.inf]), []
    for layer, of_values in zip(diagram.layers[::-1], log_probs[::-1], strict=True):
        options = of_values + best[layer]
        best = options.max(1)
        by_layer.append(options)
    state, values = diagram.start, []
    for layer, options in zip(diagram.layers, by_layer[::-1], strict=True):
        values.append(int(options[state].argmax()))
        state = layer[state, values[-1]]
    return values


def _culprits(diagram: Diagram, values: list[int]) -> list[int]:
    """A minimal set of layers whose values make the diagram false, whatever the others are."""
    truth = [np.array([0, 1])]
    for layer, value in zip(diagram.layers[::-1], values[::-1], strict=True):
        truth.append(truth[-1][layer[:, value]])
    states, needed = np.array([diagram.start]), []
    for at, (layer, after) in enumerate(zip(diagram.layers, truth[-2::-1], strict=True)):
        options = layer[states]
        if after[options].any():
            needed.append(at)
            options = options[:, values[at]]
        states = np.unique(options)
    return needed
