"""A concept network: backbones, and one linear head for each concept and number."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch import Tensor, nn

from mlnood import storage
from mlnood.checks import check_choice
from mlnood.errors import SettingError
from mlnood.files import PathLike
from mlnood.logic import Rules
from mlnood.nn.backbones import BACKBONES, Backbone
from mlnood.nn.batches import seeded
from mlnood.nn.heads import NumberHead, new_head, predicted_by
from mlnood.nn.pooling import Pool, pooled

_KIND = "concept network"


class ConceptNetwork(nn.Module):
    """Maps inputs to `<concept>_logits`, `<number>`, `<number>_std` and the target's `features`.

    `train` makes one. It has a head for each concept and number that is not given.
    `backbone_of` says which backbone each head reads, and `widths` are the backbones' sizes.
    """

    def __init__(
        self,
        rules: Rules,
        backbones: Sequence[nn.Module],
        backbone_of: Sequence[int],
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
        predicted = predicted_by(rules)
        self.backbone_of = dict(zip((each.name for each in predicted), backbone_of, strict=True))
        with seeded(0):
            heads = [new_head(widths[self.backbone_of[each.name]], each) for each in predicted]
        self.heads: Any = nn.ModuleList(heads)

    @property
    def number_heads(self) -> list[NumberHead]:
        return [head for head in self.heads if isinstance(head, NumberHead)]

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        features = [self.embed(index, inputs) for index in range(len(self.backbones))]
        return {**self.columns(features), "features": features[self.backbone_of[self.target]]}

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
        return self._own_backbones()[0].prepare(image)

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
            "layout": [list(self.backbone_of.values()), self.widths, self.target],
            "heads": self.heads.state_dict(),
        }
        storage.save(path, _KIND, state)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """On the CPU, in evaluation mode."""
        with storage.opened(path, _KIND) as state:
            backbones = [BACKBONES[kind].from_state(each) for kind, each in state["backbones"]]
            network = cls(Rules.parse(state["rules"], includes=False), backbones, *state["layout"])
            network.heads.load_state_dict(state["heads"])
        return network.eval()

    def _own_backbones(self) -> list[Backbone]:
        own = [each for each in self.backbones if isinstance(each, Backbone)]
        if len(own) < len(self.backbones) or any(type(b) not in BACKBONES.values() for b in own):
            raise SettingError(
                f"only {' and '.join(BACKBONES)} backbones can be saved or prepare pictures; "
                "with your own, use the network's state_dict() and your own transform"
            )
        return own


def assign_backbones(
    rules: Rules, backbone: nn.Module | Mapping[str, nn.Module]
) -> tuple[list[nn.Module], list[int]]:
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
    return distinct, [distinct.index(given[name]) for name in names]
