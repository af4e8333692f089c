"""Inference on random rules and evidence, against a visit to every world."""

from contextlib import ExitStack
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from reference import Reference, rule_texts
from scipy.special import log_softmax, logsumexp, softmax

from mlnood import MLN, Rules
from mlnood.errors import RuleError

pytestmark = pytest.mark.filterwarnings("ignore:For .* no world", "ignore:.*cannot be trusted")

quick = settings(max_examples=12)
texts, seeds = rule_texts(("fixed", "fixed", "hard")), st.integers(0, 1000)
ROWS = 4

# What large problems reach by themselves.
FORMS = {
    "shared plan": {"conditionals._MANY_VALUES": 2},
    "trellis": {"planner._MANY_ROWS": 1, "surprise._PLAN_WORK": 1},
    "joins": {"grounds.MAX_WHOLE": -1, "grounds.JOINED_FROM": 0, "planner._TINY": 0},
}


@pytest.fixture(params=FORMS, scope="module")
def _form(request):
    with ExitStack() as stack:
        for name, value in FORMS[request.param].items():
            stack.enter_context(patch(f"mlnood.mln.inference.{name}", value))
        yield


class Case:
    """Rows in which each concept is given, observed or predicted, with gaps and absent objects."""

    def __init__(self, text, seed):
        rng = np.random.default_rng(seed)
        domains = Reference(text).domains
        masks = {d: rng.random((ROWS, len(domains[d]))) < 0.8 for d in domains if seed % 2}
        self.reference = reference = Reference(text, masks)
        names = [name for name in reference.concepts if not name.endswith("_mask")]
        self.kinds = dict(zip(names, rng.choice(["values", "logits"], len(names)), strict=True))
        if seed % 3 == 0:
            self.kinds[names[-1]] = "given"
            text = text.replace(f"concept {names[-1]}", f"given {names[-1]}")
        try:
            self.mln = MLN(Rules.parse(text))
        except RuleError as error:
            assume("hard" not in str(error))
            raise
        self.atoms = [atom for atom in reference.atoms if atom[0] in names]
        self.sizes = reference.sizes[: len(self.atoms)]
        self.worlds = np.array(list(product(*map(range, self.sizes))))
        self.present = np.ones((ROWS, len(self.atoms)), bool)
        for index, (name, objects) in enumerate(self.atoms):
            for domain, item in zip(reference.concepts[name][0], objects, strict=True):
                if domain in masks:
                    self.present[:, index] &= masks[domain][:, domains[domain].index(item)]
        bits = np.hstack([np.empty((ROWS, 0), int), *masks.values()]).tolist()
        false = {
            own: np.array([reference.violations([*z, *own]) for z in self.worlds], float)
            for own in set(map(tuple, bits))
        }
        self.false = np.array([false[tuple(own)] for own in bits])  # (rows, worlds, rules)
        self.data = {f"{domain}_mask": mask for domain, mask in masks.items()}
        self._draw_outputs(rng)

    def _draw_outputs(self, rng):
        self.is_given = np.array([self.kinds[name] == "given" for name, _ in self.atoms])
        self.is_predicted = np.array([self.kinds[name] == "logits" for name, _ in self.atoms])
        self.missing = (rng.random(self.present.shape) < 0.3) & self.present & ~self.is_given
        self.logits = [rng.normal(0, 2, (ROWS, size)) for size in self.sizes]
        self.seen = np.stack([each.argmax(1) for each in self.logits], 1)
        for concept in self.mln.rules.concepts:
            own = self.of(concept.name)
            if self.kinds[concept.name] == "logits":
                cells = np.stack([self.logits[atom] for atom in own], 1)
                cells[self.missing[:, own]] = np.nan
                self.data[f"{concept.name}_logits"] = cells.reshape(ROWS, *concept.shape, -1)
            else:
                self.data[concept.name] = self.column(concept, self.seen, self.missing)

    def of(self, name):
        return [index for index, atom in enumerate(self.atoms) if atom[0] == name]

    def column(self, concept, values, empty):
        own = self.of(concept.name)
        words = np.array([str(value) for value in concept.values])[values[:, own]]
        return np.where(empty[:, own], "", words).reshape(ROWS, *concept.shape)

    def by_atom(self, by_concept):
        """(rows, atoms), with zeros for the given ones."""
        table = np.zeros(self.present.shape)
        for name in by_concept:
            table[:, self.of(name)] = by_concept[name].reshape(ROWS, -1)
        return table

    def potentials(self, weights):
        """−Σ w v, (rows, worlds)."""
        hard = np.isinf(weights)
        allowed = ~self.false[..., hard].any(2)
        return np.where(allowed, -self.false @ np.where(hard, 0, weights), -np.inf)

    def holding(self, held, values=None):
        """0 for the worlds that agree on the `held` atoms, and else minus infinity."""
        values = self.seen if values is None else values
        differs = (self.worlds != values[:, None]) & (held | ~self.present)[:, None]
        return np.where(differs.any(2), -np.inf, 0)

    def posterior(self, weights, scales=None):
        """Log-potentials of P(z | row), (rows, worlds)."""
        total = self.potentials(weights) + self.holding(~self.is_predicted & ~self.missing)
        for atom in np.flatnonzero(self.is_predicted):
            scale = (scales or {}).get(self.atoms[atom][0], 1)
            log_q = log_softmax(scale * self.logits[atom], 1)[:, self.worlds[:, atom]]
            total += log_q * (self.present & ~self.missing)[:, [atom]]
        return total

    def marginal_errors(self, found, rows):
        probs = softmax(self.posterior(self.mln.weights.numpy())[rows], 1)
        last = {c.name: found[f"{c.name}_probs"] for c in found.concepts}
        last |= {c.name: last[c.name][..., -1] for c in found.concepts if not c.boolean}
        errors = self.by_atom(last)[rows] - probs @ (self.worlds == np.array(self.sizes) - 1)
        return np.abs(errors * (self.present & ~self.is_given)[rows]).max(1)

    def potential_of(self, found, potentials):
        best = self.by_atom({c.name: found[c.name] for c in found.concepts})
        best = np.where(self.present & ~self.is_given, best, self.seen).astype(int)
        return potentials[np.arange(ROWS), np.ravel_multi_index(best.T, self.sizes)]


