"""From rules and a folder of good pictures to a network and its detector."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlnood.baselines.layout import Layout, Needs
from mlnood.data import Head, Table
from mlnood.detector import Detector
from mlnood.detector.copies import fingerprints, groups_of_copies
from mlnood.display import counted, listing
from mlnood.errors import DataError, SettingError
from mlnood.files import PathLike
from mlnood.logic import Rules
from mlnood.nn.choosing import Chooser, Judged
from mlnood.nn.findings import Findings
from mlnood.nn.heads import given_names
from mlnood.nn.images import ImageFiles, images_and_any_labels
from mlnood.nn.labels import is_labelled
from mlnood.nn.network import ConceptNetwork
from mlnood.nn.outputs import Outputs, collect
from mlnood.nn.prompts import Prompts
from mlnood.nn.words import Words
from mlnood.schema import Concept

_HELD_OUT = (1 / 4, 1 / 3, 1 / 2)  # of each class: the first of these shares that gives enough
_FEWEST_HELD_OUT = 19  # with fewer, no p-value reaches 0.05


class Learned(NamedTuple):
    network: ConceptNetwork
    detector: Detector
    findings: Findings
    calibration: Outputs  # of the pictures that the detector was fitted on

    def save(self, path: PathLike) -> None:
        """The detector, and beside it the network, under `network_path(path)`."""
        self.network.save(network_path(path))
        self.detector.save(path)


def network_path(detector_path: PathLike) -> Path:
    return Path(f"{Path(detector_path)}.network")


def learn(
    rules: Rules,
    folder: PathLike,
    prompts: Prompts = None,
    *,
    labels: PathLike | None = None,
    outliers: PathLike | None = None,
    bits: int | None = None,
    **options: Any,
) -> Learned:
    """A network and a fitted detector, from pictures that are all in distribution.

    Labels are optional: sub-folders named after the target's values, or a table in `labels`.
    `outliers` is a folder, as for `train`, and `bits` is as for `ImageFiles`. The other options
    are those of `from_words`.
    """
    check_nothing_given(rules)
    words = Words(rules, prompts, **options)
    prepare = words.blank_network().prepare
    images, columns = images_and_any_labels(rules, folder, prepare, labels, words.target.name, bits)
    others = None if outliers is None else ImageFiles(outliers, prepare, bits)
    return Lesson(words, images, columns, others).network_and_detector()


def check_nothing_given(rules: Rules) -> None:
    if given := sorted(given_names(rules)):
        raise SettingError(
            f"pictures do not say what is given ({listing(given)}): train, extract with those "
            "columns in a table of labels, and then fit"
        )


class Lesson:
    """Pictures and their labels. Each view of each picture goes through the vision model once."""

    def __init__(
        self,
        words: Words,
        images: ImageFiles,
        labels: Mapping[str, Any],
        outliers: ImageFiles | None = None,
        batch_size: int = 32,
    ) -> None:
        self._words, self._images = words, images
        self._chooser = Chooser(words, labels, len(images), has_outliers=outliers is not None)
        blank = words.blank_network()
        blank.bits = images.bits
        self._seen = collect(blank, images, batch_size=batch_size)
        self._of_outliers = None
        if outliers is not None:
            self._of_outliers = collect(blank, outliers, batch_size=batch_size)["features"]

    def network(self) -> tuple[ConceptNetwork, Findings]:
        """Fitted to all the pictures."""
        rows = torch.arange(len(self._images))
        judged = self._fit(rows)
        outputs = self._outputs(judged.network, rows)
        return judged.network, self._findings(judged, outputs, rows, "the training pictures")

    def network_and_detector(self) -> Learned:
        taught = held_out = torch.arange(len(self._images))
        if self._chooser.learns_from_labels:
            taught, held_out = self._split()
        self._check_enough(len(held_out))
        judged = self._fit(taught)
        calibration = self._outputs(judged.network, held_out)
        train, measured_on = None, counted(len(held_out), "picture")
        if self._chooser.learns_from_labels:
            train = self._outputs(judged.network, taught)
            measured_on += f" that were held out from {len(taught):,} others"
        detector = Detector(self._words.rules, target=self._target_concept())
        detector.fit(calibration, train=train, head=calibration.head)
        findings = self._findings(judged, calibration, held_out, measured_on)
        return Learned(judged.network, detector, findings, calibration)

    def _check_enough(self, held_out: int) -> None:
        if held_out >= _FEWEST_HELD_OUT:
            return
        needs = f"a detector needs {_FEWEST_HELD_OUT} pictures to flag anything at 5%"
        if not self._chooser.learns_from_labels:
            raise DataError(f"{needs}, and has {held_out}; give more")
        raise DataError(
            f"{needs}, apart from those that teach its network, and only {held_out} of the "
            f"{len(self._images)} can be spared, since near copies stay together; give more, or "
            "leave out any labels"
        )

    def _fit(self, rows: Tensor) -> Judged:
        judged = self._chooser.fit(self._seen["features"], rows, self._of_outliers)
        judged.network.bits = self._images.bits
        return judged

    def _findings(
        self, judged: Judged, outputs: Outputs, rows: Tensor, measured_on: str
    ) -> Findings:
        rules, target = self._words.rules, self._words.target.name
        labelled = outputs | dict(Table(self._chooser.columns).take(rows))
        return Findings.of(rules, target, judged.by, labelled, measured_on)

    @torch.no_grad()
    def _outputs(self, network: ConceptNetwork, rows: Tensor) -> Outputs:
        """What `collect` would give, from the features that are at hand."""
        outputs = Outputs({name: column[rows] for name, column in self._seen.items()})
        features = outputs["features"].to(next(network.parameters()).device)
        outputs |= {name: column.cpu() for name, column in network.columns([features]).items()}
        if (classes := self._classes()) is not None:
            outputs[f"{network.target}_labels"] = classes[rows.numpy()]
        if self._seen.head is not None:
            outputs.head = Head.of(network.head(network.target))._asdict()
        return outputs

    def _target_concept(self) -> str | None:
        target = self._words.target
        return target.name if isinstance(target, Concept) else None

    def _classes(self) -> np.ndarray | None:
        """The target's labels as they were given, if every picture has one."""
        target = self._words.target
        column = self._chooser.columns.get(f"{target.name}_labels")
        if column is None or not isinstance(target, Concept) or target.domains:
            return None
        return None if "" in column.tolist() else column

    def _split(self) -> tuple[Tensor, Tensor]:
        """Rows to learn from, and rows held out. Near copies stay on one side."""
        target, features = self._words.target, self._seen["features"]
        classes = torch.zeros(len(features), dtype=torch.long)
        if isinstance(target, Concept) and not target.domains:
            labels = self._chooser.labels[target.name]
            classes = labels.where(is_labelled(labels), len(target.values))
        groups = _groups_of_copies(features, classes)
        for share in _HELD_OUT:
            held_out = held_out_rows(groups, classes.numpy(), share)
            if held_out.sum() >= _FEWEST_HELD_OUT:
                break
        rows = torch.arange(len(features))
        return rows[~held_out], rows[held_out]


def _groups_of_copies(features: Tensor, classes: Tensor) -> np.ndarray:
    concept = Concept("class", tuple(range(int(classes.max()) + 2)))
    table = Table({"features": features, "class": classes})
    layout = Layout.of(table, [concept])
    evidence = layout.read(table, Needs.FEATURES | Needs.CLASS | Needs.LABELS)
    return groups_of_copies(evidence, layout, fingerprints(evidence, layout), near=True)


def held_out_rows(groups: np.ndarray, classes: np.ndarray, share: float) -> np.ndarray:
    """A mask of whole groups that hold about this share of each class, and at most half of any."""
    sizes = np.bincount(classes)
    taken = np.zeros_like(sizes)
    members = np.split(classes[groups.argsort()], np.bincount(groups).cumsum()[:-1])
    chosen = []
    for group in np.random.default_rng(0).permutation(len(members)):
        own, counts = np.unique(members[group], return_counts=True)
        comes_nearer = (taken[own] + counts / 2 <= share * sizes[own]).any()
        if comes_nearer and (2 * (taken[own] + counts) <= sizes[own]).all():
            taken[own] += counts
            chosen.append(group)
    return np.isin(groups, chosen)
