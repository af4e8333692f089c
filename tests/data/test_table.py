import math
import pickle
import subprocess
import sys
import warnings

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mlnood
from mlnood.data import as_table, as_tensor
from mlnood.errors import DataError
from mlnood.schema import Concept, Domain

COLOR = Concept("color", ("red", "blue", "white"))
YOUNG = Concept("young")
SLOT = Domain("slot", (0, 1))
DIGIT = Concept("digit", (1, 2, 3), (SLOT,))
TOUCH = Concept("touch", domains=(SLOT, SLOT))
NAN, INF = math.nan, math.inf


def output(concept, missing=False, **columns):
    return as_table(columns).output(concept, missing)


def test_logits_come_before_probabilities_and_those_before_values():
    columns = {"Color_Logits": [[9, 0, 0]], "color_probs": [[0, 1, 0]], " color ": ["white"]}
    for index, name in enumerate(list(columns)):
        assert output(COLOR, **columns).values().tolist() == [index]
        del columns[name]


def test_arrays_are_shared_and_never_changed(device):
    logits = torch.randn(5, 3, device=device)
    assert output(COLOR, color_logits=logits).tensor is logits
    logits[2] = NAN
    table = as_table(
        {"color_logits": logits, "young": np.array(["yes"] * 5), "features": np.ones((5, 1))}
    )
    assert table.output(COLOR, missing=True).missing.tolist() == [False, False, True, False, False]
    assert logits[2].isnan().all()
    assert table.output(YOUNG).tensor.device == table.features().device == logits.device
    assert table.take([4, 0]).output(COLOR).probs().device == logits.device


@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<u2", "<u8", np.longdouble, object, str])
def test_any_array_of_numbers(dtype):
    array = np.arange(6).reshape(3, 2).astype(dtype)
    array.flags.writeable = False
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert as_tensor(array, "x").tolist() == [[0, 1], [2, 3], [4, 5]]
        assert as_tensor(array[::-1], "x").tolist() == [[4, 5], [2, 3], [0, 1]]


def test_confident_booleans_do_not_cancel():
    young = output(YOUNG, young_logits=torch.tensor([40.0, -INF], dtype=torch.float16))
    assert young.probs()[0, 0].item() == pytest.approx(math.exp(-40), rel=1e-5, abs=0)
    assert young.probs()[1].tolist() == [1, 0]
    assert young.log_probs()[0, 0].item() == -40


def test_a_two_class_head_is_a_boolean():
    for columns in (
        {"young_logits": [[0, math.log(3)]]},
        {"young_probs_yes": [0.75], "young_probs_no": [0.25]},
    ):
        assert output(YOUNG, **columns).probs().tolist() == [pytest.approx([0.25, 0.75])]


def test_gradients_are_finite_at_probability_zero():
    probs = torch.tensor([[0.0, 0.25, 0.75]], requires_grad=True)
    output(COLOR, color_probs=probs).log_probs()[0, 1].backward()
    assert probs.grad.tolist() == [pytest.approx([-1, 3, -1])]


@pytest.mark.parametrize(
    "blur", [torch.Tensor.half, torch.Tensor.bfloat16, lambda p: p.round(decimals=2)]
)
def test_rounded_probabilities_are_renormalised(blur):
    probs = (3 * torch.randn(500, 43, generator=torch.Generator().manual_seed(0))).softmax(-1)
    read = output(Concept("c", tuple(range(43))), c_probs=blur(probs)).probs()
    torch.testing.assert_close(read.sum(-1), torch.ones(500))
    torch.testing.assert_close(read, probs, atol=0.07, rtol=0)


def test_an_observed_number_is_the_value_where_values_are_numbers():
    for digits in ([[3, 1]], [[3.0, 1.0]], [["3", " 1"]]):
        assert output(DIGIT, digit=digits).values().tolist() == [[2, 0]]
    assert output(Concept("c", (1, 0)), c=[0, 1]).values().tolist() == [1, 0]
    assert as_table({"color_labels": [2.0, 0.0]}).labels(COLOR).tolist() == [2, 0]
    assert as_table({"color": [2]}).labels(COLOR) is None


