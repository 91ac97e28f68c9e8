"""Files as people save them give the rows of the clean file, or a message that names the cause."""

import csv
import functools
import gzip
import http.server
import json
import os
import pickle
import threading
import tracemalloc
import zipfile
from collections import Counter

import fsspec
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset

from that_nlp_library.core.read import file_paths
from that_nlp_library.core.read.file_tables import FileTables
from that_nlp_library.core.read.read_options import ReadOptions
from that_nlp_library.files import read_table
from that_nlp_library.text_main import TextDataController
from that_nlp_library.text_main_streaming import TextDataControllerStreaming

TEXTS = ["Soft, warm", 'A 5" heel', "two\nlines", "NA", "null", "None", "nan", "007", "1e5", None, "a;b|c\td", "café"]
ROWS = [{"text": text, "stars": n if n != 2 else None, "price": n + 0.5} for n, text in enumerate(TEXTS)]
NAMES = list(ROWS[0])
FRAME = pd.DataFrame(ROWS).astype({"stars": "Int64"})
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")


@pytest.fixture
def save(tmp_path):
    def save(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def declared(paths, needed=NAMES, block_bytes=2**20, skipped=None, optional=(), **options):
    """The rows as a controller gets them."""
    source = FileTables(paths, ReadOptions(**options), needed, ["text"], optional, block_bytes=block_bytes)
    tables = list(pickle.loads(pickle.dumps(source)).tables(skipped))
    assert all(table.schema == source.schema for table in tables)
    return [row for table in tables for row in table.to_pylist()]


def texts(paths, **options):
    return [row["text"] for row in declared(paths, ["text"], **options)]


def as_csv(frame=FRAME, **style):
    return frame.to_csv(**{"index": False, "lineterminator": "\n", **style})


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


SAME = {
    "clean.csv": CLEAN,
    "bom.csv": "\ufeff" + CLEAN,
    "bom-and-quotes.csv": "\ufeff" + as_csv(quoting=csv.QUOTE_ALL),
    "crlf.csv": as_csv(lineterminator="\r\n"),
    "no-last-newline.csv": CLEAN.rstrip(),
    "empty-rows.csv": "\n" + CLEAN.replace("\nNA", "\n\n,,\n   \nNA") + ",,\n\n",
    "semicolons.csv": as_csv(sep=";"),
    "decimal-commas.csv": as_csv(sep=";", decimal=","),
    "tabs.csv": as_csv(sep="\t"),
    "bars.csv": as_csv(sep="|"),
    "pandas.tsv": as_csv(sep="\t"),
    "all-quoted.tsv": as_csv(sep="\t", quoting=csv.QUOTE_ALL),
    "reversed.csv": as_csv(FRAME[NAMES[::-1]]),
    "last-separator.csv": as_csv(FRAME.assign(**{"": None})),
    "spaces.csv": CLEAN.replace("text,stars,price", " text ,stars , price"),
    "CAPITALS.CSV": CLEAN,
    "lines.jsonl": as_lines(ROWS),
    "lines.json": "\ufeff" + as_lines(ROWS).replace("\n", "\r\n\r\n"),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "gzip.csv.gz": gzip.compress(CLEAN[:40].encode()) + gzip.compress(CLEAN[40:].encode()),
    "zstd.jsonl.zst": pa.compress(as_lines(ROWS).encode(), "zstd", asbytes=True),
    "a [2024] ủ/data.csv": CLEAN,
}
TITLED = {
    "title.csv": "Reviews, May\n\n" + CLEAN,
    "padded-title.csv": "Reviews,,\n" + CLEAN,
    "quote-in-title.csv": '"Reviews of May\n\n' + as_csv(sep=";"),
    "details.csv": "Exported,today\nRows,12\n\n" + CLEAN,
    "excel-sep.csv": "sep=;\n" + as_csv(sep=";"),
}
DECLARED_ONLY = {
    "case.csv": CLEAN.replace("text,stars", "TEXT,Stars"),
    "groups.csv": "review,numbers,numbers\n" + CLEAN,
    "unicode-text.txt": as_csv(sep="\t"),
    "unused-duplicates.csv": as_csv(pd.concat([FRAME, FRAME[["stars"] * 2].set_axis(["x", "x"], axis=1)], axis=1)),
    "case.jsonl": as_lines(ROWS).replace('"text"', '"Text "', 5),
}


@pytest.mark.parametrize("name", SAME | TITLED | DECLARED_ONLY)
def test_a_declaration_gets_the_clean_rows(save, name):
    path = save((SAME | TITLED | DECLARED_ONLY)[name], name)
    for block_bytes in (1, 7, 50, 2**20):
        assert declared(path, block_bytes=block_bytes) == ROWS


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAME)
def test_read_table_gets_the_clean_rows(save, name):
    assert read_table(save(SAME[name], name)).to_list() == ROWS


