"""All that other parts ask of rules about scenes, on one chunk's facts and plain weights."""

import warnings
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from mlnood.data.scenes import Columns, Scenes
from mlnood.errors import TooWideError
from mlnood.logic import Rules
from mlnood.mln.scenes import learning
from mlnood.mln.scenes.best import Best, best_world
from mlnood.mln.scenes.clusters import States
from mlnood.mln.scenes.diagrams import Builder, Groundings
from mlnood.mln.scenes.facts import Facts
from mlnood.mln.scenes.grounding import ground
from mlnood.mln.scenes.posterior import posterior
from mlnood.mln.scenes.results import SceneExplanation, SceneExplanations, Term
from mlnood.mln.scenes.wording import Wording
from mlnood.mln.scenes.worlds import TooManyError, Worlds

_HARD = 1000  # times what one grounding of each soft rule costs together


def finite(weights: np.ndarray) -> np.ndarray:
    """As scoring uses them. Scenes have any number of groundings, so no cost outweighs them all."""
    hard = np.isinf(weights)
    return np.where(hard, _HARD * (1 + np.abs(weights[~hard]).sum()), weights)


def reading_of(violations: np.ndarray, weights: np.ndarray, reading: str) -> np.ndarray:
    """Each image's score from its false groundings, without the −log q of the `map` reading."""
    if reading == "strict":
        return violations.any(1).astype(float)
    return violations @ finite(weights)


