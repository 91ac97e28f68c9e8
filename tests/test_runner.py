"""One cut of a source for every engine: the order, the counts, and sources that change."""

import csv
import os
import random
import resource
from collections import Counter

import pandas as pd
import pytest

from that_nlp_library import Mix, TextDataController, TextDataControllerStreaming, tasks
from that_nlp_library.core.batches import ordering
from that_nlp_library.core.read import cutting, stretch
from that_nlp_library.core.read.file_sources import FileSource
from that_nlp_library.core.select import selection
from that_nlp_library.core.tokens.word_tokenizer import WordTokenizer
from that_nlp_library.errors import InputError, StepError

both = pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming], ids=["eager", "streaming"])
WORDS = WordTokenizer(["<unk>", "<pad>"], unk_token_id=0, pad_token_id=1)
QUIET = {"verbose": False, "val_ratio": None, "num_proc": 1}


@pytest.fixture(autouse=True)
def small_stretches(monkeypatch, tmp_path):
    monkeypatch.setattr(cutting, "_LEAST_BYTES", 2**13)
    monkeypatch.setattr(ordering, "SHUFFLE_WINDOW", 500)
    monkeypatch.chdir(tmp_path)


def write(name, texts, labels="ab"):
    pd.DataFrame({"text": texts, "y": [labels[n % len(labels)] for n in range(len(texts))]}).to_csv(name, index=False)
    return texts


def column(tdc, name="text", shuffle=False):
    return [row[name] for row in tdc.do_all_preprocessing(shuffle_trn=shuffle)["train"]]


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
@pytest.mark.parametrize("num_proc", [1, 2])
def test_rows_are_numbered_alike_however_they_are_read(name, num_proc, monkeypatch):
    monkeypatch.setattr(stretch, "LARGE", 2**14)
    texts = write(name, [f"row {n}\nof two lines" for n in range(3000)])
    options = {**QUIET, "num_proc": num_proc, "filter_dict": {"y": lambda _: random.random() < 0.5}}
    eager = TextDataController([name, name], "text", "y", **options)
    kept = column(eager)
    assert kept == column(TextDataControllerStreaming([name, name], "text", "y", **options))
    assert texts[eager.origin(len(kept) - 1)["row"]] == kept[-1]
    with pytest.raises(StepError, match=f"row 2500 of {name}"):
        column(TextDataController(name, "text", filter_dict={"text": lambda text: 1 / (text != texts[2500])}, **QUIET))


def test_a_streams_order_does_not_depend_on_its_workers():
    draws = random.Random(11)
    with open("a.tsv", "w", newline="") as file:  # over 8 MB, so that it has two stretches to subdivide
        rows = ([n, "word " * 400 + draws.choice(" \n") + "more " * 400, "ab"[n % 2]] for n in range(2400))
        csv.writer(file, delimiter="\t", lineterminator="\n").writerows([["n", "text", "y"], *rows])
    one, two = (
        column(TextDataControllerStreaming("a.tsv", "text", "y", cols_to_keep="n", **QUIET | workers), "n", True)
        for workers in ({"num_proc": 1}, {"num_proc": 2})
    )
    assert one == two != sorted(one) == list(range(2400))


def test_a_shuffle_skips_and_counts_the_same_bad_rows():
    lines = (f'"never closed {n},a\n' if n % 100 == 50 else f"row {n} of words,{'ab'[n % 2]}\n" for n in range(3000))
    with open("a.csv", "w") as file:
        file.writelines(["text,y\n", *lines])
    found = []
    for kind, shuffle in (TextDataController, False), (TextDataControllerStreaming, True):
        tdc = kind("a.csv", "text", "y", read_options={"on_bad_rows": "skip"}, **QUIET)
        found.append((sorted(column(tdc, shuffle=shuffle)), tdc.dropped))
    assert found[0] == found[1] and found[0][1] == {"unreadable: bad quotes": 30}


@both
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_file_that_is_replaced_during_a_run(kind, shuffle):
    write("a.csv", [f"old row {n}" for n in range(3000)])
    new = write("b.csv", [f"a new row {n}" for n in range(3000)])

    def replacing(text):
        if os.path.exists("b.csv"):
            os.replace("b.csv", "a.csv")
        return True

    tdc = kind("a.csv", "text", filter_dict={"text": replacing}, **QUIET)
    with pytest.raises(InputError, match=r"a\.csv changed while it was in use"):
        column(tdc, shuffle=shuffle)
    assert sorted(column(tdc, shuffle=shuffle)) == sorted(new)


@pytest.mark.filterwarnings("ignore::that_nlp_library.errors.DataWarning")
def test_both_controllers_count_the_same_dropped_rows(load_tokenizer):
    rows = {"ask": [None, *(f"{n} " + "word " * (50 * (n % 2)) for n in range(200))], "say": [" yes"] * 201}
    found = []
    for kind in both.args[1]:
        tdc = kind({"train": rows}, task=tasks.Completion("ask", "say"), **QUIET | {"val_ratio": 0.3})
        splits = tdc.process_and_tokenize(load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), max_length=16)
        found.append((sum(len(list(split)) for split in splits.values()), tdc.dropped))
    assert found[0] == found[1] and (found[0][0], sum(found[0][1].values())) == (100, 101)


def test_the_copies_of_balance_up_are_spread_over_the_epoch():
    write("a.csv", [f"row {n}" for n in range(3000)], ["big"] * 1499 + ["rare"])
    tdc = TextDataControllerStreaming("a.csv", "text", "y", balance="up", **QUIET)
    tdc.process_and_tokenize(WORDS)
    loader = tdc.dataloader(batch_size=100)
    labels = [batch["labels"].tolist() for batch in loader]
    assert len(labels) == 60 and all(25 < sum(batch) < 75 for batch in labels)
    loader.set_epoch(0)
    for _ in zip(range(20), loader, strict=False):
        pass
    (resumed := tdc.dataloader(batch_size=100)).load_state_dict(loader.state_dict())
    assert [batch["labels"].tolist() for batch in resumed] == labels[20:]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mix_of_300_sources_under_1024_open_files(shuffle):
    for number in range(300):
        write(f"{number}.csv", [f"row {n} of {number} " + "word " * 300 for n in range(12)])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        tdc = TextDataControllerStreaming(Mix([f"{number}.csv" for number in range(300)]), "text", **QUIET)
        assert len(set(column(tdc, shuffle=shuffle))) == 3600
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_short_source_of_a_mix_is_copied_once_for_each_row_that_comes(monkeypatch):
    made, as_selected = [], selection.as_selected
    monkeypatch.setattr(
        selection, "as_selected", lambda table, copies: made.append(len(table)) or as_selected(table, copies)
    )
    sources = [{"text": [f"row {n} of {size}" for n in range(size)]} for size in (500, 10)]
    assert len(column(TextDataControllerStreaming(Mix(sources, stop="all"), "text", **QUIET))) == sum(made) == 1000


def test_rules_that_do_not_depend_on_each_other_share_a_pass(monkeypatch):
    inp = {split: f"{split}.csv" for split in ("train", "validation", "test")}
    for split, name in inp.items():
        write(name, [f"{split} {n}" for n in range(20)])
    passes, read = Counter(), FileSource.read
    monkeypatch.setattr(FileSource, "read", lambda self, *given: passes.update([self.name]) or read(self, *given))
    assert TextDataControllerStreaming(inp, "text", "y", **QUIET).label_lists == [["a", "b"]]
    assert passes == dict.fromkeys(inp.values(), 1)
