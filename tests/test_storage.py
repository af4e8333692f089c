import json
import math

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlnood import Rules, migrations, storage
from mlnood.errors import FileError

WEIGHTS = torch.tensor([[1.5, math.inf], [-2.0, 0.0]], dtype=torch.float64)
STATE = {"rules": "a ⇒ b", "tensor": [math.inf, None, {"dict": True}], "weights": WEIGHTS}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("storage") / "model"
    storage.save(path, "detector", STATE)
    return path


def same(state):
    return torch.equal(state["weights"], WEIGHTS) and {**state, "weights": 0} == {
        **STATE,
        "weights": 0,
    }


def test_round_trip(saved):
    assert same(storage.load(saved, "detector"))


def test_views_scalars_and_empty_tensors(tmp_path, device):
    weights = WEIGHTS.to(device)
    tensors = [weights, weights.T, weights[0, 0], weights[:0], weights > 0, weights.bfloat16()]
    storage.save(tmp_path / "a", "posterior", (*tensors, np.arange(3)[::-1], np.float32(2)))
    *loaded, array, scalar = storage.load(tmp_path / "a", "posterior")
    for found, expected in zip(loaded, tensors, strict=True):
        torch.testing.assert_close(found, expected.cpu(), rtol=0, atol=0)
    assert (array.tolist(), scalar) == ([2, 1, 0], 2.0)


def test_other_files_are_refused(saved, tmp_path, monkeypatch):
    safetensors.torch.save_file({"weight": WEIGHTS}, tmp_path / "plain")
    np.savez(tmp_path / "data.npz", a=[1])
    with monkeypatch.context() as patch:
        patch.setitem(migrations.STEPS, "detector", [*migrations.STEPS["detector"], dict])
        storage.save(tmp_path / "newer", "detector", STATE)
    cases = {
        "plain": "no mlnood",
        "data.npz": "not a saved",
        "newer": "upgrade",
        "x": "No such",
        ".": "directory",
    }
    for name, message in cases.items():
        with pytest.raises(FileError, match=message):
            storage.load(tmp_path / name, "detector")
    with pytest.raises(FileError, match="holds a saved detector"):
        storage.load(saved, "posterior")


def test_each_kind_has_its_own_format_and_old_files_take_every_later_step(tmp_path, monkeypatch):
    steps = [lambda state: [*state, "second"], lambda state: [*state, "third"]]
    for taken in range(3):
        monkeypatch.setitem(migrations.STEPS, "note", steps[:taken])
        storage.save(tmp_path / str(taken + 1), "note", [])
    opened = [storage.load(tmp_path / name, "note") for name in "123"]
    assert opened == [["second", "third"], ["third"], []]


def test_a_state_of_the_wrong_shape_is_a_damaged_file(saved):
    with pytest.raises(FileError, match="damaged"), storage.opened(saved, "detector") as state:
        state["calibration"]


def test_every_truncation_is_refused(saved, tmp_path):
    whole = saved.read_bytes()
    for size in range(len(whole)):
        (tmp_path / "cut").write_bytes(whole[:size])
        with pytest.raises(FileError):
            storage.load(tmp_path / "cut", "detector")


def test_no_changed_byte_changes_the_state(saved, tmp_path):
    whole, random = saved.read_bytes(), np.random.default_rng(0)
    for at in range(len(whole)):
        damaged = bytearray(whole)
        damaged[at] ^= 1 << int(random.integers(8))
        (tmp_path / "hit").write_bytes(damaged)
        try:
            state = storage.load(tmp_path / "hit", "detector")
        except FileError:
            continue
        assert same(state)


JSON = st.recursive(
    st.none() | st.floats() | st.integers(0, 2) | st.sampled_from(["0", "detector"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["tensor", "dict"]), inner),
    max_leaves=5,
)


@given(st.dictionaries(st.sampled_from(["format", "kind", "state", "sha256"]), JSON), JSON)
def test_forged_headers_raise_only_our_error(saved, changes, state):
    text, tensors = json.dumps(state), {"0": WEIGHTS}
    header = {
        "format": 1,
        "kind": "detector",
        "state": text,
        "sha256": storage._checksum(text, tensors),
    }
    forged = saved.with_name("forged")
    safetensors.torch.save_file(tensors, forged, {"mlnood": json.dumps(header | changes)})
    with pytest.raises(FileError), storage.opened(forged, "detector") as found:
        found["weights"]


def test_a_model_in_the_place_of_rules_is_named_as_such(tmp_path):
    storage.save(tmp_path / "a.mlnood", "detector", {"weights": torch.tensor([1.0])})
    with pytest.raises(FileError, match="is a saved model"):
        Rules.load(tmp_path / "a.mlnood")
