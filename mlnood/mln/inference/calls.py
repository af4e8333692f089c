"""Inference on data: the calls that `MLN` hands on, which stream a table chunk by chunk."""

from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_choice, check_number, check_seed
from mlnood.data import Evidence, Table
from mlnood.data.evidence import check_same_masks
from mlnood.display import listing
from mlnood.errors import DataError
from mlnood.logic import Rule, limits
from mlnood.memory import MEDIUM, SAMPLE, rows_at_once
from mlnood.mln.compiled import CompiledRules
from mlnood.mln.fit import FitResult, maximise
from mlnood.mln.inference.grounds import Grounds
from mlnood.mln.inference.planner import METHODS, Planner
from mlnood.mln.inference.question import Question, has_labels, places, read_labels
from mlnood.mln.inference.result import Inferred, joined_by_key
from mlnood.mln.inference.solving import log_mass, solve
from mlnood.mln.likelihood import Likelihood
from mlnood.mln.readings import finite_weights
from mlnood.schema import Concept

T = TypeVar("T")

_KEPT_PLANNERS = 4


class Inference:
    """Compiled rules, with the plans that inference has made for them."""

    def __init__(self, compiled: CompiledRules) -> None:
        self.compiled, self.rules = compiled, compiled.rules
        self._grounds: dict[frozenset[str], Grounds] = {}
        self._planners: dict[tuple[frozenset[str], bytes, str], Planner] = {}
        self._surprise: tuple[Planner, Callable[..., Tensor]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Inference, (self.compiled,)

    def grounds(self, masked: frozenset[str]) -> Grounds:
        if masked not in self._grounds:
            self._grounds[masked] = Grounds(self.compiled, masked)
        return self._grounds[masked]

    def planner(self, masked: frozenset[str], weights: np.ndarray, method: str) -> Planner:
        key = masked, weights.tobytes(), method
        planner = self._planners.get(key)
        if planner is None:
            if len(self._planners) >= _KEPT_PLANNERS:
                self._planners.clear()
            planner = self._planners[key] = Planner(self.grounds(masked), weights.copy(), method)
        return planner

    def read(self, table: Table, gaps: bool) -> Evidence:
        """Data that has no column for any concept is a mistake, and not a row of gaps."""
        numbers = [Concept(each.name, domains=each.domains) for each in self.rules.numbers]
        has_any = any(map(table.has, [*self.rules.concepts, *numbers]))
        return self.compiled.read(table, gaps and has_any)

    def map(self, table: Table, job: Callable[[Table], T], label: str) -> Iterator[T]:
        return table.map(job, self._chunk_rows, label)

    @property
    def _chunk_rows(self) -> int:
        values = max(64, sum(prod(c.shape) * len(c.values) for c in self.rules.concepts))
        enough = min(1024, rows_at_once(values, SAMPLE // 4))
        return rows_at_once(values, MEDIUM, at_least=enough)

    def inferrer(
        self,
        weights: np.ndarray,
        temperatures: Mapping[str, float],
        method: str = "auto",
        best: str = "world",
        error_rate: float = 0.0,
        seed: int = 0,
    ) -> Callable[[Table], Inferred]:
        """A function that infers one chunk of a table."""
        check_choice("method", method, METHODS)
        check_choice("setting for best", best, ("world", "marginal"))
        check_number("error_rate", error_rate, at_least=0, below=0.5)
        check_seed(seed)

        def infer_chunk(chunk: Table) -> Inferred:
            evidence = self.read(chunk, gaps=True)
            planner = self.planner(evidence.masked, weights, method)
            question = Question.of(planner.grounds, evidence, temperatures, error_rate)
            parts = list(planner.plan(question.facts()))
            solution = solve(planner, question, parts, seed, needs_best=best == "world")
            return Inferred.of(question, solution, by_marginals=best == "marginal")

        return infer_chunk

    def log_prob(self, table: Table, weights: np.ndarray, gaps: bool) -> Tensor:
        def of_chunk(chunk: Table) -> Tensor:
            evidence = self.read(chunk, gaps)
            planner = self.planner(evidence.masked, weights, "exact")
            question = Question.of(planner.grounds, evidence, with_std=False)
            of_all = log_mass(planner, question.conditions())
            of_own = log_mass(planner, question.seen())
            return torch.where(of_own.isinf(), of_own, of_own - of_all).clamp(max=0)

        return table.join(of_chunk, self._chunk_rows, "scoring").to(table.device)

    def surprise(self, table: Table, weights: np.ndarray, gaps: bool) -> dict[str, Tensor]:
        def of_chunk(chunk: Table) -> dict[str, Tensor]:
            evidence = self.read(chunk, gaps)
            grounds = self.grounds(evidence.masked)
            question = Question.of(grounds, evidence, with_std=False)
            by_atom = self._surprise_under(evidence.masked, weights)(question)
            concepts = grounds.modelled_concepts
            return {
                concept.name: by_atom[atoms].T.reshape(-1, *concept.shape)
                for concept, (atoms, _) in zip(concepts, places(concepts), strict=True)
            }

        return joined_by_key(self.map(table, of_chunk, "scoring"), table)

    def _surprise_under(self, masked: frozenset[str], weights: np.ndarray) -> Callable[..., Tensor]:
        from mlnood.mln.inference.surprise import Surprise  # which loads scipy.sparse

        finite = finite_weights(weights, self.grounds(masked).groundings_per_rule)
        planner, kept = self.planner(masked, finite, "auto"), self._surprise
        if kept is None or kept[0] is not planner:
            kept = self._surprise = planner, Surprise(planner)
        return kept[1]

    # Learning. These objectives have no counts that sum up the data, so they hold its rows.

    def fit_labels(self, table: Table, method: str) -> FitResult:
        from mlnood.mln.inference.learning import with_temperatures

        likelihood, features = self.label_likelihood(table, method)
        return with_temperatures(maximise(features, likelihood), len(self.rules))

    def label_likelihood(self, table: Table, method: str) -> tuple[Likelihood, list[Rule]]:
        """P(labels | row), and what it weighs: the rules, then each output's log-probabilities."""
        from mlnood.mln.inference import labels, learning  # which load scipy.sparse

        concepts = [concept for concept in self.rules.concepts if not concept.given]

        def read_chunk(chunk: Table) -> tuple[Evidence, list[Tensor]]:
            if not any(has_labels(chunk, concept) for concept in concepts):
                names = listing(f"{concept.name}_labels" for concept in concepts)
                raise DataError(f"objective='labels' needs at least one of the columns {names}")
            evidence = self.read(chunk, gaps=True).cpu()
            return evidence, [read_labels(chunk, concept) for concept in concepts]

        chunks = list(self.map(table, read_chunk, "reading"))
        tempered = [
            concept.name
            for concept in concepts
            if any(evidence.outputs[concept.name].kind != "values" for evidence, _ in chunks)
        ]
        grounds = self._grounds_of([evidence for evidence, _ in chunks])
        batches = [
            labels.Examples.of_labels(Question.of(grounds, evidence), own, tempered)
            for evidence, own in chunks
        ]
        likelihood = learning.likelihood(self.rules, batches, len(tempered), method)
        return likelihood, [*self.rules, *map(learning.output_feature, tempered)]

    @property
    def needs_evidence(self) -> bool:
        """Whether the rules are so large that fitting, too, must let given facts thin them out."""
        groundings = sum(rule.grounding_count for rule in self.rules)
        has_given = any(concept.given for concept in self.rules.concepts)
        return has_given and groundings > limits.GROUNDINGS // 4

    def evidence_likelihood(self, table: Table, method: str, gaps: bool) -> Likelihood:
        """The likelihood of the most probable worlds, which serve as their own labels."""
        from mlnood.mln.inference import labels, learning

        chunks = list(self.map(table, lambda chunk: self.read(chunk, gaps).cpu(), "reading"))
        grounds = self._grounds_of(chunks)
        questions = [Question.of(grounds, each, with_std=False) for each in chunks]
        batches = list(map(labels.Examples.of_worlds, questions))
        return learning.likelihood(self.rules, batches, 0, method)

    def _grounds_of(self, chunks: list[Evidence]) -> Grounds:
        for evidence in chunks:
            check_same_masks(chunks[0].masked, evidence.masked)
        return self.grounds(chunks[0].masked)
