"""Running any torch modules, and laying their outputs out as mlnood reads them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mlnood.baselines.live import evaluating
from mlnood.checks import check_choice
from mlnood.data import as_tensor
from mlnood.errors import DataError, SettingError
from mlnood.nn.batches import device_of
from mlnood.nn.network import ConceptNetwork
from mlnood.nn.pooling import Pool, describe, pooled

# What an output is called. A tuple has a name for each of its columns, as of multi-label logits.
Name = str | tuple[str, ...]
Networks = nn.Module | Mapping[Any, nn.Module]

_SUFFIXES = ("_logits", "_probs", "_score", "_mask")


class _Call(NamedTuple):
    layer: Any
    input: Tensor
    output: Tensor


class Reader(nn.Module):
    """Any networks as one module that returns mlnood's columns, always in evaluation mode.

    `network` is a classifier, a mapping from concepts (or column names, such as "features") to
    modules, or a module that returns a dict of columns. Where it returns a dict or tuple of its
    own, `keys` picks from that: {"class_logits": "logits"}. `pool` reduces token features.

    `numbers` names the outputs that are real values, and not logits. A list as `target`, or a tuple
    as a key, names each column of one output: a Boolean concept for each, or a number.

    Features that it does not return are the input of the linear layer that gives the output of
    `target`, by default the concept with the most values.
    """

    def __init__(
        self,
        network: Networks,
        *,
        target: str | Sequence[str] | None = None,
        numbers: str | Sequence[str] = (),
        pool: Pool = None,
        keys: Mapping[Any, Any] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(network, ConceptNetwork):
            numbers = network.numbers
        if target is None and isinstance(getattr(network, "target", None), str):
            target = network.target  # type: ignore[union-attr,assignment]
        self.target = None if target is None else _as_name(target, "target")
        self.numbers = _as_name([numbers] if isinstance(numbers, str) else numbers, "numbers")
        self.pool = pool
        self._keys = keys
        self._is_one_module = not isinstance(network, Mapping | nn.ModuleDict)
        named: Any = {self._name_of_only_output(): network} if self._is_one_module else network
        if not named or not all(isinstance(module, nn.Module) for module in named.values()):
            raise SettingError("the network must be a torch module, or a dict of them by concept")
        self.networks = nn.ModuleList(named.values())
        self._names = [_as_name(name, "a network's key") for name in named]
        self._possible_heads = [layer for layer in self.modules() if isinstance(layer, nn.Linear)]
        self._heads: list[nn.Linear] = []  # none or one; in a list, or torch would register it

    def _name_of_only_output(self) -> Name:
        if self.target:
            return self.target
        if len(self.numbers) == 1:
            return self.numbers[0]
        return self.numbers or "class"

    @property
    def head(self) -> nn.Linear | None:
        """The last layer of the target concept, once a batch has shown which that is."""
        is_one_concept = isinstance(self.target, str) and self.target not in self.numbers
        return self._heads[0] if self._heads and is_one_concept else None

    def forward(self, inputs: Any) -> dict[str, Tensor]:
        x = inputs if isinstance(inputs, Tensor) else as_tensor(inputs, "the inputs")
        outputs: dict[Name, Any] = {}
        is_compiling = torch.compiler.is_compiling()
        calls: list[_Call] = []
        noting = _NotingLinears(calls) if is_compiling else _hooked(self._possible_heads, calls)
        with evaluating(self), noting:
            for name, network in zip(self._names, self.networks, strict=True):
                outputs |= self._outputs_in(name, network(x.to(device_of(network, x.device))))
        if "features" in outputs:
            outputs["features"] = pooled(outputs["features"], self.pool)
        for name, output in outputs.items():
            if not isinstance(output, Tensor) or output.shape[:1] != x.shape[:1]:
                found = tuple(output.shape) if isinstance(output, Tensor) else describe(output)
                raise DataError(f"{name!r} needs one row for each of {len(x)} inputs, not {found}")
        self._settle_target(outputs)
        if is_compiling:  # when tensors have no memory to share, and no head is asked for
            of_target = outputs.get(self._column_name(self.target or "class"))
            for call in calls:
                if call.output is of_target:
                    outputs.setdefault("features", call.input)
        else:
            self._find_head(outputs, calls)
        return {name: column.to(x.device) for name, column in self._columns(outputs).items()}

    def _outputs_in(self, name: Name, returned: Any) -> dict[Name, Any]:
        """What one network returned, under the names of its columns."""
        if isinstance(returned, Tensor) or name == "features":
            return {self._column_name(name): returned}
        if self._keys is not None:
            columns = [self._column_name(_as_name(each, "keys")) for each in self._keys]
            try:
                return dict(zip(columns, [returned[k] for k in self._keys.values()], strict=True))
            except (LookupError, TypeError):
                raise DataError(f"keys={self._keys} does not fit {describe(returned)}") from None
        if isinstance(returned, Mapping) and self._is_one_module and self._is_in_layout(returned):
            return dict(returned)
        key = next(iter(returned), 0) if isinstance(returned, Mapping) else 0
        raise DataError(
            f"the network returned {describe(returned)}; say which entry is which column, "
            f"as in keys={{{self._column_name(name)!r}: {key!r}}}, or list real values in numbers="
        )

    def _column_name(self, name: Name) -> Any:
        if isinstance(name, tuple):
            return tuple(map(self._column_name, name))
        if name == "features" or name.endswith(_SUFFIXES) or self._is_number(name):
            return name
        return f"{name}_logits"

    def _is_number(self, column: str) -> bool:
        return column in self.numbers or column.removesuffix("_std") in self.numbers

    def _is_in_layout(self, returned: Mapping[Any, Any]) -> bool:
        return all(
            isinstance(key, str) and self._column_name(key.casefold()) == key for key in returned
        )

    def _settle_target(self, outputs: dict[Name, Tensor]) -> None:
        """Choose the default target, or check the one that was named."""
        predicted = {
            name.rpartition("_")[0]: output
            for name, output in outputs.items()
            if isinstance(name, str) and name.endswith(("_logits", "_probs"))
        }
        if self.target is None and predicted:
            widths = [each.shape[-1] if each.ndim > 1 else 0 for each in predicted.values()]
            self.target = list(predicted)[widths.index(max(widths))]
        elif self.target is None:
            self.target = next((name for name in self._names if name != "features"), "class")
        elif predicted and self._column_name(self.target) not in outputs:
            check_choice("target", self.target, predicted)

    def _find_head(self, outputs: dict[Name, Tensor], calls: list[_Call]) -> None:
        """The layer that gave the target's output. Its input serves if there are no features."""
        of_target = outputs.get(self._column_name(self.target or "class"))
        self._heads = []
        if of_target is not None and of_target.ndim <= 2:
            for call in calls:
                if _share_memory(call.output, of_target):
                    features = outputs.setdefault("features", call.input)
                    if _share_memory(features, call.input):
                        self._heads = [call.layer]
        self._possible_heads = self._heads  # so later batches need one hook at most

    def _columns(self, outputs: dict[Name, Tensor]) -> dict[str, Tensor]:
        columns: dict[str, Tensor] = {}
        for name, output in outputs.items():
            if isinstance(name, tuple):
                columns |= split_columns(name, output)
            elif self._is_number(name) and output.shape[1:] == (1,):
                columns[name] = output[:, 0]
            else:
                columns[name] = output
        for number in self.numbers:
            if number not in columns:
                check_choice("output", number, list(columns))
        return columns


