"""A fitted detector as a torch module, for `torch.export`, `torch.compile` and ONNX."""

from collections.abc import Callable, Mapping
from typing import Self

import torch
from torch import Tensor, nn

from mlnood import storage
from mlnood.detector.fitted import Fitted
from mlnood.detector.graph import graph_dtype, record
from mlnood.devices import where_doubles_work
from mlnood.errors import DataError, SettingError


class ScoreModule(nn.Module):
    """From {column: tensor} to (score, p_value), for any number of rows.

    A graph cannot raise an error. So a row that the detector would refuse, as one with a NaN,
    gets NaN for both. Columns that it does not read are ignored.
    """

    def __init__(self, fitted: Fitted) -> None:
        super().__init__()
        self._hold(fitted)

    def _hold(self, fitted: Fitted) -> None:
        self.fitted = fitted
        self.inputs = {
            name: (tuple(column.shape[1:]), graph_dtype(column))
            for name, column in fitted.input_columns.items()
        }
        # The constants are no buffers, or `half()` on a module around this one would spoil them.
        self.graph, self.constants = record(fitted, fitted.input_columns)

    def forward(self, columns: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        if torch.jit.is_tracing():
            raise SettingError("torch.jit.trace would fix the number of rows: use torch.export")
        tensors = []
        for name, (row_shape, dtype) in self.inputs.items():
            if name not in columns:
                raise DataError(f"no column '{name}'; this module reads {', '.join(self.inputs)}")
            column = where_doubles_work(torch.as_tensor(columns[name]))
            if column.shape[1:] != row_shape:
                found = tuple(column.shape[1:])
                raise DataError(f"each row of '{name}' must have shape {row_shape}, not {found}")
            tensors.append(column.detach().to(dtype).contiguous())
        constants = [constant.to(tensors[0].device) for constant in self.constants]
        score, p_value = self.graph(*tensors, *constants)
        return score, p_value

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """For `to` and its kin: the constants change their device, and keep their precision."""
        probe = torch.empty(0, device=self.constants[0].device)
        device = where_doubles_work(fn(probe)).device
        self.constants = [constant.to(device) for constant in self.constants]
        return self

    def get_extra_state(self) -> Tensor:
        return storage.to_tensor("detector", self.fitted.state())

    def set_extra_state(self, state: Tensor) -> None:
        self._hold(Fitted.from_state(storage.from_tensor(state, "detector"), gaps=False))