@pytest.mark.parametrize("name", TITLED)
def test_read_table_says_that_it_passed_over_a_title(save, name):
    with pytest.warns(UserWarning, match="header_line="):
        assert read_table(save(TITLED[name], name)).to_list() == ROWS


def test_parquet_and_workbook(tmp_path):
    FRAME.to_parquet(tmp_path / "data.parquet", row_group_size=5)
    workbook = openpyxl.Workbook()
    for row in [[], [None, *NAMES], *([None, *row.values()] for row in ROWS)]:
        workbook.active.append(row)
    workbook.save(tmp_path / "data.xlsx")
    for name in ("data.parquet", "data.xlsx"):
        assert declared(tmp_path / name) == read_table(tmp_path / name).to_list() == ROWS
    by_position = read_table(tmp_path / "data.xlsx", header_line=2, columns={"body": 1})
    assert by_position["body"][:] == TEXTS


def test_class_labels_of_parquet_survive_and_must_agree(tmp_path):
    for name, classes in (("a", ["bad", "good"]), ("b", ["good", "bad"])):
        rows = Dataset.from_dict({"text": ["Soft"], "Label": [1]}).cast_column("Label", ClassLabel(names=classes))
        rows.to_parquet(tmp_path / f"{name}.parquet")
    assert read_table(tmp_path / "a.parquet").features["Label"].names == ["bad", "good"]
    schema = FileTables(tmp_path / "a.parquet", ReadOptions(), ["label"]).schema
    assert Dataset(schema.empty_table()).features["label"].names == ["bad", "good"]
    with pytest.raises(ValueError, match=r"b\.parquet numbers the classes of 'Label'"):
        read_table(tmp_path)


def test_text_columns_are_text_in_every_format(save, tmp_path):
    pq.write_table(pa.table({"text": [12, None]}), tmp_path / "a.parquet")
    paths = [tmp_path / "a.parquet", save('{"text": 3}\n{"text": 2.5}\n{"text": NaN}', "b.jsonl"), save("text\n1.50")]
    assert texts(paths) == ["12", None, "3", "2.5", None, "1.50"]


def test_plain_text_keeps_each_line(save):
    path = save('Soft, text, warm\r\n\r\n"007\ta\u2028b\r\n12'.replace("text", "thin"), "a.txt")
    assert read_table(path)["text"][:] == texts(path) == ["Soft, thin, warm", None, '"007\ta\u2028b', "12"]
    assert read_table(save("1\n2\n", "b.txt"), columns=["label"], column_types={"label": int})["label"][:] == [1, 2]


def test_a_space_after_each_separator(save):
    path = save('id, text, "my stars"\n1, "Soft, warm", 5\n2, Thin, 2\n')
    assert read_table(path)[:] == {"id": [1, 2], "text": ["Soft, warm", "Thin"], "my stars": [5, 2]}


