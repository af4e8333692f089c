"""Finding the files that ship with the package, and writing files whole or not at all."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex

from mlnood.errors import FileError

PathLike = str | os.PathLike[str]


def shipped(folder: str) -> Path:
    """`grammars` or `rules`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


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


def check_outputs(outputs: Iterable[PathLike | None], inputs: Sequence[PathLike | None]) -> None:
    """Refuse, before a long job, outputs that could not be written or would destroy a file."""
    paths = [Path(output) for output in outputs if output]
    if len({path.resolve() for path in paths}) < len(paths):
        raise FileError("two outputs have the same path; they must be different files")
    for path in paths:
        refuse_overwrite(path, *inputs)
        if not path.parent.is_dir():
            raise FileError(f"cannot write {path}: there is no folder {path.parent}")


def refuse_overwrite(output: PathLike | None, *inputs: PathLike | None) -> None:
    """Refuse an output path that is also one of the inputs, under any name."""
    if output is None or not Path(output).exists():
        return
    for source in inputs:
        if source is not None and Path(source).exists() and Path(source).samefile(output):
            raise FileError(f"{output} is also an input; choose another output path")
