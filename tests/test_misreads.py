"""Input that could be misread gives the right value, or says what it is in doubt about."""

import json
import lzma

import openpyxl
import pandas as pd
import pytest
from datasets import Dataset

from that_nlp_library import TextDataController, TextDataControllerStreaming, filters
from that_nlp_library.files import read_table
from that_nlp_library.text_augmentation import keyboard_typos

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
both = pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming], ids=["eager", "streaming"])
ROWS = {"text": ['It\'s soft, "so" soft', "Thin"], "label": ["a", "b"]}
FRAME = pd.DataFrame(ROWS)
CSV = FRAME.to_csv(index=False)


@pytest.fixture
def saved(tmp_path):
    def saved(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return saved


def run(inp, label="label", kind=TextDataController, **options):
    tdc = kind(inp, "text", label, val_ratio=None, verbose=False, **options)
    return tdc, pd.DataFrame(list(tdc.do_all_preprocessing(shuffle_trn=False)["train"]))


def with_labels(values):
    return {"train": {"text": [f"text {n}" for n in range(len(values))], "label": values}}


@both
@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        *[("a.json", FRAME.to_json(orient=layout), {}) for layout in ("columns", "index", "split", "table")],
        ("a.json", json.dumps({"version": 2, "rows": FRAME.to_dict("records")}), {}),
        ("a.json", json.dumps({"old": [{"text": "x"}], "new": FRAME.to_dict("records")}), {"records": "new"}),
        ("a.csv", CSV.replace("Thin", "text,label\nThin"), {}),
        ("a.csv", FRAME.to_csv(index_label=False), {}),
        ("a.csv", FRAME.to_csv(index=False, quotechar="'"), {"quotechar": "'"}),
        ("a.csv", FRAME.to_csv(index=False, doublequote=False, escapechar="\\"), {"escapechar": "\\"}),
        ("a.csv.xz", lzma.compress(CSV.encode()), {}),
        ("a.txt", '__label__a It\'s soft, "so" soft\n__label__b Thin\n', {"format": "fasttext"}),
    ],
)
def test_other_layouts_give_the_same_rows(kind, name, content, options, saved):
    tdc, rows = run(saved(name, content), kind=kind, read_options=options)
    assert (list(rows["text"]), tdc.label_lists) == (ROWS["text"], [["a", "b"]])


def test_no_file_of_a_folder_is_skipped(saved, tmp_path):
    saved("1.csv.xz", lzma.compress(CSV.encode()))
    FRAME.to_csv(tmp_path / "2.csv.zip", index=False)
    assert read_table(tmp_path)["text"][:] == ROWS["text"] * 2


def test_too_few_column_names_cut_no_text(saved):
    with pytest.raises(ValueError, match="columns= names 2 of the fields"):
        read_table(saved("a.csv", "a,Soft, and warm\nb,Thin, and cold\n"), columns=["label", "text"])


def test_a_hidden_sheet_and_merged_labels(tmp_path):
    book = openpyxl.Workbook()
    hidden, shown = book.active, book.create_sheet()
    for sheet, rows in ((hidden, [["old", "x"]]), (shown, [["Soft", "a"], ["Warm", None]])):
        for row in (["text", "label"], *rows):
            sheet.append(row)
    shown.merge_cells("B2:B3")
    hidden.sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    assert read_table(tmp_path / "a.xlsx")[:] == {"text": ["Soft", "Warm"], "label": ["a", "a"]}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["a.xlsx", "a.ods"])
@pytest.mark.parametrize("options", [{}, {"sheet": 0}])
def test_each_kind_of_workbook_is_read_with_no_warning(tmp_path, name, options):
    columns = {"text": ["Soft", "Warm"], "stars": [5, 4]}
    pd.DataFrame(columns).to_excel(tmp_path / name, index=False)
    assert read_table(tmp_path / name, **options)[:] == columns


def test_conll_files(saved):
    text = "-DOCSTART- -X- O\n\nEU NNP B-ORG\n#1 CD O\n\t\nOslo NNP B-LOC"
    assert read_table(saved("a.conll", text))[:] == {
        "tokens": [["EU", "#1"], ["Oslo"]],
        "tags": [["B-ORG", "O"], ["B-LOC"]],
    }
    lines = [
        f"{index}\t{word}\t_\tX\t_\t_\t0\troot\t_\t_"
        for index, word in (("1-2", "du"), (1, "de"), (2, "le"), (2.1, "_"))
    ]
    assert read_table(saved("a.conllu", "\n".join(["# text = du", *lines])))["tokens"][:] == [["de", "le"]]


