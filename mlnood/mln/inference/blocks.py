"""Atoms that heavy rules tie together, merged into *blocks* that a sampler changes as one.

Under `a <-> b` with a large weight, neither atom can change alone. A block is an atom whose values
are the joint values of its members, so the merged model is an ordinary one.
"""

from collections.abc import Iterator
from itertools import chain
from math import prod

import numpy as np
from scipy import sparse

from mlnood.logic.bundle import Bundle, equal_rows, first_places
from mlnood.logic.diagrams import Forest
from mlnood.logic.limits import TooLarge
from mlnood.logic.program import Diagram
from mlnood.mln.arrays import starts
from mlnood.mln.inference.ground_model import GroundModel, planted

HEAVY = 2.5  # a weight from which changing one atom at a time becomes slow
MOST_VALUES = 16  # of a block
_MOST_GROUNDINGS = 1_000_000  # past which the larger tables of blocks would cost too much memory


class Blocks:
    def __init__(self, model: GroundModel, weights: np.ndarray, apart: list[np.ndarray]) -> None:
        """The atoms in the arrays of `apart` each stay a block of their own."""
        self.atoms, self._sizes = len(model.sizes), model.sizes
        try:
            self._merge(model, _members(model, weights, set(chain(*apart))))
        except TooLarge:  # a long formula may not be readable in the blocks' order
            self._merge(model, [[atom] for atom in range(self.atoms)])

    def _merge(self, model: GroundModel, blocks: list[list[int]]) -> None:
        self.largest = max(map(len, blocks))
        self.block_of, self._stride = np.empty((2, self.atoms), np.int32)
        sizes = np.ones(len(blocks), np.int64)
        for block, members in enumerate(blocks):
            for atom in members:
                self.block_of[atom], self._stride[atom] = block, sizes[block]
                sizes[block] *= model.sizes[atom]
        self._block_sizes = sizes
        bundles = model.bundles
        if self.largest > 1:
            bundles = [part for bundle in bundles for part in self._over_blocks(bundle)]
        self.model = GroundModel(sizes, bundles)

        # A 1 where a block's value gives an atom a value: (values of atoms, values of blocks).
        per_atom = sizes[self.block_of]
        atoms = np.arange(self.atoms).repeat(per_atom)
        joint = np.arange(len(atoms)) - starts(per_atom)[atoms]
        own = model.first_value[atoms] + joint // self._stride[atoms] % model.sizes[atoms]
        entries = np.ones(len(atoms), np.float32), (own, self.model.values_of(self.block_of))
        self._gives = sparse.csr_array(entries)

    def potentials_of(self, unary: np.ndarray) -> np.ndarray:
        return self._gives.T @ unary

    def marginals_of(self, joint: np.ndarray) -> np.ndarray:
        return (self._gives @ joint.reshape(len(joint), -1)).reshape(-1, *joint.shape[1:])

    def atoms_of(self, world: np.ndarray) -> np.ndarray:
        return world[self.block_of] // self._stride[:, None] % self._sizes[:, None]

    def _over_blocks(self, bundle: Bundle) -> Iterator[Bundle]:
        """The same groundings, reading blocks. Those that read them alike share a diagram."""
        if not bundle.diagram.layers:
            yield bundle
            return
        blocks = self.block_of[bundle.atoms]
        levels = first_places(blocks)
        sizes, strides = self._block_sizes[blocks], self._stride[bundle.atoms]
        for alike in equal_rows(np.hstack([levels, sizes, strides])):
            one = alike[0]
            layers = [
                layer[:, np.arange(size) // stride % layer.shape[1]]
                for layer, size, stride in zip(
                    bundle.diagram.layers, sizes[one], strides[one], strict=True
                )
            ]
            forest = Forest()
            root = planted(forest, Diagram(0, tuple(layers)), tuple(levels[one].tolist()))
            read, diagram = forest.layered(root)
            if read or not diagram.start:
                atoms = blocks[alike][:, list(read)]
                yield Bundle(diagram, atoms, bundle.rules[alike], bundle.times[alike])


def _members(model: GroundModel, weights: np.ndarray, apart: set[int]) -> list[list[int]]:
    """Merge the atoms of each heavy grounding, the heaviest first, while the block stays small."""
    blocks = [[atom] for atom in range(len(model.sizes))]
    if model.grounding_count > _MOST_GROUNDINGS:
        return blocks
    heavy: list[tuple[float, list[int]]] = []
    for bundle in model.bundles:
        if prod(layer.shape[1] for layer in bundle.diagram.layers) <= MOST_VALUES:
            costs = np.abs(weights[bundle.rules] * bundle.times)
            is_heavy = costs >= HEAVY
            heavy += zip(costs[is_heavy].tolist(), bundle.atoms[is_heavy].tolist(), strict=True)
    sizes = model.sizes.tolist()
    for _, atoms in sorted(heavy, key=lambda each: -each[0]):
        merged = sorted({member for atom in atoms for member in blocks[atom]})
        if prod(sizes[member] for member in merged) <= MOST_VALUES and apart.isdisjoint(atoms):
            for member in merged:
                blocks[member] = merged
    return [members for atom, members in enumerate(blocks) if members[0] == atom]
