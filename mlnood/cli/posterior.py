"""`mlnood posterior`: which rules the data supports, and how surely."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlnood.cli.common import add_json, say
from mlnood.cli.inputs import add_annotations, add_scheduler, opened, read
from mlnood.display import Tabular, printable, to_json
from mlnood.errors import FileError, SettingError, import_extra
from mlnood.files import atomic, check_outputs, write_text

if TYPE_CHECKING:
    from mlnood.bayes import Posterior
    from mlnood.data import Table
    from mlnood.logic import Rules

# Those that are not given are left to `posterior`, which holds the defaults.
_SETTINGS = {
    "prior": (str, "horseshoe (default), normal or laplace"),
    "scale": (float, "the prior's scale; for the horseshoe, its slab's (default: 5)"),
    "group": (str, "a column whose values are groups, each with weights of its own"),
    "objective": (str, "likelihood (default), or labels: P(the _labels columns | row)"),
    "method": (str, "nuts (default), or the approximations svi and laplace"),
    "chains": (int, "how many chains (default: 4)"),
    "draws": (int, "of each chain (default: 1000, and up to 4000 if they need it)"),
    "warmup": (int, "draws that tune each chain (default: 150)"),
    "target_accept": (float, "raise it if draws diverge (default: 0.8)"),
    "workers": (int, "processes for the chains (default: every core, on a long run)"),
    "steps": (int, "of SVI (default: 500)"),
    "threshold": (float, "the size from which a weight matters (default: 0.1)"),
    "likelihood": (str, "exact or pseudo (default: exact unless that is too costly)"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rules", metavar="RULES", help="a .rules file")
    add("data", metavar="DATA", nargs="+", help="in-distribution rows")
    add("-o", "--output", metavar="FILE", help="save the posterior")
    add("--prune", metavar="RULES", help="write the supported rules")
    add("--detector", metavar="MODEL", help="save a detector with the mean weights")
    add(
        "--plots",
        metavar="FOLDER",
        help="draw forest.png, trace.png and shrinkage.png; with groups, groups.png",
    )
    add("--test", metavar="FILE", help="held-out rows: check how often each rule is broken")
    add("--compare", metavar="RULES", help="other rules, to compare with by --test or --loo")
    add("--loo", action="store_true", help="leave each row out in turn; needs ArviZ")
    add("--group-by-file", action="store_true", help="each DATA file is a group")
    add("--contrast", nargs=2, metavar="GROUP", help="how two groups' weights differ")
    add("--level", type=float, default=0.9, help="of the intervals (default: 0.9)")
    for name, (kind, text) in _SETTINGS.items():
        add(f"--{name.replace('_', '-')}", type=kind, help=text)
    add("--missing", default="error", help="'marginalise' leaves out rows that lack a concept")
    add("--seed", type=int, default=0, help="of the random draws (default: 0)")
    add_annotations(parser)
    add_scheduler(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from mlnood.logic import Rules

    if args.compare and not (args.test or args.loo):
        raise SettingError("--compare needs held-out rows: add --test FILE, or --loo")
    if args.contrast and not (args.group or args.group_by_file):
        raise SettingError("--contrast needs groups: add --group COLUMN, or --group-by-file")
    if args.group and args.group_by_file:
        raise SettingError("--group and --group-by-file both make groups: choose one")
    if args.loo:
        import_extra("arviz", "arviz")
    rules = Rules.load(args.rules)  # first, so that a mistake in them need not wait for torch
    rival = Rules.load(args.compare) if args.compare else None

    from mlnood.bayes import posterior
    from mlnood.bayes.draws import check_level

    check_level(args.level)
    settings = {name: getattr(args, name) for name in (*_SETTINGS, "missing", "seed")}
    settings = {name: value for name, value in settings.items() if value is not None}
    with opened(args, args.data, rules=rules) as data:
        test = read(args, args.test, rules=rules, client=data.client) if args.test else None
        inputs = [*rules.files, *data.paths]
        if rival is not None:
            inputs += rival.files
        if test is not None:
            inputs += test.paths
        check_outputs([args.output, args.prune, args.detector, *_plot_files(args)], inputs)

        rows = _by_file(args, data, rules) if args.group_by_file else data
        post = posterior(rules, rows, **settings)
        _write(post, args)
        if args.detector:
            post.detector(data, missing=args.missing).save(args.detector)
        summary = post.summary(args.level)
        if not args.json:  # now, so that a long run is not lost if what follows is refused
            print(printable(str(summary)))
        other = None if rival is None else posterior(rival, rows, **settings)
        analyses = _analyses(post, other, rows, test, args)

    if args.json:
        by_name = {name: each.to_dict() for name, each in analyses.items()}
        print(to_json(summary.to_dict() | by_name))
    else:
        for each in analyses.values():
            print(printable(f"\n{each}"))
    for path in filter(None, (args.output, args.prune, args.detector, args.plots)):
        say(f"Saved {path}.")


def _by_file(args: argparse.Namespace, data: "Table", rules: "Rules") -> dict[str, "Table"]:
    """Each file under its name without the suffix, or under its path if two names are alike."""
    are_distinct = len({path.stem for path in data.paths}) == len(data.paths)
    names = [path.stem if are_distinct else str(path) for path in data.paths]
    return {
        name: read(args, path, rules=rules, client=data.client)
        for name, path in zip(names, data.paths, strict=True)
    }


def _analyses(
    post: "Posterior", other: "Posterior | None", rows: Any, test: Any, args: argparse.Namespace
) -> dict[str, Tabular]:
    """What is printed after the summary, under its key in the JSON."""
    analyses: dict[str, Tabular] = {}
    if args.contrast:
        analyses["contrast"] = post.contrast(*args.contrast, level=args.level)
    if test is not None:
        analyses["check"] = post.check(test, args.level, args.seed, args.missing)
    if test is not None and other is not None:
        analyses["comparison"] = post.compare(other, test)
    if args.loo:
        analyses["loo"] = loo = post.loo(rows, args.missing)
        if other is not None:
            analyses["loo_comparison"] = loo.compare(other.loo(rows, args.missing))
    return analyses


def _plot_names(args: argparse.Namespace) -> list[str]:
    names = ["forest", "trace", "shrinkage"]
    return [*names, "groups"] if args.group or args.group_by_file else names


def _plot_files(args: argparse.Namespace) -> list[Path]:
    """What `--plots` will write: the pictures or, if it is still to be made, their folder."""
    if not args.plots:
        return []
    if not Path(args.plots).is_dir():
        return [Path(args.plots)]
    return [Path(args.plots, f"{name}.png") for name in _plot_names(args)]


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
        for name in _plot_names(args):
            with atomic(Path(args.plots, f"{name}.png")) as scratch:
                getattr(plots, name)(post).savefig(scratch)
