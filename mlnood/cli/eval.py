"""`mlnood eval`: the bases alone, the rules alone and the fusion, side by side.

Where the inliers have labels, it also shows the networks' accuracy before and after inference.
"""

import argparse
from typing import TYPE_CHECKING

from mlnood.cli.common import add_alpha, add_json, add_model, say
from mlnood.cli.inputs import add_annotations, add_scheduler, opened, read_sets
from mlnood.display import Tabular, printable, to_json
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
        if detector.mln is not None and _can_correct(detector.mln, inliers):
            try:  # beside outliers it is an extra, which must not take long or stop the rest
                method = "exact" if args.ood else "auto"
                results["accuracy"] = detector.mln.accuracy(inliers, method=method)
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

    if mln.rules.detections:
        return False
    modelled = (concept for concept in mln.rules.concepts if not concept.given)
    return mln.weighted and any(has_labels(data, concept) for concept in modelled)
