"""A file with one sensible reading gets it. One with two is an error, whose advice works."""

import gzip
import http.server
import json
import tarfile
import threading
import zipfile

import openpyxl
import pandas as pd
import pytest

from that_nlp_library import Mix, TextDataController, TextDataControllerStreaming
from that_nlp_library.files import class_folders, read_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
both = pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming], ids=["eager", "streaming"])


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"


def column(inp, name="text", kind=TextDataController, **arguments):
    """One column of each split."""
    tdc = kind(inp, **{"main_text": "text", "val_ratio": None, "verbose": False} | arguments)
    return {split: [row[name] for row in rows] for split, rows in tdc.do_all_preprocessing(shuffle_trn=False).items()}


@both
@pytest.mark.parametrize(
    "names",
    [
        ("train.csv", "dev.csv", "test.csv"),
        ("Training/a.csv", "val/a.csv", "eval/a.csv"),
        ("data/train-00000-of-00001.csv", "data/validation-00000-of-00001.csv", "data/test-00000-of-00001.csv"),
        ("training_data/vi_train2.csv", "training_data/vi_valid.txt", "training_data/vi test.csv"),
    ],
)
def test_a_folder_of_splits(kind, names, save, folder, tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for name in names:
            archive.write(save(name, f"text,y\n{name},1\n"), name)
    save("notes.txt", "Made in May\n")
    expected = dict(zip(("train", "validation", "test"), ([name] for name in names), strict=True))
    for inp in (folder, f"file://{folder}", tmp_path / "data.zip"):
        assert column(inp, kind=kind) == expected


def test_splits_are_joined_only_on_request(save, folder):
    paths = [save(name, f"text\n{name}\n") for name in ("test.csv", "train.csv")]
    assert column(paths) == column(folder / "*.csv") == {"train": ["test.csv", "train.csv"]}
    for inp in ({"train": folder}, Mix([folder, paths[0]])):
        with pytest.raises(ValueError, match="several splits"):
            column(inp)
    save("more.csv", "text\nmore\n")
    with pytest.raises(ValueError, match=r"more\.csv.*of no one split"):
        column(folder)


def test_class_folders_by_split(save, folder):
    for name in ("train/pos/1.txt", "train/neg/1.txt", "dev/pos/1.txt", "train/urls.txt"):
        save(name, name)
    expected = {"train": ["train/neg/1.txt", "train/pos/1.txt"], "validation": ["dev/pos/1.txt"]}
    assert column(class_folders(folder), label_names="label") == expected


def test_no_rows_of_a_folder_are_passed_over(save, folder):
    for name, content in {"a.txt": "y\ttext\n1\ta\n", "b.csv": "text,y\nb,2\n", "notes.txt": "By hand\n"}.items():
        save(name, content)
    save("empty.txt", "")
    save("make.py", "")
    assert column(folder)["train"] == read_table(folder)["text"][:] == ["a", "b"]
    save("c.dat", "text,y\nc,3\n")
    with pytest.raises(ValueError, match=r"c\.dat.*format='csv'"):
        column(folder)
    assert column(folder, read_options={"format": "csv"})["train"] == ["b"]


@pytest.mark.parametrize(
    ("sep", "cells", "expected"),
    [
        (",", ["19.5", "1,250.75", "1,000,000"], [19.5, 1250.75, 1e6]),
        (",", ["19,5", "1.250,75"], [19.5, 1250.75]),
        (";", ["1.250", "19,5", "1 250,75", "1\u202f250"], [1250, 19.5, 1250.75, 1250]),
        (";", ["1.250", "0.5"], [1.25, 0.5]),
        (";", ["1,250", "3"], [1.25, 3]),
        ("\t", ["1'250.75", "-1 250"], [1250.75, -1250]),
        (",", ["n/a", "5", "#DIV/0!", "\\N", " NULL"], [None, 5, None, None, None]),
        (",", ["NA", "EU"], ["NA", "EU"]),
        (",", ["1,250", "8"], [1250, 8]),
        (",", ["1,250", "8,20"], ["1,250", "8,20"]),
        (",", ["12", "13", "A 14"], ["12", "13", "A 14"]),
    ],
)
def test_numbers_as_people_write_them(sep, cells, expected, save):
    path = save("a.csv", pd.DataFrame({"text": "a", "x": cells}).to_csv(sep=sep, index=False))
    assert read_table(path)["x"][:] == expected


def test_each_file_has_its_own_decimal_mark(save):
    paths = [save("a.csv", "text,x\na,1.250\n"), save("b.csv", "text;x\nb;1.250\nc;0,5\n")]
    assert read_table(paths)["x"][:] == read_table(paths, column_types={"x": float})["x"][:] == [1.25, 1250, 0.5]


@pytest.mark.parametrize("types", [None, {"x": float}])
def test_a_point_that_may_group_thousands(types, save):
    path = save("a.csv", "text;x\na;950\nb;1.250\n")
    with pytest.raises(ValueError, match=r"a\.csv, line 3.*'1\.250'.*decimal="):
        read_table(path, column_types=types)
    assert [read_table(path, column_types=types, decimal=mark)["x"][1] for mark in ".,"] == [1.25, 1250]


@both
@pytest.mark.parametrize("word", ["n/a", "few"])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_word_among_numbers_fools_no_filter(kind, word, name, save):
    frame = pd.DataFrame({"text": list("abc"), "stars": [3, 4, word]})
    path = save(name, frame.to_csv() if name == "a.csv" else frame.to_json(orient="records", lines=True))
    assert column(path, kind=kind, filter_dict={"stars": lambda stars: stars != 3})["train"] == ["b", "c"]


@both
@pytest.mark.parametrize(("cells", "expected"), [(["19,5", "3"], [19.5, 3]), (["1,250", "950"], [1250, 950])])
def test_a_regression_needs_numbers(kind, cells, expected, save):
    path = save("a.csv", pd.DataFrame({"text": ["a", "b"], "x": cells}).to_csv())
    assert column(path, "label", kind, label_names="x", sup_types="regression")["train"] == expected


@both
def test_derive_gets_json_values_whatever_their_kinds(kind, save):
    rows = [{"turns": [{"args": None}, {"args": "none"}]}, {"turns": [{"args": {"a": 1}}]}]
    path = save("a.jsonl", "\n".join(map(json.dumps, rows)))
    found = column(path, kind=kind, derive={"text": lambda row: repr(row["turns"])})["train"]
    assert found == [repr(row["turns"]) for row in rows]


def test_another_word_among_numbers(save):
    path = save("a.csv", "text,stars\na,\nb,5\nc,?\n" + "d,4\n" * 3)
    for read in (read_table, lambda path: column(path, cols_to_keep="stars")):
        with pytest.raises(ValueError, match=r"line 4: '\?'.*na_values=.*column_types="):
            read(path)
    assert read_table(path, na_values="?")["stars"][:] == [None, 5, None, 4, 4, 4]


def test_a_late_word_for_a_missing_number(save):
    path = save("a.csv", "text,stars\n" + "a,1\n" * 10_000 + "b,n/a\n")
    assert column(path, "stars", cols_to_keep="stars")["train"][-2:] == [1, None]


def workbook(path):
    book = openpyxl.Workbook()
    book.active.append(["About"])
    for month, rows in {"Jan": [["text", "x"], ["a", 1.125]], "Feb": [["X", "Text"], ["2,5", "b"]]}.items():
        sheet = book.create_sheet(month)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@both
def test_several_sheets(kind, tmp_path):
    path = workbook(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match=r"sheet=\['Jan', 'Feb'\]"):
        column(path, kind=kind)
    options = {"sheet": ["Jan", 2], "decimal": ","}
    assert column(path, "x", kind, cols_to_keep="x", read_options=options)["train"] == [1.125, 2.5]
    with pytest.raises(ValueError, match=r"no column 'text' in a\.xlsx, sheet 'Sheet'"):
        column(path, kind=kind, read_options={"sheet": [1, 0]})


DOUBTS = {
    "a.tsv": ('y\ttext\n1\t"a\n2\tb"\n', {}, {"quoting": True}, ["a\n2\tb"], ['"a', 'b"']),
    "a.csv": ("text\n'a'\n'b'\n", {}, {"quotechar": "'"}, ["a", "b"], ["'a'", "'b'"]),
    "b.csv": ("1,a, b\n", {"columns": ["y", "text"]}, {"columns": {"text": 1}}, ["a"], ["a"]),
    "a.jsonl": ('{"text": "a"}\n{"text": ["b"]}', {}, {"column_types": {"text": str}}, *[["a", '["b"]']] * 2),
}


@both
@pytest.mark.parametrize("name", DOUBTS)
def test_two_readings_are_an_error_but_not_for_an_earlier_save(kind, name, save):
    content, options, fix, fixed, earlier = DOUBTS[name]
    path = save(name, content)
    with pytest.raises(ValueError, match=rf"{name}.*{next(iter(fix))}="):
        column(path, kind=kind, read_options=options)
    assert column(path, kind=kind, read_options=fix)["train"] == fixed
    assert column(path, kind=kind, read_options=options | {"lenient": True})["train"] == earlier


def test_plain_text_in_single_quotes_is_no_table(save):
    assert column(save("a.txt", "'Soft'\n'Warm'\n"))["train"] == ["'Soft'", "'Warm'"]


def test_tabs_give_their_leading_fields(save):
    assert read_table(save("a.tsv", "1\ta, b\tx\n"), columns=["y", "text"])[0] == {"y": 1, "text": "a, b"}


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tgz", "a.txt.gz"])
def test_a_tar_archive(name, save, tmp_path):
    with tarfile.open(tmp_path / "plain", "w") as archive:
        archive.add(save("inner.txt", "Soft\n"), "inner.txt")
    packed = (tmp_path / "plain").read_bytes()
    with pytest.raises(ValueError, match="tar archive"):
        read_table(save(name, packed if name == "a.tar" else gzip.compress(packed)))


def test_a_server_that_sends_other_ranges_than_were_asked_for():
    body = "".join(json.dumps({"n": n}) + "\n" for n in range(3000)).encode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            first = max(int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0]) - 7, 0)
            part = body[first : first + 10_000]
            self.send_response(206)
            self.send_header("Content-Length", str(len(part)))
            self.send_header("Content-Range", f"bytes {first}-{first + len(part) - 1}/{len(body)}")
            self.end_headers()
            self.wfile.write(part)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert read_table(f"http://127.0.0.1:{server.server_port}/a.jsonl")["n"][:] == list(range(3000))
        finally:
            server.shutdown()
