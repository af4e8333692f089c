"""A Markov logic network: P(z) ∝ exp(Σ wᵢ nᵢ(z)), where nᵢ counts rule i's true groundings."""

import copy
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_choice, check_count, check_seed
from mlnood.data import Evidence, Table, as_table
from mlnood.devices import cpu_by_default
from mlnood.errors import SettingError
from mlnood.logic import Rules
from mlnood.mln.arrays import constant
from mlnood.mln.compiled import METHODS, CompiledRules
from mlnood.mln.counts import Counts
from mlnood.mln.explain import RuleExplanation, RuleExplanations
from mlnood.mln.fit import FitResult, maximise
from mlnood.mln.inference.accuracy import Accuracy, accuracy
from mlnood.mln.inference.calls import Inference
from mlnood.mln.inference.queries import Conditioned
from mlnood.mln.inference.result import Inferred, LabelFit, QueryResult
from mlnood.mln.likelihood import Likelihood
from mlnood.mln.readings import READINGS
from mlnood.mln.scenes.calls import SceneCalls
from mlnood.mln.scenes.results import Objects

MISSING = ("error", "marginalise", "marginalize")
OBJECTIVES = ("likelihood", "labels")
_KEPT_PLANS = 64  # of queries


@cpu_by_default
class MLN:
    """Weighted rules. Fit the weights that the rules leave open, then score rows or ask queries.

    Data is a mapping of arrays or tensors, a data frame, or what `mlnood.load` returns.
    """

    def __init__(self, rules: Rules) -> None:
        self._scenes: SceneCalls | None = None
        if isinstance(rules, Rules) and rules.detections:
            self._scenes = SceneCalls(rules)
        else:
            self.compiled = CompiledRules(rules)
            self.inference = Inference(self.compiled)
        self.rules = rules
        self.fit_result: FitResult | None = None
        self._weights: Tensor | None = None
        self._conditioned: dict[tuple[str | None, bytes], Conditioned] = {}
        if all(rule.weight is not None for rule in rules):
            self.weights = [rule.weight for rule in rules]

    @cached_property
    def compiled(self) -> CompiledRules:
        """Made at the start, except for rules about scenes, which it refuses."""
        return CompiledRules(self.rules)

    @cached_property
    def inference(self) -> Inference:
        return Inference(self.compiled)

    def __repr__(self) -> str:
        state = "weighted" if self.weighted else "not fitted"
        declared = f"{len(self.rules.concepts)} concepts"
        if self.rules.numbers:
            declared += f" and {len(self.rules.numbers)} numbers"
        return f"<MLN of {len(self.rules)} rules over {declared}, {state}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has weights of its own, and compiles afresh: what is compiled may be on a GPU."""
        weights = None if self._weights is None else self._weights.clone()
        return MLN, (self.rules,), {"_weights": weights, "fit_result": self.fit_result}

    def copy(self) -> Self:
        """One with weights of its own, which shares what is compiled."""
        twin = copy.copy(self)
        if not self._scenes:
            twin.compiled, twin.inference = self.compiled, self.inference
        return twin

    # Weights

    @property
    def weighted(self) -> bool:
        """Whether every weight is known: fixed in the rules, fitted or set."""
        return self._weights is not None

    @property
    def weights(self) -> Tensor:
        """One for each rule, in the file's order; infinity for a hard rule."""
        if self._weights is None:
            raise SettingError("some weights are still to be learned: call fit(data) first")
        return self._weights

    @weights.setter
    def weights(self, values: Any) -> None:
        array = torch.as_tensor(values, dtype=torch.float64).numpy(force=True).copy()
        if array.shape != (len(self.rules),) or not (array > -np.inf).all():
            raise SettingError(
                f"weights must be {len(self.rules)} numbers, one for each rule, with no NaN or -inf"
            )
        self._weights, self.fit_result = constant(array), None

    @property
    def temperatures(self) -> dict[str, float]:
        """What `infer` divides each concept's logits by. Only a fit to labels learns any."""
        return self.fit_result.temperatures if isinstance(self.fit_result, LabelFit) else {}

    def fit(
        self,
        data: Any,
        method: str = "auto",
        missing: str = "error",
        *,
        objective: str = "likelihood",
    ) -> Self:
        """Learn the open weights from in-distribution rows, or from their `count`.

        The weights maximise the likelihood of the networks' most probable worlds under a weak
        prior. With `objective="labels"` they maximise P(the `_labels` columns | row) instead,
        together with a temperature for each output. `auto` takes the exact likelihood, or
        pseudo-likelihood where that is too costly. `fit_result` says which, and how the fit ended.
        """
        check_choice("objective", objective, OBJECTIVES)
        check_choice("method", method, METHODS)
        gaps = accepts_gaps(missing)
        if scenes := self._scenes:
            result = scenes.fit(data, objective, method, missing)
        elif isinstance(data, Counts):
            if objective == "labels":
                raise SettingError("objective='labels' needs the rows themselves, not their counts")
            result = self.compiled.fit(data, method)
        elif objective == "labels":
            result = self.inference.fit_labels(as_table(data), method)
        elif self.inference.needs_evidence:
            likelihood = self.inference.evidence_likelihood(as_table(data), method, gaps)
            result = maximise(self.rules, likelihood)
        else:
            result = self.compiled.fit(self.count(data, method, missing), method)
        self.weights = result.weights
        self.fit_result = result
        return self

    def count(self, data: Any, method: str = "auto", missing: str = "error") -> Counts:
        """One pass over the data, which fitting then no longer needs. Counts can be added.

        If `missing` is "marginalise", rows that lack a concept are left out of the counts.
        """
        return self.compiled.count_table(as_table(data), method, accepts_gaps(missing))

    def likelihood(self, counts: Counts, method: str = "auto") -> Likelihood:
        """The log-likelihood of the counts, as a function of all the weights."""
        return self.compiled.likelihood(counts, method)

    # Scores

    def score(self, data: Any, reading: str = "expected", missing: str = "error") -> Tensor:
        """How far each row breaks the rules, (n,): higher is more out of distribution.

        expected: Σ wᵢ E[vᵢ] under the networks' probabilities; differentiable in them.
        hard: Σ wᵢ vᵢ in the most probable world.
        map: the least Σ wᵢ vᵢ(z) − log q(z) over worlds z; see `map_is_exact`.
        strict: 1 if the most probable world breaks any rule, else 0; needs no weights.

        `missing="marginalise"` accepts rows that lack a concept.
        """
        check_choice("reading", reading, READINGS)
        weights = self._scoring_weights(reading)
        if scenes := self._scenes:
            return scenes.score(data, weights, reading, missing)
        return self._by_row(data, missing, lambda rows: self.compiled.score(rows, weights, reading))

    def violations(self, data: Any, reading: str = "expected", missing: str = "error") -> Tensor:
        """vᵢ, each rule's false groundings under a reading, (n, rules).

        Only `map` and missing concepts need weights for this.
        """
        check_choice("reading", reading, READINGS)
        needs_weights = reading == "map" or (missing != "error" and reading != "strict")
        weights = self.weights.numpy() if self.weighted or needs_weights else None
        if scenes := self._scenes:
            return scenes.violations(data, weights, reading, missing)
        return self._by_row(
            data, missing, lambda rows: self.compiled.violations(rows, reading, weights)
        )

    def explain(
        self, data: Any, reading: str = "expected", missing: str = "error"
    ) -> RuleExplanations | Any:
        """For each row: the rules' exact terms, the values behind them, and a repair.

        Scenes give `SceneExplanations`, which name the boxes.
        """
        check_choice("reading", reading, READINGS)
        weights = self._scoring_weights(reading)
        if scenes := self._scenes:
            return scenes.explain(data, weights, reading, missing, self.temperatures)
        compiled, table, gaps = self.compiled, as_table(data), accepts_gaps(missing)

        def explain_chunk(chunk: Table) -> list[RuleExplanation]:
            return compiled.explain(compiled.read(chunk, gaps), weights, reading)

        chunks = table.map(explain_chunk, compiled.chunk_rows(table), "explaining")
        return RuleExplanations(row for chunk in chunks for row in chunk)

    def objects(self, data: Any) -> Objects:
        """For each box of some scenes: P(it is real | its scene), and its part of the blame."""
        if self._scenes is None:
            raise SettingError("objects needs rules that declare 'domain box: detections'")
        return self._scenes.objects(data, self.weights.numpy(), self.temperatures)

    @property
    def map_is_exact(self) -> bool:
        """False if the rules are too wide, and `map` scores and repairs come from local search.

        For scenes it is True: the search is exact, and warns if it reaches its limit on an image.
        """
        return self._scenes is not None or self.compiled.map_is_exact

    def _scoring_weights(self, reading: str) -> np.ndarray:
        if reading == "strict" and not self.weighted:
            return np.ones(len(self.rules))
        return self.weights.numpy()

    def _by_row(self, data: Any, missing: str, job: Callable[[Evidence], Tensor]) -> Tensor:
        """Check the data chunk by chunk, and join the job's results for all of its rows."""
        compiled, table, gaps = self.compiled, as_table(data), accepts_gaps(missing)
        rows = compiled.chunk_rows(table)
        return table.join(lambda chunk: job(compiled.read(chunk, gaps)), rows, "scoring")

    # Inference for each row

    def infer(
        self,
        data: Any,
        *,
        method: str = "auto",
        best: str = "world",
        error_rate: float = 0.0,
        seed: int = 0,
    ) -> Inferred | Any:
        """What is probably true of each row: P(z | row) ∝ q(z | row) exp(Σ wᵢ nᵢ(z)).

        Absent columns and empty cells are inferred. Observed values are certain, unless
        `error_rate` says how often they are wrong. `method` is "exact", "approximate", or "auto"
        for exact wherever that is within reach. The `best` values are those of the most probable
        "world", or those of the largest "marginal", which are quicker but may break hard rules.

        Scenes give `InferredBoxes`, with an entry for each box.
        """
        if scenes := self._scenes:
            weights = self.weights.numpy()
            return scenes.infer(data, weights, self.temperatures, method, best, error_rate)
        table = as_table(data)
        infer = self.inferrer(method=method, best=best, error_rate=error_rate, seed=seed)
        found = Inferred.joined(self.inference.map(table, infer, "inferring"), table)
        found.quality.warn()
        return found

    def inferrer(self, **settings: Any) -> Callable[[Table], Inferred]:
        """`infer` for one chunk of a table, to use with `Table.map` on data too large to hold."""
        return self.inference.inferrer(self.weights.numpy(), self.temperatures, **settings)

    def accuracy(self, data: Any, **settings: Any) -> Accuracy:
        """How many values agree with the `_labels` columns, before and after `infer`."""
        return accuracy(self.inference, as_table(data), self.inferrer(**settings))

    def log_prob(self, data: Any, missing: str = "error") -> Tensor:
        """log P of each row's most probable world, given its given facts and its objects, (n,)."""
        return self.inference.log_prob(as_table(data), self.weights.numpy(), accepts_gaps(missing))

    def surprise(self, data: Any, missing: str = "error") -> dict[str, Tensor]:
        """By concept: −log P(a cell's value | the rest of its row), (n, *objects)."""
        return self.inference.surprise(as_table(data), self.weights.numpy(), accepts_gaps(missing))

    # Queries. `given` is a formula in the rule language, or one row of data.

    def log_partition(self, given: Any = None) -> float:
        """log Z, over the worlds that the hard rules allow."""
        return self._given(given).log_partition()

    def probability(self, query: str, given: Any = None) -> float:
        """P(query | given), exactly, for a formula in the rule language."""
        if not isinstance(query, str):
            example = "such as 'color = red and not wet'"
            raise SettingError(f"expected a formula, {example}, not a {type(query).__name__}")
        return self._given(given).probability(query)

    def marginals(self, given: Any = None, *, method: str = "auto", seed: int = 0) -> QueryResult:
        """Each concept's distribution, (*objects, values); for a Boolean, P(true), (*objects).

        A quantity's is over its intervals, from the lowest. What is given has none.
        """
        check_seed(seed)
        found = self._given(given).marginals(method, seed)
        found.quality.warn()
        return found

    def sample(
        self, n: int, seed: int = 0, given: Any = None, *, method: str = "auto"
    ) -> QueryResult:
        """`n` worlds, as a data set of observed values. If `.exact`, they are independent.

        Of a quantity the model knows only the interval, which comes as text in `<name>_interval`.
        """
        check_count("the number of worlds", n)
        check_seed(seed)
        found = self._given(given).sample(n, method, seed)
        found.quality.warn()
        return found

    def _given(self, given: Any) -> Conditioned:
        """Plans under a formula are kept. A row may change behind our back, so its plan is not."""
        weights = self.weights.numpy()
        if not isinstance(given, str | None):
            return Conditioned(self.inference, weights, self.temperatures, given)
        key = given, weights.tobytes()
        found = self._conditioned.get(key)
        if found is None:
            if len(self._conditioned) >= _KEPT_PLANS:
                self._conditioned.clear()
            found = self._conditioned[key] = Conditioned(self.inference, weights, {}, given)
        return found

    # Saving

    def state(self) -> dict[str, Any]:
        fit = self.fit_result and asdict(self.fit_result)
        return {"rules": str(self.rules), "weights": self._weights, "fit": fit}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        mln = cls(Rules.parse(state["rules"], includes=False))
        if state["weights"] is not None:
            mln.weights = state["weights"]
        if fit := state["fit"]:
            mln.fit_result = LabelFit(**fit) if "temperatures" in fit else FitResult(**fit)
        return mln


def accepts_gaps(missing: str) -> bool:
    """Whether this setting for `missing` lets a row lack a concept."""
    check_choice("setting for missing", missing, MISSING)
    return missing != "error"
