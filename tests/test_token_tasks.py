"""Tags, spans and answers against the tokenizer's own word ids, offsets and overflow, and back through `decode`."""

import json
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from that_nlp_library import TextDataController
from that_nlp_library.files import read_table
from that_nlp_library.tasks import Answers, Spans, TokenTags
from that_nlp_library.text_augmentation import delete_words, keyboard_typos, swap_words
from that_nlp_library.text_transformation import normalize_whitespace

BERT, MODERN = "google-bert/bert-base-uncased", "answerdotai/ModernBERT-base"
families = pytest.mark.parametrize("name", [BERT, "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", MODERN])
pytestmark = pytest.mark.filterwarnings("ignore:Labels lost", "ignore:Answers outside")


def train(inp, task, tokenizer, options=None, **tokens):
    inp = {"train": inp} if isinstance(inp, dict) else inp
    tdc = TextDataController(inp, task=task, **{"val_ratio": None, "verbose": False} | (options or {}))
    return tdc, tdc.process_and_tokenize(tokenizer, shuffle_trn=False, **tokens)["train"]


def perfect(tdc, rows):
    """The logits of a model that is sure of our own labels."""
    return [9 * np.eye(len(tdc.label_lists[0]))[np.maximum(labels, 0)] for labels in rows["labels"]]


def longer(text):
    return normalize_whitespace(text).replace("e", "ee").upper()


@families
@pytest.mark.parametrize("file", ["wnut17_train.conll", "vi_vtb_train.conllu"])
def test_tags_equal_those_from_word_ids(name, file, real_data, load_tokenizer):
    task, source = TokenTags(tags="upos" if "vtb" in file else "tags"), read_table(real_data / "tags" / file)
    tdc, rows = train(real_data / "tags" / file, task, load_tokenizer(name), max_length=64, stride=False)
    spaced = [[" " + word for word in words] if name == MODERN else words for words in source["tokens"]]
    reference = (
        AutoTokenizer.from_pretrained(name, add_prefix_space=True) if "/roberta" in name else load_tokenizer(name)
    )
    encoded = reference(spaced, is_split_into_words=True, truncation=True, max_length=64)
    assert rows["input_ids"][:] == encoded["input_ids"]
    for index, (labels, tags) in enumerate(zip(rows["labels"], source[task.tags], strict=True)):
        words = encoded.word_ids(index)
        assert labels == [
            -100 if word in (None, last) else tdc.label2id[tags[word]] for last, word in pairwise([None, *words])
        ]


@families
@pytest.mark.parametrize("steps", [(), longer], ids=["raw", "transformed"])
def test_tags_come_back_through_windows(name, steps, real_data, load_tokenizer):
    source, options = read_table(real_data / "tags/wnut17_dev.conll"), {"content_transformations": steps}
    tdc, rows = train(source, TokenTags(), load_tokenizer(name), options, max_length=24, stride=8)
    assert len(rows) > len(source)
    assert tdc.decode(perfect(tdc, rows), rows=rows) == source["tags"][:]


def trimmed_spans(text, spans):
    found = [(span["start"], text[span["start"] : span["end"]], span["label"]) for span in spans or ()]
    return sorted((start + len(own) - len(own.lstrip()), own.strip(), label) for start, own, label in found)


@families
@pytest.mark.parametrize("steps", [(), longer], ids=["raw", "transformed"])
def test_spans_come_back_unless_they_are_counted(name, steps, real_data, load_tokenizer):
    source = [json.loads(line) for line in (real_data / "tags/prodigy_food.jsonl").read_text("utf-8").splitlines()]
    options = {"content_transformations": steps}
    tdc, rows = train(
        real_data / "tags/prodigy_food.jsonl", Spans(), load_tokenizer(name), options, max_length=64, stride=16
    )
    source = [row for row in source if row.get("spans") is not None]
    found = tdc.decode(perfect(tdc, rows), rows=rows)
    missed = sum(
        len(set(trimmed_spans(row["text"], row["spans"])) - set(trimmed_spans(row["text"], spans)))
        for row, spans in zip(source, found, strict=True)
    )
    assert missed <= tdc.report().counts["count"].sum() < 0.02 * sum(len(row["spans"]) for row in source)


