"""How groundings change when one atom alone takes another value.

Pseudo-likelihood and Gibbs sampling both rest on this.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy import sparse

from mlnood.logic.bundle import Bundle
from mlnood.logic.program import Diagram
from mlnood.memory import blocks, rows_at_once


def rule_changes(
    bundles: Iterable[Bundle],
    worlds: np.ndarray,
    first_option: np.ndarray,
    step: int,
    shape: tuple[int, int],
) -> sparse.csr_array:
    """How each rule's false groundings change with each option, (options, rules).

    An *option* is one value of one atom in one world. `first_option`, which is (atoms, rows) as
    `worlds` is, numbers each atom's first value, or is -1 to leave it out. The others follow at
    intervals of `step`.
    """
    entries = [(np.empty(0), np.empty(0, np.int32), np.empty(0, np.int32))]
    for whole in bundles:
        cost = worlds.shape[1] * sum(layer.size for layer in whole.diagram.layers)
        for bundle in map(whole.take, blocks(len(whole.atoms), rows_at_once(cost))):
            for layer, change in flips(bundle.diagram, worlds[bundle.atoms.T]):
                first = first_option[bundle.atoms[:, layer]]
                change[first < 0] = 0
                grounding, row, value = np.nonzero(change)
                amounts = change[grounding, row, value] * bundle.times[grounding].astype(float)
                options = (first[grounding, row] + step * value).astype(np.int32)
                entries.append((amounts, options, bundle.rules[grounding].astype(np.int32)))
    amounts, options, rules = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csr_array((amounts, (options, rules)), shape)


def flips(diagram: Diagram, values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """For each layer, how falsity changes if its atom alone takes each value.

    `values` is (layers, groundings, rows); each change is (groundings, rows, values).
    """
    states = [np.zeros(values.shape[1:], np.int64)]
    for layer, value in zip(diagram.layers, values, strict=True):
        states.append(layer[states[-1], value])
    # The truth that follows from each state of a layer, when the later atoms keep their values.
    outcome = np.broadcast_to(np.array([0, 1], np.int8), (*values.shape[1:], 2))
    truth = states[-1][..., None].astype(np.int8)
    for index, layer in reversed(list(enumerate(diagram.layers))):
        yield index, truth - np.take_along_axis(outcome, layer[states[index]], -1)
        outcome = np.take_along_axis(outcome, layer.T[values[index]], -1)
