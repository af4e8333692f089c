"""`mlnood posterior`: which rules the data supports, and how surely."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from mlnood.cli.common import add_json, say
from mlnood.cli.inputs import add_scheduler, opened
from mlnood.display import Tabular, printable, to_json
from mlnood.errors import FileError, SettingError
from mlnood.files import atomic, check_outputs, write_text

if TYPE_CHECKING:
    from mlnood.bayes import Posterior

# Those that are not given are left to `posterior`, which holds the defaults.
_SETTINGS = {
    "prior": (str, "horseshoe (default), normal or laplace"),
    "scale": (float, "the prior's scale; for the horseshoe, its slab's (default: 5)"),
    "method": (str, "nuts (default), or the approximations svi and laplace"),
    "chains": (int, "how many chains (default: 4)"),
    "draws": (int, "of each chain (default: 1000, and up to 4000 if they need it)"),
    "warmup": (int, "draws that tune each chain (default: 150)"),
    "target_accept": (float, "raise it if draws diverge (default: 0.8)"),
    "workers": (int, "processes for the chains (default: every core, on a long run)"),
    "steps": (int, "of SVI (default: 500)"),
    "threshold": (float, "the size from which a weight matters (default: 0.1)"),
    "likelihood": (str, "exact or pseudo (default: exact unless the rules are too wide)"),
}
_PLOTS = ("forest", "trace", "shrinkage")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rules", metavar="RULES", help="a .rules file")
    add("data", metavar="DATA", nargs="+", help="in-distribution rows")
    add("-o", "--output", metavar="FILE", help="save the posterior")
    add("--prune", metavar="RULES", help="write the supported rules")
    add("--detector", metavar="MODEL", help="save a detector with the mean weights")
    add("--plots", metavar="FOLDER", help="draw forest.png, trace.png and shrinkage.png")
    add("--test", metavar="FILE", help="held-out rows: check how often each rule is broken")
    add("--compare", metavar="RULES", help="other rules, to compare with on the --test rows")
    add("--level", type=float, default=0.9, help="of the intervals (default: 0.9)")
    for name, (kind, text) in _SETTINGS.items():
        add(f"--{name.replace('_', '-')}", type=kind, help=text)
    add("--missing", default="error", help="'marginalise' leaves out rows that lack a concept")
    add("--seed", type=int, default=0, help="of the random draws (default: 0)")
    add_scheduler(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from mlnood.logic import Rules

    if args.compare and not args.test:
        raise SettingError("--compare needs held-out rows: add --test FILE")
    rules = Rules.load(args.rules)  # first, so that a mistake in them need not wait for torch
    rival = Rules.load(args.compare) if args.compare else None

    from mlnood.bayes import posterior
    from mlnood.bayes.draws import check_level
    from mlnood.data import load

    check_level(args.level)
    settings = {name: getattr(args, name) for name in (*_SETTINGS, "missing", "seed")}
    settings = {name: value for name, value in settings.items() if value is not None}
    with opened(args, args.data) as data:
        test = load(args.test, client=data.client) if args.test else None
        inputs = [*rules.files, *data.paths]
        if rival is not None:
            inputs += rival.files
        if test is not None:
            inputs += test.paths
        check_outputs([args.output, args.prune, args.detector, *_plot_files(args)], inputs)

        post = posterior(rules, data, **settings)
        _write(post, args)
        if args.detector:
            post.detector(data, missing=args.missing).save(args.detector)
        on_test_rows: dict[str, Tabular] = {}
        if test is not None:
            on_test_rows["check"] = post.check(test, args.level, args.seed, args.missing)
        if rival is not None:
            on_test_rows["comparison"] = post.compare(posterior(rival, data, **settings), test)

    summary = post.summary(args.level)
    if args.json:
        print(
            to_json(
                summary.to_dict() | {name: each.to_dict() for name, each in on_test_rows.items()}
            )
        )
    else:
        print(printable("\n\n".join(map(str, (summary, *on_test_rows.values())))))
    for path in filter(None, (args.output, args.prune, args.detector, args.plots)):
        say(f"Saved {path}.")


def _plot_files(args: argparse.Namespace) -> list[Path]:
    """What `--plots` will write: the pictures or, if it is still to be made, their folder."""
    if not args.plots:
        return []
    if not Path(args.plots).is_dir():
        return [Path(args.plots)]
    return [Path(args.plots, f"{name}.png") for name in _PLOTS]


def _write(post: "Posterior", args: argparse.Namespace) -> None:
    if args.output:
        post.save(args.output)
    if args.prune:
        write_text(args.prune, str(post.prune()))
    if args.plots:
        from mlnood.report import plots

        try:
            Path(args.plots).mkdir(exist_ok=True)
        except OSError as error:
            raise FileError(f"cannot make the folder {args.plots}: {error.strerror}") from error
        for name in _PLOTS:
            with atomic(Path(args.plots, f"{name}.png")) as scratch:
                getattr(plots, name)(post).savefig(scratch)
