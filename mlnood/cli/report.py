"""`mlnood report`: a detector on known inliers and outliers, as one HTML page."""

import argparse

from mlnood.cli.common import add_alpha, add_model, say
from mlnood.cli.inputs import add_annotations, add_scheduler, opened, read_sets
from mlnood.files import check_outputs


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model(parser)
    add("--id", metavar="FILE", required=True, help="inliers that it was not fitted on")
    add(
        "--ood",
        metavar="FILE",
        nargs="+",
        action="extend",
        default=[],
        help="known outliers, a set for each file, folder or quoted glob; may be repeated",
    )
    add("-o", "--output", metavar="FILE", default="report.html", help="(default: report.html)")
    add("--posterior", metavar="FILE", help="from `mlnood posterior`, for the weights' intervals")
    add("--images", metavar="COLUMN", help="show pictures from this column of pixels or of paths")
    add("--image-root", metavar="FOLDER", default=".", help="where those paths start (default: .)")
    add("--top", metavar="N", type=int, help="rows to explain in each data set (default: 3 to 12)")
    add("--title", metavar="TEXT", help="the page's heading")
    add_alpha(parser)
    add_annotations(parser)
    add_scheduler(parser)


def run(args: argparse.Namespace) -> None:
    from mlnood import Detector, report

    check_outputs([args.output], [args.model, args.posterior])
    detector = Detector.load(args.model)
    posterior = None
    if args.posterior:
        from mlnood.bayes import Posterior

        posterior = Posterior.load(args.posterior)
    options = {name: vars(args)[name] for name in ("images", "image_root", "top", "alpha", "title")}
    with opened(args, args.id, rules=detector.rules) as inliers:
        sets = read_sets(args, args.ood, None, detector.rules, inliers.client)
        report.write(args.output, detector, inliers, sets, posterior=posterior, **options)
    say(f"Wrote {args.output}.")
