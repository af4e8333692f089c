"""All that other parts ask of rules about scenes, on checked facts and plain weights."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mlnood.data import detections
from mlnood.data.scenes import Columns
from mlnood.errors import SettingError, TooWideError
from mlnood.logic import Rules
from mlnood.mln.scenes import learning
from mlnood.mln.scenes.diagrams import Builder, Diagrams
from mlnood.mln.scenes.evaluation import TooManyError, Worlds
from mlnood.mln.scenes.facts import Facts
from mlnood.mln.scenes.grounding import ground
from mlnood.mln.scenes.posterior import posterior
from mlnood.mln.scenes.results import SceneExplanation, SceneExplanations, Term
from mlnood.mln.scenes.wording import Wording

_HARD = 1000  # times what one grounding of each soft rule costs together


def finite(weights: np.ndarray) -> np.ndarray:
    """As scoring uses them. Scenes have any number of groundings, so no cost outweighs them all."""
    hard = np.isinf(weights)
    return np.where(hard, _HARD * (1 + np.abs(weights[~hard]).sum()), weights)


def check_settings(reading: str = "expected", missing: str = "error") -> None:
    if reading == "map":
        raise SettingError("scenes have the readings expected, hard and strict, but not map")
    if missing != "error":
        raise SettingError("on scenes every box needs its concepts: missing must be 'error'")


class SceneRules:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules

    def read(self, data: Any, reading: str = "expected", missing: str = "error") -> Facts:
        check_settings(reading, missing)
        return Facts(self.rules, detections(data))

    def _diagrams(
        self, facts: Facts, real: np.ndarray, only_false: bool = False
    ) -> Iterator[Diagrams]:
        """For one run of images after another."""
        is_possible, waiting = real > 0, list(facts.chunks())[::-1]
        while waiting:
            images = waiting.pop()
            worlds, built = Worlds.of(facts, images, is_possible), Builder(real, only_false)
            try:
                for index, rule in enumerate(self.rules):
                    ground(rule.formula, index, worlds, built)
            except TooManyError as error:
                if len(images) == 1:
                    place = f"image {facts.scenes.images[error.image]!r}"
                    raise TooWideError(f"{place}: the rule '{rule.label}' {error}") from None
                # The limits are for one image, so try the worst alone and the rest in two runs.
                at = images.index(error.image)
                waiting += filter(None, [images[at + 1 :], images[:at], images[at : at + 1]])
            else:
                yield Diagrams(built)

    def _false(self, facts: Facts, reading: str) -> Iterator[tuple[Diagrams, np.ndarray]]:
        """With how false each grounding is under the reading."""
        real = facts.score if reading == "expected" else (facts.score > 0.5).astype(float)
        for diagrams in self._diagrams(facts, real, only_false=True):
            yield diagrams, diagrams.false()

    # Readings

    def violations(
        self, facts: Facts, reading: str = "expected", weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Each rule's false groundings, (images, rules)."""
        check_settings(reading)
        found = np.zeros((facts.scenes.rows, len(self.rules)))
        for diagrams, false in self._false(facts, reading):
            np.add.at(found.ravel(), diagrams.image * len(self.rules) + diagrams.rule, false)
        return found

    def score(self, facts: Facts, weights: np.ndarray, reading: str) -> np.ndarray:
        return reading_of(self.violations(facts, reading), weights, reading)

    # Boxes

    def objects(
        self, facts: Facts, weights: np.ndarray, temperatures: Mapping[str, float]
    ) -> Columns:
        """The columns of `Objects`, in the order of the input."""
        weights, score = finite(weights), facts.score
        with np.errstate(divide="ignore"):
            log_odds = (np.log(score) - np.log1p(-score)) / temperatures.get(learning.REAL, 1)
        real, exact = learning.chance(log_odds), np.ones(len(score), bool)
        blame = np.zeros(len(score))
        for diagrams in self._diagrams(facts, score):
            own, false = weights[diagrams.rule], diagrams.false()
            boxes, linked_real, linked_exact = posterior(diagrams, own, log_odds)
            real[boxes], exact[boxes] = linked_real, linked_exact
            groundings = diagrams.subject_grounding
            shares = (own * false)[groundings] / np.bincount(groundings)[groundings]
            np.add.at(blame, diagrams.subject_box, shares)
        place = np.arange(len(score)) - facts.first_box[facts.image_of]
        columns = {"box": place, "score": score, "real": real, "blame": blame, "exact": exact}
        return {name: facts.in_input_order(each) for name, each in columns.items()}

    def explain(
        self, facts: Facts, weights: np.ndarray, reading: str, temperatures: Mapping[str, float]
    ) -> SceneExplanations:
        words, costs = Wording(facts), finite(weights)
        terms: list[list[Term]] = [[] for _ in range(facts.scenes.rows)]
        for diagrams, false in self._false(facts, reading):
            order = np.argsort(diagrams.subject_grounding, kind="stable")
            first = np.searchsorted(diagrams.subject_grounding[order], np.arange(len(false) + 1))
            for at in np.flatnonzero(false):
                rule, boxes = (
                    diagrams.rule[at],
                    diagrams.subject_box[order[first[at] : first[at + 1]]],
                )
                about = ", ".join(map(words.box, boxes))
                amounts = float(false[at]), float(costs[rule] * false[at])
                term = Term(self.rules[rule].label, [*map(words.number, boxes)], about, *amounts)
                terms[diagrams.image[at]].append(term)

        real = facts.score
        if reading == "expected":  # the other readings take the likelier of real and not as fact
            real = self.objects(facts, weights, temperatures)["real"][facts.order]
        explanations = SceneExplanations()
        for row, repairs in enumerate(words.repairs(real, weights)):
            own = sorted(terms[row], key=lambda term: -abs(term.contribution))
            score = bool(own) if reading == "strict" else sum(term.contribution for term in own)
            image = facts.scenes.images[row]
            explanations.append(SceneExplanation(row, image, float(score), own, repairs))
        return explanations

    # Learning

    def labelled(self, facts: Facts) -> learning.Labelled:
        """A box with no label counts with its score, as does one whose score leaves no doubt."""
        labels = facts.scenes.boxes.real_labels()[facts.order]
        real = np.where(np.isnan(labels), facts.score, labels)
        changes, broken = np.zeros((len(real), len(self.rules))), np.zeros(len(self.rules))
        for diagrams in self._diagrams(facts, facts.score):
            false, slopes = diagrams.with_slopes(real[diagrams.link_box])
            np.add.at(changes, (diagrams.link_box, diagrams.rule[diagrams.link_grounding]), slopes)
            np.add.at(broken, diagrams.rule, false)
        return learning.Labelled.of(facts, labels, changes, broken)


def reading_of(violations: np.ndarray, weights: np.ndarray, reading: str) -> np.ndarray:
    """Each image's score, from its false groundings under that reading."""
    if reading == "strict":
        return violations.any(1).astype(float)
    return violations @ finite(weights)