@quick
@given(texts, seeds)
@pytest.mark.usefixtures("_form")
def test_infer(text, seed):
    case = Case(text, seed)
    found, potentials = case.mln.infer(case.data), case.posterior(case.mln.weights.numpy())
    possible = np.isfinite(potentials.max(1))
    assert found.exact
    assert found.consistent.tolist() == possible.tolist()
    assert all(tensor.isfinite().all() for tensor in found.values())
    assume(possible.any())
    assert case.marginal_errors(found, possible).max() < 1e-9
    best = case.potential_of(found, potentials)
    np.testing.assert_allclose(best[possible], potentials.max(1)[possible], atol=1e-9)

    differs = case.worlds != case.seen[possible, None]
    wrong = np.einsum("rw,rwa->ra", softmax(potentials[possible], 1), differs)
    wrong[case.missing[possible]] = np.nan
    np.testing.assert_allclose(case.by_atom(found.wrong)[possible], wrong, atol=1e-9)


@quick
@given(texts, seeds)
def test_the_approximate_engine_is_close_or_says_that_it_is_not(text, seed):
    case = Case(text, seed)
    found = case.mln.infer(case.data, method="approximate")
    potentials = case.posterior(case.mln.weights.numpy())
    possible = np.isfinite(potentials.max(1))
    assert found.consistent.tolist() == possible.tolist()
    assume(possible.any())
    assert (found.error[possible] <= 0.02).all()  # models this small always settle
    assert case.marginal_errors(found, possible).max() < 0.02
    best = case.potential_of(found, potentials)
    np.testing.assert_allclose(best[possible], potentials.max(1)[possible], atol=1e-3)