def test_cells_of_absent_objects_may_hold_anything():
    mask = [[True, False], [False, False]]
    logits = np.full((2, 2, 3), NAN)
    logits[0, 0] = [0, 5, 0]
    for columns in (
        {"digit": [[2, -1], [-1, 0]]},
        {"digit": np.array([[2, 0], [0, 0]], np.uint8)},
        {"digit": [["2", "pad"], [None, ""]]},
        {"digit_logits": logits},
        {"digit_probs": [[[0, 1, 0], [0, 0, 0]], [[-1, -1, -1], [0, 0, 0]]]},
        {"digit_0": [2, NAN], "digit_1": [None, None]},
    ):
        digit = output(DIGIT, True, slot_mask=mask, **columns)
        assert digit.values()[0, 0] == 1 and digit.probs().isfinite().all()
        assert digit.missing is None
    table = as_table({"slot_mask_0": [1], "slot_mask_1": [0], "touch": [[[0, -1], [-1, -1]]]})
    assert table.masked([SLOT, Domain("other", (0,))]) == {"slot"}
    assert table.output(TOUCH).values()[0, 0, 0] == 0


def test_missing_cells_on_request():
    assert output(COLOR, True, color=["red", None, " ", "NA"]).missing.tolist() == [0, 1, 1, 1]
    assert output(YOUNG, True, young=[-1, NAN]).missing.tolist() == [0, 1]
    assert output(DIGIT, True, young=[1]).missing.tolist() == [[1, 1]]
    for logits in ([[0, 0, 1], None], pl.Series([[0, 0, 1], None])):
        assert output(COLOR, True, color_logits=logits)[1:].missing.tolist() == [True]
    with pytest.raises(DataError, match="NaN"):
        output(COLOR, True, color_logits=[[0, NAN, 1]])


@pytest.mark.parametrize(
    ("concept", "columns", "message"),
    [
        (COLOR, {"colour_logits": [[0, 0, 0]]}, "no column for concept 'color'.*'colour_logits'"),
        (COLOR, {"color_logits": [[0, 0]]}, r"'color_logits'.*\(n, 2\), not \(n, 3\)"),
        (COLOR, {"color_logits": [[0, 0, 0], [0, 0]]}, "row 1, column 'color_logits': a list"),
        (COLOR, {"color_logits": [[0, 0, 0], [0, NAN, 0]]}, r"row 1, .* at \[1\].*NaN"),
        (COLOR, {"color_logits": [[0, INF, 0]]}, r"\+inf"),
        (COLOR, {"color_logits": [[-INF, 0, 0], [-INF] * 3]}, "row 1.*every logit"),
        (COLOR, {"color_logits": np.ones((1, 3), complex)}, "real numbers"),
        (COLOR, {"color_probs": [[2.5, -1.0, -0.5]]}, "if these are logits"),
        (COLOR, {"color_probs": [[0.5, 0.3, 0.1]]}, "sum to 0.9"),
        (COLOR, {"color": [0, 3]}, "row 1.*3 is not a value"),
        (COLOR, {"color": [True]}, "Booleans"),
        (COLOR, {"color": [0, 1], "young_logits": [0.0]}, "'color' has 2 rows.*has 1"),
        (COLOR, {"color": []}, "no rows"),
        (COLOR, {"color": [0], "COLOR": [1]}, "two columns"),
        (YOUNG, {"young": [0.7]}, "0.7 is not a Boolean.*_probs"),
        (YOUNG, {"young": [2]}, "2 is not a Boolean.*declare .number young."),
        (YOUNG, {"young": np.array([b"s\xed"])}, "not UTF-8"),
        (YOUNG, {"young": [1, 0, -1]}, "row 2.*false or unknown"),
        (YOUNG, {"young_logits": 0.5}, "one entry for each row"),
        (DIGIT, {"digit": [[1, 0]]}, r"at \[1\]: 0 is not a value"),
        (DIGIT, {"digit_0": [1]}, "missing: digit_1"),
    ],
)
def test_bad_input_names_column_and_cause(concept, columns, message):
    with pytest.raises(DataError, match=message):
        output(concept, **columns)


