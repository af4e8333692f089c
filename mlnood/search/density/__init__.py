"""The search without outliers: rules that describe the rows, beyond their base rates.

thresholds, columns   numbers cut into intervals; the rows as cells, and tests of a cell
determined, links     a column that follows from another; orders and lines between numbers
slips                 values that look like typing errors
quantified            first-order candidates, from counts
design, model         what is predicted from what, and its pseudo-likelihood
screening, growth     which features might help; the rounds of adding and pruning them
wording, write_up     features as rules that are true as written; the finished description
survey                all that is settled before the rounds begin
"""

from mlnood.search.density.write_up import Description, describe, proposals

__all__ = ["Description", "describe", "proposals"]