@both
def test_codes_stay_distinct_and_markers_can_be_missing(kind, saved):
    path = saved("a.csv", "text,label\na,1.1\nb,1.10\nc,NA\n")
    options = {"read_options": {"na_values": ["NA"]}, "filter_dict": {"label": filters.not_missing}}
    assert run(path, kind=kind, **options)[0].label_lists == [["1.1", "1.10"]]


def test_numbers_as_json_text_work_with_filters(saved):
    path = saved("a.jsonl", '{"text": "a", "stars": "10"}\n{"text": "b", "stars": "2"}\n')
    for test in (filters.between(1, 5), lambda stars: stars < 5, filters.is_in([2])):
        assert list(run(path, None, filter_dict={"stars": test})[1]["text"]) == ["b"]


@pytest.mark.parametrize(
    ("values", "said", "fix", "classes"),
    [
        (["['a']", "['a', 'b']"], "written as text", {"sup_types": "multilabel"}, ["a", "b"]),
        (["a", "b", "a,b"], "label_sep=','", {"sup_types": "multilabel", "label_sep": ","}, ["a", "b"]),
        ([0.25, 3.5], "regression", {"sup_types": "regression"}, []),
        (["a", "NaN"], "missing label", {"class_names_predefined": ["a", "NaN"]}, ["a", "NaN"]),
    ],
)
def test_a_doubt_is_named_and_its_advice_works(values, said, fix, classes):
    with pytest.raises(ValueError, match=said):
        run(with_labels(values))
    assert run(with_labels(values), **fix)[0].label_lists == [classes]


@pytest.mark.parametrize(
    ("values", "classes"), [(["10", "2"], ["2", "10"]), (["a", "None"], ["None", "a"]), (["é", "é", "e\u0301"], ["é"])]
)
def test_classes_with_one_reading_get_it(values, classes):
    assert run(with_labels(values))[0].label_lists == [classes]


def test_vectors_are_not_the_classes_0_and_1():
    assert list(run(with_labels([[1, 0, 1], [0, 1, 0]]))[1]["label"]) == [[1, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    ("values", "options"),
    [
        ([{"a": 1}, {"b": 1}], {}),
        ([float("inf"), 1], {"sup_types": "regression"}),
        (["x", "0"], {"class_names_predefined": list(map(str, range(9000)))}),
    ],
)
def test_what_is_no_label_is_a_short_error_with_its_row(values, options):
    with pytest.raises(ValueError, match="row 0") as caught:
        run(with_labels(values), **options)
    assert len(str(caught.value)) < 600


def test_a_filter_that_loses_a_class():
    with pytest.warns(UserWarning, match="filters.not_missing"):
        run(with_labels([0, 1, 1]), filter_dict={"label": bool})
    assert run(with_labels([0, 1, None]), filter_dict={"label": filters.not_missing})[0].label_lists == [[0, 1]]


def test_a_class_of_the_test_set_alone():
    with pytest.warns(UserWarning, match="none of the classes"):
        tdc, rows = run(with_labels(["b", "c"]) | {"test": {"text": ["new"], "label": ["a"]}})
    assert (tdc.label_lists, list(rows["label"])) == ([["b", "c"]], [0, 1])
    assert tdc.main_ddict["test"]["label"][:] == [-1]


def test_a_test_set_has_one_row_for_each_row(saved):
    tdc, _ = run(FRAME)
    with pytest.warns(UserWarning, match="none of the classes"):
        test = tdc.prepare_test_dataset(saved("a.csv", "text,label\nSoft,a\n,\n\nNew,z\n"))
    assert (test["text"][:], test["label"][:]) == (["Soft", "", "New"], [0, -1, -1])


def test_a_transform_of_a_dataset_is_honoured():
    rows = Dataset.from_dict(ROWS).with_transform(
        lambda batch: batch | {"text": [text.upper() for text in batch["text"]]}
    )
    assert run(rows)[1]["text"][1] == "THIN"


def test_augmenters_leave_a_separator_whole():
    options = {"metadatas": "label", "metas_sep": "[SEP]", "content_augmentations": keyboard_typos(p=1, word_p=1)}
    texts = run(pd.concat([FRAME] * 20), None, **options)[1]["text"]
    assert texts.str.contains(" [SEP] ", regex=False).all() and texts.nunique() > 2


def test_a_deleted_split_stays_deleted(tmp_path, roberta):
    tdc = TextDataController({"train": ROWS, "dev": {"text": ["Warm"], "label": ["a"]}}, "text", "label", verbose=False)
    del tdc.do_all_preprocessing()["validation"]
    assert list(tdc.do_tokenization(roberta)) == ["train"]
    tdc.save(tmp_path)
    assert list(TextDataController.load(tmp_path).main_ddict) == ["train"]
    with pytest.warns(UserWarning, match="leaves out"):
        TextDataControllerStreaming.load(tmp_path)
