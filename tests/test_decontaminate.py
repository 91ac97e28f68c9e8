"""A benchmark's texts stay out of train, wherever they stand in a row and on any engine."""

import json
import random

import datasets
import pytest
from own_tasks import MultipleChoice

from that_nlp_library import Mix, TextDataController, TextDataControllerStreaming
from that_nlp_library.cli import main
from that_nlp_library.core.base.passages import Passages
from that_nlp_library.files import read_table
from that_nlp_library.tasks import Answers, Chat, Completion, Preference, Seq2Seq, TokenTags
from that_nlp_library.text_transformation import html_to_text

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG = "Mai sews 3 coats a day, and sells each one for $40. How much does she earn in a week?"
SHORT = "Which of these fabrics keeps you warmest in winter?"
REASON = "overlapping the benchmark"


def kept(rows, kind=TextDataController, **declaration):
    tdc = kind(rows, **{"decontaminate": [LONG, SHORT], "val_ratio": None, "verbose": False} | declaration)
    return list(tdc.do_all_preprocessing(shuffle_trn=False)["train"]), tdc


@pytest.mark.parametrize(
    ("text", "is_dropped"),
    [
        (f"Quiz:\n{LONG.upper().replace(' ', '  ')}", True),
        (" ".join(LONG.split()[2:15]), True),
        (" ".join(LONG.split()[2:14]), False),
        (f"Say, {SHORT.replace('?', '')} or not", True),
        (SHORT.replace("winter", "wintertime"), False),
        (SHORT.removeprefix("Which "), False),
    ],
)
def test_what_counts_as_a_passage(text, is_dropped):
    rows, tdc = kept({"train": {"text": ["A soft top", text]}}, main_text="text")
    assert len(rows) == 2 - is_dropped
    assert tdc.dropped == ({REASON: 1} if is_dropped else {})


def test_the_search_equals_a_plain_one():
    draw = random.Random(0)

    def sentence(most):
        return " ".join(draw.choices(["ab", "cde"], k=draw.randint(0, most)))

    benchmark = [sentence(16) for _ in range(12)]
    texts = [sentence(30) for _ in range(2000)]
    passages = {
        " ".join(words[at : at + 13])
        for words in map(str.split, benchmark)
        if len(words) >= 8
        for at in range(max(len(words) - 12, 1))
    }
    expected = [at for at, text in enumerate(texts) if any(f" {passage} " in f" {text} " for passage in passages)]
    assert 20 < len(expected) < 1900
    assert list(Passages(benchmark).find(texts)) == expected


def chat(*contents, **more):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]
    return [*turns[:-1], turns[-1] | more]


def answered(question, context):
    return {"question": question, "context": context, "answers": {"text": [context[:3]], "answer_start": [0]}}


CALL = [{"type": "function", "function": {"name": "ask", "arguments": {"what": LONG.replace(" ", "\n")}}}]
PLACES = {
    "pair": ({"main_text": "a", "text_pair": "b"}, lambda text: {"a": "Hello", "b": text}),
    "metadata": ({"main_text": "a", "metadatas": "b"}, lambda text: {"a": "Hello", "b": text}),
    "markup": (
        {"main_text": "a", "content_transformations": html_to_text},
        lambda text: {"a": text.replace(" ", " <b></b>")},
    ),
    "target": ({"task": Seq2Seq("a", "b")}, lambda text: {"a": "Hello", "b": text}),
    "completion": ({"task": Completion("a", "b")}, lambda text: {"a": "Hello", "b": text}),
    "later turn": ({"task": Chat()}, lambda text: {"messages": chat("Hi", "Hello", "Well?", text)}),
    "reasoning": ({"task": Chat()}, lambda text: {"messages": chat("Hi", "Hello", reasoning_content=text)}),
    "tool call": (
        {"task": Chat()},
        lambda text: {"messages": chat("Hi", "Hello", **({"tool_calls": CALL} if text == LONG else {}))},
    ),
    "rejected": ({"task": Preference("a")}, lambda text: {"a": "Hello", "chosen": "Hi", "rejected": text}),
    "own target": (
        {"task": MultipleChoice()},
        lambda text: {"premise": "Hello", "choice1": "Hi", "choice2": "Bye", "label": [text]},
    ),
    "question": ({"task": Answers()}, lambda text: answered(text, "Yes, it is")),
    "words": ({"task": TokenTags()}, lambda text: {"tokens": text.split(), "tags": ["O"] * len(text.split())}),
}


