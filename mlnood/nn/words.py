"""Concepts asked of an image-text model in words, with no labels and no training."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from mlnood.errors import SettingError
from mlnood.files import PathLike
from mlnood.logic import Rules
from mlnood.nn.batches import device_of
from mlnood.nn.checkpoints import Checkpoint
from mlnood.nn.heads import choose_target, predicted_by
from mlnood.nn.images import ImageFiles
from mlnood.nn.measurements import Measure, Measurements
from mlnood.nn.network import ConceptNetwork
from mlnood.nn.pretrained import Pretrained
from mlnood.nn.prompts import Prompts, read_prompts
from mlnood.nn.sharpening import Layer, sharpened
from mlnood.nn.views import View, Viewer
from mlnood.schema import Concept, Number

DEFAULT_MODEL = "google/siglip-base-patch16-224"

_AT_ONCE = 32  # texts, or example pictures


def from_words(
    rules: Rules,
    prompts: Prompts = None,
    *,
    model: PathLike = DEFAULT_MODEL,
    measure: Measure | None = None,
    precision: str = "auto",
    target: str | None = None,
) -> ConceptNetwork:
    """A network that judges each of the rules' concepts by words, on the CPU.

    prompts: a mapping or a TOML file with each concept's words, region and examples. By default
        the words are the names in the rules, and each concept sees the whole picture.
    model: a CLIP or SigLIP model, by its name on Hugging Face or its folder.
    measure: a function from a picture to the rules' numbers, by name.
    precision: as for `Pretrained`.
    target: the concept that base detectors read; by default the one with the most values.
    """
    words = Words(rules, prompts, model=model, measure=measure, precision=precision, target=target)
    network = words.blank_network()
    for each in words.judged:
        words.set_head(network, each.name, words.layer(each))
    return network


class Words:
    """A vision model with the views that the prompts ask for, and each concept's words."""

    def __init__(
        self,
        rules: Rules,
        prompts: Prompts = None,
        *,
        model: PathLike = DEFAULT_MODEL,
        measure: Measure | None = None,
        precision: str = "auto",
        target: str | None = None,
    ) -> None:
        self.rules = rules
        self.target = choose_target(rules, target)
        self.questions = read_prompts(rules, prompts)
        measured = [] if measure is None else _measured_numbers(rules)
        self.judged = [each for each in predicted_by(rules) if each not in measured]

        encoder = Pretrained(model, precision)
        if not encoder.reads_text and any(each.has_own_words for each in self.questions.values()):
            raise SettingError(f"prompts need an image-text model, which {model} is not")
        views = dict.fromkeys(self.questions[each.name].view for each in self.judged)
        self.viewer = Viewer(encoder, list(views) or [View()], encoder.projection).eval()
        blank = self.viewer.prepare(Image.new("RGB", (64, 64)))
        with torch.no_grad():
            self.width = self.viewer(blank[None]).shape[1]
        self._measurements = None
        if measure is not None:
            self._measurements = Measurements(measure, measured, blank.shape)

    def blank_network(self) -> ConceptNetwork:
        """With heads that are still to be set. It shares the vision model, and is on its device."""
        backbone_of = dict.fromkeys((each.name for each in self.judged), 0)
        network = ConceptNetwork(
            self.rules, [self.viewer], backbone_of, [self.width], self.target.name
        )
        network.measurements = self._measurements
        return network.to(device_of(self.viewer)).eval()

    def columns_of(self, name: str) -> slice:
        """Those of the network's features that come from a head's own view."""
        return self.viewer.columns_of(self.questions[name].view, self.width)

    def why_not(self, judged: Concept | Number) -> str | None:
        """Why words cannot judge it; None if they can."""
        if isinstance(judged, Number):
            return "words cannot give a number: measure it by a function, or train it on labels"
        if judged.domains:
            return "words cannot tell its objects apart: declare a concept for each, or label it"
        if not self.viewer.encoder.reads_text:
            name = self.viewer.encoder.name
            return f"{name} cannot read words: label it, or take a model such as {DEFAULT_MODEL}"
        return None

    def check_can_judge(self, judged: Concept | Number) -> None:
        if reason := self.why_not(judged):
            raise SettingError(f"'{judged.name}' has no labels, and {reason}")

    def layer(self, judged: Concept | Number) -> Layer:
        """From its view's features to its logits, by its words and any example pictures."""
        self.check_can_judge(judged)
        question = self.questions[judged.name]
        weight = self._text_model.weights(question.texts)
        layer = Layer(weight, torch.zeros(len(weight)))
        if not question.examples:
            return layer
        by_value = [self._seen(paths, question.view) for paths in question.examples.values()]
        counts = torch.tensor([len(features) for features in by_value])
        labels = torch.tensor(list(question.examples)).repeat_interleave(counts)
        return sharpened(layer, torch.cat(by_value), labels)

    @torch.no_grad()
    def set_head(self, network: ConceptNetwork, name: str, layer: Layer) -> None:
        """Make the head read its own view by `layer`, and no other view."""
        head = network.head(name)
        weight, bias = layer
        if len(weight) > head.out_features:  # a Boolean concept has one logit: true against false
            weight, bias = weight.diff(dim=0), bias.diff()
        head.weight.zero_()
        head.weight[:, self.columns_of(name)] = weight.to(head.weight.device)
        head.bias.copy_(bias)

    @cached_property
    def _text_model(self) -> "_TextModel":
        return _TextModel(self.viewer.encoder.checkpoint)

    @torch.no_grad()
    def _seen(self, paths: Sequence[PathLike], view: View) -> Tensor:
        """One view's features of a few pictures."""
        viewer = Viewer(self.viewer.encoder, [view], self.viewer.projection)
        images = ImageFiles(paths, viewer.prepare)
        batches = (images[start : start + _AT_ONCE] for start in range(0, len(images), _AT_ONCE))
        return torch.cat([viewer(batch.to(device_of(viewer))).cpu() for batch in batches])


def _measured_numbers(rules: Rules) -> list[Number]:
    numbers = [each for each in predicted_by(rules) if isinstance(each, Number)]
    if not numbers:
        raise SettingError("there is nothing to measure: declare each number, as in `number level`")
    return numbers


class _TextModel:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = checkpoint.tokenizer()
        self._model: Any = checkpoint.model()[0]

    @torch.no_grad()
    def weights(self, texts: list[list[str]]) -> Tensor:
        """For each value, the mean direction of its wordings, on the model's scale of logits."""
        flat = [text for wordings in texts for text in wordings]
        batches = (flat[start : start + _AT_ONCE] for start in range(0, len(flat), _AT_ONCE))
        directions = torch.cat([self._directions(batch) for batch in batches])
        by_value = directions.split([len(wordings) for wordings in texts])
        means = torch.stack([each.mean(0) for each in by_value])
        return self._model.logit_scale.exp() * normalize(means, dim=1)

    def _directions(self, texts: list[str]) -> Tensor:
        # SigLIP was trained on lower case, padded to its full length, and reads the last token.
        tokens = self._tokenizer(
            [text.lower() for text in texts],
            padding="max_length",
            max_length=self._model.config.text_config.max_position_embeddings,
            truncation=True,
            return_tensors="pt",
        )
        found = self._model.get_text_features(input_ids=tokens["input_ids"])
        # Newer versions of the library wrap the tensor.
        return normalize(getattr(found, "pooler_output", found), dim=1)
