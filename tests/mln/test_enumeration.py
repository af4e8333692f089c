"""Everything that the MLN computes, against a visit to every world with the plain interpreter."""

from contextlib import ExitStack
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from reference import Reference, first_order_rules, formulas, rule_texts
from scipy.special import logsumexp, softmax

from mlnood import MLN, Rules
from mlnood.errors import RuleError

quick = settings(max_examples=30)
close = {"rtol": 1e-9, "atol": 1e-9}


@pytest.fixture(params=["tables", "chains"], autouse=True, scope="module")
def _form(request):
    """Run each test again with the machinery that only large problems reach by themselves."""
    with ExitStack() as stack:
        if request.param == "chains":
            stack.enter_context(patch("mlnood.mln.factors._needs_chain", lambda s, _: len(s) > 1))
            stack.enter_context(patch("mlnood.mln.ordering._SMALL", 1))
            stack.enter_context(patch("mlnood.mln.likelihood._ENUMERATED", 0))
        yield


class Worlds:
    """Every world of a rule text, for one pattern of present objects."""

    def __init__(self, text, present=None):
        self.present = present or {}
        try:
            self.mln = MLN(Rules.parse(text))
        except RuleError as error:
            assume("hard" not in str(error))
            raise
        self.reference = reference = Reference(text, self.present)
        self.masks = [int(bit) for bits in self.present.values() for bit in bits]
        self.sizes = reference.sizes[: len(reference.sizes) - len(self.masks)]
        self.worlds = np.array(list(product(*map(range, self.sizes))))
        self.false = np.array([reference.violations([*z, *self.masks]) for z in self.worlds], float)
        self.groundings = np.array([len(rule) for rule in reference.groundings])
        weights = self.mln.weights.numpy()
        self.hard = np.isinf(weights)
        self.soft = np.where(self.hard, 0, weights)
        self.finite = np.where(self.hard, 1 + np.abs(self.soft) @ self.groundings, weights)
        self.allowed = ~self.false[:, self.hard].any(1)
        self.potential = np.where(self.allowed, -self.false @ self.soft, -np.inf)

    def columns(self, per_atom, suffix=""):
        """Data from one array (rows, ...) for each atom."""
        data, atoms, rows = {}, iter(per_atom), len(per_atom[0])
        for concept in self.mln.rules.concepts:
            block = np.stack([next(atoms) for _ in range(int(np.prod(concept.shape)))], 1)
            block = block.reshape(rows, *concept.shape, *block.shape[2:])
            if suffix and concept.boolean:
                block = block[..., 1] - block[..., 0]
            elif not suffix and isinstance(concept.values[0], int):
                block = np.array(concept.values)[block]
            data[concept.name + suffix] = block
        return data | {f"{d}_mask": np.tile(bits, (rows, 1)) for d, bits in self.present.items()}

    def outputs(self, rng, rows=5):
        """Random logits as data, and log q of every world, (rows, worlds)."""
        logits = [rng.normal(0, 2, (rows, size)) for size in self.sizes]
        log_q = 0
        for atom, (name, objects) in enumerate(self.reference.atoms[: len(self.sizes)]):
            domains = self.reference.concepts[name][0]
            here = all(
                self.present[d][self.reference.domains[d].index(o)]
                for d, o in zip(domains, objects, strict=True)
                if d in self.present
            )
            if here:
                log_q = log_q + np.log(softmax(logits[atom], 1))[:, self.worlds[:, atom]]
        return self.columns(logits, "_logits"), log_q + np.zeros((rows, len(self.worlds)))


def random_masks(text, rng):
    return {d: rng.random(len(objects)) < 0.6 for d, objects in Reference(text).domains.items()}


def check_readings(model, rng, device):
    data, log_q = model.outputs(rng)
    data = {name: torch.tensor(column, device=device) for name, column in data.items()}
    energy = model.false @ model.finite
    seen, expected = model.false[log_q.argmax(1)], softmax(log_q, 1) @ model.false
    answers = {
        "hard": seen @ model.finite,
        "expected": expected @ model.finite,
        "map": (energy - log_q).min(1),
        "strict": seen.any(1),
    }
    for reading, answer in answers.items():
        scores = model.mln.score(data, reading)
        assert scores.device.type == device
        np.testing.assert_allclose(scores.cpu(), answer, **close)
        explanations = model.mln.explain(data, reading)
        np.testing.assert_allclose([row.score for row in explanations], answer, **close)
        if reading != "strict":
            printed = [sum(line["contribution"] for line in row.records()) for row in explanations]
            np.testing.assert_allclose(printed, answer, **close)
            assert explanations[0].to_json()
    np.testing.assert_allclose(model.mln.violations(data, "hard").cpu(), seen, **close)
    np.testing.assert_allclose(model.mln.violations(data).cpu(), expected, **close)


def test_readings(device):
    @quick
    @given(rule_texts(("fixed", "fixed", "hard")), st.integers(0, 999))
    def check(text, seed):
        check_readings(Worlds(text), np.random.default_rng(seed), device)

    check()


def test_readings_with_absent_objects(device):
    @quick
    @given(first_order_rules(), st.integers(0, 999))
    def check(text, seed):
        rng = np.random.default_rng(seed)
        check_readings(Worlds(text, random_masks(text, rng)), rng, device)

    check()


