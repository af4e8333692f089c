"""A concept network: backbones, and one linear head for each concept."""

from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Any, Self

from torch import Tensor, nn

from mlnood import storage
from mlnood.checks import check_choice
from mlnood.errors import SettingError
from mlnood.files import PathLike
from mlnood.logic import Rules
from mlnood.nn.backbones import BACKBONES, Backbone
from mlnood.nn.batches import seeded
from mlnood.nn.pooling import Pool, pooled
from mlnood.schema import Concept

_KIND = "concept network"


class ConceptNetwork(nn.Module):
    """Maps inputs to `<concept>_logits` and the target's `features`. `train` makes one.

    `backbone_of[i]` is the backbone under concept i's head, and `widths` are the backbones' sizes.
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
        self.backbone_of = list(backbone_of)
        self.widths = list(widths)
        with seeded(0):
            self.heads = nn.ModuleList(
                nn.Linear(widths[backbone], prod(_shape(concept)))
                for concept, backbone in zip(rules.concepts, backbone_of, strict=True)
            )

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        features = [self.embed(index, inputs) for index in range(len(self.backbones))]
        target = self.rules.concepts.index(self.rules.concept(self.target))
        return {**self.logits(features), "features": features[self.backbone_of[target]]}

    def embed(self, index: int, inputs: Tensor) -> Tensor:
        return pooled(self.backbones[index](inputs), self.pool).float()

    def logits(self, features: Sequence[Tensor]) -> dict[str, Tensor]:
        return {
            f"{concept.name}_logits": head(features[backbone]).view(-1, *_shape(concept))
            for concept, head, backbone in zip(
                self.rules.concepts, self.heads, self.backbone_of, strict=True
            )
        }

    def backbones_under(self, names: Collection[str]) -> set[int]:
        """Those that the heads of these concepts read."""
        pairs = zip(self.rules.concepts, self.backbone_of, strict=True)
        return {backbone for concept, backbone in pairs if concept.name in names}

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
            "layout": [self.backbone_of, self.widths, self.target],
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
    """The distinct backbones, and which of them each concept reads."""
    names = [concept.name for concept in rules.concepts]
    given: Any = dict.fromkeys(names, backbone)
    if isinstance(backbone, Mapping | nn.ModuleDict):
        given = {name.casefold(): module for name, module in backbone.items()}
    for name in given:
        check_choice("concept", name, names)
    for name in names:
        if not isinstance(given.get(name), nn.Module):
            raise SettingError(f"concept '{name}' needs a torch module as its backbone")
    distinct = list(dict.fromkeys(given[name] for name in names))
    return distinct, [distinct.index(given[name]) for name in names]


def _shape(concept: Concept) -> tuple[int, ...]:
    return concept.shape if concept.boolean else (*concept.shape, len(concept.values))