@quick
@given(texts, seeds)
@pytest.mark.usefixtures("_form")
def test_log_prob_and_surprise(text, seed):
    case = Case(text, seed)
    weights = case.mln.weights.numpy()
    potentials = case.potentials(weights)
    own = logsumexp(potentials + case.holding(~case.missing), 1)
    with np.errstate(invalid="ignore"):
        answer = np.where(
            np.isinf(own), own, own - logsumexp(potentials + case.holding(case.is_given), 1)
        )
    np.testing.assert_allclose(case.mln.log_prob(case.data, "marginalise"), answer, atol=1e-9)

    hard, counts = np.isinf(weights), [len(rule) for rule in case.reference.groundings]
    potentials = case.potentials(
        np.where(hard, 1 + np.abs(np.where(hard, 0, weights)) @ counts, weights)
    )
    own = logsumexp(potentials + case.holding(~case.missing), 1)
    found = case.by_atom(case.mln.surprise(case.data, "marginalise"))
    for atom in np.flatnonzero(~case.is_given):
        others = ~case.missing & (np.arange(len(case.atoms)) != atom)
        answer = logsumexp(potentials + case.holding(others), 1) - own
        answer[case.missing[:, atom]] = np.nan
        np.testing.assert_allclose(found[:, atom], answer, atol=1e-9)


@quick
@given(texts, seeds)
@pytest.mark.usefixtures("_form")
def test_a_query_given_a_row(text, seed):
    case = Case(text, seed)
    row = {name: column[:1] for name, column in case.data.items()}
    found = case.mln.infer(row)
    if not found.trusted:
        with pytest.raises(RuleError, match="no world satisfies"):
            case.mln.marginals(row)
        return
    drawn = case.mln.sample(2000, given=row)
    for name, marginal in case.mln.marginals(row).items():
        torch.testing.assert_close(marginal, found[f"{name}_probs"][0])
        if case.mln.rules.concept(name).boolean:
            torch.testing.assert_close(drawn[name].double().mean(0), marginal, atol=0.05, rtol=0)


@settings(max_examples=6)
@given(rule_texts(("learned", "learned", "hard")), seeds, st.sampled_from(["exact", "pseudo"]))
@pytest.mark.usefixtures("_form")
def test_a_fit_to_labels_reaches_the_maximum(text, seed, method):
    case, rng = Case(text, seed), np.random.default_rng(seed)
    observed = ~case.is_predicted & ~case.missing
    truth = np.stack([rng.integers(size, size=ROWS) for size in case.sizes], 1)
    is_empty = (rng.random(truth.shape) < 0.3) & (method == "exact")
    labelled = ~is_empty & ~observed & case.present
    truth = np.where(labelled, truth, case.seen)
    data = case.data | {
        f"{c.name}_labels": case.column(c, truth, is_empty) for c in case.mln.rules.concepts
    }
    hard = np.array([rule.hard for rule in case.mln.rules])
    tempered = [name for name, kind in case.kinds.items() if kind == "logits"]

    def log_likelihoods(weights, scales):
        potentials = case.posterior(weights, dict(zip(tempered, scales, strict=True)))
        own = logsumexp(potentials + case.holding(labelled, truth), 1)
        usable = np.isfinite(own) & labelled.any(1)
        if method == "exact":
            return own[usable] - logsumexp(potentials[usable], 1)
        atoms = np.arange(len(case.atoms))
        others = [case.holding(labelled & (atoms != atom), truth) for atom in atoms]
        return sum(own[usable] - logsumexp((potentials + each)[usable], 1) for each in others)

    def log_posterior(point):
        weights, scales = point[: len(hard)], point[len(hard) :]
        prior = (weights[~hard] ** 2).sum() / 50 + ((scales - 1) ** 2).sum() / 2
        return log_likelihoods(weights, scales).sum() - prior

    assume(len(log_likelihoods(np.where(hard, np.inf, 0), np.ones(len(tempered)))))
    result = case.mln.fit(data, method, objective="labels").fit_result
    scales = [1 / case.mln.temperatures[name] for name in tempered]
    assume(min(scales, default=1) > 1e-3)  # and so not held at its least value
    assert (result.method, result.converged) == (method, True)
    assert result.log_likelihood == pytest.approx(
        log_likelihoods(np.array(result.weights), scales).sum()
    )
    point = np.array([*result.weights, *scales])
    for step in 1e-2 * np.vstack([np.eye(len(point)), -np.eye(len(point))]):
        assert log_posterior(point + step) <= log_posterior(point) + 1e-9