@quick
@given(rule_texts(("fixed", "fixed", "hard")), st.data())
def test_queries(text, data):
    model = Worlds(text)
    log_z = logsumexp(model.potential) + model.soft @ model.groundings
    assert model.mln.log_partition() == pytest.approx(log_z, abs=1e-9)

    query, evidence = data.draw(formulas(text)), data.draw(formulas(text))
    holds, known = (
        np.array(list(map(model.reference.query(formula), model.worlds)))
        for formula in (query, evidence)
    )
    probs = softmax(model.potential)
    assert model.mln.probability(query) == pytest.approx(probs[holds].sum(), abs=1e-9)
    if not (known & model.allowed).any():
        with pytest.raises(RuleError, match="no world satisfies"):
            model.mln.probability(query, given=evidence)
        return
    probs = softmax(np.where(known, model.potential, -np.inf))
    assert model.mln.probability(query, evidence) == pytest.approx(probs[holds].sum(), abs=1e-9)

    marginals = model.mln.marginals(given=evidence)
    last = [
        (marginals[c.name] if c.boolean else marginals[c.name][..., -1]).reshape(-1)
        for c in model.mln.rules.concepts
    ]
    answer = probs @ (model.worlds == np.array(model.sizes) - 1)
    np.testing.assert_allclose(torch.cat(last), answer, **close)

    drawn = model.mln.violations(model.mln.sample(4000, given=evidence), "hard").mean(0)
    mean = probs @ model.false
    error = np.sqrt(probs @ (model.false - mean) ** 2 / 4000)
    assert (np.abs(drawn.numpy() - mean) <= 5 * error + 1e-3).all()


def plain_pseudo_likelihood(model, weights, rows):
    total = 0
    for row, atom in product(rows, range(len(model.sizes))):
        others = np.delete(model.worlds == model.worlds[row], atom, 1).all(1) & model.allowed
        potential = -torch.from_numpy(model.false[others] - model.false[row]) @ weights
        total = total - potential.logsumexp(0)
    return total


def plain_likelihood(model, weights, rows):
    potential = -torch.from_numpy(model.false) @ weights
    return (potential[rows] - potential[model.allowed].logsumexp(0)).sum()


@pytest.mark.parametrize("method", ["exact", "pseudo"])
@settings(max_examples=45)
@given(rule_texts(("fixed", "fixed", "hard")), st.integers(0, 999), st.booleans())
def test_likelihood_and_its_derivatives(method, text, seed, masked):
    rng = np.random.default_rng(seed)
    models = [Worlds(text, random_masks(text, rng) if masked else None) for _ in range(2)]
    assume(all(model.allowed.any() for model in models))
    rows = [rng.choice(np.flatnonzero(model.allowed), 4) for model in models]
    mln = models[0].mln
    first, second = (
        mln.count(model.columns(list(model.worlds[some].T)), method)
        for model, some in zip(models, rows, strict=True)
    )
    likelihood = mln.likelihood(first + second, method)
    plain = plain_likelihood if method == "exact" else plain_pseudo_likelihood

    def answer(weights):
        return sum(plain(model, weights, some) for model, some in zip(models, rows, strict=True))

    soft = torch.tensor(models[0].soft, requires_grad=True)
    weights = mln.weights.clone().requires_grad_()
    value = likelihood(weights)
    np.testing.assert_allclose(value.item(), answer(soft).item(), **close)
    slopes = torch.autograd.grad(value, weights), torch.autograd.grad(answer(soft), soft)
    np.testing.assert_allclose(slopes[0][0], slopes[1][0], **close)
    hessian = torch.autograd.functional.hessian(answer, soft)
    np.testing.assert_allclose(likelihood.hessian(weights), hessian, **close)


def test_missing_concepts_follow_the_conditional(device):
    @quick
    @given(rule_texts(), st.integers(0, 999))
    def check(text, seed):
        model, rng = Worlds(text), np.random.default_rng(seed)
        logits = [rng.normal(0, 2, (6, size)) for size in model.sizes]
        seen = np.stack([each.argmax(1) for each in logits], 1)
        missing = rng.random(seen.shape) < 0.3
        for atom, each in enumerate(logits):
            each[missing[:, atom]] = np.nan
        data = model.columns(logits, "_logits")
        data = {name: torch.tensor(column, device=device) for name, column in data.items()}
        agrees = ((model.worlds == seen[:, None]) | missing[:, None]).all(2)
        answer = softmax(np.where(agrees, model.potential, -np.inf), 1) @ model.false @ model.soft
        np.testing.assert_allclose(
            model.mln.score(data, "hard", "marginalise").cpu(), answer, **close
        )

        log_q = sum(
            np.nan_to_num(np.log(softmax(each, 1)))[:, model.worlds[:, atom]]
            for atom, each in enumerate(logits)
        )
        answer = (-model.potential - log_q).min(1)
        np.testing.assert_allclose(
            model.mln.score(data, "map", "marginalise").cpu(), answer, **close
        )
        for reading in ("expected", "hard", "map"):
            scores = [
                row.to_dict()["score"] for row in model.mln.explain(data, reading, "marginalise")
            ]
            answer = model.mln.score(data, reading, "marginalise").cpu()
            np.testing.assert_allclose(scores, answer, **close)

    check()
