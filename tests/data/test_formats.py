"""One table, in every format and as people really save it, reads the same."""

import csv
import gzip
import io
import json
import weakref
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import safetensors.torch
import torch
import xlsxwriter

import mlnood
from mlnood.data import Head, carried, load, shards, write
from mlnood.errors import DataError, FileError
from mlnood.schema import Concept, Domain

COLOR = Concept("color", ("red", "light blue", "white"))
SHAPE = Concept("shape", ("round", "square"))
YOUNG = Concept("young")
DIGIT = Concept("digit", (1, 2, 3), (Domain("slot", (0, 1)),))
ROWS = 23

rng = np.random.default_rng(0)
ARRAYS = {
    "color_logits": rng.normal(size=(ROWS, 3)).round(4),
    "digit_probs": rng.dirichlet(np.ones(3), size=(ROWS, 2)).round(4),
    "shape": rng.integers(0, 2, ROWS),
    "young": rng.random(ROWS) < 0.5,
    "features": rng.normal(size=(ROWS, 11)).round(4),
}
ARRAYS["color_logits"][3, 1] = -np.inf
FLAT = {
    "id": [f"{row:03}" for row in range(ROWS)],
    **{f"color_logits_{v}": ARRAYS["color_logits"][:, at] for at, v in enumerate(COLOR.values)},
    **{
        f"digit_probs_{s}_{d}": ARRAYS["digit_probs"][:, s, d - 1]
        for s in (0, 1)
        for d in (1, 2, 3)
    },
    "shape": [SHAPE.values[at] for at in ARRAYS["shape"]],
    "young": ARRAYS["young"],
    **{f"features_{at}": ARRAYS["features"][:, at] for at in range(11)},
}
LISTS = {name: array.tolist() for name, array in ARRAYS.items()}
TENSORS = {name: torch.tensor(array) for name, array in ARRAYS.items()}
CSV = pl.DataFrame(FLAT).write_csv()


def reading(table):
    probs = [table.output(c).probs().double().flatten(1) for c in (COLOR, SHAPE, YOUNG, DIGIT)]
    return torch.cat([*probs, table.features()], 1)


EXPECTED = reading(load(ARRAYS))


def read_text_in_blocks(monkeypatch, characters):
    for module in ("csv", "json"):
        monkeypatch.setattr(f"mlnood.data.formats.{module}.BLOCK_CHARACTERS", characters)


@pytest.fixture(params=["at once", "streamed"], autouse=True)
def size(request, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if request.param == "streamed":
        monkeypatch.setattr(shards, "READ_AT_ONCE_BYTES", 0)
        monkeypatch.setattr("mlnood.data.formats.parquet.READ_AHEAD_BYTES", 1500)
        read_text_in_blocks(monkeypatch, 1200)


def check(source):
    table = load(source)
    torch.testing.assert_close(torch.cat(list(table.map(reading, rows=5))), EXPECTED)
    torch.testing.assert_close(reading(table), EXPECTED)
    torch.testing.assert_close(reading(table.take([20, 2, -3])), EXPECTED[[20, 2, -3]])
    assert table.rows == ROWS
    assert table["features"].shape == (ROWS, 11)


def consume(path):
    return list(load(path).map(reading, rows=5))


def json_lines(columns):
    rows = zip(*(np.asarray(column).tolist() for column in columns.values()), strict=True)
    return "".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)


def by_name():
    logits = [
        dict(zip(COLOR.values[::-1], row[::-1], strict=True)) for row in LISTS["color_logits"]
    ]
    return LISTS | {"color_logits": logits}


def json_list(columns):
    return json.dumps(list(map(json.loads, json_lines(columns).splitlines())), indent=1)


def save_sheets(path, *sheets, corner=(0, 0)):
    with xlsxwriter.Workbook(path) as book:
        for rows in sheets:
            sheet = book.add_worksheet()
            for number, row in enumerate(rows, corner[0]):
                sheet.write_row(number, corner[1], row)


