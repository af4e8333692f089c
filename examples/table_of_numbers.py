"""Rules with thresholds on a plain table: find the rows whose measurements do not fit together.

    python examples/table_of_numbers.py

The table is the Wisconsin breast cancer data that ships with scikit-learn, by W. H. Wolberg,
W. N. Street and O. L. Mangasarian: 30 measurements of cell nuclei, and a diagnosis. It has no known
outliers, so this script plants three slips of the kind that people make when they enter data.
"""

from pathlib import Path

import polars as pl
from sklearn.datasets import load_breast_cancer

from mlnood import cli

RULES = """\
# A nucleus is roughly round, so its radius tells its area and its perimeter.
round_area: 2.9 < "mean area" / ("mean radius" * "mean radius") < 3.3
round_outline: 6.1 < "mean perimeter" / "mean radius" < 7.2
# "Worst" is the mean of the three largest values.
"worst texture" >= "mean texture"
# Large and deeply dented nuclei go with malignancy.
"worst radius" > 19 -> diagnosis = malignant
"worst concave points" < 0.08 -> diagnosis = benign
"""


def mlnood(command):
    """Run a command as the shell would."""
    print(f"\n$ mlnood {command}", flush=True)
    if cli.main(command.split()):
        raise SystemExit(1)


def main():
    cancer = load_breast_cancer()
    table = pl.DataFrame(cancer.data, schema=cancer.feature_names.tolist())
    table = table.with_columns(diagnosis=cancer.target_names[cancer.target])
    old, new = table[::2], table[1::2]
    new[10, "mean area"] *= 10  # a decimal point in the wrong place
    new[20, "mean radius"] *= 2  # a diameter
    new[30, "worst texture"] = 0  # a zero for "not measured"

    Path("cells").mkdir(exist_ok=True)
    old.write_csv("cells/old.csv")
    new.write_csv("cells/new.csv")
    rule_file = Path("cells/cells.rules")
    rule_file.unlink(missing_ok=True)  # from an earlier run

    mlnood("init cells/old.csv -o cells/cells.rules")
    rule_file.write_text(rule_file.read_text() + RULES)
    mlnood("fit cells/cells.rules cells/old.csv -o cells/cells.mlnood")
    mlnood("score cells/cells.mlnood cells/new.csv -o cells/scores.csv")
    mlnood("explain cells/cells.mlnood cells/new.csv --top 3")


if __name__ == "__main__":
    main()
