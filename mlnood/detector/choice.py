"""Which base detectors to use, when the user has named none."""

from mlnood.baselines import Layout
from mlnood.data import Table

_BY_KIND = {"logits": "energy", "probs": "msp"}


def automatic_bases(layout: Layout, table: Table, method: str) -> list[str]:
    """The default bases for what these rows offer."""
    categorical = layout.target is not None and not layout.target.boolean
    kind = layout.target_kind(table) if categorical else None
    names = [_BY_KIND[kind]] if kind in _BY_KIND else []
    if method == "paper":
        return ["ensemble"] if not names and layout.predicted else names
    # A direction says little in fewer than three dimensions.
    dimensions = sum(len(concept.values) - 1 for concept in layout.plain)
    has_pattern = dimensions >= 3 and all(map(table.has, layout.plain))
    if has_pattern:
        names.append("pattern")
    if layout.width and "features" in table:
        if kind == "logits":
            names.append("vim")
        names.append("joint" if has_pattern else "mahalanobis_unit")
    return names


def bases_for_description(layout: Layout, table: Table) -> list[str]:
    """For rules that describe whole rows, as a search without outliers finds them."""
    names = automatic_bases(layout, table, "default")
    if "pattern" in names and all(concept.boolean for concept in layout.plain):
        names.append("profile")
    if not layout.predicted and (layout.observed or layout.plain_numbers):
        names.append("neighbours")
    return names
