"""Several data sets under their names, such as the kinds of outlier in a comparison."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from mlnood.data.loading import as_table
from mlnood.data.table import Table


def named_sets(data: Any, alone: str = "outliers") -> dict[str, Table]:
    """Tables by name, from nothing, one data set, or a list or dictionary of data sets."""
    return {name: as_table(each) for name, each in by_name(data, alone).items()}


def by_name(data: Any, alone: str) -> dict[str, Any]:
    """The members of a list are named by their places, and one data set is called `alone`."""
    if data is None:
        return {}
    if isinstance(data, list | tuple):
        return {str(place): each for place, each in enumerate(data)}
    is_dictionary = isinstance(data, Mapping) and not isinstance(data, Table)
    if is_dictionary and all(map(_holds_data, data.values())):
        return {str(name): each for name, each in data.items()}
    return {alone: data}


def _holds_data(item: Any) -> bool:
    """Whether a dictionary's entry is a data set or a list of them, and not a column."""
    if isinstance(item, list | tuple):
        # A list of strings could be paths, but is far more often a column of names.
        return bool(item) and not isinstance(item[0], str) and _holds_data(item[0])
    return isinstance(item, Mapping | str | PurePath) or hasattr(item, "columns")
