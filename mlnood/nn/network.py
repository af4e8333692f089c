"""A concept network: backbones, and one linear head for each concept and number."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch import Tensor, nn

from mlnood import storage
from mlnood.checks import check_choice
from mlnood.display import listing
from mlnood.errors import SettingError
from mlnood.files import PathLike
from mlnood.logic import Rules
from mlnood.nn.backbones import Backbone, ConvNet
from mlnood.nn.batches import seeded
from mlnood.nn.heads import NumberHead, new_head, predicted_by
from mlnood.nn.measurements import Measure, Measurements
from mlnood.nn.pooling import Pool, pooled
from mlnood.nn.pretrained import Pretrained
from mlnood.nn.views import Viewer

_KIND = "concept network"
_BACKBONES: dict[str, type[Backbone]] = {
    "ConvNet": ConvNet,
    "Pretrained": Pretrained,
    "Viewer": Viewer,
}


class ConceptNetwork(nn.Module):
    """Maps inputs to `<concept>_logits`, `<number>`, `<number>_std` and the target's `features`.

    `train`, `from_words` and `learn` make one. `backbone_of` says which backbone each head reads,
    and `widths` are the backbones' sizes. Numbers with no head come from `measurements`. `bits` is
    the scale of the 16-bit pictures that it learned from, on which `collect` reads new ones.
    """

    def __init__(
        self,
        rules: Rules,
        backbones: Sequence[nn.Module],
        backbone_of: Mapping[str, int],
        widths: Sequence[int],
        target: str,
        pool: Pool = None,
    ) -> None:
        super().__init__()
        self.rules = rules
        self.target = target
        self.pool = pool
        self.backbones = nn.ModuleList(backbones)
        self.widths = list(widths)
        self.backbone_of = dict(backbone_of)
        self.measurements: Measurements | None = None
        self.bits: int | None = None
        predicted = [each for each in predicted_by(rules) if each.name in backbone_of]
        with seeded(0):
            heads = [new_head(widths[self.backbone_of[each.name]], each) for each in predicted]
        self.heads: Any = nn.ModuleList(heads)

    @property
    def number_heads(self) -> list[NumberHead]:
        return [head for head in self.heads if isinstance(head, NumberHead)]

    @property
    def numbers(self) -> list[str]:
        """The names of the real values that it gives, predicted or measured."""
        measured = self.measurements.numbers if self.measurements else []
        return [head.name for head in self.number_heads] + [each.name for each in measured]

    def head(self, name: str) -> Any:
        return next(head for head in self.heads if head.name == name)

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        measured: dict[str, Tensor] = {}
        if self.measurements:
            inputs, measured = self.measurements.split(inputs)
        features = [self.embed(index, inputs) for index in range(len(self.backbones))]
        of_target = features[self.backbone_of.get(self.target, 0)]
        return {**self.columns(features), **measured, "features": of_target}

    def embed(self, index: int, inputs: Tensor) -> Tensor:
        return pooled(self.backbones[index](inputs), self.pool).float()

    def columns(self, features: Sequence[Tensor]) -> dict[str, Tensor]:
        """Every head's outputs, from each backbone's features."""
        columns: dict[str, Tensor] = {}
        for head in self.heads:
            columns |= head.columns(features[self.backbone_of[head.name]])
        return columns

    def prepare(self, image: Any) -> Tensor:
        """A picture as this network's input."""
        prepared = self._own_backbones()[0].prepare(image)
        return self.measurements.appended(prepared, image) if self.measurements else prepared

    def check(self, rules: Rules | None) -> None:
        """Refuse rules that list a concept's values otherwise, and so would misread the logits."""
        if rules is None:
            return
        ours = {concept.name: concept for concept in self.rules.concepts}
        for concept in rules.concepts:
            if ours.get(concept.name, concept) != concept:
                raise SettingError(
                    f"the network and the detector declare '{concept.name}' differently: "
                    "its values must be the same, and in the same order"
                )

    def save(self, path: PathLike) -> None:
        """One file without pickle. A pretrained backbone is named, not copied, unless trained."""
        backbones = [[type(each).__name__, each.state()] for each in self._own_backbones()]
        state = {
            "rules": str(self.rules),
            "backbones": backbones,
            "layout": [self.backbone_of, self.widths, self.target],
            "measured_input": self.measurements.shape if self.measurements else None,
            "bits": self.bits,
            "heads": self.heads.state_dict(),
        }
        storage.save(path, _KIND, state)

    @classmethod
    def load(cls, path: PathLike, measure: Measure | None = None) -> Self:
        """On the CPU, in evaluation mode. Code is not saved, so pass its `measure` again."""
        with storage.opened(path, _KIND) as state:
            rules = Rules.parse(state["rules"], includes=False)
            backbone_of, widths, target = state["layout"]
            if isinstance(backbone_of, list):  # in the first format, everything has a head
                names = [each.name for each in predicted_by(rules)]
                backbone_of = dict(zip(names, backbone_of, strict=True))
            backbones = [_BACKBONES[kind].from_state(each) for kind, each in state["backbones"]]
            network = cls(rules, backbones, backbone_of, widths, target)
            network.heads.load_state_dict(state["heads"])
            network.bits, shape = state["bits"], state["measured_input"]
        measured = [each for each in rules.numbers if not (each.given or each.name in backbone_of)]
        if measured and measure is None:
            raise SettingError(
                f"{path} needs the function that measures {listing(each.name for each in measured)}"
                ": give it as measure=, or on the command line as --measure FILE.py:FUNCTION"
            )
        if measure is not None:
            if not measured:
                raise SettingError(f"{path} was made without a measuring function")
            network.measurements = Measurements(measure, measured, shape)
        return network.eval()

    def _own_backbones(self) -> list[Backbone]:
        own = [each for each in self.backbones if isinstance(each, Backbone)]
        if len(own) < len(self.backbones) or any(type(b) not in _BACKBONES.values() for b in own):
            raise SettingError(
                "only ConvNet and Pretrained backbones can be saved or prepare pictures; "
                "with your own, use the network's state_dict() and your own transform"
            )
        return own


def assign_backbones(
    rules: Rules, backbone: nn.Module | Mapping[str, nn.Module]
) -> tuple[list[nn.Module], dict[str, int]]:
    """The distinct backbones, and which of them each head reads."""
    names = [each.name for each in predicted_by(rules)]
    given: Any = dict.fromkeys(names, backbone)
    if isinstance(backbone, Mapping | nn.ModuleDict):
        given = {name.casefold(): module for name, module in backbone.items()}
    for name in given:
        check_choice("concept", name, names)
    for name in names:
        if not isinstance(given.get(name), nn.Module):
            raise SettingError(f"'{name}' needs a torch module as its backbone")
    distinct = list(dict.fromkeys(given[name] for name in names))
    return distinct, {name: distinct.index(given[name]) for name in names}
