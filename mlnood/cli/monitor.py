"""`mlnood monitor`: has a stream left the calibration? Each call takes its next rows."""

import argparse
from pathlib import Path

from mlnood.cli.common import add_json, add_model, show
from mlnood.cli.inputs import add_annotations, add_scheduler, opened
from mlnood.errors import SettingError
from mlnood.files import check_outputs

DRIFTED = 3  # the exit status, so that a script can tell an alarm from an error


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The exit status is {DRIFTED} once the stream has left the calibration."
    add = parser.add_argument
    add_model(parser)
    add("data", metavar="DATA", nargs="+", help="the stream's next rows, in order")
    add("--state", metavar="FILE", help="go on from this file if it exists, and save to it")
    add(
        "--alpha",
        metavar="CHANCE",
        type=float,
        help="of ever raising a false alarm (default: 0.01)",
    )
    add(
        "--run-length",
        metavar="ROWS",
        type=float,
        help="how many consecutive rows count as one (default: measured from the stream)",
    )
    add_annotations(parser)
    add_scheduler(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    from mlnood.detector import Detector

    check_outputs([args.state], [args.model])
    detector = Detector.load(args.model)
    options = {"alpha": args.alpha, "run_length": args.run_length}
    settings = {name: value for name, value in options.items() if value is not None}
    if args.state and Path(args.state).exists():
        monitor = detector.resume_monitor(args.state)
        for name, value in settings.items():
            if monitor.settings[name] != value:
                raise SettingError(
                    f"{args.state} was started with another {name}, which cannot change on the way"
                )
    else:
        monitor = detector.monitor(**settings)
    with opened(args, args.data, args.state, detector.rules) as data:
        monitor.update(data)
    if args.state:
        monitor.save(args.state)
    show(monitor, args)
    return DRIFTED if monitor.drifted else 0
