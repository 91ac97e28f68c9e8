"""Texts with lists: what is drawn, and that the ids are the tokenizer's own."""

import json
import random
from collections import Counter

import pandas as pd
import pytest
from datasets import Dataset

from that_nlp_library import Mix, TextDataController, TextDataControllerStreaming
from that_nlp_library.tasks import Texts
from that_nlp_library.text_transformation import html_to_text

ROWS = [
    {"query": f"warm coat {n}", "pos": [f"parka {n}", f"anorak {n}"], "neg": [f"top {n} {k}" for k in range(5)]}
    for n in range(12)
]
SAMPLED = Texts("query", "pos", "neg", samples={"neg": 3})


@pytest.fixture
def make(roberta):
    def make(rows=ROWS, task=SAMPLED, kind=TextDataController, tokens=None, **declaration):
        rows = Dataset.from_list(rows) if isinstance(rows, list) else rows
        tdc = kind(rows, task=task, **{"val_ratio": None, "verbose": False, "num_proc": 1} | declaration)
        tdc.process_and_tokenize(roberta, shuffle_trn=False, **tokens or {})
        return tdc

    return make


def texts_in(tdc, epoch, name, split="train"):
    loader = tdc.dataloader(split, shuffle=False)
    loader.set_epoch(epoch)
    ids = [row for batch in loader for row in batch[f"{name}_input_ids"]]
    return tdc.tokenizer.batch_decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("task", [SAMPLED, Texts("query", "pos")], ids=["samples", "one"])
def test_train_draws_in_each_epoch_and_other_splits_take_the_first(task, make):
    eager, stream = (
        make(task=task, kind=kind, val_ratio=0.3) for kind in (TextDataController, TextDataControllerStreaming)
    )
    epochs = [texts_in(eager, epoch, "pos") for epoch in range(3)]
    assert epochs == [texts_in(stream, epoch, "pos") for epoch in range(3)]
    assert epochs[0] == eager.main_ddict["train"]["pos"] != epochs[1] != epochs[2]
    assert {text.split()[0] for text in texts_in(eager, 1, "pos", "validation")} == {"parka"}


def test_samples_are_even_and_distinct(make):
    rows = make([ROWS[0] | {"query": str(n)} for n in range(1000)]).main_ddict["train"]
    drawn = list(zip(rows["neg_1"], rows["neg_2"], rows["neg_3"], strict=True))
    assert "neg" not in rows.column_names
    assert {len(set(texts)) for texts in drawn} == {3}
    assert len(set(drawn)) == 5 * 4 * 3
    assert all(160 < count < 240 for count in Counter(rows["neg_1"]).values())


def test_short_and_empty_lists(make):
    rows = [ROWS[0] | {"neg": [" ", "top", None, "cap"]}, ROWS[1] | {"neg": []}, ROWS[2]]
    with pytest.warns(UserWarning, match="1 with no text"):
        tdc = make(rows)
    first = tdc.main_ddict["train"][0]
    assert {first["neg_1"], first["neg_2"]} == {"top", "cap"} and first["neg_3"] == first["neg_1"]
    assert "Rows with fewer texts than samples, which are repeated: 1 (50.0% in train)." in tdc.report().findings


def test_every_format_gives_the_same_rows(make, tmp_path):
    rows = [ROWS[0] | {"pos": "parka"}, *ROWS[1:]]
    as_lists = [ROWS[0] | {"pos": ["parka"]}, *ROWS[1:]]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
    pd.DataFrame(as_lists).to_parquet(tmp_path / "rows.parquet")
    expected = make(as_lists).main_ddict["train"].to_list()
    for source in *tmp_path.iterdir(), pd.DataFrame(rows), Dataset.from_list(as_lists).to_iterable_dataset():
        assert make(source).main_ddict["train"].to_list() == expected, source


def test_a_mix_of_lists_and_single_texts(make):
    single = Dataset.from_list([{"query": f"hat {n}", "pos": f"cap {n}"} for n in range(12)])
    rows = make(Mix([single, Dataset.from_list(ROWS)], [1, 1]), Texts("query", "pos")).main_ddict["train"]
    assert {text.split()[0] for text in rows["pos"]} == {"cap", "parka", "anorak"}


def test_steps_act_on_the_drawn_text(make):
    rows = [row | {"pos": [f"<b>{text}</b>" for text in row["pos"]]} for row in ROWS]
    cleaned = make(rows, Texts("query", "pos"), content_transformations=html_to_text)
    assert cleaned.main_ddict["train"].to_list() == make(task=Texts("query", "pos")).main_ddict["train"].to_list()
    assert cleaned.explain(5).steps.iloc[-1]["text_pair"] == cleaned.main_ddict["train"][5]["pos"]


