"""A Markov logic network: P(z) ∝ exp(Σ wᵢ nᵢ(z)), where nᵢ counts rule i's true groundings."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import reduce
from math import exp, prod
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_choice, check_count
from mlnood.data import Table, as_table
from mlnood.data.arrays import joined
from mlnood.errors import DataError, RuleError, SettingError
from mlnood.logic import Rules
from mlnood.mln.arrays import constant
from mlnood.mln.counts import Counts, count
from mlnood.mln.evidence import Evidence
from mlnood.mln.explain import RuleExplanation, explain
from mlnood.mln.fit import FitResult, maximise
from mlnood.mln.likelihood import Likelihood, exact_likelihood
from mlnood.mln.network import Network
from mlnood.mln.queries import Restriction
from mlnood.mln.readings import READINGS, Scorer

T = TypeVar("T")

METHODS = ("auto", "exact", "pseudo")
MISSING = ("error", "marginalise", "marginalize")


class MLN:
    """Weighted rules. Fit the weights that the rules leave open, then score rows or ask queries.

    Data is a mapping of arrays or tensors, a data frame, or what `mlnood.load` returns.
    """

    def __init__(self, rules: Rules) -> None:
        if not isinstance(rules, Rules):
            raise SettingError("rules must come from Rules.load(path) or Rules.parse(text)")
        if not rules.concepts:
            raise RuleError("the rules declare no concept")
        self.rules = rules
        self.fit_result: FitResult | None = None
        self._weights: Tensor | None = None
        self._networks: dict[frozenset[str], Network] = {}
        self._scorers: dict[tuple[Network, torch.device], tuple[bytes, Scorer]] = {}
        self._restrictions: dict[tuple[Any, ...], Restriction] = {}
        if all(rule.weight is not None for rule in rules):
            self.weights = [rule.weight for rule in rules]

    def __repr__(self) -> str:
        state = "weighted" if self.weighted else "not fitted"
        return f"<MLN of {len(self.rules)} rules over {len(self.rules.concepts)} concepts, {state}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # What is compiled may sit on a device, and is quick to compile again.
        return MLN, (self.rules,), {"_weights": self._weights, "fit_result": self.fit_result}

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

    def fit(self, data: Any, method: str = "auto", missing: str = "error") -> Self:
        """Learn the open weights from in-distribution rows, or from their `count`.

        The weights maximise the likelihood of the networks' most probable worlds under a weak
        prior. `auto` takes the exact likelihood, or pseudo-likelihood where that is too wide.
        `fit_result` says which, and how the fit ended.
        """
        counts = data if isinstance(data, Counts) else self.count(data, method, missing)
        result = maximise(self.rules, self.likelihood(counts, method))
        self.weights, self.fit_result = result.weights, result
        return self

    def count(self, data: Any, method: str = "auto", missing: str = "error") -> Counts:
        """One pass over the data, which fitting then no longer needs. Counts can be added.

        If `missing` is "marginalise", rows that lack a concept are left out of the counts.
        """
        check_choice("setting for missing", missing, MISSING)
        hard = self._hard

        def chunk(table: Table) -> Counts:
            network = self._network(table.masked(self.rules.domains))
            evidence = Evidence.read(network.program, table, missing != "error")
            return count(network, evidence, hard, self._is_pseudo(network, method))

        table = as_table(data)
        return reduce(operator.add, table.map(chunk, self._chunk_rows(table), "counting"))

    def likelihood(self, counts: Counts, method: str = "auto") -> Likelihood:
        """The log-likelihood of the counts, as a function of all the weights."""
        if not counts.rows:
            raise DataError("nothing to fit: every row breaks a hard rule or lacks a concept")
        if len(counts.false) != len(self.rules):
            raise SettingError("these counts were made for other rules")
        network = self._network(counts.masked)
        if not self._is_pseudo(network, method):
            return exact_likelihood(network, counts, self._hard)
        if counts.worlds is None:
            raise SettingError("pseudo-likelihood needs counts from count(data, method='pseudo')")
        from mlnood.mln.pseudo import PseudoLikelihood

        return PseudoLikelihood(network, counts, self._hard, counts.worlds)

    @property
    def _hard(self) -> np.ndarray:
        return np.array([rule.hard for rule in self.rules], bool)

    def _is_pseudo(self, network: Network, method: str) -> bool:
        check_choice("method", method, METHODS)
        if method != "auto":
            return method == "pseudo"
        return prod(network.sizes) > 1 << 12 and network.elimination.too_wide

    # Scores

    def score(self, data: Any, reading: str = "expected", missing: str = "error") -> Tensor:
        """How far each row breaks the rules, (n,): higher is more out of distribution.

        expected: Σ wᵢ E[vᵢ] under the networks' probabilities; differentiable in them.
        hard: Σ wᵢ vᵢ in the most probable world.
        map: the least Σ wᵢ vᵢ(z) − log q(z) over worlds z; see `map_is_exact`.
        strict: 1 if the most probable world breaks any rule, else 0; needs no weights.

        `missing="marginalise"` accepts rows that lack a concept.
        """
        return self._join(data, self._batched(reading, missing, lambda s, e: s.score(e, reading)))

    def violations(self, data: Any, reading: str = "expected", missing: str = "error") -> Tensor:
        """vᵢ, each rule's false groundings under a reading, (n, rules).

        Only `map` and missing concepts need weights for this.
        """

        def job(scorer: Scorer, evidence: Evidence) -> Tensor:
            false = scorer.false_groundings(evidence, reading)
            return scorer.network.by_rule(false).T.double()

        weighted = reading == "map" or missing != "error"
        return self._join(data, self._batched(reading, missing, job, weighted))

    def explain(
        self, data: Any, reading: str = "expected", missing: str = "error"
    ) -> list[RuleExplanation]:
        """For each row: the rules' exact terms, the values behind them, and a repair."""
        job = self._batched(reading, missing, lambda s, e: explain(self.rules, s, e, reading))
        table = as_table(data)
        chunks = table.map(lambda chunk: list(job(chunk)), self._chunk_rows(table), "explaining")
        return [row for chunk in chunks for batch in chunk for row in batch]

    @property
    def map_is_exact(self) -> bool:
        """False if the rules are too wide, and `map` scores and repairs come from local search."""
        return self._network().map_is_exact

    def _batched(
        self,
        reading: str,
        missing: str,
        job: Callable[[Scorer, Evidence], T],
        weighted: bool = True,
    ) -> Callable[[Table], Iterator[T]]:
        """A function from a chunk to the job's results for consecutive batches of it."""
        check_choice("reading", reading, READINGS)
        check_choice("setting for missing", missing, MISSING)
        if self._weights is None and (reading == "strict" or not weighted):
            weights = np.ones(len(self.rules))
        else:
            weights = self.weights.numpy()
        lookups = reading == "hard" and missing == "error"

        def chunk(table: Table) -> Iterator[T]:
            network = self._network(table.masked(self.rules.domains))
            evidence = Evidence.read(network.program, table, missing != "error")
            scorer = self._scorer(network, weights, evidence.device)
            return (job(scorer, evidence[rows]) for rows in scorer.batches(evidence, lookups))

        return chunk

    def _join(self, data: Any, job: Callable[[Table], Iterator[Tensor]]) -> Tensor:
        table = as_table(data)
        return table.join(lambda c: joined(job(c), c.rows, 0), self._chunk_rows(table), "scoring")

    def _chunk_rows(self, table: Table) -> int:
        budget = 1 << 23 if table.device.type == "cpu" else 1 << 27  # numbers in a chunk
        return max(budget // max(int(self._network().first[-1]), 64), 1024)

    # Queries

    def log_partition(self) -> float:
        """log Z, over the worlds that the hard rules allow."""
        weights, network = self.weights.numpy(), self._network()
        soft = np.isfinite(weights)
        log_sum = self._restriction(None, (), "log Z").log_sum(weights)
        return float(weights[soft] @ network.program.groundings_per_rule[soft] + log_sum)

    def probability(self, query: str, given: str | None = None) -> float:
        """P(query | given), for formulas in the rule language."""
        evidence, weights = () if given is None else (given,), self.weights.numpy()
        formulas, question = (query, *evidence), f"the probability of '{query}'"
        both = self._restriction(formulas, formulas, question).log_sum(weights)
        return min(1.0, exp(both - self._given(formulas, evidence, question)[1]))

    def marginals(self, given: str | None = None) -> dict[str, Tensor]:
        """Each concept's distribution, (*objects, values); for a Boolean, P(true), (*objects)."""
        restriction, _ = self._given(None, () if given is None else (given,), "the marginals")
        concepts = self.rules.concepts
        sizes = [prod(concept.shape) * len(concept.values) for concept in concepts]
        blocks = restriction.marginals(self.weights.numpy()).split(sizes)
        return {
            concept.name: block.view(*concept.shape, -1)[..., 1 if concept.boolean else slice(None)]
            for concept, block in zip(concepts, blocks, strict=True)
        }

    def sample(self, n: int, seed: int = 0, given: str | None = None) -> dict[str, Tensor]:
        """`n` exact, independent worlds, as a data set of observed values."""
        check_count("the number of worlds", n)
        restriction, _ = self._given(None, () if given is None else (given,), "samples")
        world = restriction.sample(self.weights.numpy(), n, torch.Generator().manual_seed(seed))
        blocks = world.split([prod(concept.shape) for concept in self.rules.concepts])
        data = {}
        for concept, block in zip(self.rules.concepts, blocks, strict=True):
            # In data an integer value stands for itself, and any other is given by its index.
            column = block.T.reshape(n, *concept.shape).long()
            if all(isinstance(value, int) for value in concept.values):
                column = torch.tensor(concept.values)[column]
            elif any(isinstance(value, int) for value in concept.values):
                column = np.array([str(value) for value in concept.values])[column.numpy()]
            data[concept.name] = column
        return data

    def _given(
        self, about: tuple[str, ...] | None, evidence: tuple[str, ...], question: str
    ) -> tuple[Restriction, float]:
        restriction = self._restriction(about, evidence, question)
        log_sum = restriction.log_sum(self.weights.numpy())
        if log_sum == -np.inf:
            what = f"'{evidence[0]}' and the hard rules" if evidence else "the hard rules"
            raise RuleError(f"no world satisfies {what}")
        return restriction, log_sum

    def _restriction(
        self, about: tuple[str, ...] | None, required: tuple[str, ...], question: str
    ) -> Restriction:
        """A kept plan for the worlds where `required` hold, on the atoms of `about` (or all)."""
        found = self._restrictions.get((about, required))
        if found is None:
            network, parsed = self._network(), {q: self.rules.query(q) for q in about or required}
            read = [atom for formula in parsed.values() for atom in formula.atoms]
            atoms = range(network.modelled) if about is None else read
            found = Restriction(network, [parsed[text] for text in required], atoms, question)
            if len(self._restrictions) >= 64:
                self._restrictions.clear()
            self._restrictions[about, required] = found
        return found

    # Compiled parts, and saving

    def _network(self, masked: frozenset[str] = frozenset()) -> Network:
        if masked not in self._networks:
            self._networks[masked] = Network(self.rules.ground(masked))
        return self._networks[masked]

    def _scorer(self, network: Network, weights: np.ndarray, device: torch.device) -> Scorer:
        # Compared by value, since the caller may change `weights` in place.
        key, kept = weights.tobytes(), self._scorers.get((network, device))
        if kept is None or kept[0] != key:
            kept = self._scorers[network, device] = key, Scorer(network, weights, device)
        return kept[1]

    def state(self) -> dict[str, Any]:
        fit = self.fit_result and asdict(self.fit_result)
        return {"rules": str(self.rules), "weights": self._weights, "fit": fit}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        mln = cls(Rules.parse(state["rules"], includes=False))
        if state["weights"] is not None:
            mln.weights = state["weights"]
        mln.fit_result = state["fit"] and FitResult(**state["fit"])
        return mln
