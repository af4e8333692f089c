"""Boxes in words, and the changes to a scene that its rules suggest."""

from collections.abc import Iterator

import numpy as np

from mlnood.logic import Rule
from mlnood.logic import formula as f
from mlnood.logic.geometry import is_box
from mlnood.logic.printing import show_formula
from mlnood.mln.scenes import analysis
from mlnood.mln.scenes.facts import Facts
from mlnood.mln.scenes.worlds import Worlds


class Wording:
    def __init__(self, facts: Facts) -> None:
        self.rules, self.facts = facts.rules, facts
        read = map(self.rules.concept, facts.indices)
        self._concepts = [concept for concept in read if not concept.boolean]
        self._likeliest, self._words = facts.likeliest(), dict[int, str]()
        self._numbers = facts.places_in_images(np.arange(len(facts.box_of)))

    def values(self, box: int) -> list[str]:
        """The likeliest of its concepts that have a list of values."""
        return self._values_of(self._likeliest[box])

    def box(self, box: int) -> str:
        return self.variant(self._likeliest[box])

    def variant(self, variant: int) -> str:
        """Such as "box 2 (helmet, score 0.9)"."""
        if variant not in self._words:
            words, score = self._values_of(variant), self.facts.score[variant]
            if self.facts.share[variant] < 1:
                words.append(f"probability {_rounded(self.facts.share[variant])}")
            if score < 1:
                words.append(f"score {_rounded(score)}")
            details = f" ({', '.join(words)})" if words else ""
            self._words[variant] = f"box {self._numbers[variant]}{details}"
        return self._words[variant]

    def _values_of(self, variant: int) -> list[str]:
        return [str(each.values[self.facts.indices[each.name][variant]]) for each in self._concepts]

    def repairs(self, chance: np.ndarray, weights: np.ndarray, with_odds: bool) -> list[list[str]]:
        """For each image: the boxes that the rules overturn, and those that it then still lacks.

        `chance` is the probability of each variant once the rules have had their say.
        """
        facts, is_real = self.facts, np.zeros(len(chance), bool)
        real, chosen = facts.real(chance), facts.likeliest(chance)
        is_real[chosen] = real > 0.5
        repairs: list[list[str]] = [[] for _ in range(facts.scenes.rows)]
        for box in np.flatnonzero((real > 0.5) != (facts.box_score > 0.5)).tolist():
            verb = "Keep" if real[box] > 0.5 else "Drop"
            odds = f": it is real with probability {_rounded(real[box])}" if with_odds else ""
            repairs[facts.image_of[chosen[box]]].append(f"{verb} {self.box(box)}{odds}.")
        for box in np.flatnonzero((real > 0.5) & (chosen != self._likeliest)).tolist():
            changes = self._changes(self._likeliest[box], chosen[box])
            odds = f": that has probability {_rounded(chance[chosen[box]])}" if with_odds else ""
            repairs[facts.image_of[chosen[box]]].append(f"Give {self.box(box)} {changes}{odds}.")
        for images in facts.chunks():
            worlds = Worlds.of(facts, images, is_real)
            for rule, weight in zip(self.rules, weights, strict=True):
                for image, advice in self._missing(rule, worlds) if weight > 0 else ():
                    repairs[image].append(advice)
        return [list(dict.fromkeys(own)) for own in repairs]

    def _changes(self, old: int, new: int) -> str:
        """Such as "kind = person"."""
        changes = []
        for name, indices in self.facts.indices.items():
            if indices[old] != indices[new]:
                value = show_formula(f.constant(self.rules.concept(name).values[indices[new]]))
                changes.append(f"{name} = {value}")
        return " and ".join(changes)

    def _missing(self, rule: Rule, worlds: Worlds) -> Iterator[tuple[int, str]]:
        """The false groundings that further boxes of one description would make true."""
        variables, body = f.head_and_body(rule.formula)
        wanting = [each for each in analysis.box_quantifiers(body) if _can_want_a_box(each)]
        if not wanting:
            return
        _, rows = worlds.join(worlds.each(), variables, analysis.conditions(body, False))
        rows = rows.take(np.flatnonzero(~worlds.values(body, rows)))
        for quantifier in wanting:
            count = worlds.values(quantifier, rows).astype(float)
            needed = np.zeros(rows.size, int)
            for more in range(int(min(analysis.highest_count(quantifier, body), 100)), 0, -1):
                needed[worlds.values(body, rows, {quantifier: count + more})] = more
            for row in np.flatnonzero(needed):
                lack = "A box is" if needed[row] == 1 else f"{needed[row]} boxes are"
                advice = f"{lack} missing: {_description(quantifier)}"
                for variable in filter(is_box, variables):
                    advice += f", where {variable.name} is {self.variant(rows.of[variable][row])}"
                yield worlds.images[rows.world[row]], f"{advice}."


def _rounded(probability: float) -> str:
    return "over 0.99" if probability >= 0.995 else f"{probability:.2g}"


def _can_want_a_box(quantifier: f.Term) -> bool:
    if type(quantifier) is f.Exists:
        return is_box(quantifier.args[1])
    return type(quantifier) is f.Total and analysis.is_plain_count(quantifier)


def _description(quantifier: f.Term) -> str:
    body, variable, *_ = quantifier.args
    if type(quantifier) is f.Total:
        tests = body.args if type(body) is f.Mul else [body]
        body = f.joined(f.And, [test.args[0] for test in tests])
    return f"{variable.name} with {show_formula(body)}"
