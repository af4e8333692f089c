"""A Markov logic network: P(z) ∝ exp(Σ wᵢ nᵢ(z)), where nᵢ counts rule i's true groundings."""

import copy
from collections.abc import Callable
from dataclasses import asdict
from math import exp, prod
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_choice, check_count
from mlnood.data import Evidence, Table, as_table
from mlnood.errors import RuleError, SettingError
from mlnood.logic import Rules
from mlnood.mln.arrays import constant
from mlnood.mln.compiled import CompiledRules
from mlnood.mln.counts import Counts
from mlnood.mln.explain import RuleExplanation, RuleExplanations
from mlnood.mln.fit import FitResult
from mlnood.mln.likelihood import Likelihood
from mlnood.mln.queries import Restriction, given_facts
from mlnood.mln.readings import READINGS
from mlnood.schema import Concept

MISSING = ("error", "marginalise", "marginalize")
_KEPT_PLANS = 64  # of queries


class MLN:
    """Weighted rules. Fit the weights that the rules leave open, then score rows or ask queries.

    Data is a mapping of arrays or tensors, a data frame, or what `mlnood.load` returns.
    """

    def __init__(self, rules: Rules) -> None:
        self.compiled = CompiledRules(rules)
        self.rules = rules
        self.fit_result: FitResult | None = None
        self._weights: Tensor | None = None
        self._restrictions: dict[tuple[Any, ...], Restriction] = {}
        if all(rule.weight is not None for rule in rules):
            self.weights = [rule.weight for rule in rules]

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
        twin.compiled = self.compiled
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

    def fit(self, data: Any, method: str = "auto", missing: str = "error") -> Self:
        """Learn the open weights from in-distribution rows, or from their `count`.

        The weights maximise the likelihood of the networks' most probable worlds under a weak
        prior. `auto` takes the exact likelihood, or pseudo-likelihood where that is too wide.
        `fit_result` says which, and how the fit ended.
        """
        counts = data if isinstance(data, Counts) else self.count(data, method, missing)
        result = self.compiled.fit(counts, method)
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
        return self._by_row(data, missing, lambda rows: self.compiled.score(rows, weights, reading))

    def violations(self, data: Any, reading: str = "expected", missing: str = "error") -> Tensor:
        """vᵢ, each rule's false groundings under a reading, (n, rules).

        Only `map` and missing concepts need weights for this.
        """
        check_choice("reading", reading, READINGS)
        needs_weights = reading == "map" or (missing != "error" and reading != "strict")
        weights = self.weights.numpy() if self.weighted or needs_weights else None
        return self._by_row(
            data, missing, lambda rows: self.compiled.violations(rows, reading, weights)
        )

    def explain(
        self, data: Any, reading: str = "expected", missing: str = "error"
    ) -> RuleExplanations:
        """For each row: the rules' exact terms, the values behind them, and a repair."""
        check_choice("reading", reading, READINGS)
        compiled, table, gaps = self.compiled, as_table(data), accepts_gaps(missing)
        weights = self._scoring_weights(reading)

        def explain_chunk(chunk: Table) -> list[RuleExplanation]:
            return compiled.explain(compiled.read(chunk, gaps), weights, reading)

        chunks = table.map(explain_chunk, compiled.chunk_rows(table), "explaining")
        return RuleExplanations(row for chunk in chunks for row in chunk)

    @property
    def map_is_exact(self) -> bool:
        """False if the rules are too wide, and `map` scores and repairs come from local search."""
        return self.compiled.map_is_exact

    def _scoring_weights(self, reading: str) -> np.ndarray:
        if reading == "strict" and not self.weighted:
            return np.ones(len(self.rules))
        return self.weights.numpy()

    def _by_row(self, data: Any, missing: str, job: Callable[[Evidence], Tensor]) -> Tensor:
        """Check the data chunk by chunk, and join the job's results for all of its rows."""
        compiled, table, gaps = self.compiled, as_table(data), accepts_gaps(missing)
        rows = compiled.chunk_rows(table)
        return table.join(lambda chunk: job(compiled.read(chunk, gaps)), rows, "scoring")

    # Queries

    def log_partition(self) -> float:
        """log Z, over the worlds that the hard rules allow."""
        weights = self.weights.numpy()
        soft = np.isfinite(weights) & ~self.compiled.network().given_rules
        if_all_held = weights[soft] @ self.rules.ground().groundings_per_rule[soft]
        return float(if_all_held + self._restriction(None, None, None, "log Z").log_sum(weights))

    def probability(self, query: str, given: str | None = None) -> float:
        """P(query | given), for formulas in the rule language."""
        question = f"the probability of '{query}'"
        _, without_query = self._given(query, given, question)
        with_query = self._restriction(query, query, given, question).log_sum(self.weights.numpy())
        return min(1.0, exp(with_query - without_query))

    def marginals(self, given: str | None = None) -> dict[str, Tensor]:
        """Each concept's distribution, (*objects, values); for a Boolean, P(true), (*objects).

        A quantity's is over its intervals, from the lowest. What is given has none.
        """
        restriction, _ = self._given(None, given, "the marginals")
        program = self.rules.ground()
        concepts = [*program.concepts, *(quantity.concept for quantity in program.quantities)]
        sizes = [prod(concept.shape) * len(concept.values) for concept in concepts]
        blocks = restriction.marginals(self.weights.numpy()).split(sizes)
        marginals = {}
        for concept, block in zip(concepts, blocks, strict=True):
            by_value = block.view(*concept.shape, -1)
            marginals[concept.name] = by_value[..., 1] if concept.boolean else by_value
        return marginals

    def sample(self, n: int, seed: int = 0, given: str | None = None) -> dict[str, Any]:
        """`n` exact, independent worlds, as a data set of observed values.

        Of a quantity the model knows only the interval, which comes as text in `<name>_interval`.
        """
        check_count("the number of worlds", n)
        restriction, _ = self._given(None, given, "a sample")
        world = restriction.sample(self.weights.numpy(), n, torch.Generator().manual_seed(seed))
        program, columns, first = self.rules.ground(), {}, 0
        while first < len(world):
            concept = program.atoms[first].concept
            atoms = range(first, first + prod(concept.shape))
            indices = world[atoms.start : atoms.stop].T.reshape(n, *concept.shape).long()
            is_known = first < program.modelled or all(atom in restriction.facts for atom in atoms)
            if is_known and first in program.quantity_at:
                columns[f"{concept.name}_interval"] = np.array(concept.values)[indices.numpy()]
            elif is_known:
                columns[concept.name] = _as_column(concept, indices)
            first = atoms.stop
        return columns

    def _given(
        self, about: str | None, given: str | None, question: str
    ) -> tuple[Restriction, float]:
        """The worlds in which `given` holds, and the log of their total weight."""
        restriction = self._restriction(about, None, given, question)
        log_sum = restriction.log_sum(self.weights.numpy())
        if log_sum == -np.inf:
            what = "the hard rules" if given is None else f"'{given}' and the hard rules"
            raise RuleError(f"no world satisfies {what}")
        return restriction, log_sum

    def _restriction(
        self, about: str | None, query: str | None, given: str | None, question: str
    ) -> Restriction:
        """A kept plan for the worlds where `query` and `given` hold, on the atoms that matter to
        `about`, or else on all of them.
        """
        for text in about, given:
            if not isinstance(text, str | None):
                example = "such as 'color = red and not wet'"
                raise SettingError(f"expected a formula, {example}, not a {type(text).__name__}")
        found = self._restrictions.get((about, query, given))
        if found is None:
            network = self.compiled.network()
            parsed = {text: self.rules.query(text) for text in (about, given) if text is not None}
            read = [atom for formula in parsed.values() for atom in formula.atoms]
            atoms = range(network.modelled) if about is None else read
            required = [parsed[text] for text in (query, given) if text is not None]
            facts = {} if given is None else given_facts(network, parsed[given])
            found = Restriction(network, required, atoms, question, facts)
            if len(self._restrictions) >= _KEPT_PLANS:
                self._restrictions.clear()
            self._restrictions[about, query, given] = found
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
        mln.fit_result = state["fit"] and FitResult(**state["fit"])
        return mln


def accepts_gaps(missing: str) -> bool:
    """Whether this setting for `missing` lets a row lack a concept."""
    check_choice("setting for missing", missing, MISSING)
    return missing != "error"


def _as_column(concept: Concept, indices: Tensor) -> Any:
    """In data, a whole number stands for itself, and any other value is given by its index."""
    numbered = [isinstance(value, int) for value in concept.values]
    if all(numbered):
        return torch.tensor(concept.values)[indices]
    if any(numbered):
        return np.array([str(value) for value in concept.values])[indices.numpy()]
    return indices
