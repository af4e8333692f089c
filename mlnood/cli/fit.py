"""`mlnood fit`: rules and in-distribution rows in, a detector file out."""

import argparse

from mlnood.cli.common import add_json, say
from mlnood.cli.inputs import add_annotations, add_scheduler, opened, read, read_sets
from mlnood.display import table, to_json
from mlnood.files import check_model_output, check_outputs


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rules", metavar="RULES", help="a .rules file")
    add("data", metavar="DATA", nargs="+", help="in-distribution rows that the networks never saw")
    add("-o", "--output", metavar="MODEL", required=True, help="where to save the detector")
    add(
        "--base",
        metavar="NAMES",
        default="auto",
        help="base detectors, such as energy,vim; 'none' for the rules alone; any other NAME "
        "means the column NAME_score (default: what the data offers)",
    )
    add("--train", metavar="FILE", help="other in-distribution rows, for the feature detectors")
    add("--head", metavar="FILE", help="the classifier's last layer: weight and bias")
    add(
        "--outliers",
        metavar="FILE",
        nargs="+",
        default=[],
        help="a few known outliers, a file for each kind, from which to weigh the parts",
    )
    add("--target", metavar="CONCEPT", help="what the bases read (default: the most values)")
    add("--reading", help="expected, map, hard or strict (default: expected)")
    add("--method", default="default", help="'paper' for the published fusion")
    add("--missing", default="error", help="'marginalise' accepts rows that lack a concept")
    add_annotations(parser)
    add_scheduler(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from mlnood.logic import Rules

    rules = Rules.load(args.rules)  # first, so that a mistake in them need not wait for torch
    check_outputs([args.output], [args.head, *rules.files])

    from mlnood.detector import Detector

    detector = Detector(
        rules,
        _bases(args.base),
        reading=args.reading,
        target=args.target,
        method=args.method,
        missing=args.missing,
    )
    with opened(args, args.data, args.output, rules) as data:
        train = None
        if args.train is not None:
            train = read(args, args.train, args.output, rules, data.client)
        outliers = read_sets(args, args.outliers, args.output, rules, data.client)
        check_model_output(args.output)
        detector.fit(data, train=train, head=args.head, outliers=outliers or None)
    detector.save(args.output)

    weights = None if detector.mln is None else detector.mln.fit_result
    if args.json:
        fit = None if weights is None else weights.to_dict()
        print(to_json({"model": args.output, "notes": detector.notes(), "fit": fit}))
    elif weights is not None:
        print(table(weights.records()))
    say("\n".join([*detector.notes(), f"Saved {args.output}."]))


def _bases(option: str) -> str | list[str] | None:
    names = [name.strip() for name in option.casefold().split(",")]
    if names == ["auto"]:
        return "auto"
    return None if names == ["none"] else names
