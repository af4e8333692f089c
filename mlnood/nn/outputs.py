"""Running any torch modules, and laying their outputs out as mlnood reads them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mlnood.baselines.live import evaluating
from mlnood.checks import check_choice
from mlnood.data import Head, as_tensor
from mlnood.detector import Detector
from mlnood.detector.explanation import Explanations
from mlnood.errors import DataError, SettingError
from mlnood.nn.batches import Batches, device_of, seeded
from mlnood.nn.network import ConceptNetwork
from mlnood.nn.pooling import Pool, describe, pooled

Networks = nn.Module | Mapping[str, nn.Module]

_SUFFIXES = ("_logits", "_probs", "_score", "_mask")


class Outputs(dict[str, Any]):
    """Columns by name, and `head`: the `weight` and `bias` that turn `features` into logits."""

    head: dict[str, Tensor] | None = None


def collect(
    network: Networks,
    inputs: Any,
    *,
    target: str | None = None,
    pool: Pool = None,
    keys: Mapping[str, Any] | None = None,
    batch_size: int = 128,
) -> Outputs:
    """Run `network` over `inputs` in evaluation mode, and gather logits, features and labels.

    `inputs` is a DataLoader, a Dataset, an array or (array, labels). Batches move to the network's
    device, and results back to where the inputs were. The other arguments are those of `Reader`.
    """
    reader = Reader(network, target=target, pool=pool, keys=keys)
    batches, parts = Batches(inputs, batch_size), defaultdict(list)
    # Even a loader that does not shuffle draws from the global generator.
    with torch.no_grad(), seeded(0, device_of(reader)):
        for x, labels in batches.progress("running"):
            for name, column in reader(x).items():
                # Copied, since a view such as the first token would keep all tokens alive.
                parts[name].append(column.clone())
            for name, column in labels.items():
                suffix = "" if name.endswith(("_labels", "_mask")) else "_labels"
                parts[f"{name or reader.target}{suffix}"].append(column)
    outputs = Outputs({name: _concatenated(parts.pop(name)) for name in list(parts)})
    outputs.head = None if reader.head is None else Head.of(reader.head)._asdict()
    return outputs


def _concatenated(parts: list[Any]) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else np.concatenate(parts)


class Reader(nn.Module):
    """Any networks as one module that returns mlnood's columns, always in evaluation mode.

    `network` is a classifier, a mapping from concepts (or column names, such as "features") to
    modules, or a module that returns a dict of columns. Where it returns a dict or tuple of its
    own, `keys` picks from that: {"class_logits": "logits"}. `pool` reduces token features.

    Features that it does not return are the input of the linear layer that gives the logits of
    `target`, by default the concept with the most values.
    """

    def __init__(
        self,
        network: Networks,
        *,
        target: str | None = None,
        pool: Pool = None,
        keys: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        target = target or getattr(network, "target", None)
        self.target = target.casefold() if isinstance(target, str) else None
        self._is_one_module = not isinstance(network, Mapping | nn.ModuleDict)
        named: Any = {self.target or "class": network} if self._is_one_module else network
        if not named or not all(isinstance(module, nn.Module) for module in named.values()):
            raise SettingError("the network must be a torch module, or a dict of them by concept")
        self.networks, self._names = nn.ModuleList(named.values()), list(named)
        self.pool, self._keys = pool, keys
        self._possible_heads = [layer for layer in self.modules() if isinstance(layer, nn.Linear)]
        self._heads: list[nn.Linear] = []  # none or one; in a list, or torch would register it

    @property
    def head(self) -> nn.Linear | None:
        """The target's last layer, once a batch has shown which that is."""
        return self._heads[0] if self._heads else None

    def forward(self, inputs: Any) -> dict[str, Tensor]:
        x = as_tensor(inputs, "the inputs")
        columns: dict[str, Any] = {}
        with evaluating(self), _recording_calls(self._possible_heads) as calls:
            for name, network in zip(self._names, self.networks, strict=True):
                columns |= self._columns_of(name, network(x.to(device_of(network, x.device))))
        if "features" in columns:
            columns["features"] = pooled(columns["features"], self.pool)
        for name, column in columns.items():
            if not isinstance(column, Tensor) or column.shape[:1] != x.shape[:1]:
                found = tuple(column.shape) if isinstance(column, Tensor) else describe(column)
                raise DataError(f"'{name}' needs one row for each of {len(x)} inputs, not {found}")
        self._find_head(columns, calls)
        return {name: column.to(x.device) for name, column in columns.items()}

    def _find_head(self, columns: dict[str, Tensor], calls: list["_Call"]) -> None:
        """The layer that gave the target's logits. Its input serves if there are no features."""
        logits = self._target_logits(columns)
        self._heads = []
        for call in calls:
            if logits is not None and _share_memory(call.output, logits):
                features = columns.setdefault("features", call.input)
                if _share_memory(features, call.input):
                    self._heads = [call.layer]
        self._possible_heads = self._heads  # so later batches need one hook at most

    def _columns_of(self, name: str, output: Any) -> dict[str, Any]:
        if isinstance(output, Tensor) or name == "features":
            return {_column_name(name): output}
        if self._keys is not None:
            try:
                return {_column_name(column): output[key] for column, key in self._keys.items()}
            except (LookupError, TypeError):
                raise DataError(f"keys={self._keys} does not fit {describe(output)}") from None
        if isinstance(output, Mapping) and self._is_one_module and _is_in_layout(output):
            return dict(output)
        key = next(iter(output), 0) if isinstance(output, Mapping) else 0
        raise DataError(
            f"the network returned {describe(output)}; say which entry is which column, "
            f"as in keys={{'{_column_name(name)}': {key!r}}}"
        )

    def _target_logits(self, columns: dict[str, Tensor]) -> Tensor | None:
        predicted = {
            name.rpartition("_")[0]: column
            for name, column in columns.items()
            if name.endswith(("_logits", "_probs"))
        }
        if not predicted:
            self.target = self.target or "class"
        elif self.target is None:
            self.target = max(predicted, key=lambda name: predicted[name].shape[1:][-1:])
        else:
            check_choice("target", self.target, predicted)
        logits = columns.get(f"{self.target}_logits")
        return logits if logits is not None and logits.ndim <= 2 else None


