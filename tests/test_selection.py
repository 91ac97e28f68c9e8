"""Labels, splits and test sets, at their edges and on real data."""

import math

import pandas as pd
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, List, Value
from hypothesis import given
from hypothesis import strategies as st

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.core.select.split import canonical
from that_nlp_library.text_augmentation import keyboard_typos
from that_nlp_library.text_main import StepError

both = pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming])


def run(kind, inp, *args, **arguments):
    """The controller, and its splits as DataFrames."""
    inp = pd.DataFrame(inp) if isinstance(inp, dict) and "train" not in inp else inp
    tdc = kind(inp, *(args or ["text"]), **{"val_ratio": None, "verbose": False} | arguments)
    return tdc, {name: pd.DataFrame(list(rows)) for name, rows in tdc.do_all_preprocessing(False).items()}


@both
@pytest.mark.parametrize("column", ["label", "mood"])
def test_a_class_label_keeps_its_order(kind, column):
    features = Features({"text": Value("string"), column: ClassLabel(names=["pos", "neg", "unused"])})
    train = Dataset.from_dict({"text": ["a", "b", "c"], column: [1, -1, 0]}, features)
    test = Dataset.from_dict({"text": ["d"], column: [-1]}, features)
    with pytest.warns(UserWarning, match="1 with no label"):
        tdc, splits = run(kind, DatasetDict(train=train, test=test), "text", column)
    assert tdc.main_ddict["train"].features["label"].names == ["pos", "neg", "unused"] == tdc.label_lists[0]
    assert (splits["train"]["label"].tolist(), splits["test"]["label"].tolist()) == ([1, 0], [-1])
    assert tdc.prepare_test_dataset({"text": ["x", "y"], column: [1, -1]})["label"][:] == [1, -1]
    assert tdc.prepare_test_dataset({"text": ["x"], column: ["neg"]})["label"][:] == [1]
    assert tdc.class_weights.tolist() == [1, 1, 0]


@both
def test_lists_of_class_labels(kind):
    features = Features({"text": Value("string"), "tags": List(ClassLabel(names=["z", "a"]))})
    tdc, splits = run(kind, Dataset.from_dict({"text": ["a", "b"], "tags": [[1], []]}, features), "text", "tags")
    assert (tdc.label_lists, splits["train"]["label"].tolist()) == ([["z", "a"]], [[0, 1], [0, 0]])


@both
def test_spellings_of_one_class(kind):
    tdc, splits = run(kind, {"text": list("abc"), "kind": [" Tops", "Tops ", "tops"]}, "text", "kind")
    assert (tdc.label_lists, splits["train"]["label"].tolist()) == ([["Tops"]], [0, 0, 0])
    functions = {"filter_dict": {"kind": lambda v: v not in (None, "b")}, "label_tfm_dict": {"kind": {"a": "A"}.get}}
    _, splits = run(kind, {"text": list("abc"), "kind": [" a", "b ", " "]}, "text", "kind", **functions)
    assert splits["train"]["kind"].tolist() == ["A"]
    tdc, splits = run(kind, {"text": list("abc"), "n": [10.0, 9.0, 10.0]}, "text", "n")
    assert tdc.label_lists == [[9, 10]]
    tdc, splits = run(kind, {"text": list("ab"), "n": [1, 2]}, "text", "n", class_names_predefined=["2", "1"])
    assert splits["train"]["label"].tolist() == [1, 0]


@both
def test_bad_labels_name_their_row(kind):
    data = {"text": ["a", "b", "c"], "kind": ["1", "1", "hat"]}
    with pytest.raises(StepError, match=r"row 2 .*'hat' is not one of"):
        run(kind, data, "text", "kind", class_names_predefined=["1"])
    with pytest.raises(StepError, match=r"row 2 .*'hat'"):
        run(kind, data, "text", "kind", "regression")
    with pytest.raises(StepError, match=r"row 2 .*make them all lists"):
        run(kind, data, "text", "kind", label_tfm_dict={"kind": lambda v: [v] if v == "1" else v})
    with pytest.raises(StepError, match=r"filter int on 'kind' failed on row 2 .* text is 'c'"):
        run(kind, data, "text", filter_dict={"kind": int})


@both
def test_incomplete_rows_give_one_warning(kind):
    data = {"text": [None, "", *map(str, range(40))], "kind": ["a"] * 41 + [None]}
    with pytest.warns(UserWarning, match="Dropped 3 rows: 2 with no text and 1 with no label") as caught:
        tdc, splits = run(kind, data, "text", "kind", val_ratio=0.3)
    assert len(caught) == 1
    assert sum(map(len, splits.values())) == 39
    assert tdc.dropped == {"no text": 2, "no label": 1}


