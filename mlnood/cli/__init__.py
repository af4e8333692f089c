"""The command line. Each command is a module with `configure(parser)` and `run(args)`.

Only the chosen command is imported, and it imports torch inside `run`, so help is immediate.
"""

import argparse
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from mlnood.cli.common import say
from mlnood.errors import Error

COMMANDS = {
    "demo": "run the whole job on synthetic traffic signs",
    "init": "write the declarations that a data set implies",
    "check": "find mistakes in a rule file",
    "fmt": "lay out a rule file in the standard way",
    "lsp": "serve an editor with checks, completion and renaming for rule files",
    "convert": "import a .mln file and its .db evidence, or a DIMACS file",
    "learn": "go from rules and a folder of good images to a detector",
    "inspect": "score and explain images with what `learn` saved",
    "train": "train concept heads on a folder of images",
    "extract": "turn images into concept outputs or boxes",
    "fit": "learn rule weights and calibrate a detector",
    "calibrate": "set a detector's thresholds from new in-distribution rows",
    "score": "score rows: higher is more out of distribution",
    "monitor": "watch a stream of rows for drift",
    "explain": "say why rows score as they do",
    "infer": "correct predictions, fill gaps and answer queries",
    "eval": "measure a detector on known inliers and outliers",
    "refine": "refine a batch's scores at test time",
    "posterior": "analyse rule weights under a sparse prior",
    "discover": "search for rules",
    "export": "write a detector as one ONNX file",
    "report": "write a self-contained HTML report",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="mlnood",
        description="Tell when a neural network's input is out of distribution, and why.",
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:
            module = import_module(f"mlnood.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    args = parser.parse_args(words or ["--help"])
    try:
        with warnings.catch_warnings(), _exiting_on_sigterm():
            warnings.showwarning = lambda message, *_, **__: say(f"mlnood: warning: {message}")
            status = args.run(args) or 0
        sys.stdout.flush()
    except Error as error:
        say(f"mlnood: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    except OSError as error:  # from standard output; other files' errors are FileErrors by now
        # Without this Python tries the write again at exit, and complains.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has left
            return 141
        say(f"mlnood: {error.filename or 'cannot write to standard output'}: {error.strerror}")
        return 1
    return status


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """By default that signal ends Python on the spot, and leaves half-written files behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