class SceneRules:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules

    def read(self, scenes: Scenes) -> Facts:
        return Facts(self.rules, scenes)

    def _groundings(
        self, facts: Facts, real: np.ndarray, only_false: bool = False
    ) -> Iterator[Groundings]:
        """For one run of images after another. `real` is the probability of each variant."""
        is_possible, waiting = real > 0, list(facts.chunks())[::-1]
        while waiting:
            images = waiting.pop()
            worlds, built = Worlds.of(facts, images, is_possible), Builder(real, only_false)
            try:
                for index, rule in enumerate(self.rules):
                    ground(rule.formula, index, worlds, built)
            except TooManyError as error:
                if len(images) == 1:
                    place = facts.scenes.place(error.image)
                    raise TooWideError(f"{place}: the rule '{rule.label}' {error}") from None
                # The limits are for one image, so try the worst alone and the rest in two runs.
                at = images.index(error.image)
                waiting += filter(None, [images[at + 1 :], images[:at], images[at : at + 1]])
            else:
                yield Groundings(built, facts.box_of if facts.has_variants else None)

    # Readings

    def _as_read(
        self, facts: Facts, reading: str, weights: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The probability that a reading gives each variant, and what it adds to each image."""
        nothing = np.zeros(facts.scenes.rows)
        if reading == "expected":
            return facts.chance, nothing
        if reading != "map":
            return facts.is_likeliest.astype(float), nothing
        assert weights is not None
        best, image_of = self._best(facts, weights), facts.image_of_box
        if not best.exact.all():
            warnings.warn(
                f"{facts.scenes.place(image_of[best.exact.argmin()])}: the search for the most "
                "probable world reached its limit, so a better one may exist",
                stacklevel=2,
            )
        return best.is_real.astype(float), np.bincount(image_of, best.cost, len(nothing))

    def _best(self, facts: Facts, weights: np.ndarray, temperature: float = 1) -> Best:
        return best_world(facts, partial(self._groundings, facts), weights, temperature)

    def _false_by_rule(self, facts: Facts, real: np.ndarray) -> np.ndarray:
        found = np.zeros((facts.scenes.rows, len(self.rules)))
        for groundings in self._groundings(facts, real, only_false=True):
            cells = groundings.image * len(self.rules) + groundings.rule
            np.add.at(found.ravel(), cells, groundings.false())
        return found

    def violations(
        self, facts: Facts, reading: str = "expected", weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Each rule's false groundings, (images, rules). Only `map` needs the weights."""
        return self._false_by_rule(facts, self._as_read(facts, reading, weights)[0])

    def expected_and_margins(self, facts: Facts) -> tuple[np.ndarray, np.ndarray]:
        """The expected violations, and by how much false groundings are likelier than true ones.

        A grounding's margin is P(false) − P(true), if that is positive. Both are (images, rules).
        """
        expected, margins = np.zeros((2, facts.scenes.rows, len(self.rules)))
        for groundings in self._groundings(facts, facts.chance, only_false=True):
            cells, false = groundings.image * len(self.rules) + groundings.rule, groundings.false()
            np.add.at(expected.ravel(), cells, false)
            np.add.at(margins.ravel(), cells, (2 * false - 1).clip(min=0))
        return expected, margins

    def score(self, facts: Facts, weights: np.ndarray, reading: str) -> np.ndarray:
        real, repair_cost = self._as_read(facts, reading, weights)
        return reading_of(self._false_by_rule(facts, real), weights, reading) + repair_cost

    # Boxes

    def _posterior(
        self, facts: Facts, weights: np.ndarray, temperatures: Mapping[str, float]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The probability of each variant; and by box whether that is exact, and the blame."""
        states, weights = States.of(facts, temperatures.get(learning.REAL, 1)), finite(weights)
        chance, exact = np.exp(states.log_weight), np.ones(len(facts.order), bool)
        blame = np.zeros(len(exact))
        for groundings in self._groundings(facts, facts.chance):
            own = weights[groundings.rule]
            solved, solved_chance, solved_exact = posterior(groundings.diagrams, own, states)
            chance[solved], exact[states.box[solved]] = solved_chance, solved_exact
            grounding, variant = groundings.subjects()
            shares = (own * groundings.false())[grounding] / np.bincount(grounding)[grounding]
            np.add.at(blame, facts.box_of[variant], shares)
        return chance[: states.variants], exact, blame

    def objects(
        self, facts: Facts, weights: np.ndarray, temperatures: Mapping[str, float]
    ) -> Columns:
        """The columns of `Objects`, in the order of the input."""
        chance, exact, blame = self._posterior(facts, weights, temperatures)
        columns = {"score": facts.box_score, "real": facts.real(chance), "blame": blame}
        return _in_input_order(facts, columns | {"exact": exact})

    def infer(
        self, facts: Facts, weights: np.ndarray, temperatures: Mapping[str, float], best: str
    ) -> Columns:
        """The columns of `InferredBoxes`, in the order of the input."""
        chance, exact, _ = self._posterior(facts, weights, temperatures)
        real = facts.real(chance)
        # Rules say nothing of an absent box, so its values are as the detector has them.
        of_values = chance + (1 - real)[facts.box_of] * facts.share
        if best == "world":
            world = self._best(facts, weights, temperatures.get(learning.REAL, 1))
            is_real, exact = facts.by_box(world.is_real) > 0, exact & world.exact
            chosen = facts.likeliest(facts.share + world.is_real)
        else:
            is_real, chosen = real > 0.5, facts.likeliest(of_values)
        columns = {"real": is_real, "real_probs": real}
        for concept in facts.uncertain:
            name, indices = concept.name, facts.indices[concept.name]
            probs = np.zeros((len(real), len(concept.values)))
            np.add.at(probs, (facts.box_of, indices), of_values)
            columns[name] = indices[chosen]
            columns[f"{name}_probs"] = probs[:, 1] if concept.boolean else probs
        return _in_input_order(facts, columns | {"exact": exact})

    def explain(
        self, facts: Facts, weights: np.ndarray, reading: str, temperatures: Mapping[str, float]
    ) -> SceneExplanations:
        words, (real, repair_costs) = Wording(facts), self._as_read(facts, reading, weights)
        terms = self._terms(words, real, finite(weights))
        if reading == "expected":  # the other readings have chosen their world
            real = self._posterior(facts, weights, temperatures)[0]
        explanations = SceneExplanations()
        for row, repairs in enumerate(words.repairs(real, weights, reading == "expected")):
            own = sorted(terms[row], key=lambda term: -abs(term.contribution))
            cost = float(repair_costs[row])
            score = cost + sum(term.contribution for term in own)
            if reading == "strict":
                score = float(bool(own))
            image = facts.scenes.images[row]
            explanations.append(SceneExplanation(row, image, score, own, repairs, cost))
        return explanations

    def _terms(self, words: Wording, real: np.ndarray, weights: np.ndarray) -> list[list[Term]]:
        """For each image, the groundings that may be false."""
        facts, labels = words.facts, [rule.label for rule in self.rules]
        numbers = facts.places_in_images(np.arange(len(real))).tolist()
        terms: list[list[Term]] = [[] for _ in range(facts.scenes.rows)]
        for groundings in self._groundings(facts, real, only_false=True):
            false = groundings.false()
            subjects: list[list[int]] = [[] for _ in false]
            for grounding, variant in np.column_stack(groundings.subjects()).tolist():
                subjects[grounding].append(variant)
            columns = groundings.image, groundings.rule, false, weights[groundings.rule] * false
            lines = zip(subjects, *(each.tolist() for each in columns), strict=True)
            for own, image, rule, amount, cost in lines:
                if amount:
                    boxes, about = [numbers[x] for x in own], ", ".join(map(words.variant, own))
                    terms[image].append(Term(labels[rule], boxes, about, amount, cost))
        return terms

    # Learning

    def labelled(self, facts: Facts) -> learning.Labelled:
        """A box with no label counts with its score, as does one whose score leaves no doubt."""
        labels = facts.scenes.boxes.real_labels()[facts.order]
        real = np.where(np.isnan(labels), facts.box_score, labels)[facts.box_of] * facts.share
        changes, broken = np.zeros((len(labels), len(self.rules))), np.zeros(len(self.rules))
        for groundings in self._groundings(facts, facts.chance):
            variant, grounding = groundings.diagrams.link_box, groundings.diagrams.link_grounding
            false, slopes = groundings.diagrams.with_slopes(real[variant])
            cells = facts.box_of[variant] * len(self.rules) + groundings.rule[grounding]
            np.add.at(changes.ravel(), cells, facts.share[variant] * slopes)
            np.add.at(broken, groundings.rule, false)
        return learning.Labelled.of(facts, labels, changes, broken)


def _in_input_order(facts: Facts, by_box: Columns) -> Columns:
    """With each box's number within its image in front."""
    columns = {"box": facts.places_in_images(facts.likeliest())} | by_box
    return {name: facts.in_input_order(each) for name, each in columns.items()}