def split_columns(names: tuple[str, ...], matrix: Any) -> dict[str, Any]:
    """A column of the matrix for each name."""
    if tuple(matrix.shape[1:]) != (len(names),):
        raise DataError(
            f"{names} need one column each, (n, {len(names)}), "
            f"but the array has shape {tuple(matrix.shape)}"
        )
    return {name: matrix[:, position] for position, name in enumerate(names)}


def _as_name(given: Any, what: str) -> Any:
    """Case-folded; a list becomes a tuple."""
    if isinstance(given, str):
        return given.casefold()
    if isinstance(given, Sequence) and all(isinstance(each, str) for each in given):
        names = tuple(each.casefold() for each in given)
        if len(set(names)) == len(names):
            return names
    raise SettingError(f"{what} must be a name, or a list of different names, not {given!r}")


def _share_memory(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are views of the same numbers."""
    return a.data_ptr() == b.data_ptr() and a.numel() == b.numel()


@contextmanager
def _hooked(layers: list[nn.Linear], calls: list[_Call]) -> Iterator[None]:
    """Note in `calls` each time that one of the layers maps plain vectors."""

    def note(layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        if arguments and output.ndim == 2:
            calls.append(_Call(layer, arguments[0], output))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note))
        yield


class _NotingLinears(TorchFunctionMode):
    """The same while torch is compiling, when no hook can be added. It cannot tell the layer."""

    def __init__(self, calls: list[_Call]) -> None:
        super().__init__()
        self.calls = calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func is nn.functional.linear and output.ndim == 2:
            self.calls.append(_Call(None, args[0], output))
        return output
