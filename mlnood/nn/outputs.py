"""From networks and their inputs to a data set."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.data import Head
from mlnood.nn.batches import Batches, device_of, seeded
from mlnood.nn.heads import given_names
from mlnood.nn.network import ConceptNetwork
from mlnood.nn.pooling import Pool
from mlnood.nn.reader import Name, Networks, Reader, split_columns


class Outputs(dict[str, Any]):
    """Columns by name, and `head`: the `weight` and `bias` that turn `features` into logits."""

    head: dict[str, Tensor] | None = None


def collect(
    network: Networks,
    inputs: Any,
    *,
    target: str | Sequence[str] | None = None,
    numbers: str | Sequence[str] = (),
    pool: Pool = None,
    keys: Mapping[Any, Any] | None = None,
    batch_size: int = 128,
) -> Outputs:
    """Run `network` over `inputs` in evaluation mode, and gather outputs, features and labels.

    `inputs` is a DataLoader, a Dataset, an array or (array, labels). Batches move to the network's
    device, and results back to where the inputs were. The other arguments are those of `Reader`.
    """
    reader = Reader(network, target=target, numbers=numbers, pool=pool, keys=keys)
    given = given_names(network.rules) if isinstance(network, ConceptNetwork) else ()
    bits = network.bits if isinstance(network, ConceptNetwork) else None
    pieces = defaultdict(list)
    # Even a loader that does not shuffle draws from the global generator.
    with torch.no_grad(), seeded(0, device_of(reader)):
        for x, labels in Batches(inputs, batch_size, bits=bits).progress("running"):
            for name, column in reader(x).items():
                # Copied, since a view such as the first token would keep all tokens alive.
                pieces[name].append(column.clone())
            for name, column in _label_columns(labels, reader.target, given).items():
                pieces[name].append(column)
    outputs = Outputs({name: _concatenated(pieces.pop(name)) for name in list(pieces)})
    outputs.head = None if reader.head is None else Head.of(reader.head)._asdict()
    return outputs


def _label_columns(
    labels: dict[str, Any], target: Name | None, given: Collection[str]
) -> dict[str, Any]:
    """Labels that came without a name are the target's. A given fact is no label."""
    columns = {}
    for name, column in labels.items():
        if name in given or name.endswith(("_labels", "_mask")):
            columns[name] = column
        elif not name and isinstance(target, tuple):
            columns |= split_columns(tuple(f"{each}_labels" for each in target), column)
        else:
            columns[f"{name or target}_labels"] = column
    return columns


def _concatenated(pieces: list[Any]) -> Any:
    return torch.cat(pieces) if isinstance(pieces[0], Tensor) else np.concatenate(pieces)
