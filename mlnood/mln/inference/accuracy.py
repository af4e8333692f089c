"""What inference does to a network's mistakes, measured against the true labels."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from mlnood.data import Table
from mlnood.display import Records, Tabular
from mlnood.mln.inference.calls import Inference
from mlnood.mln.inference.question import has_labels, read_labels
from mlnood.mln.inference.result import Inferred, Quality


@dataclass(frozen=True, repr=False)
class Accuracy(Tabular):
    """For each concept with labels: the share of right values before and after inference."""

    counts: dict[str, Counter[str]]
    quality: Quality

    floats = ".2f"

    def records(self) -> Records:
        return [
            {
                "concept": name,
                "labels": count["labels"],
                "accuracy before %": 100 * count["before"] / count["labels"],
                "accuracy after %": 100 * count["after"] / count["labels"],
                "errors before": count["labels"] - count["before"],
                "errors after": count["labels"] - count["after"],
            }
            for name, count in self.counts.items()
            if count["labels"]
        ]

    def notes(self) -> list[str]:
        return self.quality.notes()


def accuracy(inference: Inference, table: Table, infer: Callable[[Table], Inferred]) -> Accuracy:
    """A cell that the row left empty counts as wrong before inference."""

    def of_chunk(chunk: Table) -> tuple[dict[str, Counter[str]], Quality]:
        found, counts = infer(chunk), {}
        for concept in found.concepts:
            if has_labels(chunk, concept):
                labels = read_labels(chunk, concept)
                is_labelled = labels >= 0
                counts[concept.name] = Counter(
                    labels=int(is_labelled.sum()),
                    before=int((found.predicted[concept.name] == labels)[is_labelled].sum()),
                    after=int((found[concept.name] == labels).sum()),
                )
        return counts, found.quality

    totals: dict[str, Counter[str]] = {}
    qualities = []
    for counts, quality in inference.map(table, of_chunk, "inferring"):
        qualities.append(quality)
        for name, count in counts.items():
            totals.setdefault(name, Counter()).update(count)
    return Accuracy(totals, sum(qualities[1:], qualities[0]))
