"""A detector on one self-contained HTML page, and plots of everything that mlnood finds.

measures    what the page says of each data set, from one scoring pass
rule_table  what it says of each rule
pictures    thumbnails of the rows that it explains
scenes      what it says of a detector over scenes, set in scenes.html
drawings    the boxes of the scenes that it explains
document    the page itself, from page.html and page.css
plots/      matplotlib figures
"""

from mlnood.report import plots
from mlnood.report.document import page, write

__all__ = ["page", "plots", "write"]