def test_prefixes_and_lengths(make, roberta):
    task = Texts(
        "query", "neg", samples={"neg": 2}, prefixes={"query": "Query: ", "neg": "Doc: "}, max_lengths={"query": 6}
    )
    tdc = make(task=task, content_transformations=str.lower)
    rows = tdc.main_ddict["train"]
    assert (
        rows["query_input_ids"]
        == roberta([f"Query: {text}" for text in rows["query"]], max_length=6, truncation=True).input_ids
    )
    assert rows["neg_2_input_ids"] == roberta([f"Doc: {text}" for text in rows["neg_2"]]).input_ids
    assert "Texts of 'query' cut by max_lengths: 12 (100% in train)." in tdc.report().findings

    tdc.do_all_preprocessing(shuffle_trn=False)
    assert tdc.do_tokenization(roberta)["train"].to_list() == rows.to_list()
    tdc = make([*ROWS, ROWS[0] | {"query": "coat"}], task, tokens={"truncation": "drop"})
    assert (tdc.main_ddict["train"]["query"], tdc.dropped) == (["coat"], {"too long for max_lengths": 12})
    with pytest.raises(ValueError, match="Make max_length that of the longest"):
        make(task=task, tokens={"max_length": 5})


def test_queries_or_passages_alone(make, roberta, tmp_path):
    task = Texts("query", "pos", prefixes={"query": "q: ", "pos": "p: "})
    tdc = make([row | {"shop": "Oslo"} for row in ROWS], task, metadatas="shop")
    (tmp_path / "passages.jsonl").write_text('{"pos": "parka", "shop": "Oslo"}')
    passages = tdc.prepare_test_dataset(tmp_path / "passages.jsonl")
    (batch,) = tdc.dataloader(passages)
    assert {name: ids.tolist() for name, ids in batch.items()} == {
        f"pos_{name}": ids for name, ids in roberta(["p: parka"]).items()
    }
    queries = tdc.prepare_test_dataset_from_raws({"query": "coat", "shop": "Oslo"})
    assert queries["query_input_ids"] == roberta(["q: oslo . coat"]).input_ids
    with pytest.raises(ValueError, match="no column 'query'"):
        tdc.prepare_test_dataset({"passage": ["parka"], "shop": ["Oslo"]})
    with pytest.raises(ValueError, match="Say which texts these are"):
        tdc.prepare_test_dataset_from_raws(["parka"])


def test_a_benchmark_is_sought_in_all_texts_of_a_list(make):
    question = 'Which "one" of these fabrics keeps\nyou warmest in winter?'
    tdc = make([ROWS[0] | {"neg": ["a", "b", "c", question]}, ROWS[1]], decontaminate=[question])
    assert tdc.main_ddict["train"]["query"] == ["warm coat 1"]


@pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming])
def test_distinct_looks_at_the_drawn_texts(kind, make):
    rows = [row | {"neg": [f"top {(n + k) % 12}" for k in range(4)]} for n, row in enumerate(ROWS)]
    loader = make(rows, Texts("query", "neg", samples={"neg": 2}), kind, content_augmentations=typos).dataloader(
        batch_size=4, distinct=True
    )
    plain = make(rows, Texts("query", "neg", samples={"neg": 2}), kind)
    for epoch in range(2):
        drawn = zip(*(texts_in(plain, epoch, name) for name in ("query", "neg_1", "neg_2")), strict=True)
        negatives = {query: others for query, *others in drawn}
        loader.set_epoch(epoch)
        batches = [plain.tokenizer.batch_decode(batch["query_input_ids"], skip_special_tokens=True) for batch in loader]
        assert sorted(query for batch in batches for query in batch) == sorted(negatives)
        for batch in batches:
            assert len({text for query in batch for text in negatives[query]}) == 2 * len(batch)


def typos(text):
    return f"{text} {random.random()}" if text.startswith("top") else text


def test_real_negatives(make, real_data):
    path = real_data / "retrieval/nq_negatives.jsonl"
    rows = make(path, Texts("query", "pos", "neg", samples={"neg": 7})).main_ddict["train"]
    for row, raw in zip(rows, map(json.loads, path.read_text().splitlines()), strict=True):
        assert row["pos"] in raw["pos"] and {row[f"neg_{n}"] for n in range(1, 8)} < set(raw["neg"])
