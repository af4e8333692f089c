"""All that fitting needs to know about data. Counts add, so chunks and shards combine."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from mlnood.errors import DataError
from mlnood.mln.arrays import batches, constant
from mlnood.mln.evidence import Evidence
from mlnood.mln.network import Network


@dataclass(frozen=True, eq=False)
class Counts:
    rows: int
    excluded: int  # rows that lack a concept, or that break a hard rule and so have likelihood zero
    false: np.ndarray  # false groundings of each rule, over all rows
    masked: frozenset[str]  # the domains whose objects may be absent
    masks: Counter[bytes]  # rows with each pattern of present objects
    worlds: Counter[bytes] | None  # rows with each world; only pseudo-likelihood needs them

    def __add__(self, other: "Counts") -> "Counts":
        if self.masked != other.masked:
            name = min(self.masked ^ other.masked)
            raise DataError(f"some of the data has the column '{name}_mask' and some has not")
        worlds = None
        if self.worlds is not None and other.worlds is not None:
            worlds = self.worlds.copy()
            worlds.update(other.worlds)
        return Counts(
            self.rows + other.rows,
            self.excluded + other.excluded,
            self.false + other.false,
            self.masked,
            self.masks + other.masks,
            worlds,
        )


def count(network: Network, evidence: Evidence, hard: np.ndarray, keep_worlds: bool) -> Counts:
    """Count the networks' most probable worlds. `hard` marks the hard rules."""
    forbidden = constant(np.flatnonzero(hard[network.rule_of]), evidence.device)
    total = torch.zeros(len(network.rule_of), 1, dtype=torch.float64, device=evidence.device)
    rows, masks, worlds = 0, Counter[bytes](), Counter[bytes]()
    for part in batches(evidence.rows, network.circuit.cost, evidence.device):
        world, missing = evidence[part].world(), evidence[part].missing()
        if missing is not None:
            world = world[:, ~missing.any(0)]
        if not world.numel():
            continue
        false = network.false_in(world)
        if len(forbidden):
            possible = ~false[forbidden].any(0)
            world, false = world[:, possible], false[:, possible]
        rows += world.shape[1]
        total += false.sum(1, keepdim=True)
        masks.update(_tally(network, world[network.modelled :]))
        if keep_worlds:
            worlds.update(_tally(network, world))
    return Counts(
        rows,
        evidence.rows - rows,
        network.by_rule(total)[:, 0].cpu().numpy(),
        frozenset(mask.domains[0].name for mask in network.program.masks),
        masks,
        worlds if keep_worlds else None,
    )


def _tally(network: Network, world: torch.Tensor) -> Counter[bytes]:
    if not world.numel():
        return +Counter({b"": world.shape[1]})
    rows = np.ascontiguousarray(world.T.cpu().numpy(), _storage(network))
    return Counter(rows.view(f"V{rows.strides[0]}")[:, 0].tolist())


def distinct(network: Network, tally: Counter[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """A tally as its distinct rows, (atoms, distinct), and how often each occurs."""
    keys = sorted(tally)  # so that the order of the data does not reach the rounding
    values = np.frombuffer(b"".join(keys), _storage(network))
    times = np.array([tally[key] for key in keys], np.float64)
    return values.reshape(len(keys), len(values) // len(keys)).T, times


def _storage(network: Network) -> np.dtype:
    return np.min_scalar_type(max(network.sizes))
