"""`mlnood eval`: the bases alone, the rules alone and the fusion, side by side.

Where the inliers have labels, it also shows the networks' accuracy before and after inference.
"""

import argparse
from typing import TYPE_CHECKING

from mlnood.cli.common import add_alpha, add_json, add_model, say
from mlnood.cli.inputs import add_annotations, add_scheduler, opened, read_sets
from mlnood.display import Records, Tabular, printable, to_json
from mlnood.errors import DataError, SettingError, TooWideError

if TYPE_CHECKING:
    from mlnood.data import Table
    from mlnood.mln import MLN


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--id", metavar="FILE", required=True, help="in-distribution test rows")
    parser.add_argument(
        "--ood",
        metavar="FILE",
        nargs="+",
        action="extend",
        help="outliers; each file is one set; may be repeated (needless if --id has labels)",
    )
    parser.add_argument(
        "--refine",
        metavar="METHOD",
        nargs="?",
        const="refine",
        help="also show the fusion after test-time refinement (default method: refine)",
    )
    add_alpha(parser)
    add_annotations(parser)
    add_scheduler(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from mlnood.detector import Detector

    detector = Detector.load(args.model)
    results: dict[str, Tabular] = {}
    with opened(args, args.id, rules=detector.rules) as inliers:
        if args.ood:
            sets = read_sets(args, args.ood, None, detector.rules, inliers.client)
            results["outliers"] = detector.compare(inliers, sets, args.alpha, refine=args.refine)
        mln = detector.mln
        if mln is not None and mln.rules.detections:
            if not args.ood and "real_labels" in inliers:
                results["accuracy"] = _BoxAccuracy(mln, inliers)
        elif mln is not None and _can_correct(mln, inliers):
            try:  # beside outliers it is an extra, which must not take long or stop the rest
                method = "exact" if args.ood else "auto"
                results["accuracy"] = mln.accuracy(inliers, method=method)
            except (DataError, TooWideError) as error:
                if not args.ood:
                    raise
                say(f"No accuracy is shown: {error}")
    if not results:
        raise SettingError(f"nothing to measure: give --ood, or _labels columns in {args.id}")
    if args.json:
        found = {name: result.to_dict() for name, result in results.items()}
        print(to_json(found.pop("outliers", {}) | found))
    else:
        print(printable("\n\n".join(map(str, results.values()))))


def _can_correct(mln: "MLN", data: "Table") -> bool:
    from mlnood.mln.inference.question import has_labels

    modelled = (concept for concept in mln.rules.concepts if not concept.given)
    return mln.weighted and any(has_labels(data, concept) for concept in modelled)


class _BoxAccuracy(Tabular):
    """How well boxes are told to be real or not: by their scores, and by `objects`."""

    floats = ".2f"

    def __init__(self, mln: "MLN", data: "Table") -> None:
        from mlnood.data import detections

        self._labels, self._found = detections(data).boxes.real_labels(), mln.objects(data)
        if not ((self._labels == 1).any() and (self._labels == 0).any()):
            raise data.error("'real_labels' must mark some boxes as real and some as not")

    def records(self) -> Records:
        from mlnood.metrics import evaluate

        records = []
        for name, chances in {"score": self._found.score, "objects": self._found.real}.items():
            real, false = chances[self._labels == 1], chances[self._labels == 0]
            ranking = evaluate(-real, -false)
            errors = int((real <= 0.5).sum() + (false > 0.5).sum())
            metrics = {"AUROC %": 100 * ranking.auroc, "FPR95 %": 100 * ranking.fpr95}
            records.append({"boxes by": name, **metrics, "errors": errors})
        return records
