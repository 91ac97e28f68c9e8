"""Random files: against the csv module, at any block size, with any header and any options."""

import csv
import io
import json
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from that_nlp_library.core.read.file_tables import FileTables
from that_nlp_library.core.read.read_options import ReadOptions

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BLOCKS = st.integers(1, 60) | st.just(2**20)
SEPARATORS = st.sampled_from(",;\t|")
CELLS = st.text('ab é,;\t|"\n\r\ufeff\0', max_size=6)
WORDS = st.text("abc é", min_size=1, max_size=6).filter(str.strip)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")

    def read(text, needed, block_bytes=2**20, name="data.csv", skipped=None, as_text=True, **options):
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        text_columns = needed if needed and as_text else ()
        source = FileTables(folder / name, ReadOptions.of(options), needed, text_columns, block_bytes=block_bytes)
        return [list(row.values()) for table in source.tables(skipped) for row in table.to_pylist()]

    return read


def written(rows, **style):
    file = io.StringIO()
    csv.writer(file, **style).writerows(rows)
    return file.getvalue()


def expected_of(rows, width):
    filled = [row for row in rows if "".join(row).strip(" \t\r\n")]
    return [[cell or None for cell in [*row, *[""] * width][:width]] for row in filled]


@given(st.lists(st.sampled_from(['"', '""', ",", "\n", "\r", "\r\n", "a", " ", "é", 'a,"b",c\n', "\ufeff"])), BLOCKS)
def test_any_text_is_parsed_as_the_csv_module_parses_it(read, pieces, block_bytes):
    text = "x,y,z\n" + "".join(pieces)
    try:
        rows = list(csv.reader(io.StringIO(text, newline=""), strict=True))[1:]
    except csv.Error:
        rows = None
    if rows is None or any("".join(row[3:]).strip(" \r\n") for row in rows):
        with pytest.raises(ValueError, match=r"data\.csv, line \d+"):
            read(text, ["x", "y", "z"], block_bytes)
    else:
        assert read(text, ["x", "y", "z"], block_bytes) == expected_of(rows, 3)
        assert read(text, ["y"], block_bytes) == [row[1:2] for row in expected_of(rows, 3)]
    small, large = Counter(), Counter()
    kept = read(text, ["y"], block_bytes, skipped=small, on_bad_rows="skip")
    assert (kept, small) == (read(text, ["y"], skipped=large, on_bad_rows="skip"), large)


@given(
    st.lists(st.lists(CELLS, min_size=3, max_size=3), max_size=8),
    SEPARATORS,
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.lists(st.text('ab ,;|"\t', max_size=8), max_size=3),
    st.permutations(range(3)),
    BLOCKS,
)
def test_a_declaration_finds_its_header_under_any_title(read, rows, sep, quoting, title, order, block_bytes):
    table = [[row[index] for index in order] for row in [["Review  TEXT", " stars", "id"], *rows]]
    text = "".join(f"{line}\n" for line in title) + written(table, delimiter=sep, quoting=quoting)
    declared = ["Review Text", "Stars", "ID"]
    header_line = len(title) + 1
    try:
        found = read(text, declared, block_bytes)
    except ValueError as doubt:  # the title looks like rows
        assert any(sep in line for line in title) and f"header_line={header_line}" in str(doubt)
        found = read(text, declared, block_bytes, header_line=header_line)
    assert found == expected_of(rows, 3)


@given(st.integers(2, 4), st.data(), SEPARATORS)
def test_a_plain_table_needs_no_declaration(read, width, data, sep):
    cells = WORDS | st.just("") | st.text('ab,;|"', max_size=5)
    rows = data.draw(st.lists(st.lists(cells, min_size=width, max_size=width), min_size=1, max_size=8))
    text = written([[f"c{n}" for n in range(width)], *rows], delimiter=sep)
    assert read(text, None) == expected_of(rows, width)


@given(st.lists(st.fixed_dictionaries({"a": CELLS}, optional={"b": st.lists(st.integers(0, 9))}), min_size=1), BLOCKS)
def test_json_arrays_equal_the_json_module(read, rows, block_bytes):
    rows = [*rows, {"a": "", "b": [1]}]
    for indent in (None, 1):
        found = read(json.dumps(rows, indent=indent, sort_keys=True), None, block_bytes, "data.json")
        assert found == [[row["a"], row.get("b")] for row in rows]


ANYTHING = st.sampled_from([None, True, -1, 0, 1, 2, 1.5, 10**30, "", "x", b"x", [], ["x"], [1], {}, {"x": 1}, str])
LIKELY = {
    "format": ["csv", "tsv", "json", "text", "xlsx", "parquet"],
    "sep": [",", ";", "tab", " ", "::", "x", "\\"],
    "columns": [["x"], ["x", "y"], ["x", "X"], {"x": 3}, {"x": 0, "y": 0}, {"x": 2**30}],
    "encoding": ["utf-8", "utf-16", "latin-1", "hex", "idna", "unicode_escape", "utf-7"],
    "quoting": [False, 3, "none", "minimal"],
    "header_line": [1, 2, 3, 500],
    "sheet": ["Sheet"],
    "column_types": [{"x": int}, {"X": "float"}, {"y": bool}, {"z": str}, {"x": list}],
    "decimal": [",", "."],
    "on_bad_rows": ["skip"],
    "max_row_bytes": [3, 8, 20],
}
OPTIONS = st.lists(st.sampled_from(list(LIKELY)), max_size=3).flatmap(
    lambda names: st.fixed_dictionaries({name: st.sampled_from(LIKELY[name]) | ANYTHING for name in names})
)
PIECES = ["x,y\n", "x", "y", "1", ".5", ",", ";", "\t", '"', " ", "\n", "\r", "[", "]", "{}", '{"x": 1}', '{"x": [{}]}']


@pytest.mark.filterwarnings("ignore")
@given(
    OPTIONS,
    st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | st.binary(max_size=8),
    st.sampled_from([None, ["x"], ["x", "y"]]),
    st.sampled_from(["data.csv", "data.tsv", "data.txt", "data.json"]),
    BLOCKS,
)
def test_any_options_give_rows_or_one_clear_line(read, options, text, needed, name, block_bytes):
    try:
        rows = read(text, needed, block_bytes, name, as_text=False, **options)
    except ValueError as error:
        assert re.search("|".join([re.escape(name), *options]), str(error)) and "\n" not in str(error)
    else:
        saved = json.loads(json.dumps(ReadOptions.of(options).to_dict()))
        assert rows == read(text, needed, name=name, as_text=False, **saved)
