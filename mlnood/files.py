"""Finding the files that ship with the package, reading text, and writing whole or not at all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex

from mlnood.errors import FileError

PathLike = str | os.PathLike[str]

_RULES_AND_DATA = {".rules", ".mln", ".db", ".cnf", ".wcnf", ".dimacs", ".toml", ".txt", ".xml"}
_RULES_AND_DATA |= {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xlsx"}
_RULES_AND_DATA |= {".gz", ".bz2", ".xz", ".zip"}
_RULES_AND_DATA |= {".npz", ".npy", ".parquet", ".pq", ".pt", ".pth", ".safetensors"}
_HEADER_START = 64  # bytes, within which a saved model names mlnood
_CONTEXT = 15  # bytes that a message shows on each side of one that is not UTF-8


def shipped(folder: str) -> Path:
    """`grammars` or `rules`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


def read_text(path: Path, most: int = -1) -> str:
    """A UTF-8 file's text or, given `most`, no more than so many of its characters."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(most)
    except UnicodeDecodeError as error:
        raise not_utf8(path, error) from None
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error


def not_utf8(path: PathLike, error: UnicodeDecodeError) -> FileError:
    if _starts_a_model(error.object):
        return FileError(f"{path} is a saved model, but rules or data are expected in its place")
    around = error.object[max(0, error.start - _CONTEXT) : error.end + _CONTEXT]
    shown = repr(around).removeprefix("b")
    return FileError(f"cannot read {path}: it is not UTF-8 text, near {shown}; save it as UTF-8")


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which replaces `path` if the block succeeds."""
    target = Path(path).resolve()  # write through a link, and leave the link in place
    if target.exists() and not target.is_file():
        raise FileError(f"cannot write {path}: it is not a regular file")
    scratch = target.with_name(f".{token_hex(6)}.partial{target.suffix}")
    try:
        scratch.touch(exist_ok=False)
        mode = (target if target.exists() else scratch).stat().st_mode
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        scratch.chmod(mode)
        scratch.replace(target)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def check_model_output(path: PathLike | None) -> None:
    """Refuse to put a model in place of rules or data, which nothing could make again."""
    if not path or Path(path).suffix.lower() not in _RULES_AND_DATA or not Path(path).is_file():
        return
    with Path(path).open("rb") as file:
        start = file.read(_HEADER_START)
    if start and not _starts_a_model(start):
        raise FileError(f"{path} holds rules or data; choose another path for the model")


def _starts_a_model(start: bytes) -> bool:
    return b'{"mlnood":' in start[:_HEADER_START]


def check_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Refuse, before a long job, outputs that could not be written or would destroy an input.

    None, in either list, stands for a file that was not asked for.
    """
    targets = [Path(output) for output in outputs if output]
    if len({target.resolve() for target in targets}) < len(targets):
        raise FileError("two outputs have the same path; they cannot go in the same file")
    for target in targets:
        if not target.parent.is_dir():
            raise FileError(f"cannot write {target}: there is no folder {target.parent}")
        if target.is_dir():
            raise FileError(f"cannot write {target}: it is a folder; name a file in it")
    existing = [target for target in targets if target.exists()]
    if not existing:
        return
    sources = [Path(source) for source in inputs if source and Path(source).exists()]
    for target in existing:
        if any(target.samefile(source) for source in sources):  # under any name, such as a link
            raise FileError(f"{target} is also an input; choose another output path")