@pytest.mark.parametrize(
    "cells",
    [
        ['"Soft, she said', "Thin", 'A 5" heel'],
        ['"Soft" she said', "Thin"],
        ['"Soft', "Thin"],
        ['"Soft"', "Thin", "Warm"],
        ['" Soft , " she said .', '" Thin . "'],
        ["Thin"] * 20_000 + ['"Soft', "Warm"],
    ],
)
def test_a_tsv_with_bare_quotes(save, cells):
    path = save("text\tstars\n" + "".join(f"{cell}\t1\n" for cell in cells), "a.tsv")
    assert texts(path) == texts(path, block_bytes=4096) == cells


def test_a_tsv_that_reads_both_ways_says_so(save):
    path = save('text\tstars\n"Soft\t1\nwarm"\t2\n', "a.tsv")
    with pytest.raises(ValueError, match=r"Soft.*quoting="):
        texts(path)
    assert texts(path, quoting=False) == ['"Soft', 'warm"']
    assert texts(path, quoting=True) == texts(path, quoting=csv.QUOTE_MINIMAL) == ["Soft\t1\nwarm"]


def test_files_with_no_header(save):
    path = save("1\tSoft, warm\tx\n2\tThin, cold\ty\n", "a.tsv")
    assert read_table(path, columns=["id", "text"])[1] == {"id": 2, "text": "Thin, cold"}
    assert read_table(path, columns={"text": 1, "more": 5})[0] == {"text": "Soft, warm", "more": None}
    assert read_table(save(CLEAN), columns=NAMES).to_list() == ROWS
    with pytest.raises(ValueError, match="line 2: too many fields"):
        read_table(save("1,Soft\n2,Thin, cold\n"), columns=["id", "text"])


def test_a_column_that_is_empty_for_long_is_still_numeric(save):
    paths = [save("text,stars\n" + "Soft,\n" * 100_000, "a.csv"), save("stars,text\n5,Thin\n", "b.csv")]
    rows = declared(paths, ["text", "stars"], block_bytes=2**16)
    assert (len(rows), rows[0]["stars"], rows[-1]["stars"]) == (100_001, None, 5)


def test_a_json_key_that_appears_late(save):
    late = {"text": "Thin", "tags": ["a"], "stars": 5}
    paths = [save(as_lines([{"text": "Soft", "tags": []}] * 300), "a.jsonl"), save(as_lines([late]), "b.jsonl")]
    rows = declared(paths, list(late), block_bytes=100)
    assert rows == read_table(paths).to_list() == [{"text": "Soft", "tags": [], "stars": None}] * 300 + [late]


def test_an_optional_column_may_be_in_some_files_only(save):
    bare, labelled = save("text\nSoft\n", "a.csv"), save("text,Label\nThin,1\n", "b.csv")
    assert declared(bare, ["text"], optional=["label"]) == [{"text": "Soft"}]
    assert [row["label"] for row in declared([bare, labelled, bare], ["text"], optional=["label"])] == [None, 1, None]


@pytest.mark.parametrize("value", ["2.5", "007", "5 or 6"])
def test_a_later_value_that_breaks_the_type(save, value):
    path = save("text,stars\n" + '"a\nb",1\n' * 10_000 + f"c,{value}\n")
    said = rf"data\.csv, line 20002: '{value}' in the column 'stars'.*column_types="
    for block_bytes in (9999, 2**20):
        with pytest.raises(ValueError, match=said):
            declared(path, ["stars"], block_bytes)
        assert declared(path, ["stars"], block_bytes, column_types={"stars": str})[-1] == {"stars": value}
    assert str(read_table(path)[-1]["stars"]) == value


def test_json_values_are_never_bent_to_fit(save):
    for first, later in [(1, 2.5), (1, True), (1, "1"), ([1], [1.5]), ({"a": 1}, {"a": 1, "b": 2}), (True, 2)]:
        path = save(as_lines([{"x": first}]) * 10_000 + as_lines([{"x": later}]), "a.jsonl")
        with pytest.raises(ValueError, match=r"line 10001.*column_types="):
            declared(path, ["x"])


