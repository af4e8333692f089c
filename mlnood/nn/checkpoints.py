"""Hugging Face models, pinned so that they give the same numbers later and under other versions.

The library renames its layers from time to time, but it keeps reading the files of old checkpoints.
So whatever is saved here is in the form of those files. Only safetensors are read, and a model's
own code is never run.
"""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import safetensors.torch
from torch import Tensor

from mlnood.errors import Error, FileError, import_extra
from mlnood.files import PathLike
from mlnood.nn.batches import seeded
from mlnood.nn.resnet import config_without_timm, weights_without_timm

TOWER = "vision_model."  # how the weights of an image-text model's vision half begin

# Pillow resizes, whether or not torchvision is there. Older versions know only the second setting.
_BY_PILLOW = {"backend": "pil", "use_fast": False}


@dataclass(frozen=True)
class Checkpoint:
    name: str  # on the hub, or a folder
    revision: str | None  # the hub's commit
    config: dict[str, Any]  # as in config.json
    preprocessing: dict[str, Any]  # as in preprocessor_config.json

    @classmethod
    def find(cls, name: PathLike) -> Self:
        """The model as it is today."""
        name = str(Path(name).resolve() if Path(name).is_dir() else name)
        with _loading(name) as transformers:
            config_file = Path(transformers.utils.cached_file(name, "config.json"))
            revision = None if Path(name).is_dir() else config_file.parent.name
            config = json.loads(config_file.read_text(encoding="utf-8"))
            processor = _published_processor(
                transformers, name, revision, config.get("model_type", "")
            )
            return cls(name, revision, config, json.loads(processor.to_json_string()))

    @property
    def has_tower(self) -> bool:
        """Whether the vision model is a part of the whole, as in CLIP."""
        return "vision_config" in self.config or self.config["model_type"].endswith("_vision_model")

    def processor(self) -> Any:
        with _loading(self.name) as transformers, self._settings_folder() as folder:
            return transformers.AutoImageProcessor.from_pretrained(
                folder, trust_remote_code=False, **_BY_PILLOW
            )

    def tokenizer(self) -> Any:
        with _loading(self.name, "tokenizer") as transformers:
            return transformers.AutoTokenizer.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=False
            )

    def model(self, auto_class: str = "AutoModel") -> tuple[Any, set[str]]:
        """The whole model, and the names of the weights that the checkpoint lacks."""
        without_timm = config_without_timm(self.config)
        with _loading(self.name) as transformers:
            if auto_class == "AutoModelForObjectDetection" and without_timm is not None:
                config = replace(self, config=without_timm)._parsed_config(transformers)
                file = transformers.utils.cached_file(
                    self.name, "model.safetensors", revision=self.revision
                )
                weights = weights_without_timm(safetensors.torch.load_file(file))
                return _built_from(weights, transformers.DetrForObjectDetection, config)
            model, report = getattr(transformers, auto_class).from_pretrained(
                self.name,
                config=self._parsed_config(transformers),
                revision=self.revision,
                trust_remote_code=False,
                use_safetensors=True,
                output_loading_info=True,
            )
        return model.float(), set(report["missing_keys"])

    def weights_of(self, model: Any) -> dict[str, Tensor]:
        """Those of its vision model, under the names that a checkpoint's file has for them."""
        weights: dict[str, Tensor] = {}
        with _loading(self.name), TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            for file in sorted(Path(folder).glob("*.safetensors")):
                weights |= safetensors.torch.load(file.read_bytes())
        if not any(name.startswith(TOWER) for name in weights):
            return weights
        in_tower = (name for name in weights if name.startswith(TOWER))
        return {name.removeprefix(TOWER): weights[name] for name in in_tower}

    def model_with(self, weights: Mapping[str, Tensor], like: Any) -> tuple[Any, set[str]]:
        """As `model`, but from what `weights_of` gave."""
        prefix = TOWER if self.has_tower else ""
        named = {prefix + name: tensor for name, tensor in weights.items()}
        with _loading(self.name):
            return _built_from(named, type(like), like.config)

    def _parsed_config(self, transformers: Any) -> Any:
        with self._settings_folder() as folder:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if config.model_type == "vit_mae":
            config.mask_ratio = 0.0  # it would hide most patches, at random
        return config

    @contextmanager
    def _settings_folder(self) -> Iterator[str]:
        files = {"config.json": self.config, "preprocessor_config.json": self.preprocessing}
        with TemporaryDirectory() as folder:
            for name, settings in files.items():
                Path(folder, name).write_text(json.dumps(settings), encoding="utf-8")
            yield folder


def _built_from(weights: dict[str, Tensor], model_class: Any, config: Any) -> tuple[Any, set[str]]:
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    return model.float(), set(report["missing_keys"])


def _published_processor(transformers: Any, name: str, revision: str | None, kind: str) -> Any:
    if kind in ("siglip2", "siglip2_vision_model"):
        raise ValueError(
            "it is a NaFlex model, whose input has no fixed size; take a SigLIP 2 of one "
            "resolution, such as google/siglip2-base-patch16-224"
        )
    if kind.startswith("dinov3"):  # its own class needs torchvision, and takes the steps of ViT's
        return transformers.ViTImageProcessor.from_pretrained(name, revision=revision)
    return transformers.AutoImageProcessor.from_pretrained(
        name, revision=revision, trust_remote_code=False, **_BY_PILLOW
    )


@contextmanager
def _loading(name: str, what: str = "vision model") -> Iterator[Any]:
    """Yield the library, quiet and seeded, and turn its failures into one message."""
    transformers = import_extra("transformers", "transformers")
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise FileError(f"the vision model {name} is not a folder")
    try:
        with seeded(0), _quiet(transformers.logging):
            yield transformers
    except Error:
        raise
    except Exception as error:  # the hub client, parsers and readers share no base class
        first_paragraph = str(error).strip().partition("\n\n")[0]
        cause = " ".join(first_paragraph.split())
        raise FileError(f"cannot load the {what} {name}: {cause}") from error


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Hide the library's report on the classifier that we leave out, and its bars from logs."""
    level = logging.get_verbosity()
    hide_bars = logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    logging.set_verbosity_error()
    if hide_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if hide_bars:
            logging.enable_progress_bar()