def test_features_and_own_scores():
    table = as_table({"features_2": [2], "features_1": [1], "Mine_Score": [[7]]})
    assert table.features().tolist() == [[1, 2]] and table.score("mine").tolist() == [7]
    with pytest.raises(DataError, match="did you mean 'mine_score'"):
        table.score("mien")
    with pytest.raises(DataError, match="pool the tokens"):
        as_table({"features": np.ones((2, 3, 4))}).features()
    huge = np.full((2, 2), 3e38, np.float32)  # finite, though their sum is not
    assert as_table({"features": huge}).features().shape == (2, 2)


def test_rows_keep_their_numbers_in_chunks():
    logits = np.zeros(20)
    logits[13] = NAN
    table = as_table({"young_logits": logits})
    assert [chunk.rows for chunk in table.chunks(8)] == [8, 8, 4]
    chunk = list(table.chunks(8))[1]
    for part in (
        chunk,
        chunk.take([5]),
        table.take(logits != 0),
        pickle.loads(pickle.dumps(chunk)),
    ):
        with pytest.raises(DataError, match="row 13,"):
            part.output(YOUNG)


def test_a_table_is_a_mapping():
    table = as_table({"Young": [1, 0, 1], "name": ["a", "b", "c"], "classes": ["x"]})
    cut = {name: column[[2, 1]] for name, column in table.items()}
    assert {name: column.tolist() for name, column in cut.items()} == {
        "young": [1, 0],
        "name": ["c", "b"],
    }
    assert "YOUNG" in table and table.get("old") is None


def test_an_entry_of_another_length_is_an_error_only_when_it_is_used():
    table = as_table({"young_logits": np.zeros(9), "color": ["red", "blue"], "digit": 3})
    for rows in (table, table.take(slice(4))):
        assert len(rows.output(YOUNG)) == rows.rows
        with pytest.raises(DataError, match="'color' has 2 rows, but 'young_logits' has 9 rows"):
            rows.output(COLOR)
        with pytest.raises(DataError, match="'digit' is no array"):
            rows.output(DIGIT)


def test_arrays_are_read_without_polars(folder):
    script = (
        "import sys, mlnood\n"
        "assert mlnood.load(sys.argv[1]).features().shape == (1200, 4)\n"
        "assert 'polars' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, folder], check=True)


def test_implied_concepts():
    stacked = {
        "young_logits": [0],
        "digit_probs": np.ones((1, 2, 3)),
        "slot_mask": [[1, 1]],
        "id": [1],
    }
    assert as_table(stacked).concepts() == (YOUNG, Concept("digit", (0, 1, 2), (SLOT,)))
    names = [f"color_probs_{value}" for value in COLOR.values] + ["slot_mask_0", "slot_mask_1"]
    names += [f"digit_logits_{slot}_{value}" for slot in (0, 1) for value in (3, 2, 1)]
    assert as_table(dict.fromkeys(names, (0,))).concepts() == (COLOR, DIGIT)
    seen = {"young": ["yes", "NO", "no"], "color": ["Red", "blue", "red"], "size": [0.5, 1, 2]}
    assert as_table(seen).concepts() == (YOUNG, Concept("color", ("blue", "red")))


CELLS = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 4)
    | st.floats()
    | st.sampled_from(["red", "1", ""]),
    lambda inner: st.lists(inner, max_size=3),
)
NAMES = [
    "color",
    "color_logits",
    "young",
    "young_probs",
    "digit",
    "digit_0",
    "digit_1",
    "slot_mask",
]


@given(
    st.dictionaries(st.sampled_from(NAMES), st.lists(CELLS, min_size=2, max_size=2)), st.booleans()
)
def test_any_cells_give_probabilities_or_our_error(columns, missing):
    for concept in (COLOR, YOUNG, DIGIT):
        try:
            probs = output(concept, missing, **columns).probs()
        except mlnood.Error:
            continue
        torch.testing.assert_close(probs.sum(-1).float(), torch.ones(2, *concept.shape))