def _column_name(name: str) -> str:
    name = name.casefold()
    return name if name == "features" or name.endswith(_SUFFIXES) else f"{name}_logits"


def _is_in_layout(output: Mapping[Any, Any]) -> bool:
    return all(isinstance(key, str) and _column_name(key) == key for key in output)


def _share_memory(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are views of the same numbers."""
    return a.data_ptr() == b.data_ptr() and a.numel() == b.numel()


class _Call(NamedTuple):
    layer: Any
    input: Tensor
    output: Tensor


@contextmanager
def _recording_calls(layers: list[nn.Linear]) -> Iterator[list[_Call]]:
    """Note each time that one of the layers maps plain vectors."""
    calls = []

    def note(layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        if arguments and output.ndim == 2:
            calls.append(_Call(layer, arguments[0], output))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note))
        yield calls


class DetectorModule(nn.Module):
    """A network and its fitted detector as one module, from images to scores.

    `network` and the options are those that `collect` was given for the detector's data.
    """

    def __init__(self, network: Networks, detector: Detector, **options: Any) -> None:
        super().__init__()
        if isinstance(network, ConceptNetwork):
            network.check(detector.rules)
        self.outputs, self.detector = Reader(network, **options), detector

    def forward(self, images: Any) -> Tensor:
        return self.detector.score(self.outputs(images))

    @torch.no_grad()
    def p_value(self, images: Any) -> Tensor:
        return self.detector.p_value(self.outputs(images))

    @torch.no_grad()
    def predict(self, images: Any, alpha: float = 0.05) -> Tensor:
        return self.detector.predict(self.outputs(images), alpha=alpha)

    @torch.no_grad()
    def explain(self, images: Any) -> Explanations:
        return self.detector.explain(self.outputs(images))