def test_decimal_marks(save):
    assert read_table(save("a\tb\n1,5\t2\n", "a.tsv"), decimal=",")[0] == {"a": 1.5, "b": 2}
    assert read_table(save("a\tb\n8,20\t2\n", "a.tsv"))[0] == {"a": "8,20", "b": 2}
    assert declared(save("a;b\n" + "1,5;2\n" * 10_000 + "1.234;2\n"), ["a"])[-1] == {"a": 1234}
    for first, late in (("1,5", "1.25"), ("1", "1.000")):
        with pytest.raises(ValueError, match=rf"'{late}' in the column 'a'.*decimal="):
            declared(save("a;b\n" + f"{first};2\n" * 10_000 + f"{late};2\n"), ["a"])


REFUSED = {
    "latin.csv": ("text\r\nSoft\r\ncafé\r\n".encode("cp1252"), "line 3.*encoding="),
    "unused-column.csv": (b"text,x\n" + b"a,b\n" * 30_000 + b"a,\xe9\n", "line 30002.*encoding="),
    "utf16.csv": (CLEAN.encode("utf-16"), "line 1.*encoding="),
    "utf16-no-bom.csv": ("text\nSoft\n".encode("utf-16-le"), "line 1.*encoding="),
    "latin.json": ('[\n{"text": "café"}]'.encode("cp1252"), "line 2.*encoding="),
    "wide.csv": ('text,x\n"a\nb",1\nThin, cold,2\n', "line 4: too many fields"),
    "all-wide.csv": ("text,x\nSoft, warm,1\nThin, cold,2\n", "line 2: too many fields"),
    "open-quote.csv": ('x,text\n1,Soft\n2,"Thin\n3,Warm\n', "line 3: a quote is never closed"),
    "open-then-quoted.csv": ('x,text\n2,"Thin\n3,"Warm"\n', "line 2: a quote is never closed"),
    "open-quote.tsv": ('x\ttext\n1\t"a ""b"""\n2\t"Thin\n', "line 3: a quote is never closed"),
    "cut.csv.gz": (gzip.compress(CLEAN.encode())[:-9], "cut off"),
    "cut.csv.zst": (pa.compress(CLEAN.encode(), "zstd", asbytes=True)[:-9], "cut off"),
    "plain.csv.gz": (CLEAN, "not gzip"),
    "cut.parquet": (FRAME.to_parquet()[:-9], "cut off"),
    "cut.xlsx": (b"PK\x03\x04", "cut off"),
    "cut.jsonl": ('{"text": "a"}\n{"text": "b', "line 2: this is not JSON"),
    "cut.json": ('[{"text": "a"},\n{"text": "b"}', "line 2.*not JSON"),
    "two-arrays.json": ('[{"text": "a"}]\n[{"text": "b"}]', "Text follows the array"),
    "strings.json": ('["a", "b"]', "must be an object"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}', "line 1.*not valid text"),
    "duplicate.csv": ("text,text\na,b\n", "'text' more than once"),
    "duplicate.jsonl": ('{"text": "a", "text": "b"}', "line 1.*'text' more than once"),
    **{f"empty.{ending}": ("", "empty") for ending in ("csv", "jsonl", "txt", "parquet", "xlsx", "csv.gz")},
    "blank.csv": ("\ufeff\r\n \r\n", "empty"),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("read", [texts, read_table])
def test_refusals_name_the_file_and_the_cause(save, name, read):
    content, cause = REFUSED[name]
    with pytest.raises(ValueError, match=cause) as caught:
        read(save(content, name))
    assert name in str(caught.value) and "\n" not in str(caught.value)


def test_a_later_file_is_named_when_it_is_wrong(save):
    paths = [save(CLEAN, "a.csv"), save("body,stars,price\nSoft,1,2\n", "b.csv")]
    for read in (declared, read_table):
        with pytest.raises(ValueError, match=r"no column 'text' in b\.csv"):
            read(paths)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252", "utf-8-sig"])
def test_a_stated_encoding(save, encoding):
    assert declared(save(CLEAN.encode(encoding)), block_bytes=5, encoding=encoding) == ROWS


@pytest.mark.parametrize("block_bytes", [3, 2**20])
def test_skipping_counts_each_row_once(save, block_bytes):
    paths = [save('text,x\na,1\nb,2,3\n"c,4\nd,five\ne,6\n'), save('{"text": "f"}\n{oops\n7\n', "b.jsonl")]
    skipped = Counter()
    rows = declared(paths, ["text", "x"], block_bytes, skipped, on_bad_rows="skip", column_types={"x": int})
    assert [row["text"] for row in rows] == ["a", "e", "f"]
    assert skipped == {"too many fields": 1, "bad quotes": 1, "wrong type in 'x'": 1, "not a JSON object": 2}


LONG = {
    "a.csv": "text,x\nSoft,1\n{},2\n",
    "quoted.csv": 'text,x\nSoft,1\n"{}",2\n',
    "a.tsv": 'text\tx\nSoft\t1\n"{}"""\t2\n',
    "a.txt": "Soft\nThin\n{}\n",
    "a.jsonl": '{"text": "Soft"}\n\n{"text": "{}"}\n',
    "a.json": '[\n{"text": "Soft"},\n{"text": "{}"}]',
}


@pytest.mark.parametrize("name", LONG)
def test_a_long_cell_is_read_and_the_limit_is_adjustable(save, name):
    path = save(LONG[name].replace("{}", "!" * 3_000_000), name)
    assert texts(path)[-1].rstrip('"') == "!" * 3_000_000
    assert csv.field_size_limit() == 131072
    with pytest.raises(ValueError, match=r"line 3.*max_row_bytes="):
        texts(path, max_row_bytes=2_000_000)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.csv", "text\n", "x"), ("a.csv", 'text\n"', "x" * 99 + "\n"), ("a.json", '[{"text": "', "x")],
)
def test_an_endless_row_is_refused_in_bounded_memory(save, name, start, filler):
    megabyte = gzip.compress(filler.encode() * (2**20 // len(filler)))
    path = save(gzip.compress(start.encode()) + megabyte * 5000, name + ".gz")
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="max_row_bytes="):
            texts(path, max_row_bytes=2**20)
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20
    finally:
        tracemalloc.stop()


def test_folders_globs_and_repeats(save, tmp_path):
    for name in ("b.csv", "a.csv", "sub/c.csv", ".hidden.csv", "README.txt", "_SUCCESS", "~$a.xlsx"):
        save(f"text\n{name}\n", f"data [1]/{name}")
    folder = tmp_path / "data [1]"
    assert texts(folder) == ["a.csv", "b.csv", "sub/c.csv"]
    assert texts([folder / "*.csv", folder / "a.csv"]) == ["a.csv", "b.csv", "a.csv"]
    with pytest.raises(FileNotFoundError, match=r"\*\.tsv"):
        texts(folder / "*.tsv")
    save("{}", "data [1]/info.json")
    with pytest.raises(ValueError, match="csv and json"):
        texts(folder)
    assert len(texts(folder, format="csv")) == 3


def test_fsspec_urls(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for name in ("in/a.csv", "in/b.csv"):
            archive.writestr(name, CLEAN)
            fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{name}", CLEAN.encode())
    for pattern in (f"memory://{tmp_path.name}/{{}}", f"zip://{{}}::{tmp_path / 'data.zip'}"):
        assert declared(pattern.format("in/a.csv")) == ROWS
        assert declared(pattern.format("in/*.csv")) == declared(pattern.format("in")) == ROWS * 2
    fsspec.filesystem("memory").rm(f"/{tmp_path.name}", recursive=True)


def test_a_web_server(save, tmp_path):
    save(gzip.compress(CLEAN.encode()), "a.csv.gz")
    save(FRAME.to_parquet(), "a.parquet")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert declared(f"{url}/a.csv.gz?key=1") == declared(f"{url}/a.parquet") == ROWS
            local, remote = (FileTables(f"{at}/a.csv.gz", ReadOptions()) for at in (tmp_path, url))
            assert local.digest(False) == remote.digest(False)
            with pytest.raises(FileNotFoundError):
                declared(f"{url}/b.csv")
        finally:
            server.shutdown()


def test_closing_a_stream_closes_its_file(save):
    psutil = pytest.importorskip("psutil")
    path = save(CLEAN)
    tables = FileTables(path, ReadOptions(), block_bytes=20).tables()
    next(tables)
    assert str(path) in [file.path for file in psutil.Process().open_files()]
    tables.close()
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


def test_digests_follow_content_and_options_only(save, monkeypatch):
    def digest(path, whole, **options):
        return FileTables(path, ReadOptions(**options), ["text"], ["text"]).digest(whole)

    content = "text\n" + "Soft\n" * 100_000
    first, copy = save(content, "a.csv"), save(content, "other/b.csv")
    changed = save(content[:100_000] + "T" + content[100_001:], "c.csv")
    os.utime(copy, (0, 0))
    for whole in (True, False):
        assert digest(first, whole) == digest(copy, whole)
        assert len({digest(first, whole), digest(changed, whole), digest(first, whole, quoting=False)}) == 3
    monkeypatch.setattr(file_paths, "_WHOLE_BYTES", 1000)
    assert digest(first, False) == digest(copy, False) != digest(save(content[:-2] + "x\n"), False)
    assert digest(first, True) != digest(changed, True)


def test_shards_cover_the_rows_evenly(save):
    path = save("n\n" + "".join(f"{n}\n" for n in range(21)))
    shards = [read_table(path, rank=rank, world_size=8)["n"][:] for rank in range(8)]
    assert {len(shard) for shard in shards} == {3} and sorted(set().union(*shards)) == list(range(21))
    for wrong in ({"rank": 0}, {"world_size": 2}, {"rank": 0, "world_size": 22}):
        with pytest.raises(ValueError, match=r"rank|world_size"):
            read_table(path, **wrong)


def test_csv_spectrum(real_data):
    paths = sorted((real_data / "csv-spectrum" / "csvs").glob("*.csv"))
    assert len(paths) == 11
    for path in paths:
        expected = json.loads((path.parent.parent / "json" / f"{path.stem}.json").read_text("utf-8"))
        table = read_table(path, column_types=dict.fromkeys(expected[0], str))
        assert table.to_list() == [{name: cell or None for name, cell in row.items()} for row in expected]


def test_real_reviews_equal_pandas(real_data):
    path = real_data / "Womens_Clothing_Reviews.csv"
    expected = pd.read_csv(path, keep_default_na=False, na_values=[""])
    assert read_table(path).to_list() == pa.Table.from_pandas(expected).to_pylist()


@pytest.mark.filterwarnings("error")
def test_real_tsv_files_keep_every_line(real_data):
    headerless = {"CoLA": ["source", "label", "mark", "text"], "goemotions": ["text", "labels", "id"]}
    for path in [*real_data.glob("glue/*/*.tsv"), real_data / "goemotions" / "dev.tsv"]:
        columns = headerless.get(path.parent.name)
        lines = [line.split("\t") for line in path.read_text("utf-8-sig").rstrip("\n").split("\n")]
        names = columns or lines.pop(0)
        table = read_table(path, columns=columns, column_types=dict.fromkeys(names, str))
        if path.parent.name == "goemotions":  # the one that was written with quoting
            with path.open(encoding="utf-8", newline="") as file:
                lines = list(csv.reader(file, delimiter="\t"))
            assert read_table(path, columns=columns).features["labels"].dtype == "string"
        assert [[cell or "" for cell in row.values()] for row in table.to_list()] == lines, path.parent.name


def test_real_files_without_a_header(real_data):
    assert read_table(real_data / "ag_news" / "test.csv", columns=["label", "title", "text"]).shape == (7600, 3)
    assert read_table(real_data / "wikitext-2-raw" / "wiki.valid.raw").shape == (3760, 1)
    assert read_table(real_data / "uit_vsfc" / "dev" / "sents.txt").shape == (1583, 1)


def test_other_sheets_are_pointed_out(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as writer:
        pd.DataFrame({"about": ["May"]}).to_excel(writer, sheet_name="Notes", index=False)
        FRAME.to_excel(writer, sheet_name="Data", index=False)
    with pytest.raises(ValueError, match=r"\['Notes', 'Data'\].*sheet="):
        read_table(tmp_path / "a.xlsx")
    assert declared(tmp_path / "a.xlsx") == read_table(tmp_path / "a.xlsx", sheet=1).to_list() == ROWS


def test_headers_that_once_misled(save):
    assert texts(save('"\ntext,x\n"Soft\n",1\n')) == ["Soft\n"]
    assert read_table(save('id, text, label\n1,"a, b", good\n'))[0] == {"id": 1, "text": "a, b", "label": "good"}
    with pytest.raises(ValueError, match="line 2: too many fields"):
        read_table(save("text\nSoft, warm\nThin, cold\nLong, wide\n"))
    with pytest.raises(ValueError, match="header_line=4"):
        texts(path := save("body,x\nSoft,1\nWarm,2\ntext,3\nThin,4\n"))
    assert texts(path, header_line=4) == ["Thin"]


def test_empty_lines_at_the_end_of_plain_text_are_no_rows(save):
    path = save("\nSoft\r\n\r\n\r\nThin\r\n\r\n\n", "a.txt")
    for block_bytes in range(1, 24):
        assert texts(path, block_bytes=block_bytes) == [None, "Soft", None, None, "Thin"]


@pytest.mark.parametrize("mark", [",", ";", "|", '"', " "])
def test_a_long_run_of_punctuation_is_one_cell(save, mark):
    frame = pd.DataFrame({"text": ["a" + mark * 300_000, "b"], "stars": [1, 2]})
    for name, sep in (("a.csv", ","), ("a.tsv", "\t")):
        path = save(as_csv(frame, sep=sep), name)
        assert read_table(path)["text"][:] == texts(path) == list(frame["text"])


@pytest.mark.parametrize("controller", [TextDataController, TextDataControllerStreaming])
def test_controllers_read_an_export_like_the_clean_file(save, controller, roberta):
    def rows(path, **options):
        declaration = {
            "filter_dict": {"price": lambda price: price > 1, "text": bool},
            "val_ratio": None,
            "verbose": False,
        }
        tdc = controller(path, "text", "price", "regression", read_options=options, **declaration)
        tdc.process_and_tokenize(roberta, shuffle_trn=False)
        return [(row["text"], row["label"]) for row in tdc.main_ddict["train"]]

    export = "Reviews\r\n\r\n" + as_csv(FRAME.rename(columns=str.upper), sep=";", decimal=",", lineterminator="\r\n")
    expected = [(row["text"], row["price"]) for row in ROWS[1:] if row["text"]]
    assert rows(save(CLEAN)) == rows(save(export.encode("cp1252"), "export.csv"), encoding="cp1252") == expected


def test_commas_in_the_text_do_not_hide_the_separator_of_a_headerless_file(save):
    for content in ('"Soft, warm";good\n', "Soft, warm|good\n"):
        assert read_table(save(content), columns=["text", "label"])[0] == {"text": "Soft, warm", "label": "good"}
