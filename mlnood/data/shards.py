"""Data sets in files."""

from collections.abc import Sequence

import numpy as np

from mlnood.data.table import Table
from mlnood.errors import FileError
from mlnood.files import PathLike


class Shards(Table):
    def __init__(self, paths: Sequence[PathLike]) -> None:
        try:
            files = [dict(np.load(path)) for path in paths]
        except (OSError, ValueError) as error:
            raise FileError(f"cannot read {paths[0]}: {error}") from error
        super().__init__({name: np.concatenate([f[name] for f in files]) for name in files[0]})
        self.paths = list(paths)
