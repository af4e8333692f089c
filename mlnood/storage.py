"""Saving fitted objects: one safetensors file with a JSON header, so that opening runs no code.

A *state* is nested dicts and lists of JSON values and tensors. Tuples come back as lists.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from mlnood import migrations
from mlnood.errors import Error, FileError
from mlnood.files import PathLike, atomic, check_model_output

# What code raises when a state lacks the keys, types or shapes that it expects.
_BAD_STATE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)


def save(path: PathLike, kind: str, state: Any) -> None:
    """Write `state`, whole or not at all. `kind` says what it is, such as "detector"."""
    check_model_output(path)
    with atomic(path) as scratch:
        scratch.write_bytes(_to_bytes(kind, state))


def _to_bytes(kind: str, state: Any) -> bytes:
    tensors: dict[str, torch.Tensor] = {}
    text = json.dumps(_encode(state, tensors))
    header = {
        "format": migrations.current_format(kind),
        "kind": kind,
        "state": text,
        "sha256": _checksum(text, tensors),
    }
    return safetensors.torch.save(tensors, {"mlnood": json.dumps(header)})


def to_tensor(kind: str, state: Any) -> torch.Tensor:
    """The bytes of a saved file, in a form that any `state_dict` can hold."""
    return torch.frombuffer(bytearray(_to_bytes(kind, state)), dtype=torch.uint8)


def from_tensor(saved: torch.Tensor, kind: str) -> Any:
    with TemporaryDirectory() as folder:  # safetensors gives the header of nothing but a file
        path = Path(folder, "state")
        saved.cpu().numpy().tofile(path)
        return load(path, kind)


def load(path: PathLike, kind: str) -> Any:
    """The state that `save` wrote, with its tensors on the CPU."""
    with opened(path, kind) as state:
        return state


@contextmanager
def opened(path: PathLike, kind: str) -> Iterator[Any]:
    """Yield the state; a failure to rebuild objects from it is reported as a damaged file."""
    try:
        yield _read_state(path, kind)
    except FileError:
        raise
    except (Error, *_BAD_STATE) as error:
        raise FileError(f"{path} is damaged: its contents are no valid {kind} ({error})") from error


def _encode(item: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """A state as JSON values. Each tensor is added to `tensors`, and its name takes its place."""
    if isinstance(item, np.ndarray):
        item = torch.from_numpy(item.copy())
    if isinstance(item, torch.Tensor):
        name = str(len(tensors))
        tensors[name] = item.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": name}
    if isinstance(item, Mapping):  # wrapped, so that no dict can pass for a tensor
        return {"dict": {key: _encode(inner, tensors) for key, inner in item.items()}}
    if isinstance(item, list | tuple):
        return [_encode(inner, tensors) for inner in item]
    return item.item() if isinstance(item, np.generic) else item


def _decode(item: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if isinstance(item, list):
        return [_decode(inner, tensors) for inner in item]
    if not isinstance(item, dict):
        return item
    if "tensor" in item:
        return tensors[item["tensor"]]
    return {key: _decode(inner, tensors) for key, inner in item["dict"].items()}


def _read_state(path: PathLike, kind: str) -> Any:
    header, tensors = _read_file(path, kind)
    if _checksum(header["state"], tensors) != header["sha256"]:
        raise FileError(f"{path} is damaged: its checksum does not match its contents")
    state = _decode(json.loads(header["state"]), tensors)
    return migrations.upgrade(kind, state, header["format"])


def _read_file(path: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The header and the tensors."""
    try:
        Path(path).open("rb").close()  # for the system's own words on why it cannot be opened
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if "mlnood" not in metadata:
                raise FileError(f"{path} holds tensors, but no mlnood {kind}")
            header = json.loads(metadata["mlnood"])
            _check_header(path, kind, header)
            # Cloned, since a mapped tensor would change if someone overwrote the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error
    except SafetensorError as error:
        raise FileError(f"{path} is truncated, damaged or not a saved {kind} ({error})") from error
    return header, tensors


def _check_header(path: PathLike, kind: str, header: dict[str, Any]) -> None:
    if header["kind"] != kind:
        raise FileError(f"{path} holds a saved {header['kind']}, not a {kind}")
    newest = migrations.current_format(kind)
    if header["format"] not in range(1, newest + 1):
        raise FileError(
            f"{path} has format {int(header['format'])}, and this mlnood reads a {kind} up to "
            f"format {newest}; if a newer version wrote it, upgrade mlnood"
        )


def _checksum(text: str, tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
