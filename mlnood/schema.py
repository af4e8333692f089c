"""Concepts and domains: the vocabulary that rules declare and data supplies.

Names are case-folded, since neither rules nor column names distinguish case.
"""

from dataclasses import dataclass, field

Value = str | int
BOOLEAN = (False, True)


@dataclass(frozen=True)
class Domain:
    """The objects that a concept's argument ranges over."""

    name: str
    objects: tuple[Value, ...]

    @property
    def mask(self) -> "Concept":
        """Which objects an input holds: a Boolean concept that is always observed."""
        return Concept(f"{self.name}_mask", domains=(self,))


@dataclass(frozen=True)
class Concept:
    """Something a network predicts: exactly one value for each tuple of objects."""

    name: str
    values: tuple[Value, ...] = BOOLEAN
    domains: tuple[Domain, ...] = ()
    boolean: bool = field(init=False, repr=False)  # a field, because (0, 1) == (False, True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "boolean", isinstance(self.values[0], bool))

    @property
    def shape(self) -> tuple[int, ...]:
        """One axis for each argument."""
        return tuple(len(domain.objects) for domain in self.domains)
