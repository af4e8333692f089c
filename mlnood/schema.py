"""Concepts, numbers and domains: the vocabulary that rules declare and data supplies.

Names are case-folded, since neither rules nor column names distinguish case.
"""

from dataclasses import KW_ONLY, dataclass, field

Value = str | int
BOOLEAN = (False, True)
OTHER = "other"  # the value of an open concept that stands for all those not listed
ANY_BOX = "<any box>"  # the one object listed for detections, whose number only the data tells


@dataclass(frozen=True)
class Domain:
    """The objects that a concept's argument ranges over."""

    name: str
    objects: tuple[Value, ...]

    @property
    def detections(self) -> bool:
        """Whether each input brings its own objects, any number of them, each with a box."""
        return self.objects == (ANY_BOX,)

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
    _: KW_ONLY
    given: bool = False  # always observed: conditioned on, and never modelled
    open: bool = False  # if so, `values` holds OTHER, and the data may hold any value
    # For one of many Boolean concepts that a single matrix feeds: its name, and its columns' names.
    flags: Domain | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "boolean", isinstance(self.values[0], bool))

    @property
    def shape(self) -> tuple[int, ...]:
        """One axis for each argument."""
        return tuple(len(domain.objects) for domain in self.domains)


@dataclass(frozen=True)
class Number:
    """A real value for each tuple of objects, measured or predicted."""

    name: str
    domains: tuple[Domain, ...] = ()
    given: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """One axis for each argument."""
        return tuple(len(domain.objects) for domain in self.domains)


@dataclass(frozen=True)
class LookupTable:
    """A definition by a table, which gives a result for each value of its parameter."""

    name: str
    parameter: str
    table: dict[Value, Value]
    results: tuple[Value, ...]  # the table's distinct values
