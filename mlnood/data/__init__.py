"""Reading networks' outputs, from memory or from files of any size."""

from mlnood.data.arrays import as_tensor
from mlnood.data.head import Head
from mlnood.data.loading import as_table, load
from mlnood.data.output import Output
from mlnood.data.sets import named_sets
from mlnood.data.table import Table
from mlnood.data.writing import carried, write

__all__ = [
    "Head",
    "Output",
    "Table",
    "as_table",
    "as_tensor",
    "carried",
    "load",
    "named_sets",
    "write",
]
