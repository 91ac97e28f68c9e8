"""With default settings there is no leak, no lost row and no phantom class, in either controller."""

import random
import unicodedata
from collections import Counter

import pandas as pd
import pytest

from that_nlp_library import Mix, TextDataController, TextDataControllerStreaming, filters, tasks
from that_nlp_library import text_transformation as tfm
from that_nlp_library.core.tokens.word_tokenizer import WordTokenizer
from that_nlp_library.errors import DataWarning, InputError, StepError

both = pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming], ids=["eager", "streaming"])
WORDS = WordTokenizer(["<unk>", "<pad>"], unk_token_id=0, pad_token_id=1)
pytestmark = pytest.mark.filterwarnings("error::that_nlp_library.errors.ThatNlpWarning")


def run(kind, inp, *columns, **options):
    """The controller, and its splits as DataFrames."""
    inp = {"train": inp} if isinstance(inp, dict) and "train" not in inp else inp
    tdc = kind(inp, *columns, **{"val_ratio": None, "verbose": False, "num_proc": 1} | options)
    return tdc, {name: pd.DataFrame(list(rows)) for name, rows in tdc.do_all_preprocessing(False).items()}


def labelled(labels, prefix="text"):
    return {"text": [f"{prefix} {n}" for n in range(len(labels))], "y": labels}


def shared(splits, column):
    return set(splits["train"][column]) & set(splits["validation"][column])


OFFERS = [(n, f"offer {n} at https://t.co/{link}{n}") for n in range(60) for link in "abc"]


@both
@pytest.mark.parametrize("metadatas", [(), "title"])
@pytest.mark.parametrize("step", [tfm.replace_urls, lambda text: tfm.replace_urls(text)], ids=["built in", "own"])
def test_texts_that_cleaning_makes_equal_stay_together(kind, metadatas, step):
    rows = pd.DataFrame(OFFERS, columns=["n", "text"]).assign(title=lambda rows: rows.index.astype(str))
    options = {"content_transformations": step, "val_ratio": 0.3, "cols_to_keep": "n", "metadatas": metadatas}
    splits = run(kind, rows, "text", **options)[1]
    assert not shared(splits, "n") and splits["train"]["text"].str.endswith(" at URL").all()
    assert shared(run(kind, rows, "text", compare="raw", **options)[1], "n")


