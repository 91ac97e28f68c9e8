"""Each rule of selection against plain pandas, in both controllers and in `prepare`."""

import os
from collections import Counter
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from datasets import load_dataset

from that_nlp_library import Mix, TextDataController, TextDataControllerStreaming, filters
from that_nlp_library.cli import main
from that_nlp_library.core.base.user_functions import StepError
from that_nlp_library.core.read import cutting
from that_nlp_library.core.tokens.word_tokenizer import WordTokenizer
from that_nlp_library.text_augmentation import keyboard_typos

both = pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming], ids=["eager", "streaming"])
TEXT, LABEL = "Review Text", "Department Name"
WORDS = WordTokenizer(["<unk>", "<pad>"], unk_token_id=0, pad_token_id=1)
pytestmark = pytest.mark.filterwarnings("ignore:Dropped")


@pytest.fixture(scope="module")
def reviews(sample_csv, tmp_path_factory):
    """The real reviews if they are there, with a number and a date for each row."""
    real = os.environ.get("THAT_NLP_DATA")
    frame = pd.read_csv(Path(real, sample_csv.name) if real else sample_csv).dropna(subset=[TEXT, LABEL]).head(6000)
    days = pd.to_timedelta(np.random.default_rng(0).integers(0, 300, len(frame)), "D")
    frame = frame.assign(n=range(len(frame)), day=(pd.Timestamp("2024-01-01") + days).strftime("%Y-%m-%d"))
    frame.to_csv(path := tmp_path_factory.mktemp("choosing") / "reviews.csv", index=False)
    return str(path), frame.set_index("n", drop=False)


def run(kind, inp, text=TEXT, label=LABEL, **options):
    tdc = kind(inp, text, label, **{"val_ratio": None, "cols_to_keep": "n", "verbose": False} | options)
    splits = tdc.do_all_preprocessing(shuffle_trn=False)
    return tdc, {name: pd.DataFrame(list(split)) for name, split in splits.items()}


def canonical(texts):
    return texts.str.casefold().str.split().str.join(" ")


@both
def test_derive_and_filters(kind, reviews):
    path, frame = reviews
    tdc, splits = run(
        kind,
        path,
        "both",
        "happy",
        derive={"both": lambda row: f"{row[LABEL]}: {row[TEXT]}", "happy": lambda row: row["Rating"] > 3},
        filter_dict={"Age": filters.between(25, 60), "both": [filters.min_words(20), filters.max_words(90)]},
        filter_rows=[lambda row: row["Rating"] != 3 or row["Age"] > 40],
        content_transformations=str.upper,
        filter_cleaned=[filters.matches(r"\bTHE\b")],
    )
    texts = (frame[LABEL] + ": " + frame[TEXT]).astype(object)
    kept = frame["Age"].between(25, 60) & texts.str.split().map(len).between(20, 90)
    kept &= ((frame["Rating"] != 3) | (frame["Age"] > 40)) & texts.str.upper().str.contains(r"\bTHE\b")
    assert list(splits["train"]["both"]) == list(texts[kept].str.upper())
    assert list(splits["train"]["label"]) == list((frame["Rating"][kept] > 3).astype(int))
    assert sum(tdc.dropped.values()) == (~kept).sum()
    new = tdc.prepare_test_dataset({LABEL: ["Tops"], TEXT: ["Soft"], "n": [0]})
    assert new["both"][:] == ["TOPS: SOFT"]


@both
def test_dedupe(kind, reviews):
    frame = reviews[1][:500]
    copies = [frame[:30].assign(**{TEXT: frame[TEXT][:30].str.upper()}), frame[30:40].assign(**{LABEL: "Other"})]
    frame = pd.concat([frame, *copies], ignore_index=True).assign(n=lambda rows: range(len(rows)))
    tdc, splits = run(kind, frame, dedupe=True)
    is_copy = canonical(frame[TEXT]).duplicated()
    differs = frame[LABEL] != frame.groupby(canonical(frame[TEXT]))[LABEL].transform("first")
    assert list(splits["train"]["n"]) == list(frame["n"][~is_copy])
    assert tdc.dropped == {"a duplicate": (is_copy & ~differs).sum(), "a duplicate with another label": differs.sum()}


