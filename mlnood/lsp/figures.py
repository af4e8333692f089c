"""What a model and some data say about rules. Rules are matched by their tidy text."""

import asyncio
import json
import sys
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlnood.display import counted
from mlnood.errors import Error
from mlnood.logic import Rule, Rules


class Figures:
    def __init__(
        self, weights: Mapping[str, float] | None = None, data: Sequence[str] = ()
    ) -> None:
        self._weights, self.data = weights, data
        self._usage: dict[Path, dict[str, dict[str, Any]]] = {}
        self._one_at_a_time = asyncio.Lock()

    async def count(self, path: Path) -> None:
        """Run `mlnood check` on a saved file. In its own process it cannot hold up the typing."""
        command = [sys.executable, "-P", "-m", "mlnood", "check", "--json", str(path), *self.data]
        async with self._one_at_a_time:
            self._usage.pop(path, None)
            rules = Rules.load(path)
            process = await asyncio.create_subprocess_exec(
                *command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE
            )
            output, complaint = await process.communicate()
        if not output:
            raise Error(complaint.decode(errors="replace").strip().removeprefix("mlnood: "))
        # The labels differ if the file was saved again meanwhile.
        pairs = zip(rules, json.loads(output)["table"], strict=False)
        self._usage[path] = {rule.text: row for rule, row in pairs if row["rule"] == rule.label}

    def about(self, rule: Rule, path: Path) -> list[str]:
        """Sentences on a rule of the file at `path`."""
        sentences = []
        if self._weights is not None and rule.text not in self._weights:
            sentences.append("The model does not have this rule.")
        elif self._weights is not None and not rule.hard:
            sentences.append(f"Its weight in the model is {self._weights[rule.text]:.3g}.")
        if row := self._usage.get(path, {}).get(rule.text):
            applies = f"It applies in {counted(row['applies'], 'row')} ({row['applies_%']:.3g}%)"
            share = f" ({row['broken_%_of_applies']:.3g}% of those)" if row["applies"] else ""
            sentences.append(f"{applies}, and is broken in {row['broken']:,}{share}.")
        elif self.data:
            sentences.append("It is not counted on the data yet; that is done after each save.")
        return sentences
