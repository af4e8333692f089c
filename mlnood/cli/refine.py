"""`mlnood refine`: refine a batch's scores from its own features."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlnood.checks import check_count
from mlnood.cli.common import add_json, say
from mlnood.cli.inputs import add_keep, add_scheduler, kept_columns, opened
from mlnood.display import to_json
from mlnood.errors import SettingError
from mlnood.files import check_outputs

if TYPE_CHECKING:
    from torch import Tensor

    from mlnood.data import Table
    from mlnood.testtime import Chunks, OnlineRTL

Columns = dict[str, Any]

# The options that belong to each method, and the columns that it adds to the output.
METHODS = {
    "refine": (["reference"], []),
    "rtl": ([], []),
    "rtl_plus": (["keep_share", "lam", "dims"], ["shift", "kept"]),
    "online": (["batch_size", "half_life", "state"], []),
    "bayes": (["prior", "seed"], ["low", "high", "shift", "shift_probability"]),
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", nargs="+", help="the batch: files, folders or globs with features")
    add("-o", "--output", metavar="FILE", help="where to write (default: CSV on standard output)")
    add("--method", choices=METHODS, default="refine", help="(default: refine)")
    add_keep(parser)
    add_scheduler(parser)
    add_json(parser)

    group = parser.add_argument_group("the score to refine")
    add = group.add_mutually_exclusive_group().add_argument
    default = "the only NAME_score column, or else energy"
    add(
        "--base", metavar="NAME", help=f"msp, energy... or a column NAME_score (default: {default})"
    )
    add("--model", metavar="MODEL", help="the fused score of a detector that `mlnood fit` saved")
    group.add_argument("--target", metavar="CONCEPT", help="whose logits the base reads")

    add = parser.add_argument_group("--method refine").add_argument
    add("--reference", metavar="DATA", action="append", help="rows known to be in distribution")
    add = parser.add_argument_group("--method rtl_plus").add_argument
    add("--keep-share", metavar="P", type=float, help="share of rows to refit on (default: 0.8)")
    add("--lam", type=float, help="the Lasso's penalty (default: 1.345 robust deviations)")
    add("--dims", metavar="N", type=int, help="principal components (default: all)")
    add = parser.add_argument_group("--method online").add_argument
    add("--batch-size", metavar="ROWS", type=int, help="(default: 256)")
    add("--half-life", metavar="ROWS", type=float, help="forget old rows (default: never)")
    add("--state", metavar="FILE", help="resume from this file if it exists, and save to it")
    add = parser.add_argument_group("--method bayes").add_argument
    add("--prior", help="laplace (default), horseshoe or spike_slab")
    add("--seed", type=int, help="(default: 0)")


def run(args: argparse.Namespace) -> None:
    options = _options(args)
    keep = kept_columns(args, ["score", "unrefined", *METHODS[args.method][1]])

    from mlnood.data import load, write
    from mlnood.testtime import Chunks

    state, rows = options.pop("state", None), 0
    check_outputs([args.output, state], [args.model])

    def counted(columns: Columns) -> Columns:
        nonlocal rows
        rows += len(columns["score"])
        return columns

    with opened(args, args.data, args.output) as table:
        name, score = _scorer(args, table)
        chunks = Chunks(table, score)
        if args.reference:
            known = load(args.reference, client=table.client)
            check_outputs([args.output], known.paths)
            options["reference"] = Chunks(known, score).gathered()
        batches: Iterable[Columns]
        if args.method == "online":
            online = _resumed(state, options.pop("half_life", None))
            batches = _online(chunks, keep, online, **options)
        elif args.method == "rtl":
            batches = _rtl(chunks, keep)
        else:
            batches = _beside(chunks, keep, _whole(args.method, chunks, options))
        write(args.output, map(counted, batches), json=args.json)
    if state:
        online.save(state)
    if args.output and args.json:
        print(to_json({"rows": rows, "base": name, "method": args.method, "output": args.output}))
    say(f"Refined {name} for {rows:,} rows with the method '{args.method}'.")


def _options(args: argparse.Namespace) -> dict[str, Any]:
    """The options that were given, which must all belong to the chosen method."""
    given = {}
    for method, (names, _) in METHODS.items():
        for name in names:
            if getattr(args, name) is None:
                continue
            if method != args.method:
                raise SettingError(f"--{name.replace('_', '-')} needs --method {method}")
            given[name.removesuffix("_share")] = getattr(args, name)
    if args.model and args.target:
        raise SettingError("--target does not apply to --model, whose target was set by its fit")
    return given


def _scorer(args: argparse.Namespace, table: "Table") -> tuple[str, Callable[["Table"], "Tensor"]]:
    if args.model:
        from mlnood.detector import Detector

        return "the fused score", Detector.load(args.model).score

    from mlnood.baselines import resolve

    columns = [key.removesuffix("_score") for key in table if key.endswith("_score")]
    if not args.base and len(columns) > 1:
        raise SettingError(f"choose the score to refine with --base: {', '.join(columns)}")
    if not (args.base or columns or table.concepts()):
        raise SettingError("there is no score to refine: add a column NAME_score or logits")
    chosen = args.base or next(iter(columns), "energy")
    if (column := chosen.casefold().removesuffix("_score")) in columns:
        return f"{column}_score", lambda chunk: chunk.score(column)
    [(name, base)] = resolve(chosen).items()
    if base.learns:
        raise SettingError(f"'{name}' needs training: run `mlnood fit`, then pass --model")
    return name, base.fit(next(table.chunks(64)), target=args.target).score


def _rtl(chunks: "Chunks", keep: list[str]) -> Iterator[Columns]:
    from mlnood.data import carried
    from mlnood.testtime import rtl_over

    line = rtl_over(chunks)
    return chunks.map(lambda chunk, z, s: carried(chunk, keep) | {"score": line(z), "unrefined": s})


def _online(
    chunks: "Chunks", keep: list[str], online: "OnlineRTL", batch_size: int = 256
) -> Iterator[Columns]:
    from mlnood.data import carried

    check_count("the batch size", batch_size)
    parts = chunks.map(lambda chunk, z, s: (carried(chunk, keep), z, s), multiple_of=batch_size)
    for kept, z, s in parts:
        yield kept | {"score": online.update_in_batches(z, s, batch_size), "unrefined": s}


def _resumed(state: str | None, half_life: float | None) -> "OnlineRTL":
    from mlnood.testtime import OnlineRTL

    if not state or not Path(state).exists():
        return OnlineRTL(half_life)
    online = OnlineRTL.load(state)
    if half_life not in (None, online.half_life):
        raise SettingError(f"{state} was begun with another half-life ({online.half_life})")
    return online


def _whole(method: str, chunks: "Chunks", options: dict[str, Any]) -> Columns:
    """The output of a method that must see every row before it can score one."""
    from mlnood.testtime import refine, rtl_plus_over

    if method == "refine":
        return {"score": refine(*chunks.gathered(), **options)}
    found: Any
    if method == "rtl_plus":
        found = rtl_plus_over(chunks, **options)
        extra = [found.shift, found.kept]
    else:
        from mlnood.bayes.shift import shift_posterior

        found = shift_posterior(*chunks.gathered(), **options)
        extra = [*found.interval(), found.shift, found.shift_probability]
    if not found.converged:
        say("The fit did not converge, so the shifts are approximate.")
    return {"score": found.scores, **dict(zip(METHODS[method][1], extra, strict=True))}


def _beside(chunks: "Chunks", keep: list[str], columns: Columns) -> Iterator[Columns]:
    """Each chunk's kept columns and unrefined scores, beside its part of `columns`."""
    from mlnood.data import carried

    start, score = 0, chunks.score
    for kept, s in chunks.table.map(lambda chunk: (carried(chunk, keep), score(chunk))):
        part = {name: values[start : start + len(s)] for name, values in columns.items()}
        start += len(s)
        yield kept | {"score": part["score"], "unrefined": s} | part
