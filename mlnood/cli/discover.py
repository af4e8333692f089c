"""`mlnood discover`: search for rules, and write them as a commented rule file."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlnood.cli.common import add_json, say, show
from mlnood.cli.inputs import add_annotations, add_scheduler, opened, read
from mlnood.errors import SettingError
from mlnood.files import check_outputs

if TYPE_CHECKING:
    from mlnood.logic import Rules
    from mlnood.search import Discovery

# These go to `discover` as they are.
_SETTINGS = (
    *("method", "max_rules", "min_gain", "metric", "candidates", "size", "forms", "exclude"),
    *("min_support", "target", "head", "time_limit", "seed"),
)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rules", metavar="RULES", help="the declarations, and any rules to keep")
    add("train", metavar="TRAIN", nargs="+", help="in-distribution rows; one for each network")
    files: dict[str, Any] = {"metavar": "FILE", "action": "append", "default": []}
    add("--id", help="validation inliers; one for each network", **files)
    add("--ood", help="a set of validation outliers; repeat for more", **files)
    add("-o", "--output", metavar="FILE", help="write the rules here")
    add("--model", metavar="FILE", help="save the fitted detector here")
    add("--trace", metavar="FILE", help="write score against number of rules (.csv, .jsonl, ...)")
    add("--method", choices=["default", "paper"], default="default")
    add("--max-rules", type=int, metavar="N", help="find at most this many")
    add("--min-gain", type=float, metavar="DELTA", help="what a rule must add to the metric")
    add("--metric", default="auroc", help="auroc (the default), fpr95, aupr, aupr_in or aupr_out")
    add("--candidates", type=Path, metavar="FILE", help="try only the rules in this file")
    add("--size", type=int, metavar="N", help="the most literals in a generated rule (2 or 3)")
    add("--forms", type=_names, metavar="A,B", help="of implies, or, and, xor")
    add("--exclude", type=_names, action="extend", default=[], metavar="A,B", help="concepts")
    add("--min-support", type=float, default=0.5, metavar="SHARE", help="of inliers (0.5)")
    add("--base", type=_names, metavar="A,B", help="base detectors for the rules to complement")
    add("--target", metavar="CONCEPT", help="the concept that base detectors read")
    add("--head", metavar="FILE", help="the last layer of the target's classifier")
    add("--time-limit", type=float, metavar="SECONDS", help="then keep the best so far")
    add("--seed", type=int, default=0)
    add_annotations(parser)
    add_scheduler(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    from mlnood.data import write
    from mlnood.logic import Rules

    rules = Rules.load(args.rules)
    settings = {name: getattr(args, name) for name in _SETTINGS} | {"base": _base(args.base)}
    found = _search(args, rules, settings)
    if args.output:
        found.save(args.output)
    if args.model:
        found.detector.save(args.model)
    if args.trace:
        steps = found.trace.records()
        write(args.trace, {name: [step[name] for step in steps] for name in steps[0]})
    show(found, args)
    if not args.json and found.kind in ("contrast", "paper"):  # others' traces are long
        print()
        show(found.trace, args)
    if not args.output:
        say("To keep these rules, add: -o found.rules")
    return 130 if found.stopped == "interrupted" else 0


def _search(args: argparse.Namespace, rules: "Rules", settings: dict[str, Any]) -> "Discovery":
    from mlnood.search import discover

    if rules.detections:  # the files are then parts of one set
        if args.scheduler:
            raise SettingError("a search over scenes holds them in memory, and takes no cluster")
        scenes = read(args, args.train, rules=rules)
        held_out = read(args, args.id, rules=rules) if args.id else None
        _check_outputs(args, rules, [scenes] if held_out is None else [scenes, held_out])
        return discover(rules, scenes, held_out, args.ood or None, **settings)

    networks = max(len(args.train), len(args.id))
    if len(args.ood) % networks:
        raise SettingError(
            f"give the same number of --ood sets for each of the {networks} networks, in turn"
        )
    with opened(args, args.train[0]) as first:
        train = [first, *(read(args, path, client=first.client) for path in args.train[1:])]
        inliers = [read(args, path, client=first.client) for path in args.id]
        outliers = [read(args, path, client=first.client) for path in args.ood]
        _check_outputs(args, rules, train + inliers + outliers)
        return discover(rules, train, inliers, _by_network(outliers, networks), **settings)


def _check_outputs(args: argparse.Namespace, rules: "Rules", data: list[Any]) -> None:
    shards = [path for each in data for path in each.paths]
    check_outputs(
        [args.output, args.model, args.trace],
        [args.rules, args.candidates, args.head, args.annotations, *shards, *rules.files],
    )


def _by_network(outliers: list[Any], networks: int) -> list[Any] | None:
    """The --ood sets, which are given network by network."""
    if not outliers:
        return None
    if networks == 1:
        return outliers
    each = len(outliers) // networks
    return [outliers[start : start + each] for start in range(0, len(outliers), each)]


def _base(names: list[str] | None) -> list[str] | str | None:
    if not names:
        return None
    if names == ["none"]:
        return []
    return "auto" if names == ["auto"] else names
