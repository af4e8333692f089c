"""Recording a fitted detector, its door included, as a graph of plain tensor operations."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, fx

from mlnood.baselines import Own
from mlnood.data import Table
from mlnood.detector.columns import Columns
from mlnood.detector.fitted import Fitted
from mlnood.errors import SettingError
from mlnood.recording import recording

_EXAMPLE_ROWS = 7919  # a prime that no other size is likely to equal, or the two would be tied


def check_recordable(fitted: Fitted) -> None:
    """These choose their steps by looking at the data, or run code that is not ours."""
    parts = fitted.scorer.parts
    if parts.has_rules and parts.reading == "map":
        raise SettingError(
            "the reading 'map' cannot be exported: fit the detector with reading='expected'"
        )
    if fitted.gaps:
        raise SettingError(
            "missing='marginalise' cannot be exported: load the detector with missing='error'"
        )
    for name, base in parts.named_bases.items():
        if isinstance(base, Own):
            raise SettingError(
                f"the base '{name}' is your own code and cannot be exported: save and load the "
                f"detector, which then takes that base's scores as the input '{name}_score'"
            )


def record(fitted: Fitted, columns: Columns) -> tuple[fx.GraphModule, list[Tensor]]:
    """A graph, and the constants that it takes after the columns.

    It gives the score and the p-value. Both are NaN for a row that the door would have refused.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    check_recordable(fitted)
    door = fitted.door
    scorer = copy.deepcopy(fitted.scorer)  # whose caches must not come to hold symbolic tensors

    def score(*tensors: Tensor) -> tuple[Tensor, Tensor]:
        with recording() as refused:
            scored = scorer(door.read(_EvenTable(dict(zip(columns, tensors, strict=True)))))
        is_bad = scored.raw.parts.isnan().any(0)
        for cells in refused:
            is_bad = is_bad | (cells.flatten(1).any(1) if cells.ndim > 1 else cells)
        scores = scored.scores.masked_fill(is_bad, torch.nan)
        return scores, scored.p_values.masked_fill(is_bad, torch.nan)

    blank = [column.to(graph_dtype(column)) for column in columns.values()]
    with torch.no_grad():
        score(*blank)  # which builds all that is built on first use
        example = [column.expand(_EXAMPLE_ROWS, *column.shape[1:]).clone() for column in blank]
        graph = make_fx(score, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*example)
    _spell_out_shapes(graph.graph)
    return _with_constants_as_inputs(graph)


def graph_dtype(column: Tensor) -> torch.dtype:
    """Observed values enter as floats, so that a NaN among them can still be refused."""
    return column.dtype if column.is_floating_point() else torch.float32


class _EvenTable(Table):
    """Columns that are known to be equally long. Their length is a symbol, and not a number."""

    def __init__(self, columns: Mapping[str, Tensor]) -> None:
        self.column_names = self._columns = dict(columns)
        self.rows = next(iter(columns.values())).shape[0]


def _spell_out_shapes(graph: fx.Graph) -> None:
    """A size that is left to be worked out, as −1, would be ambiguous in a batch of no rows."""
    for node in graph.nodes:
        if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            sizes = zip(node.args[1], node.meta["val"].shape, strict=True)
            node.update_arg(1, [found if type(found) is int else asked for asked, found in sizes])


def _with_constants_as_inputs(module: fx.GraphModule) -> tuple[fx.GraphModule, list[Tensor]]:
    """Such a graph holds no state. It also makes new tensors where its input is, not on the CPU."""
    graph = module.graph
    graph.eliminate_dead_code()
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    constants: list[Tensor] = []
    for node in [node for node in graph.nodes if node.op == "get_attr"]:
        with graph.inserting_after(inputs[-1]):
            inputs.append(graph.placeholder(f"constant_{len(constants)}"))
        constants.append(getattr(module, str(node.target)))
        node.replace_all_uses_with(inputs[-1])
        graph.erase_node(node)
    with graph.inserting_after(inputs[-1]):
        device = graph.call_function(getattr, (inputs[0], "device"))
    for node in graph.nodes:
        node.meta.clear()
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
    graph.set_codegen(fx.graph.CodeGen())  # plain arguments, in place of a flattened tuple
    return fx.GraphModule({}, graph), constants