@both
@pytest.mark.parametrize(
    ("task", "columns"),
    [
        (tasks.Seq2Seq("text", "y"), {}),
        (tasks.Spans(), {"spans": lambda rows: [[[0, 5, "X"]]] * len(rows)}),
        (tasks.TokenTags(), {"tokens": lambda rows: rows["text"].str.split(), "tags": lambda rows: [["O"] * 4] * 180}),
        (tasks.Completion("text", "y"), {}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_so_they_do_for_other_tasks(kind, task, columns):
    rows = pd.DataFrame(OFFERS, columns=["n", "text"]).assign(y="yes", **columns)
    splits = run(kind, rows, task=task, content_transformations=tfm.replace_urls, val_ratio=0.3, cols_to_keep="n")[1]
    assert not shared(splits, "n")


@both
def test_a_random_transformation_keeps_copies_together(kind):
    rows = {"text": [f"text {n % 40}" for n in range(160)], "n": [n % 40 for n in range(160)]}
    options = {"content_transformations": lambda text: f"{text} {random.random()}", "cols_to_keep": "n"}
    splits = run(kind, rows, "text", val_ratio=0.3, **options)[1]
    assert not shared(splits, "n") and splits["train"]["text"].is_unique


@both
@pytest.mark.parametrize("options", [{}, {"val_ratio": 0.3}, {"metadatas": "y"}, {"filter_cleaned": bool}])
def test_a_text_is_cleaned_once(kind, options):
    calls = Counter()

    def shout(text):
        calls[text] += 1
        return text.upper()

    rows = labelled(["a"] * 50, "a text that is much longer than its metadata, number")
    tdc = kind({"train": rows}, "text", content_transformations=shout, verbose=False, **{"val_ratio": None} | options)
    assert all(row["text"].isupper() for row in tdc.do_all_preprocessing()["train"])
    assert (len(calls), set(calls.values())) == (50, {1})


@both
def test_a_transformation_may_count_on_the_metadata(kind):
    options = {"metadatas": "y", "content_transformations": lambda text: text.split(" . ")[1], "val_ratio": 0.3}
    splits = run(kind, labelled(["a"] * 30), "text", **options)[1]
    assert sorted(pd.concat(splits.values())["text"]) == sorted(f"text {n}" for n in range(30))


@both
def test_unicode_forms_and_reversed_pairs_stay_together(kind):
    words = [f"café {n}" for n in range(60)]
    rows = {"text": words + [unicodedata.normalize("NFD", word) for word in words], "n": [*range(60)] * 2}
    assert not shared(run(kind, rows, "text", val_ratio=0.3, cols_to_keep="n")[1], "n")
    others = [f"{word}s" for word in words]
    pairs = {"a": words + others, "b": others + words, "n": rows["n"]}
    assert not shared(run(kind, pairs, "a", text_pair="b", val_ratio=0.3, cols_to_keep="n")[1], "n")
    long = "a long sentence in which very little changes from one version to the next, said "
    two = {"a": [f"{long} Ann", f"{long} Bob"], "b": [f"{long} Bob", f"{long} Ann"]}
    for dedupe in True, "near":
        assert len(run(kind, two, "a", text_pair="b", dedupe=dedupe)[1]["train"]) == 2


@both
@pytest.mark.parametrize("metadatas", [(), "title"])
def test_blank_and_emptied_texts_are_dropped(kind, metadatas):
    rows = {"text": ["So soft", " \u00a0\n", "<img src='a.png'>"], "title": ["Nice"] * 3}
    with pytest.warns(DataWarning, match="2 with no text"):
        tdc, splits = run(kind, rows, "text", content_transformations=tfm.html_to_text, metadatas=metadatas)
    assert (len(splits["train"]), tdc.dropped) == (1, {"no text": 2})
    assert len(tdc.prepare_test_dataset(rows)) == 3


@both
def test_blank_texts_of_other_tasks_and_blank_lines(kind, tmp_path):
    with pytest.warns(DataWarning, match="1 with no text"):
        assert len(run(kind, {"a": ["x", " "], "b": ["y", "z"]}, task=tasks.Seq2Seq("a", "b"))[1]["train"]) == 1
    (tmp_path / "book.txt").write_text("One\n \n\nTwo\n")
    assert run(kind, tmp_path / "book.txt", "text")[0].dropped == {"no text": 2}


def test_the_steps_that_selection_skips_never_empty_a_text():
    letters = [chr(code) for code in range(33, 0x3000) if chr(code).isprintable() and not chr(code).isspace()]
    for step in tfm.normalize_text, tfm.normalize_whitespace, tfm.normalize_unicode, tfm.replace_urls, str.lower:
        assert all(step(letter).strip() for letter in letters)


@both
@pytest.mark.parametrize("given", ["validation", "test"])
def test_a_group_of_a_given_set_leaves_train(kind, given):
    train = {"text": [f"note {n}" for n in range(8)], "patient": [n // 2 for n in range(8)]}
    inp = {"train": train, given: {"text": ["later"], "patient": ["3"]}}
    tdc, splits = run(kind, inp, "text", group_col="patient")
    assert (len(splits["train"]), tdc.dropped) == (6, {f"shares a group with {given}": 2})


def test_labels_cannot_leak_through_other_columns():
    rows = {"train": labelled(["a", "b"]) | {"labels": [1, 2]}}
    with pytest.raises(InputError, match=r"'y' is a label.*metadatas"):
        TextDataController(rows, "text", "y", metadatas="y")
    for declaration in {"main_text": "text", "label_names": "y"}, {"task": tasks.Seq2Seq("text", "y")}:
        with pytest.raises(InputError, match=r"'labels'.*cols_to_keep"):
            TextDataController(rows, cols_to_keep="labels", **declaration)


@both
def test_a_class_of_a_given_set_alone_has_no_id(kind):
    inp = {"train": labelled(["neg", "pos"]), "validation": labelled(["mixed", "POS"], "new")}
    with pytest.warns(DataWarning, match="none of the classes: 1"):
        tdc, splits = run(kind, inp, "text", "y")
    assert (tdc.label_lists, list(splits["validation"]["label"])) == ([["neg", "pos"]], [-1, 1])
    with pytest.warns(DataWarning, match="none of the classes: 1"):
        lists = {"train": labelled([["a"], ["c"]]), "test": labelled([["b", "c"]], "new")}
        assert list(run(kind, lists, "text", "y")[1]["test"]["label"]) == [[0, 1]]


@both
def test_a_tag_of_a_given_set_alone_has_no_loss(kind, roberta):
    inp = {
        "train": {"tokens": [["Oslo", "is"], ["Rome"], ["Bern"]], "tags": [["B-LOC", "O"], ["B-LOC"], ["B-Loc"]]},
        "validation": {"tokens": [["Ann", "is"]], "tags": [["B-DOG", "O"]]},
    }
    tdc = kind(inp, task=tasks.TokenTags(), verbose=False)
    with pytest.warns(DataWarning, match="none of the classes: 1"):
        (row,) = tdc.process_and_tokenize(roberta)["validation"]
    assert (tdc.label_lists, row["labels"]) == ([["O", "B-LOC"]], [-100, -100, 0, -100])


@both
def test_classes_are_those_after_the_filters(kind):
    rows = {"text": ["so soft", "no", "so warm"], "y": ["a", "b", "c"]}
    with pytest.warns(DataWarning, match=r"classes \['b'\]"):
        assert run(kind, rows, "text", "y", filter_cleaned=filters.min_words(2))[0].label_lists == [["a", "c"]]
    rows["spans"] = [[[0, 2, name]] for name in "ABC"]
    tdc, _ = run(kind, rows, task=tasks.Spans(), filter_cleaned=filters.min_words(2))
    assert tdc.label_lists == [["O", "B-A", "B-C", "I-A", "I-C"]]


@both
def test_every_class_keeps_a_train_row(kind):
    labels = ["big"] * 100 + [f"small{n // 2}" for n in range(100)]
    moved = run(kind, labelled(labels), "text", "y", val_ratio=0.3, test_ratio=0.2)[1]
    declared = run(kind, labelled(labels), "text", "y", val_ratio=0.3, test_ratio=0.2, class_names_predefined={*labels})
    missing = set(labels) - set(declared[1]["train"]["y"])
    extra = moved["train"][~moved["train"]["text"].isin(declared[1]["train"]["text"])]
    assert missing and sorted(extra["y"]) == sorted(missing)
    assert set(declared[1]["train"]["text"]) < set(moved["train"]["text"])
    assert any("No train row has" in finding for finding in declared[0].report().findings)


@both
def test_spellings_and_digits(kind):
    labels = ["Pos", "pos", "Pos", "ＮＥＧ", "neg", "neg", "café", unicodedata.normalize("NFD", "CAFÉ"), "café"]
    tdc, splits = run(kind, labelled(labels), "text", "y")
    assert list(splits["train"]["y"]) == ["Pos"] * 3 + ["neg"] * 3 + ["café"] * 3
    assert tdc.prepare_test_dataset(labelled(["POS"]))["label"][:] == [0]
    assert tdc.report().counts.set_index("what")["count"].filter(like="spelling").tolist() == [3]
    apart = run(kind, labelled(["pos", "Pos"]), "text", "y", class_names_predefined=["Pos", "pos"])[1]
    assert list(apart["train"]["label"]) == [1, 0]
    assert run(kind, labelled(["10", "2", "1"]), "text", "y")[0].label_lists == [["1", "2", "10"]]


@both
@pytest.mark.parametrize("ids", [[2, 0], ["2", "0"], [2.0, 0.0]])
def test_ids_into_declared_names(kind, ids):
    names = ["neg", "neu", "pos"]
    splits = run(kind, labelled(ids), "text", "y", class_names_predefined=names)[1]
    assert list(splits["train"]["y"]) == ["pos", "neg"]
    with pytest.raises(StepError, match="3 is not one of the classes"):
        run(kind, labelled([1, 3]), "text", "y", class_names_predefined=names)


@both
@pytest.mark.parametrize(
    ("labels", "marker"), [(["a", "b", "NA"], "NA"), (["a", "b", "#N/A"], "#N/A"), ([0, 2, -1], -1)]
)
def test_a_missing_marker_is_an_error_until_it_is_settled(kind, labels, marker):
    with pytest.raises(InputError, match=r"'y' \(first in row 2 of .*na_values.*class_names_predefined"):
        run(kind, labelled(labels), "text", "y")
    with pytest.raises(InputError, match="validation split"):
        run(kind, {"train": labelled(labels[:2]), "validation": labelled(labels, "new")}, "text", "y")
    with pytest.warns(DataWarning, match="1 with no label"):
        tdc, _ = run(kind, labelled(labels), "text", "y", read_options={"na_values": [marker]})
    assert tdc.label_lists == [labels[:2]]
    assert run(kind, labelled(labels), "text", "y", class_names_predefined=labels)[0].label_lists == [labels]


@both
def test_markers_with_one_reading(kind):
    for real in [-1, 0, 1], ["na", "nan", "None"]:
        assert set(run(kind, labelled(real), "text", "y")[0].label_lists[0]) == set(real)
    inp = {"train": labelled([0, 1, 2]), "test": labelled([-1, -1], "new")}
    assert list(run(kind, inp, "text", "y")[1]["test"]["label"]) == [-1, -1]
    for kinds in None, "regression":
        with pytest.warns(DataWarning, match="1 with no label"):
            assert len(run(kind, labelled(["1", "2", "n/a"]), "text", "y", kinds)[1]["train"]) == 2


@both
@pytest.mark.parametrize(
    ("labels", "advice"),
    [
        ([0.25, 3.8], "sup_types='regression'"),
        (["['a']", "['a', 'b']"], "sup_types='multilabel'"),
        (["a", "b", "a,b"], "label_sep=','"),
        ([f"summary {n}" for n in range(30)], "Seq2Seq"),
        ([["O", "B-PER"], ["O"]], "TokenTags"),
        ([["DET", "NOUN", "DET", "NOUN"], ["DET"]], "TokenTags"),
    ],
)
def test_what_is_no_class_is_an_error_until_it_is_confirmed(kind, labels, advice):
    with pytest.raises(InputError, match=rf"'y'.*row \d.*{advice}"):
        run(kind, labelled(labels), "text", "y")
    assert len(run(kind, labelled(labels), "text", "y", "classification")[1]["train"]) == len(labels)


@both
def test_an_empty_multilabel_cell(kind):
    rows, options = labelled(["a", None, "a|b"]), {"sup_types": "multilabel", "label_sep": "|"}
    with pytest.raises(InputError, match=r"'y' is empty in row 1 .*empty_labels='none'"):
        run(kind, rows, "text", "y", **options)
    splits = run(kind, rows, "text", "y", empty_labels="none", **options)[1]
    assert list(splits["train"]["label"]) == [[1, 0], [0, 0], [1, 1]]
    assert len(run(kind, rows, "text", "y", filter_dict={"y": filters.not_missing}, **options)[1]["train"]) == 2
    with pytest.warns(DataWarning, match="1 with no label"):
        assert len(run(kind, rows, "text", "y", empty_labels="missing", **options)[1]["train"]) == 2


@both
def test_a_mix_samples_the_source_that_is_not_used_up(kind):
    mix = Mix([labelled(["a"] * 100 + ["b"] * 100, "big"), labelled(["c"] * 40)])
    counts = run(kind, mix, "text", "y")[1]["train"]["y"].value_counts()
    assert counts["c"] == counts["a"] + counts["b"] == 40 and counts.min() > 10


def test_stratified_groups_are_even():
    sizes = [40] * 5 + [2] * 20
    rows = [(f"{y} {g} {n}", y, f"{y}{g}") for y in "ab" for g, size in enumerate(sizes) for n in range(size)]
    frame, options = pd.DataFrame(rows, columns=["text", "y", "g"]), {"group_col": "g", "stratify_cols": "y"}
    folds = [run(TextDataController, frame, "text", "y", val_fold=(i, 5), **options)[1] for i in range(5)]
    assert [dict(fold["validation"]["y"].value_counts()) for fold in folds] == [{"a": 48, "b": 48}] * 5
    splits = run(TextDataController, frame, "text", "y", val_ratio=0.2, test_ratio=0.2, **options)[1]
    assert [dict(rows["y"].value_counts()) for rows in splits.values()] == [dict(a=n, b=n) for n in (144, 48, 48)]


def test_a_sorted_stream_is_shuffled_and_sampled(tmp_path):
    pd.DataFrame(labelled(["a"] * 200 + ["b"] * 200)).to_csv(path := tmp_path / "sorted.csv", index=False)
    stream, eager = (kind(path, "text", "y", val_ratio=None, verbose=False) for kind in reversed(both.args[1]))

    def texts(tdc, **options):
        return [row["text"] for row in tdc.process_and_tokenize(WORDS, **options)["train"]]

    in_order = texts(stream, shuffle_trn=False)
    assert in_order == [f"text {n}" for n in range(400)] != texts(stream) and set(texts(stream)) == set(in_order)
    assert texts(stream, trn_size=50, shuffle_trn=False) == in_order[:50]
    sample = texts(stream, trn_size=50)
    assert sorted(sample) == sorted(texts(eager, trn_size=50))
    stream.save(tmp_path / "saved")
    assert [row["text"] for row in TextDataControllerStreaming.load(tmp_path / "saved").main_ddict["train"]] == sample


@pytest.mark.parametrize(
    ("path", "text", "label", "options"),
    [
        ("ag_news/test.csv", "text", "y", {"columns": ["y", "title", "text"]}),
        ("bbc_news/bbc_news.jsonl", "text", "label", {}),
        ("glue/CoLA/train.tsv", "text", "y", {"columns": {"y": 1, "text": 3}}),
        ("glue/SST-2/dev.tsv", "sentence", "label", {}),
    ],
)
def test_clean_data_has_the_raw_split_and_no_warning(path, text, label, options, real_data):
    now, raw = (
        run(TextDataController, real_data / path, text, label, val_ratio=0.2, read_options=options, compare=compare)[1]
        for compare in ("cleaned", "raw")
    )
    assert all(now[split].equals(raw[split]) for split in raw)