WORD = st.text("abcdé", min_size=1, max_size=7)
EDITS = [
    str.upper,
    longer,
    lambda text: f"well, {text} !",
    lambda text: text.replace(" ", "  "),
    keyboard_typos(p=1, word_p=0.5),
    delete_words(p=1),
    swap_words(p=1),
]


@given(st.lists(st.tuples(WORD, st.booleans()), min_size=1, max_size=9), st.lists(st.sampled_from(EDITS), max_size=3))
def test_a_spans_text_survives_any_augmentation(words, edits):
    text, spans = "", [[0, 4, "X"]]
    for word, marked in [("zero", False), *words]:
        spans += [[len(text), len(text) + len(word), "X"]] * marked
        text += word + " "
    tdc = TextDataController(
        {"train": {"text": [text], "spans": [spans]}},
        task=Spans(),
        content_augmentations=edits,
        val_ratio=None,
        verbose=False,
    )
    (row,) = tdc.do_all_preprocessing()["train"]
    assert sorted(row["text"][span["start"] : span["end"]] for span in row["spans"]) == sorted(
        text[a:b] for a, b, _ in spans
    )


@given(
    words=st.lists(st.tuples(WORD, st.booleans()), min_size=1, max_size=9),
    edits=st.lists(st.sampled_from(EDITS[:4]), max_size=3),
)
@settings(max_examples=20)
def test_random_spans_come_back_through_random_edits(words, edits, load_tokenizer):
    text, spans = "zero ", [[0, 4, "X"]]
    for number, (word, marked) in enumerate(words):
        spans += [[len(text), len(text) + len(word) + 1, "X"]] * marked
        text += f"{word}{number} "
    tdc, rows = train(
        {"text": [text], "spans": [spans]},
        Spans(),
        load_tokenizer(BERT),
        {"content_transformations": edits},
        max_length=16,
        stride=8,
    )
    (found,) = tdc.decode(perfect(tdc, rows), rows=rows)
    assert [[span["start"], span["end"], span["label"]] for span in found] == spans


@families
def test_answers_equal_the_usual_recipe(name, real_data, load_tokenizer):
    from that_nlp_library._bench.plain_tasks import place_answers

    source, tokenizer = (
        read_table(real_data / "answers/squad_v2_dev_a.json").select(range(0, 2800, 3)),
        load_tokenizer(name),
    )
    _, rows = train(source, Answers(), tokenizer, max_length=128, stride=32)
    expected = place_answers(source[:], tokenizer, 128, 32)
    assert len(rows) > len(source)
    for column, values in expected.items():
        assert rows[column][:] == values, column


@families
@pytest.mark.parametrize("steps", [(), longer], ids=["raw", "transformed"])
def test_answers_come_back(name, steps, real_data, load_tokenizer):
    source = read_table(real_data / "answers/squad_v2_dev_a.json").select(range(0, 1500, 3))
    task, options = Answers(max_answer_length=200), {"content_transformations": steps}
    tdc, rows = train(source, task, load_tokenizer(name), options, max_length=320, stride=128)
    logits = [
        [9.0 * (np.arange(len(ids)) == at) for ids, at in zip(rows["input_ids"], rows[side], strict=True)]
        for side in ("start_positions", "end_positions")
    ]
    pairs = [
        (found["text"], "".join(given["text"][:1]))
        for found, given in zip(tdc.decode(logits, rows=rows), source["answers"], strict=True)
    ]
    assert all(given in found and bool(given) == bool(found) for found, given in pairs)
    assert np.mean([found == given for found, given in pairs]) > 0.9  # the others end inside a token


@families
def test_windows_and_both_ends_of_long_documents(name, real_data, load_tokenizer):
    source, tokenizer = read_table(real_data / "bbc_news/bbc_news.jsonl").select(range(0, 900, 9)), load_tokenizer(name)
    texts = source["text"][:]
    tdc = TextDataController(source, "text", "label", val_ratio=None, verbose=False)
    rows = tdc.process_and_tokenize(tokenizer, 128, shuffle_trn=False, stride=32)["train"]
    expected = tokenizer(texts, truncation=True, max_length=128, stride=32, return_overflowing_tokens=True)
    assert (rows["input_ids"][:], rows["example"][:]) == (expected["input_ids"], expected["overflow_to_sample_mapping"])
    decoded = tdc.decode(np.eye(len(tdc.label_lists[0]))[rows["label"][:]], rows=rows)
    assert [found["label"] for found in decoded] == source["label"][:]
    rows = tdc.process_and_tokenize(tokenizer, 66, shuffle_trn=False, truncation="head_tail")["train"]
    assert rows["input_ids"][:] == [ids[:17] + ids[-49:] for ids in tokenizer(texts)["input_ids"]]