@pytest.mark.parametrize("place", PLACES)
def test_every_text_of_a_row_is_searched(place, tmp_path):
    declaration, row = PLACES[place]
    (path := tmp_path / "rows.jsonl").write_text(f"{json.dumps(row(LONG))}\n{json.dumps(row('Is it soft?'))}")
    rows, tdc = kept(path, **declaration)
    assert (len(rows), tdc.dropped, tdc.origin(0)["row"]) == (1, {REASON: 1}, 1)


@pytest.fixture
def reviews(tmp_path):
    rows = [{"text": f"{n}: {LONG if n % 5 == 0 else 'soft'}", "kind": "ab"[n % 3 > 0]} for n in range(100)]
    (tmp_path / "reviews.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(tmp_path / "reviews.jsonl")


def test_only_train_changes_and_every_engine_agrees(reviews, tmp_path, load_tokenizer, monkeypatch):
    def splits(kind, **declaration):
        tdc = kind(reviews, "text", "kind", val_ratio=0.2, verbose=False, **declaration)
        made = tdc.process_and_tokenize(load_tokenizer(SMOL), shuffle_trn=False)
        return {name: list(rows) for name, rows in made.items()}, tdc

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    datasets.enable_caching()
    whole, _ = splits(TextDataController, decontaminate=SHORT)
    expected = whole | {"train": [row for row in whole["train"] if "Mai" not in row["text"]]}
    found, tdc = splits(TextDataController, decontaminate=[LONG])
    assert found == expected != whole
    assert any("Mai" in row["text"] for row in found["validation"])
    assert "mai sews 3 coats a day, and sells each one for $40. how" in str(tdc.report())

    streamed, stream = splits(TextDataControllerStreaming, decontaminate=[LONG], num_proc=2, batch_size=7)
    assert streamed == expected
    stream.save(tmp_path / "saved")
    assert list(TextDataControllerStreaming.load(tmp_path / "saved").main_ddict["train"]) == expected["train"]
    stream.save(tmp_path / "served", data=False)
    assert "sews" not in (tmp_path / "served/controller.json").read_text()

    (tmp_path / "sums.jsonl").write_text(json.dumps({"id": 1, "problem": {"text": LONG}}))
    (tmp_path / "job.json").write_text(json.dumps({"decontaminate": str(tmp_path / "sums.jsonl"), "label": "kind"}))
    words = ["--text=text", f"--tokenizer={SMOL}", f"--config={tmp_path / 'job.json'}", f"--out={tmp_path / 'out'}"]
    assert main(["prepare", reviews, *words, "-q"]) == 0
    assert TextDataController.load(tmp_path / "out").main_ddict["train"].to_list() == expected["train"]
    assert "mai sews 3 coats" in (tmp_path / "out/report.html").read_text("utf-8")


@pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming])
def test_shares_are_those_of_the_clean_rows(kind, reviews):
    rows, _ = kept(reviews, kind, main_text="text", label_names="kind", balance="down")
    assert [row["label"] for row in rows].count(0) == len(rows) / 2 == 27
    rows, _ = kept(Mix([reviews, {"text": [f"Top {n}" for n in range(200)]}], [1, 1]), kind, main_text="text")
    assert sum("Top" in row["text"] for row in rows) == sum("soft" in row["text"] for row in rows) == len(rows) / 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("gsm8k_test.jsonl", "would find nothing"),
        ({"question": [LONG]}, "takes no dict"),
        ([LONG, 3], "holds 3, which is no text"),
    ],
)
def test_what_is_no_benchmark(given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TextDataController({"train": {"text": ["Soft"]}}, "text", decontaminate=given)


def test_planted_questions_in_the_real_chats(real_data):
    from that_nlp_library.benchmark import find_planted

    chats = read_table(real_data / "chats/messages_kto_en.json")
    found = find_planted(chats, read_table(real_data / "benchmarks/gsm8k_test.jsonl")["question"][::4])
    assert found["dropped"].tolist() == [0, 330, 330, 330, 330]