@both
def test_the_real_duplicates_of_the_bbc_articles(kind, real_data):
    frame = pd.read_json(path := real_data / "bbc_news/bbc_news.jsonl", lines=True)
    text, label = (
        next(name for name in frame if name in names) for names in ({"text", "content"}, {"label", "category"})
    )
    exact, near = (run(kind, path, text, label, dedupe=mode, cols_to_keep=())[1]["train"] for mode in (True, "near"))
    assert list(exact[text]) == list(frame[text][~canonical(frame[text]).duplicated()])
    assert len(near) < len(exact) < len(frame) and set(near[text]) < set(exact[text])


@both
def test_cleaned_texts_can_be_compared(kind):
    rows = {"train": {"text": ["Soft!", "Soft?", "Warm"], "n": [0, 1, 2]}}
    options = {"dedupe": True, "content_transformations": lambda text: text.strip("!?")}
    assert len(run(kind, rows, "text", None, compare="raw", **options)[1]["train"]) == 3
    assert list(run(kind, rows, "text", None, **options)[1]["train"]["n"]) == [0, 2]


@both
def test_rare_classes_and_balance(kind, reviews):
    path, frame = reviews
    counts = frame[LABEL].value_counts()
    common = counts[counts > counts.min()]
    tdc, splits = run(kind, path, min_class_rows=int(counts.min()) + 1)
    assert tdc.label_lists == [sorted(common.index)]
    assert list(splits["train"]["n"]) == list(frame["n"][frame[LABEL].isin(common.index)])
    assert [tdc.label_lists[0][index] for index in splits["train"]["label"]] == list(splits["train"][LABEL])
    plain = run(kind, path, val_ratio=0.2)[1]
    for mode, size in (("up", max), ("down", min)):
        splits = run(kind, path, val_ratio=0.2, balance=mode)[1]
        assert set(splits["train"][LABEL].value_counts()) == {size(plain["train"][LABEL].value_counts())}
        assert splits["validation"].equals(plain["validation"])
        assert set(splits["train"]["n"]) <= set(plain["train"]["n"])


@both
def test_a_test_share_moves_no_validation_row(kind, reviews):
    two, three = (run(kind, reviews[0], val_ratio=0.2, test_ratio=ratio)[1] for ratio in (None, 0.1))
    assert three["validation"].equals(two["validation"])
    assert sorted([*three["train"]["n"], *three["test"]["n"]]) == list(two["train"]["n"])
    assert len(three["test"]) / len(reviews[1]) == pytest.approx(0.1, abs=0.02)


@both
def test_a_split_by_time(kind, reviews):
    path, frame = reviews
    splits = run(kind, path, val_ratio=0.2, test_ratio=0.1, time_col="day", check_val_leak=False)[1]
    train, validation, test = (frame["day"][rows["n"]] for rows in splits.values())
    assert train.max() < validation.min() and validation.max() < test.min()
    assert sorted(test) == sorted(frame["day"][frame["day"] >= sorted(frame["day"])[-round(len(frame) / 10)]])
    assert len(train) + len(validation) + len(test) == len(frame)


@both
def test_leaks_into_a_test_set(kind, reviews):
    frame = reviews[1].drop_duplicates(TEXT)[:200]
    inp = {"train": frame, "test": frame[:10]}
    assert list(run(kind, inp, check_test_leak=False)[1]["train"]["n"]) == list(frame["n"])
    tdc, splits = run(kind, inp)
    assert (list(splits["train"]["n"]), tdc.dropped) == (list(frame["n"][10:]), {"repeats a test text": 10})


