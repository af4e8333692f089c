"""`mlnood lsp`: the language server, which an editor starts."""

import argparse

from mlnood.errors import FileError, import_extra


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="MODEL", help="a detector whose weights hovers show")
    parser.add_argument(
        "--data",
        metavar="DATA",
        nargs="+",
        default=[],
        help="rows on which hovers show how often each rule breaks",
    )
    # Clients for VS Code add this by themselves. There is no other transport.
    parser.add_argument("--stdio", action="store_true", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    import_extra("pygls", "lsp")
    from mlnood.lsp.figures import Figures
    from mlnood.lsp.server import serve

    serve(Figures(_weights(args.model) if args.model else None, args.data))


def _weights(path: str) -> dict[str, float]:
    from mlnood import Detector

    mln = Detector.load(path).mln
    if mln is None:
        raise FileError(f"{path} was fitted without rules, so it has no weights")
    return dict(zip((rule.text for rule in mln.rules), mln.weights.tolist(), strict=True))