ASKED = {"question": ["Who?"], "context": ["😀 Ann won"]}


@pytest.mark.parametrize(
    ("task", "rows", "said"),
    [
        (TokenTags(), {"tokens": [["a", "b"]], "tags": [["O"]]}, "2 words and 1 tags"),
        (Spans(), {"text": ["Ann"], "spans": [[[0, 9, "X"]]]}, "goes past"),
        (Spans(), {"text": ["😀 Ann"], "spans": [[[3, 6, "X"]]]}, "UTF-16"),
        (Spans(), {"text": ["Ann Lee"], "spans": [[[0, 7, "X"], [4, 7, "Y"]]]}, "overlap='longest'"),
        (Answers(), ASKED | {"answers": [{"text": ["Ann"], "answer_start": [3]}]}, "UTF-16"),
    ],
)
def test_a_bad_row_is_named_or_counted(task, rows, said, tmp_path, load_tokenizer):
    good = {
        "tokens": ["a"],
        "tags": ["O"],
        "text": "a",
        "spans": [[0, 1, "X"]],
        "question": "a",
        "context": "a",
        "answers": {"text": ["a"], "answer_start": [0]},
    }
    lines = [{name: good[name] for name in rows}, {name: values[0] for name, values in rows.items()}]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with pytest.raises(ValueError, match=f"(?i)rows.jsonl.*line 2.*{said}"):
        train(path, task, load_tokenizer(BERT))
    tdc, kept = train(path, task, load_tokenizer(BERT), {"read_options": {"on_bad_rows": "skip"}})
    assert (len(kept), sum(tdc.dropped.values())) == (1, 1)


def test_what_is_counted(load_tokenizer):
    rows = {"tokens": [["a", "\u200b", "b", "c", "d"]], "tags": [["I-X", "O", "O", "B-X", "S-Y"]]}
    with pytest.warns(UserWarning, match="lost to truncation: 1. Leave stride"):
        tdc, kept = train(rows, TokenTags(), load_tokenizer(BERT), max_length=5, stride=False)
    assert dict(tdc.report().counts[["what", "count"]].to_numpy()) == {
        "I- tags without their B-": 1,
        "words that have no token": 1,
        "labels lost to truncation": 1,
    }
    assert tdc.decode(perfect(tdc, kept), rows=kept) == [["I-X", "O", "O", "B-X", None]]
    assert "[a I-X] [b O] [c B-X]" in str(tdc.explain(0))


def test_what_cannot_work_is_refused(load_tokenizer):
    from transformers import ByT5Tokenizer

    rows = ASKED | {"answers": [{"text": ["Ann"], "answer_start": [2]}]}
    with pytest.raises(ValueError, match="ByT5Tokenizer"):
        train(rows, Answers(), ByT5Tokenizer())
    with pytest.raises(ValueError, match=r"row 0.*room for 0 tokens"):
        train(rows, Answers(), load_tokenizer(BERT), max_length=5)


def test_the_report_counts_spans_by_type_and_disagreements(load_tokenizer):
    rows = {"text": ["Ann Lee won"] * 2, "spans": [[[0, 3, "PER"], [4, 7, "PER"]], [[0, 7, "PER"], [8, 11, "ACT"]]]}
    report = train(rows, Spans(), load_tokenizer(BERT))[0].report()
    assert dict(report.classes[["class", "train"]].to_numpy()) == {"ACT": 1, "PER": 3}
    assert report.findings == ["2 rows share 1 repeated text, 1 of them with conflicting labels."]


def test_offsets_may_be_written_as_text_or_with_a_point(load_tokenizer):
    given = [ASKED | {"answers": [{"text": ["Ann"], "answer_start": [start]}]} for start in (2, 2.0, "2")]
    assert [train(rows, Answers(), load_tokenizer(BERT))[1][0]["start_positions"] for rows in given] == [5] * 3