@both
def test_an_empty_split_is_an_error(kind):
    with pytest.raises(ValueError, match=r"No rows .* 2 filtered out by text.*filter_dict"):
        run(kind, {"text": ["a", "b"], "kind": ["x", "y"]}, "text", "kind", filter_dict={"text": lambda text: False})
    with pytest.raises(ValueError, match=r"validation split.*val_ratio"):
        run(kind, {"text": ["a", "b"]}, val_ratio=0.0001)


@both
def test_a_given_validation_set_is_guarded(kind):
    data = {"train": {"text": ["Love it", "Too small", "love  IT "]}, "val": {"text": ["LOVE IT"]}}
    tdc, splits = run(kind, data, val_ratio=0.5)
    assert (splits["train"]["text"].tolist(), tdc.dropped) == (["Too small"], {"repeats a validation text": 2})
    assert len(run(kind, data, check_val_leak=False)[1]["train"]) == 3


@both
def test_folds_partition_the_rows(kind):
    texts = [f"text {n % 150}" for n in range(200)]
    options = [{}, {"stratify_cols": "kind"}] if kind is TextDataController else [{}]
    for option in options:
        folds = [run(kind, {"text": texts, "kind": [0, 1] * 100}, val_fold=(i, 4), **option)[1] for i in range(4)]
        assert sorted(text for fold in folds for text in fold["validation"]["text"]) == sorted(texts)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 3)), min_size=25, max_size=60), st.integers(0, 99))
def test_stratified_splits(pairs, seed):
    data = {"text": [f"t{n}" for n, _ in pairs] + [f"u{n}" for n in range(20)] + ["rare"]}
    data["kind"] = [str(kind) for _, kind in pairs] + ["0"] * 20 + ["rare"]
    _, splits = run(TextDataController, data, "text", "kind", val_ratio=0.3, stratify_cols="kind", seed=seed)
    assert not set(splits["train"]["text"]) & set(splits["validation"]["text"])
    assert len(splits["train"]) + len(splits["validation"]) == len(data["text"])
    assert "rare" in set(splits["train"]["kind"])


@given(st.text(st.characters(categories=["Z", "Cc", "Lu", "Ll"])))
def test_canonical_text(text):
    assert canonical(text) == " ".join(text.casefold().split())


@both
def test_upsampled_copies_differ(kind):
    data = {"text": ["a wonderfully comfortable summer dress for warmer evenings", "no"], "n": [1, 2]}
    rules = [("n", lambda n: n == 1)] * 3
    _, splits = run(kind, data, upsampling_list=rules, content_augmentations=keyboard_typos(word_p=0.5))
    assert len(splits["train"]) == splits["train"]["text"].nunique() == 5


def test_trn_size(roberta):
    frame = pd.DataFrame({"text": [f"text {n}" for n in range(100)]})
    eager, streaming = (k(frame, "text", val_ratio=None, verbose=False) for k in both.args[1])
    assert [len(eager.process_and_tokenize(roberta, trn_size=size)["train"]) for size in (7, 0.25)] == [7, 25]
    expected = eager.process_and_tokenize(roberta, trn_size=7, shuffle_trn=False)["train"].to_list()
    assert list(streaming.process_and_tokenize(roberta, trn_size=7)["train"]) == expected
    for tdc in (eager, streaming):
        tdc.do_all_preprocessing(shuffle_trn=False)
        assert list(tdc.do_tokenization(roberta, trn_size=7)["train"]) == expected
    with pytest.raises(ValueError, match="trn_size as a share"):
        streaming.process_and_tokenize(roberta, trn_size=0.5)
    with pytest.raises(ValueError, match="whole-number val_ratio"):
        TextDataControllerStreaming(frame, "text", val_ratio=10)


def test_a_replaced_split_is_what_goes_on(roberta):
    tdc, _ = run(TextDataController, {"text": ["keep", "lose", "keep too"]})
    tdc.main_ddict["train"] = tdc.main_ddict["train"].filter(lambda row: "keep" in row["text"])
    assert tdc.do_tokenization(roberta)["train"]["text"][:] == ["keep", "keep too"]
    tdc.main_ddict["train"] = tdc.main_ddict["train"].select([1])
    assert [batch["input_ids"].tolist() for batch in tdc.dataloader()] == [[roberta("keep too").input_ids]]


