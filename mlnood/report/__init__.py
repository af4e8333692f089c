"""A detector on one self-contained HTML page, and plots of everything that mlnood finds.

measures    what the page says of each data set, from one scoring pass
rule_table  what it says of each rule
cards       the rows that it explains, set in card.html
pictures    their thumbnails
drawings    their boxes, if they are scenes
document    the page itself, from page.html and page.css
plots/      matplotlib figures
"""

from mlnood.report import plots
from mlnood.report.document import page, write

__all__ = ["page", "plots", "write"]
