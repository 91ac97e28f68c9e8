"""One declaration gives the same rows, however it is run."""

import multiprocessing
import os
import random
from functools import partial

import datasets
import nlpaug.augmenter.char as nac
import numpy as np
import pandas as pd
import pytest
from underthesea import text_normalize

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.core.base.randomness import global_state
from that_nlp_library.text_augmentation import keyboard_typos, nlp_aug_stochastic
from that_nlp_library.text_transformation import normalize_text

JOB = dict(
    main_text="Review Text",
    label_names="Department Name",
    filter_dict={"Review Text": lambda x: x is not None, "Department Name": lambda x: x is not None},
    metadatas=["Title", "Division Name"],
    content_transformations=[normalize_text, str.lower],
    content_augmentations=[keyboard_typos(p=0.5), str.lower],
    val_ratio=None,
    verbose=False,
)
NLPAUG = partial(nlp_aug_stochastic, aug=nac.KeyboardAug(aug_char_max=3, aug_char_p=0.1, aug_word_p=0.07), p=0.5)
RANDOM_EVERYWHERE = dict(
    filter_dict={"Review Text": bool, "Department Name": bool, "Age": lambda age: age < 70 or random.random() < 0.5},
    label_tfm_dict={"Department Name": lambda name: name if np.random.rand() < 0.9 else "Other"},
    upsampling_list=[("Rating", lambda rating: rating < 3 and random.random() < 0.5)],
    content_transformations=[lambda text: text.upper() if random.random() < 0.3 else text],
    content_augmentations=[lambda text: f"{text} {np.random.randint(99)}"],
    val_ratio=0.2,
    group_col="Clothing ID",
    cols_to_keep=["Age"],
)


def rows(kind, inp, tokenizer, shuffle=False, **changes):
    splits = kind(inp, **JOB | changes).process_and_tokenize(tokenizer, max_length=512, shuffle_trn=shuffle)
    return {name: split.to_list() if hasattr(split, "data") else list(split) for name, split in splits.items()}


@pytest.fixture(scope="module")
def small_csv(sample_csv, tmp_path_factory):
    path = tmp_path_factory.mktemp("small") / "reviews.csv"
    pd.read_csv(sample_csv, nrows=160).to_csv(path, index=False)
    return str(path)


@pytest.mark.parametrize("changes", [{}, {"content_augmentations": [NLPAUG]}, RANDOM_EVERYWHERE])
def test_workers_batches_and_modes(changes, small_csv, load_tokenizer):
    run = partial(rows, inp=[small_csv] * 2, tokenizer=load_tokenizer("google-bert/bert-base-uncased"), **changes)
    expected = run(TextDataController, num_proc=1)
    for kind in (TextDataController, TextDataControllerStreaming):
        assert run(kind, num_proc=2, batch_size=37) == expected
        assert run(kind, num_proc=4, batch_size=40) == expected
        shuffled = run(kind, shuffle=True, num_proc=1)["train"]
        assert run(kind, shuffle=True, num_proc=2, batch_size=37)["train"] == shuffled != expected["train"]
        assert sorted(map(repr, shuffled)) == sorted(map(repr, expected["train"]))
    assert run(TextDataController, seed=0) == run(TextDataController, seed=0) != expected


def test_every_kind_of_input(small_csv, roberta):
    dataset, frame = datasets.load_dataset("csv", data_files=small_csv, split="train"), pd.read_csv(small_csv)
    records, untouched = dataset.to_list(), frame.copy()
    inputs = [dataset, frame, datasets.DatasetDict(train=dataset), dataset.to_iterable_dataset(num_shards=3)]
    inputs += [datasets.load_dataset("csv", data_files=small_csv, split="train", streaming=True)]
    inputs += [datasets.IterableDataset.from_generator(lambda: iter(records)), dataset.with_format("torch")]
    backwards = dataset.select(range(len(dataset) - 1, -1, -1))
    inputs += [frame.astype({"Department Name": "category"}), backwards.sort("Unnamed: 0")]
    expected = rows(TextDataController, small_csv, roberta, cols_to_keep="Age")
    for inp in inputs:
        for kind in (TextDataController, TextDataControllerStreaming):
            assert rows(kind, inp, roberta, cols_to_keep="Age") == expected
        by_line = TextDataControllerStreaming(inp, **JOB, cols_to_keep="Age")
        assert list(by_line.process_and_tokenize(roberta, line_by_line=True)["train"]) == expected["train"]
    pd.testing.assert_frame_equal(frame, untouched)
    assert dataset.to_list() == records


def test_against_a_plain_loop(small_csv, roberta):
    frame = pd.read_csv(small_csv).dropna(subset=["Review Text", "Department Name"]).fillna("")
    columns = zip(frame["Division Name"].str.lower(), frame["Title"].str.lower(), frame["Review Text"], strict=True)
    texts = [text_normalize(" . ".join(parts)).lower() for parts in columns]
    found = pd.DataFrame(rows(TextDataController, small_csv, roberta, content_augmentations=[])["train"])
    assert found["input_ids"].tolist() == roberta(texts).input_ids
    assert found["label"].tolist() == frame["Department Name"].astype("category").cat.codes.tolist()


def test_spawn_with_lambdas(small_csv, roberta):
    run = partial(rows, TextDataController, small_csv, roberta, **RANDOM_EVERYWHERE | {"val_ratio": None})
    expected, method = run(num_proc=1), multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        assert run(num_proc=2, batch_size=40) == expected
    finally:
        multiprocessing.set_start_method(method, force=True)


def test_a_stream_over_one_file_uses_all_workers(small_csv, roberta):
    pids = dict(content_augmentations=lambda text: str(os.getpid()), num_proc=3, batch_size=20)
    found = {row["Review Text"] for row in rows(TextDataControllerStreaming, small_csv, roberta, **pids)["train"]}
    assert len(found - {str(os.getpid())}) == 3


@pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming])
def test_quiet_and_without_a_trace(kind, small_csv, roberta, capfd):
    before = global_state(), dict(os.environ), datasets.are_progress_bars_disabled()
    tdc = kind(small_csv, **JOB | RANDOM_EVERYWHERE, seed=None, num_proc=2, batch_size=40)
    first, again = (list(tdc.process_and_tokenize(roberta, shuffle_trn=False)["train"]) for _ in range(2))
    assert first == again == rows(kind, small_csv, roberta, **RANDOM_EVERYWHERE, seed=tdc.seed)["train"]
    assert (global_state(), dict(os.environ), datasets.are_progress_bars_disabled()) == before
    assert tuple(capfd.readouterr()) == ("", "")


def test_five_copies_of_the_real_reviews(real_data, roberta):
    paths = [real_data / "Womens_Clothing_Reviews.csv"] * 5
    eager = TextDataController(paths, **JOB, num_proc=4, batch_size=1174)
    train = eager.process_and_tokenize(roberta, max_length=512, shuffle_trn=False)["train"]
    assert len(train) == 113_140
    streaming = TextDataControllerStreaming(paths, **JOB, num_proc=2, batch_size=300)
    streaming.process_and_tokenize(roberta, max_length=512)
    loaders = (tdc.dataloader(batch_size=512, shuffle=False) for tdc in (eager, streaming))
    for ours, theirs in zip(*loaders, strict=True):
        assert all(ours[name].equal(theirs[name]) for name in ("input_ids", "labels"))
    assert streaming.dropped == eager.dropped
    copies = train[::22_628]["Review Text"]
    assert len(set(copies)) > 1  # each copy of a row has typos of its own
