"""All that fitting needs to know about data. Counts add, so chunks and shards combine."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch

from mlnood.data import Evidence
from mlnood.data.evidence import check_same_masks
from mlnood.errors import SettingError
from mlnood.mln import atoms
from mlnood.mln.arrays import constant
from mlnood.mln.network import GroundNetwork

# What was counted: the declarations, and each rule's text with whether it is hard.
Subject = tuple[str, tuple[tuple[str, bool], ...]]


@dataclass(frozen=True, eq=False)
class Counts:
    subject: Subject = field(repr=False)
    rows: int
    excluded: int  # rows that lack a concept, or that break a hard rule and so have likelihood zero
    false: np.ndarray  # false groundings of each rule, over all rows
    masked: frozenset[str]  # the domains whose objects may be absent
    patterns: Counter[bytes]  # rows with each pattern of given facts and present objects
    worlds: Counter[bytes] | None  # rows with each world; only pseudo-likelihood needs them

    def check_made_for(self, subject: Subject) -> None:
        if self.subject != subject:
            raise SettingError(
                "these counts were made for other rules: the declarations, the rules, their order "
                "and which of them are hard must all be the same"
            )

    def __add__(self, other: "Counts") -> "Counts":
        other.check_made_for(self.subject)
        check_same_masks(self.masked, other.masked)
        worlds = None
        if self.worlds is not None and other.worlds is not None:
            worlds = self.worlds.copy()
            worlds.update(other.worlds)
        return Counts(
            self.subject,
            self.rows + other.rows,
            self.excluded + other.excluded,
            self.false + other.false,
            self.masked,
            self.patterns + other.patterns,
            worlds,
        )


def count(
    network: GroundNetwork,
    subject: Subject,
    evidence: Evidence,
    hard: np.ndarray,
    keep_worlds: bool,
) -> Counts:
    """Count the networks' most probable worlds. `hard` marks the hard rules."""
    forbidden = constant(np.flatnonzero(hard[network.rule_of]), evidence.device)
    total = torch.zeros(len(network.rule_of), 1, dtype=torch.float64, device=evidence.device)
    rows = 0
    patterns, worlds = Counter[bytes](), Counter[bytes]()
    conditions = constant(network.conditions, evidence.device)
    for block in network.blocks(evidence, network.circuit.cost, with_std=False):
        world, missing = atoms.most_probable_world(block), atoms.missing_atoms(block)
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
        patterns.update(_tally(network, world[conditions]))
        if keep_worlds:
            worlds.update(_tally(network, world))
    return Counts(
        subject,
        rows,
        evidence.rows - rows,
        network.by_rule(total)[:, 0].cpu().numpy(),
        evidence.masked,
        patterns,
        worlds if keep_worlds else None,
    )


def _tally(network: GroundNetwork, world: torch.Tensor) -> Counter[bytes]:
    """How often each column of `world` occurs, under its bytes."""
    if not world.shape[1]:
        return Counter()
    if not len(world):  # with no conditions, every row has the same, empty pattern
        return Counter({b"": world.shape[1]})
    rows = np.ascontiguousarray(world.T.cpu().numpy(), _storage(network))
    return Counter(rows.view(f"V{rows.strides[0]}")[:, 0].tolist())


def distinct(network: GroundNetwork, tally: Counter[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """A tally as its distinct rows, (atoms, distinct), and how often each occurs."""
    keys = sorted(tally)  # so that the order of the data does not reach the rounding
    values = np.frombuffer(b"".join(keys), _storage(network))
    times = np.array([tally[key] for key in keys], np.float64)
    return values.reshape(len(keys), len(values) // len(keys)).T, times


def _storage(network: GroundNetwork) -> np.dtype:
    return np.min_scalar_type(max(network.sizes))
