import numpy as np
import pytest
import torch
from planted import meanings, outputs

from mlnood import MLN, Error, Rules
from mlnood.data import as_table
from mlnood.search.candidates import Candidates, with_candidates
from mlnood.search.literals import FORMS
from mlnood.search.sets import read

MIXED = Rules.parse(
    'concept p\nconcept "not"\nconcept color: {red, blue, "x y"}\nconcept s: {u, v}'
)


def written(space, ids):
    return space.explicit[:0].extend("\n".join(space.rule(index).text for index in ids))


def up_to_negation(tables):
    return [min(table, tuple(1 - x for x in table)) for table in tables]


@pytest.mark.parametrize("reading", ["expected", "hard"])
@pytest.mark.parametrize("generate", [Candidates.generate, Candidates.generate_published])
def test_products_of_literals_are_the_compiled_rules_violations(generate, reading):
    space, data = Candidates(MIXED, 0), outputs(MIXED, 20, 0, margin=1)
    generate(space, FORMS, 3)
    ids = np.random.default_rng(0).permutation(len(space))[:250]
    rows = read(MIXED, as_table(data))
    ours = space.violations(ids, rows.most_probable() if reading == "hard" else rows)
    np.testing.assert_allclose(
        ours.T, MLN(written(space, ids)).violations(data, reading), atol=1e-6
    )


def test_small_chances_of_breaking_do_not_round_to_zero():
    rules = Rules.parse("concept p\nconcept color: {red, blue, green}")
    data = {"p_logits": torch.tensor([40.0]), "color_logits": torch.tensor([[30.0, 0, 0]])}
    space = Candidates(rules, 0)
    space.generate_published(FORMS, 2)
    ids = np.arange(len(space))
    exact = MLN(written(space, ids)).violations({k: v.double() for k, v in data.items()})
    np.testing.assert_allclose(
        space.violations(ids, read(rules, as_table(data))).T, exact, rtol=1e-4
    )


def test_generated_candidates_differ_in_meaning():
    space = Candidates(MIXED, 0)
    space.generate(FORMS, 3)
    tables = up_to_negation(meanings(written(space, space.distinct())))
    assert len(set(tables)) == len(tables) == len(space)


def test_equal_negated_and_kept_candidates_are_tried_once():
    kept = MIXED.extend("color = red -> p")
    texts = [
        "p -> s = u",
        "s = v -> not p",
        "p and s != u",
        "p or color != red",
        "p",
        "p xor s = u",
    ]
    space = Candidates(with_candidates(kept, texts), 1)
    assert [space.rule(index).text for index in space.distinct()] == [
        "p -> s = u",
        "p",
        "p xor s = u",
    ]


def test_the_published_list_has_every_ordered_pair():
    space = Candidates(Rules.parse("\n".join(f"concept c{i}" for i in range(14))), 0)
    space.generate_published(["implies"], 2)
    assert len(space) == 812
    texts = [space.rule(index).text for index in (0, 14, 28, 29, 43)]
    assert texts == ["c0", "not c0", "c0 -> c0", "c0 -> c1", "c0 -> not c1"]


def test_a_space_that_is_too_large_is_refused_with_its_size():
    space = Candidates(Rules.parse("\n".join(f"concept c{i}" for i in range(40))), 0)
    with pytest.raises(Error, match="23,360,754 candidates"):
        space.generate(FORMS, 5)