@both
def test_test_sets_match_validation(kind, sample_csv, roberta):
    frame = pd.read_csv(sample_csv)
    tdc = kind(
        {"train": frame[:500], "validation": frame[500:]},
        "Review Text",
        ["Department Name", "Rating"],
        ["classification", "regression"],
        filter_dict={"Review Text": bool, "Department Name": bool, "Age": lambda age: age > 20},
        metadatas=["Title", "Age"],
        content_augmentations=keyboard_typos(),
        verbose=False,
    )
    validation = list(tdc.process_and_tokenize(roberta)["validation"])
    assert tdc.prepare_test_dataset_from_df(frame[500:], do_filtering=True).to_list() == validation
    everything = tdc.prepare_test_dataset_from_csv([sample_csv] * 2)
    assert len(everything) == 6000
    assert everything["Rating"][:3000] == frame["Rating"].tolist()
    bare = tdc.prepare_test_dataset_from_raws(["Soft", None])
    assert (bare["Review Text"][:], "label" in bare.column_names) == ([" .  . Soft", " .  . "], False)
    half = tdc.prepare_test_dataset_from_raws({"Review Text": "a", "Title": "b", "Age": 3, "Department Name": "Tops"})
    assert half[0]["label"]["Department Name"] == 4
    assert math.isnan(half[0]["label"]["Rating"])


def test_a_column_that_the_result_would_overwrite():
    with pytest.raises(ValueError, match="'label' of its own"):
        run(TextDataController, {"text": ["a"], "label": [1], "kind": ["x"]}, "text", "kind", cols_to_keep="label")


@pytest.mark.filterwarnings("ignore:Dropped 858 rows")
def test_real_reviews(real_data):
    path, heads = real_data / "Womens_Clothing_Reviews.csv", ["Department Name", "Rating"]
    tdc, splits = run(TextDataController, path, "Review Text", heads, ["classification", "regression"])
    assert len(splits["train"]) == 22_628
    counts = pd.read_csv(path).dropna(subset="Review Text")["Department Name"].value_counts().sort_index()
    assert tdc.class_weights["Department Name"].tolist() == pytest.approx((22_628 / (6 * counts)).tolist())
    grouped = dict(val_ratio=0.2, group_col="Clothing ID", cols_to_keep="Clothing ID")
    _, splits = run(TextDataControllerStreaming, path, "Review Text", heads[0], **grouped)
    for column in ("Clothing ID", "Review Text"):
        assert not set(splits["train"][column]) & set(splits["validation"][column])


def test_real_goemotions(real_data):
    names = (real_data / "goemotions/labels.txt").read_text().split()
    tdc, splits = run(
        TextDataControllerStreaming,
        {"train": real_data / "goemotions/train.tsv", "dev": real_data / "goemotions/dev.tsv"},
        "text",
        "emotions",
        read_options={"columns": ["text", "emotions"]},
        label_tfm_dict={"emotions": lambda ids: [names[int(one)] for one in ids.split(",")]},
        class_names_predefined=names,
    )
    assert len(splits["train"]) + tdc.dropped["repeats a validation text"] == 43_410
    expected = pd.read_csv(real_data / "goemotions/dev.tsv", sep="\t", header=None)[1].str.get_dummies(",")
    assert splits["validation"]["label"].tolist() == expected[list(map(str, range(28)))].to_numpy().tolist()


@pytest.mark.parametrize(
    ("task", "columns", "kind", "count"),
    [
        ("STS-B", ["sentence1", "sentence2", "score"], "regression", 1500),
        ("MRPC", ["#1 String", "#2 String", "Quality"], "classification", 408),
    ],
)
def test_real_pairs(task, columns, kind, count, real_data, load_tokenizer):
    path, (first, second, label) = real_data / f"glue/{task}/dev.tsv", columns
    tokenizer, frame = load_tokenizer("google-bert/bert-base-cased"), pd.read_csv(path, sep="\t", quoting=3)
    tdc = TextDataController(path, first, label, kind, text_pair=second, val_ratio=None, verbose=False)
    train = tdc.process_and_tokenize(tokenizer, max_length=64, shuffle_trn=False)["train"][:]
    expected = tokenizer(frame[first].tolist(), frame[second].tolist(), truncation=True, max_length=64)
    assert len(frame) == count
    assert {name: train[name] for name in expected} == dict(expected)
    assert train["label"] == pytest.approx(frame[label].tolist())
