import json
import math

from mlnood.display import printable, table, to_json


def test_text_stays_text():
    records = [{"name": "007", "rule": "<b>\x1b[2J", "weight": 1.23456}]
    assert table(records).splitlines()[-1].split() == ["007", r"<b>\x1b[2J", "1.235"]
    assert "&lt;b&gt;" in table(records, as_html=True)
    assert printable("a\u202eb\n") == "a\\u202eb\n"


def test_a_table_fits_the_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    text = table([{"rule": "word " * 30, "because": "other " * 30, "weight": 1.5}])
    assert max(map(len, text.splitlines())) <= 60
    assert (text.count("word"), text.count("other")) == (30, 30)


def test_json_is_strict():
    assert json.loads(to_json({"weights": [1.0, math.inf]})) == {"weights": [1.0, None]}
