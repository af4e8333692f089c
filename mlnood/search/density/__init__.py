"""The search without outliers: rules that describe the rows, beyond their base rates.

thresholds, columns   numbers cut into intervals; the rows as cells, and tests of a cell
determined, links     a column that follows from another; orders and lines between numbers
slips                 values that look like typing errors
quantified            first-order candidates, from counts
design, model         what is predicted from what, and its pseudo-likelihood
screening, growth     which features might help; the rounds of adding and pruning them
space                 all that is settled before the rounds begin
base_rates, ties      what each value costs on its own; its balance where columns are tied
wording, write_up     features as rules that are true as written; the finished description
run                   the held-out rows, and the detector
"""

from mlnood.search.density.run import discovery
from mlnood.search.density.write_up import proposals

__all__ = ["discovery", "proposals"]
