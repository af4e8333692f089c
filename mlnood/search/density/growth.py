"""The search itself: from the base rates, add what screening proposes, refit, and prune."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from mlnood.search.density.model import Conditionals, Contexts, Feature, Model, Problem, length_of
from mlnood.search.density.screening import Costs, Screen
from mlnood.search.density.space import SearchSpace
from mlnood.search.job import Job, first

_ROUNDS = 10
_STEPS, _LAST_STEPS = 10, 30  # of a fit between rounds, and of one that must be accurate
_PAIRS_FIRST = 2  # rounds before longer conjunctions are tried, which would stand in for pairs
_MOST_LONGER = 160  # conjunctions of over two tests; each costs as much time as a column does
_FEW = 12  # features, up to which each is tested by a refit without it
_BEYOND_DOUBT = 30  # times its cost, from which a feature is spared that test
_LITTLE = 0.005  # of what all features have gained; a round that adds less is the last


@dataclass(frozen=True)
class Stage:
    """The model after a round."""

    model: Model
    score: float  # the mean log pseudo-likelihood
    losses: dict[Feature, float]  # without each feature that was found


class Growth:
    """`path` holds a finished model at every moment, from the base rates onwards."""

    def __init__(self, job: Job, space: SearchSpace) -> None:
        design, whole = self.design, self.whole = space.design, space.whole
        self.rows = space.rows_of(space.cells)
        # A conjunction grows by at most one test in a round.
        self.longest = min(job.size, _ROUNDS + 2) if job.generates else 0
        self.contexts = Contexts(self.rows)
        self.count = float(self.rows.times.sum())
        self.costs = Costs(design, whole, self.longest, job.min_gain * self.count)
        self._clock = job.clock
        self._dropped: Counter[Feature] = Counter()
        start = Model(np.log(design.shares), dict.fromkeys(whole.free, 0.0))
        self._at = self.problem(start).conditionals(start)
        self.path = [Stage(start, self._at.total / self.count, {})]

    def problem(self, model: Model) -> Problem:
        return Problem(self.design, self.rows, self.contexts, list(model.weights))

    def run(self, most: float, rival_gains: list[float]) -> None:
        """Find at most so many features, less the places that rivals with higher gains take."""
        if self.whole.free or self.rows.fixed is not None:
            # The user's own rules need their weights, whatever the time.
            start = self.path[0].model
            model, self._at = self.problem(start).fit(start, _LAST_STEPS, tick=lambda: None)
            self.path = [Stage(model, self._at.total / self.count, {})]
        with self._clock.running("searching", " rounds"):
            self._clock.tick()
            for number in range(_ROUNDS):
                before = self.path[-1]
                added = self._proposed(number, room=most - len(before.losses))
                if not added:
                    break
                weights = before.model.weights | dict.fromkeys(added, 0.0)
                self.path.append(self._pruned(Model(before.model.rates, weights), _STEPS))
                self._clock.tick(1)
                gained = self.path[-1].score - before.score
                is_large = len(before.losses) > _FEW and number >= _PAIRS_FIRST
                if is_large and gained < _LITTLE * (before.score - self.path[0].score):
                    break
            if len(self.path) > 1:
                model = self.path[-1].model.without(self._outranked(most, rival_gains))
                self.path[-1] = self._pruned(model, _LAST_STEPS)

    def _outranked(self, most: float, rival_gains: list[float]) -> list[Feature]:
        gains = {feature: loss / self.count for feature, loss in self.path[-1].losses.items()}
        best = first(sorted([*gains.values(), *rival_gains], reverse=True), most)
        return [feature for feature, gain in gains.items() if gain < best[-1]]

    def _proposed(self, number: int, room: float) -> list[Feature]:
        losses = self.path[-1].losses
        given_up = [feature for feature, times in self._dropped.items() if times > 1]
        screen = Screen(self._at, self.contexts, self.costs, {*losses, *given_up})
        found = screen.whole_rules(self.whole)
        if self.longest >= 2 and self.design.tests:
            found |= screen.pairs(most_for_a_test=4**number)
            longer = sum(length_of(feature) > 2 for feature in losses)
            if (number >= _PAIRS_FIRST or not found) and longer < _MOST_LONGER:
                best_first = sorted(losses, key=losses.__getitem__, reverse=True)
                conjunctions = [each for each in best_first if not isinstance(each, int)]
                found |= screen.longer(conjunctions, self.longest)
        return first(sorted(found, key=found.__getitem__, reverse=True), room)

    def _pruned(self, model: Model, steps: int) -> Stage:
        """The refit, less the features that do not pay their cost."""
        model, at, losses = self._refit(model, steps)
        self.costs.count(losses)
        useless = [
            feature
            for feature, loss in losses.items()
            if loss < self.costs.of(feature)
            or (model.weights[feature] < 0 and not self._may_negate(feature))
        ]
        if useless:
            self._dropped.update(useless)
            model, at, losses = self._refit(model.without(useless), steps // 2)
        # Features that stand in for each other look useful until the others may move.
        for feature in sorted(losses, key=losses.__getitem__):
            is_tested = isinstance(feature, int) or len(losses) <= _FEW
            if is_tested and losses[feature] < _BEYOND_DOUBT * self.costs.of(feature):
                trial = self._refit(model.without([feature]), steps)
                if at.total - trial[1].total < self.costs.of(feature):
                    self._dropped[feature] += 1
                    model, at, losses = trial
        self.costs.count(losses)
        self._at = at
        return Stage(model, at.total / self.count, losses)

    def _may_negate(self, feature: Feature) -> bool:
        return self.whole.may_negate if isinstance(feature, int) else len(feature) == 2

    def _refit(self, model: Model, steps: int) -> tuple[Model, Conditionals, dict[Feature, float]]:
        problem = self.problem(model)
        if len(model.weights) <= _FEW:
            steps = _LAST_STEPS
        model, at = problem.fit(model, steps, self._clock.tick)
        losses = zip(problem.features, problem.losses(model, at).tolist(), strict=True)
        kept = set(self.whole.free)
        return model, at, {feature: loss for feature, loss in losses if feature not in kept}