@both
@pytest.mark.parametrize(("stop", "sizes"), [("first", (60, 20)), ("all", (300, 100))])
def test_a_mix(kind, stop, sizes):
    parts = [
        pd.DataFrame({"text": [f"{name} is row {n}" for n in range(size)], "n": name})
        for name, size in (("a", 300), ("b", 20))
    ]
    mix = Mix(parts, [3, 1], stop)
    tdc, splits = run(kind, mix, "text", None, content_augmentations=keyboard_typos(p=1))
    names = splits["train"]["n"]
    assert (sum(names == "a"), sum(names == "b")) == sizes
    assert set((names == "b").groupby(names.index // 4).sum()) == {1}
    assert splits["train"]["text"][names == "b"].nunique() > 0.8 * sizes[1]
    assert sum(tdc.dropped.values()) == 300 - sizes[0]
    assert "rows" in str(tdc.report())


@pytest.mark.parametrize(
    ("options", "error", "said"),
    [
        ({"time_col": "day", "group_col": "n", "val_ratio": 0.5}, ValueError, "both decide the split"),
        ({"balance": "up", "label": None}, ValueError, "one label column"),
        ({"test_ratio": 0.5, "val_ratio": 0.5}, ValueError, "leave no rows"),
        ({"time_col": "day", "val_ratio": 0.5}, StepError, "row 1 .* no date"),
        ({"derive": {"x": lambda row: 1 / row["n"]}, "cols_to_keep": "x"}, StepError, "row 0 .*ZeroDivisionError"),
    ],
)
def test_mistakes_name_their_cause(options, error, said):
    frame = pd.DataFrame({TEXT: ["a", "b"], LABEL: ["x", "y"], "n": [0, 1], "day": ["2024-01-02", "soon"]})
    with pytest.raises(error, match=said):
        run(TextDataController, frame, **options)


def test_the_command_chooses_the_same_rows(reviews, tmp_path, monkeypatch):
    monkeypatch.setattr(cutting, "_LEAST_BYTES", 2**16)
    monkeypatch.chdir(tmp_path)
    Path("my_rules.py").write_text("def young(row):\n    return row['Age'] < 60\n")
    words = [
        reviews[0],
        "--text",
        TEXT,
        "--label",
        LABEL,
        "--keep",
        "n",
        "--tokenizer",
        "google-bert/bert-base-uncased",
        "-q",
    ]
    rules = "--filter Rating:is_in(1,2,5) --filter-rows my_rules:young --dedupe --min-class-rows 60 --balance down"
    assert main(["prepare", *words, *rules.split(), "--time-col", "day", "--test-ratio", "0.1", "--out", "out"]) == 0
    tdc, expected = run(
        TextDataController,
        reviews[0],
        filter_dict={"Rating": filters.is_in([1, 2, 5])},
        filter_rows=lambda row: row["Age"] < 60,
        dedupe=True,
        min_class_rows=60,
        balance="down",
        time_col="day",
        test_ratio=0.1,
        val_ratio=0.2,
    )
    for split, rows in load_dataset("out", cache_dir="cache").items():
        assert (rows["n"][:], rows["label"][:]) == (list(expected[split]["n"]), list(expected[split]["label"]))
    rerun = ["--filter", f"{LABEL}:is_in(Tops)", "--classes-from", "out", "--out", "tops"]
    assert main(["prepare", *words, *rerun]) == 0
    assert set(load_dataset("tops", cache_dir="cache")["train"]["label"]) == {tdc.label2id["Tops"]}


@pytest.mark.parametrize("layout", ["one file", "a file for each class", "parquet", "compressed"])
def test_a_sorted_stream_is_mixed(layout, tmp_path):
    frame = pd.DataFrame({"text": [f"row {n} " + "of some length " * 12 for n in range(60_000)]})
    frame["label"] = frame.index // 20_000
    if layout == "parquet":
        frame.to_parquet(tmp_path / "0.parquet", row_group_size=500)
    elif layout == "a file for each class":
        for name, part in frame.groupby("label"):
            part.to_csv(tmp_path / f"{name}.csv", index=False)
    else:
        frame.to_csv(tmp_path / ("0.csv.gz" if layout == "compressed" else "0.csv"), index=False)
    tdc = TextDataControllerStreaming(tmp_path, "text", "label", verbose=False)
    tdc.process_and_tokenize(WORDS, max_length=2)
    labels = [batch["labels"].tolist() for batch in tdc.dataloader(batch_size=32)]
    assert Counter(chain(*labels)) == dict.fromkeys(range(3), 20_000)
    assert np.mean([len(set(batch)) == 1 for batch in labels]) < 0.01
    if layout != "compressed":
        assert "a sample of" in (report := tdc.report()).notes[0] and report.classes["train_share"].min() > 0.25


def test_classes_from_keeps_the_order_of_flag_columns(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = {"joy": [1, 0] * 10, "anger": [0, 1] * 10, "fear": [1] * 20}
    pd.DataFrame({"text": [f"row {n}" for n in range(20)], **flags}).to_csv("rows.csv", index=False)

    def prepare(out, columns, *more):
        flags = [word for column in columns for word in ("--multilabel", column)]
        words = ["prepare", "rows.csv", "--text", "text", "--tokenizer", "google-bert/bert-base-uncased"]
        return main([*words, *flags, "--out", out, *more])

    assert prepare("first", ["joy", "anger"]) == prepare("second", ["anger", "joy"], "--classes-from", "first") == 0
    first, second = (load_dataset(out, cache_dir="cache")["train"]["label"][:] for out in ("first", "second"))
    assert first == second
    assert prepare("third", ["joy", "fear"], "--classes-from", "first") != 0
    assert "not made from these --multilabel columns" in capsys.readouterr().err