# Excel has no infinity, so it stands there as text.
CELLS = [
    list(FLAT),
    *(["-inf" if cell == -np.inf else cell for cell in row] for row in pl.DataFrame(FLAT).rows()),
]
SAVERS = {
    **{
        f"pandas.csv.{kind}": lambda p: pd.DataFrame(FLAT).to_csv(p)
        for kind in ("gz", "bz2", "xz", "zip")
    },
    "flat.jsonl.gz": lambda p: p.write_bytes(gzip.compress(json_lines(FLAT).encode())),
    "flat.json": lambda p: p.write_text(json_list(FLAT)),
    "objects.json": lambda p: p.write_text("\ufeff" + json_list(by_name())),
    "plain.xlsx": lambda p: save_sheets(p, CELLS, []),
    "titled.xlsx": lambda p: save_sheets(
        p, [], [["Signs, run 3"], [], *CELLS[:9], [" "], *CELLS[9:]], corner=(1, 2)
    ),
    "plain.npz": lambda p: np.savez(p, **ARRAYS),
    "compressed.npz": lambda p: np.savez_compressed(p, **ARRAYS),
    "fortran.npz": lambda p: np.savez(p, **{k: np.asfortranarray(v) for k, v in ARRAYS.items()}),
    "flat.npz": lambda p: np.savez(p, **FLAT),
    "company.npz": lambda p: np.savez(p, **ARRAYS, names=["a", "b"], seed=3, x=[None] * ROWS),
    "plain.safetensors": lambda p: safetensors.torch.save_file(TENSORS, p),
    "plain.pt": lambda p: torch.save(TENSORS, p),
    "lists.pt": lambda p: torch.save(TENSORS | {"shape": FLAT["shape"], "note": "hi"}, p),
    "old.pt": lambda p: torch.save(TENSORS, p, _use_new_zipfile_serialization=False),
    "flat.parquet": lambda p: pl.DataFrame(FLAT).write_parquet(p, row_group_size=7),
    "arrays.parquet": lambda p: pl.DataFrame(ARRAYS).write_parquet(p),
    "lists.parquet": lambda p: pl.DataFrame(LISTS).write_parquet(p),
    "struct.parquet": lambda p: pl.DataFrame(by_name()).write_parquet(p),
    "pandas.csv": lambda p: pd.DataFrame(FLAT).to_csv(p),
    "UPPER[1].TSV": lambda p: pd.DataFrame(FLAT).to_csv(p, sep="\t", index=False),
    "flat.jsonl": lambda p: p.write_text(json_lines(FLAT)),
    "lists.jsonl": lambda p: p.write_text(json_lines(ARRAYS)),
    "objects.jsonl": lambda p: p.write_text(json_lines(by_name())),
    "windows.jsonl": lambda p: p.write_text("\ufeff" + json_lines(FLAT).replace("\n", "\r\n\r\n")),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_format(name, tmp_path):
    SAVERS[name](tmp_path / name)
    check(name)


@pytest.mark.parametrize(
    "frame",
    [
        pl.DataFrame(FLAT),
        pl.DataFrame(LISTS).lazy(),
        pl.DataFrame(FLAT).cast({"shape": pl.Categorical}),
        pd.DataFrame(FLAT, index=range(ROWS, 0, -1)),
        pd.DataFrame(LISTS),
        pl.DataFrame(by_name()),
        pa.table(FLAT),
        pa.table(by_name()),
        pa.record_batch(LISTS),
        pd.DataFrame(FLAT).convert_dtypes().astype({"shape": "category"}),
    ],
)
def test_frames(frame):
    check(frame)


def header(change):
    first, rest = CSV.split("\n", 1)
    return f"{change(first)}\n{rest}"


def booleans(true, false):
    return CSV.replace("true", true).replace("false", false)


VARIANTS = {
    "semicolons and decimal commas": CSV.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": CSV.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": pl.DataFrame(FLAT).write_csv(decimal_comma=True),
    "byte-order mark": "\ufeff" + pl.DataFrame(FLAT).drop("id").write_csv(),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "title": 'Signs, run 3; "final"\n\n' + CSV,
    "padded title": "\ufeffmy_logits" + "," * 22 + "\n" + CSV,
    "separator line": "sep=;\n" + CSV.replace(",", ";"),
    "empty rows": "\n" + CSV.replace("\n", "\n\n,,,\n  \n"),
    "another order": pl.DataFrame(dict(reversed(FLAT.items()))).write_csv(),
    "headings in words": header(lambda h: h.replace("_", " ").title()),
    "upper case": CSV.upper(),
    "stray spaces": CSV.replace(",", " , ").replace("\n", " \n "),
    "extra columns": header(lambda h: h + ",note,Note,")
    .replace("\n0", ",café,,\n0")
    .replace(",café,,", "", 1),
    "trailing separator": CSV.replace("\n", ",\n").replace(",\n", "\n", 1),
    "no last newline": CSV.rstrip(),
    "all quoted": pl.DataFrame(FLAT).write_csv(quote_style="always"),
    "typographic minus": CSV.replace("-", "−"),
    "yes and no": booleans("Yes", "no"),
    "one and zero": booleans("1", "0"),
    "plus and minus one": booleans("+1", "-1"),
    "values by index": CSV.replace("round", "0").replace("square", "1.0"),
    "underscored name": CSV.replace("light blue", "light_blue"),
    "columns by index": header(
        lambda h: h.replace("red", "0").replace("light blue", "1").replace("white", "2")
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_csv_as_people_save_it(name, tmp_path):
    (tmp_path / "a.csv").write_bytes(VARIANTS[name].encode())
    check("a.csv")


def with_cell(column, row, text):
    cells = [str(cell) for cell in FLAT[column]]
    cells[row] = text
    return "Title\n" + pl.DataFrame(FLAT | {column: cells}).write_csv()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            with_cell("color_logits_red", 17, None),
            r"row 17 \(line 20\), column 'color_logits_red'.*empty",
        ),
        (with_cell("shape", 9, None), r"row 9 .*'shape'.*empty"),
        (with_cell("features_10", 6, "#DIV/0!"), r"row 6 .*'features_10'.*not a number"),
        (with_cell("features_2", 6, "1,234"), r"row 6 .*'1,234' is not a number"),
        (with_cell("shape", 12, "sqare"), "row 12.*did you mean 'square'"),
        (with_cell("young", 12, "maybe"), "row 12.*not a Boolean"),
        (with_cell("digit_probs_1_2", 8, "-3.5"), "row 8.*'digit_probs_1_2'.*if these are logits"),
        (CSV.replace(".", ","), "line 2: more cells"),
        (VARIANTS["semicolons and decimal commas"].rpartition(";")[0] + ";1.234", "thousands"),
        (CSV.replace("021,", '"021,'), "line 23: a quote is never closed"),
        (CSV[:-40], "row 22.*empty"),
        (CSV.replace("white", "green"), "missing: color_logits_white; not declared: .*_green"),
        (CSV.replace("features_4", "other"), "'features_4' is missing"),
        (CSV.replace("id,", "Shape,"), "two columns are named 'shape'"),
        (CSV.split("\n")[0], "no rows"),
        ("1,2\n3,4\n", "no header"),
    ],
    ids=lambda text: text[-20:],
)
def test_ambiguous_csv_names_the_cause(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        consume("a.csv")


def test_inch_marks_are_read_as_pythons_reader_reads_them(tmp_path, monkeypatch):
    read_text_in_blocks(monkeypatch, 20)
    cells = ['5" disk', '3.5"', '2" x 4"', 'a ""b', '"a,b"', '"a ""b""\n,5"" c"', "plain", '"\n"']
    random = np.random.default_rng(0)
    for _ in range(30):
        text = "a,b,c\n" + "".join(f"{x},x,{y}\n" for x, y in random.choice(cells, (5, 2)))
        (tmp_path / "a.csv").write_text(text)
        found = load("a.csv").map(lambda chunk: zip(*carried(chunk, "abc").values(), strict=True))
        assert [list(row) for rows in found for row in rows] == [*csv.reader(io.StringIO(text))][1:]


def test_decimal_commas_in_a_column_of_any_name(tmp_path):
    (tmp_path / "a.tsv").write_text("price\tcount\n1,5\t1.200\n12,25\t3\n")
    assert load("a.tsv")["price"].tolist() == [1.5, 12.25]
    with pytest.raises(DataError, match=r"1\.200 may mark thousands"):
        load("a.tsv")["count"]
    (tmp_path / "a.csv").write_text('rooms,price\n"3,4",1.200\n')
    assert load("a.csv")["price"].tolist() == [1.2]


def test_text_after_a_quoted_word_is_kept(tmp_path):
    (tmp_path / "a.csv").write_text('name;young\n"big" disk;1\n')
    assert load("a.csv")["name"].tolist() == ['"big" disk']


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", json_list(FLAT), r"end its name in \.json$"),
        ("a.jsonl", json_list(FLAT).replace("\n", ""), r"end its name in \.json$"),
        ("a.json", json_lines(FLAT), r"line 2: .*name in \.jsonl"),
        ("a.json", pd.DataFrame(FLAT).to_json(), "orient='records'"),
        ("a.json", "[[1, 2]]", "row 0: expected an object"),
        ("a.json", "[]", "no rows"),
    ],
    ids=lambda text: text[-12:],
)
def test_json_of_another_shape_names_the_cause(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(mlnood.Error, match=message):
        consume(name)


def test_a_sheet_keeps_its_ids_and_names_a_bad_cell():
    with xlsxwriter.Workbook("a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["Run 3", "ID", "007", "008"])
        sheet.write_column(1, 1, ["number", 7, 8])
        sheet.write_column(1, 2, ["young_logits", 0.5])
        sheet.write_formula(3, 2, "=1/0", value="#DIV/0!")
        book.add_worksheet("Notes").write(0, 0, "from Monday")
    with pytest.warns(UserWarning, match="several sheets; only the first, 'Sheet1'"):
        table = load("a.xlsx")
    assert str(carried(table, ["id", "number"])) == "{'id': ['007', '008'], 'number': [7, 8]}"
    with pytest.raises(DataError, match=r"row 1 \(line 4\).*'#DIV/0!' is not a number"):
        table.output(YOUNG)


def test_repeated_names_in_an_arrow_table():
    with pytest.raises(DataError, match="two columns are named 'a'"):
        load(pa.table([[1], [2]], names=["a", "a"]))


def test_a_folder_holds_more_than_its_shards(tmp_path):
    for name in ("pandas.csv", "pandas.csv.gz", "flat.json", "plain.xlsx"):
        SAVERS[name](tmp_path / name)
    (tmp_path / "~$plain.xlsx").write_text("a lock")
    assert [path.name for path in load(".").paths] == ["pandas.csv"]
    check("*.xlsx")


def test_utf16_is_refused_by_name(tmp_path):
    (tmp_path / "a.csv").write_text(CSV, encoding="utf-16")
    with pytest.raises(FileError, match="not UTF-8"):
        load("a.csv")


@pytest.mark.parametrize(
    "text",
    [
        "Shapes, as observed\nid;shape;young\n1;round;yes\n2;square;no\n3;round;no\n",
        "Shapes,\n,shape\n0,round\n1,square\n2,round\n",
        "shape\nround\n\nsquare\nround\n",
        "shape,note\nround,\nsquare,\nround,\n",
    ],
)
def test_header_of_observed_values(text, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    assert load("a.csv").output(SHAPE).values().tolist() == [0, 1, 0]


def test_shards_in_natural_order_of_mixed_formats(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/_SUCCESS").touch()
    table = load(FLAT)
    cuts = {"2.csv": (0, 4), "9.parquet": (4, 4), "10.npz": (4, 15), "100.parquet": (15, ROWS)}
    for name, (start, stop) in cuts.items():
        write(f"parts/shard-{name}", table.take(slice(start, stop)))
    for source in (
        "parts",
        "parts/shard-*",
        "**/shard-*",
        [f"parts/shard-{name}" for name in cuts],
    ):
        check(source)


def test_a_fault_names_its_shard():
    np.savez("a.npz", young_logits=np.zeros(9))
    np.savez("b.npz", young_logits=np.r_[np.zeros(7), np.nan])
    for job in (lambda t: t.output(YOUNG), lambda t: list(t.map(lambda c: c.output(YOUNG), 3))):
        with pytest.raises(DataError, match=r"b\.npz, row 7, column 'young_logits'"):
            job(load("*.npz"))


@pytest.mark.parametrize("name", ["plain.npz", "flat.parquet", "plain.pt", "pandas.csv"])
def test_chunks_can_be_read_in_any_order(name, tmp_path):
    SAVERS[name](tmp_path / name)
    chunks = list(load(name).chunks(4))
    for at in (1, 2, 0, 5, 3, 4):
        chunks[at].output(SHAPE)
    torch.testing.assert_close(torch.cat(list(map(reading, chunks))), EXPECTED)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", ".npz", ".safetensors"])
def test_written_data_reads_back(suffix):
    columns = {k: v for k, v in FLAT.items() if k.startswith("digit")} | ARRAYS
    del columns["digit_probs"]
    write(f"a{suffix}", load(columns).chunks(4))
    check(f"a{suffix}")


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".jsonl", ".json", ".npz"])
def test_carried_text_is_kept(suffix, monkeypatch):
    read_text_in_blocks(monkeypatch, 1)
    ids = ["007", "1.50", "-3", 'a "b",\nc', "1e5", "ü", "12"]
    pl.DataFrame({"ID": ids, "young": 1}).write_csv("in.csv")
    write(f"out{suffix}", load("in.csv").map(lambda chunk: carried(chunk, ["id"]), rows=2))
    assert list(carried(load(f"out{suffix}"), ["id"])["id"]) == ids


def test_text_that_is_not_utf8_is_refused_with_its_place(tmp_path):
    """Read loosely, such a value would count as `other` in an open concept."""
    (tmp_path / "a.csv").write_bytes(b"city,young\nbonn,1\nk\xf6ln,0\n")
    with pytest.raises(FileError, match=r"not UTF-8 text, near .*k\\xf6ln.*save it as UTF-8"):
        load("a.csv")


@pytest.mark.parametrize(
    "name",
    [
        "plain.npz",
        "plain.safetensors",
        "plain.pt",
        "flat.parquet",
        "lists.jsonl",
        "flat.json",
        "plain.xlsx",
        "pandas.csv.gz",
        "pandas.csv.zip",
    ],
)
def test_truncated_files(name, tmp_path):
    SAVERS[name](tmp_path / name)
    whole = (tmp_path / name).read_bytes()
    for size in (0, 3, len(whole) // 2, len(whole) - 9):
        (tmp_path / name).write_bytes(whole[:size])
        with pytest.raises(FileError, match=name):
            consume(name)


@pytest.mark.parametrize(
    "name",
    [
        "compressed.npz",
        "plain.safetensors",
        "plain.pt",
        "pandas.csv",
        "lists.jsonl",
        "flat.json",
        "plain.xlsx",
        "pandas.csv.gz",
    ],
)
def test_damaged_files_raise_only_our_errors(name, tmp_path):
    SAVERS[name](tmp_path / name)
    whole, random, refused = (tmp_path / name).read_bytes(), np.random.default_rng(1), 0
    for _ in range(12):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[random.integers(0, len(whole), 6)] = random.integers(0, 256, 6)
        (tmp_path / name).write_bytes(damaged.tobytes())
        try:
            consume(name)
        except mlnood.Error:
            refused += 1
    assert refused


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_no_file_runs_code(tmp_path):
    np.savez("a.npz", young=np.array([Trap()]))
    torch.save({"young": Trap()}, "a.pt")
    for name in ("a.npz", "a.pt"):
        with pytest.raises(FileError, match="could run code"):
            load(name).output(YOUNG)
    assert not (tmp_path / "sprung").exists()


def test_archives_that_expand_too_far(monkeypatch):
    monkeypatch.setattr("mlnood.data.formats.base.ALLOWED_BYTES", 1 << 20)
    np.savez_compressed("a.npz", young=np.zeros(1 << 21, bool))
    torch.save({"young": torch.zeros(1).expand(1 << 40)}, "a.pt")
    with gzip.open("a.csv.gz", "wt") as file:
        file.write("young\n" + "1" * (1 << 21))
    with zipfile.ZipFile("a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", " " * (1 << 21))
    for name in ("a.npz", "a.pt", "a.csv.gz", "a.xlsx"):
        with pytest.raises(FileError, match="past the limit"):
            load(name)
    with zipfile.ZipFile("b.npz", "w") as archive, archive.open("young.npy", "w") as member:
        claim = {"descr": "<f8", "fortran_order": False, "shape": (1 << 40,)}
        np.lib.format.write_array_header_1_0(member, claim)
    with pytest.raises(FileError, match="does not hold its shape"):
        load("b.npz")


def test_a_file_that_changes_is_never_misread():
    np.savez("a.npz", young=[0, 1])
    table = load("a.npz")
    np.savez("a.npz", young=[1, 1, 1])
    if shards.READ_AT_ONCE_BYTES:
        assert table["young"].tolist() == [0, 1]
    else:
        with pytest.raises(FileError, match="has changed"):
            table["young"]


def test_paths_that_name_no_data(tmp_path):
    np.savez("val.npz", young=[1])
    (tmp_path / "a.doc").touch()
    (tmp_path / "a.npz.gz").touch()
    for path, message in [
        ("vall.npz", "did you mean 'val.npz'"),
        ("*.csv", "no data"),
        ("a.doc", "must end"),
        ("a.npz.gz", "CSV and JSON may be compressed"),
    ]:
        with pytest.raises(FileError, match=message):
            load(path)


def test_head_from_files_and_modules():
    layer = torch.nn.Linear(4, 3)
    torch.save(layer.state_dict(), "head.pt")
    write("head.npz", layer.state_dict())
    write("head.safetensors", layer.state_dict())
    for source in (layer, "head.pt", "head.npz", "head.safetensors"):
        head = Head.of(source)
        assert torch.equal(head.weight, layer.weight) and torch.equal(head.bias, layer.bias)
    with pytest.raises(DataError, match="does not fit"):
        Head.of({"weight": layer.weight.T, "bias": layer.bias})


@pytest.mark.parametrize("name", ["plain.npz", "flat.parquet", "pandas.csv", "flat.jsonl"])
def test_a_chunk_is_freed_without_waiting_for_the_garbage_collector(name, tmp_path):
    SAVERS[name](tmp_path / name)

    def used(chunk):
        reading(chunk)
        return weakref.ref(chunk)

    assert not any(chunk() for chunk in list(load(name).map(used, rows=5)))


def test_a_word_processors_punctuation_names_the_same_value():
    text = """concept town: {"o'fallon", "saint-denis", "a b", a_b, ...}\ntown = other @ 1"""
    mln = mlnood.MLN(mlnood.Rules.parse(text))
    assert mln.score({"town": ["O’Fallon\0", "Saint–Denis", "Bonn"]}).tolist() == [1, 1, 0]
