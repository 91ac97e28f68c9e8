"""The loader's promises, eager and streaming. A row's label is its number, so a batch tells which rows it holds."""

import copy
import gc
import json
import multiprocessing
import random
from collections import Counter
from itertools import islice

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.core.batches import ordering as dealing
from that_nlp_library.text_augmentation import keyboard_typos
from that_nlp_library.vocab import vocab

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
needs_fork = pytest.mark.skipif(multiprocessing.get_all_start_methods()[0] != "fork", reason="starts many workers")
WORDS = "soft warm thin itchy lovely fabric sleeves zipper colour fits runs small large".split()


def rows(count=150):
    draw = random.Random(0)
    texts = [f"{n} " + " ".join(draw.choices(WORDS, k=draw.randint(1, 20))) for n in range(count)]
    return pd.DataFrame({"text": texts, "n": range(count), "keep": [n > 40 or n % 8 == 0 for n in range(count)]})


@pytest.fixture(scope="module", autouse=True)
def cheap_forks(roberta):
    """A collection in a forked worker would copy every page of the libraries."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def small(roberta):
    """RoBERTa's tokenizer with a vocabulary that is quick to hash, which every state does."""
    return roberta.train_new_from_iterator(rows()["text"], 400, show_progress=False)


@pytest.fixture(scope="module", params=[TextDataController, TextDataControllerStreaming], ids=["eager", "streaming"])
def kind(request):
    return request.param


def prepared(kind, tokenizer, inp=None, tokens=None, **changes):
    declaration = {
        "label_names": "n",
        "sup_types": "regression",
        "filter_dict": {"keep": lambda keep: keep},
        "content_augmentations": keyboard_typos(),
        "val_ratio": 0.2,
        "batch_size": 16,
        "num_proc": 1,
        "verbose": False,
    }
    tdc = kind(rows() if inp is None else inp, "text", **declaration | changes)
    tdc.process_and_tokenize(tokenizer, **tokens or {})
    return tdc


@pytest.fixture(scope="module")
def tdc(kind, small):
    datasets.disable_caching()
    return prepared(kind, small)


@pytest.fixture(scope="module")
def packed(kind, small):
    datasets.disable_caching()
    return prepared(kind, small, tokens={"max_length": 24, "pack": True}, label_names=None, sup_types=None)


def numbers(batches):
    return [int(n) for batch in batches for n in batch["labels"]]


def ids(batches):
    pairs = (pair for batch in batches for pair in zip(batch["input_ids"], batch["attention_mask"], strict=True))
    return [tuple(row[mask == 1].tolist()) for row, mask in pairs]


def plain(batches):
    return [{name: tensor.tolist() for name, tensor in batch.items()} for batch in batches]


def stored(tdc, split="train", column="n"):
    return [row[column] for row in tdc.main_ddict[split]]


def ranks(tdc, world_size, *args, **options):
    return [tdc.dataloader(*args, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def at_epoch(loader, epoch):
    loader.set_epoch(epoch)
    return loader


# Ranks


@pytest.mark.parametrize("world_size", [1, 3, 7])
@pytest.mark.parametrize("batch_size", [1, 8, 200])
def test_train_ranks_are_equal_and_cover_each_row(tdc, world_size, batch_size):
    expected = stored(tdc)
    passes = [list(loader) for loader in ranks(tdc, world_size, "train", batch_size)]
    assert {len(batches) for batches in passes} == {-(-len(expected) // (batch_size * world_size))}
    seen = [n for batches in passes for n in numbers(batches)]
    assert set(seen) == set(expected)
    last_step = len(expected) % (batch_size * world_size)
    assert len(seen) - len(expected) == (world_size - last_step if 0 < last_step < world_size else 0)


@pytest.mark.parametrize("world_size", [1, 2, 3, 40])
def test_validation_counts_each_row_once(tdc, world_size):
    passes = [list(loader) for loader in ranks(tdc, world_size, "validation", 4)]
    assert sorted(n for batches in passes for n in numbers(batches)) == stored(tdc, "validation")
    assert max(map(len, passes)) - min(map(len, passes)) <= (world_size > len(stored(tdc, "validation")))


@given(st.integers(1, 60), st.integers(1, 4), st.integers(1, 7), st.integers(1, 3), st.integers(1, 9))
@settings(max_examples=200)
def test_validation_ranks_have_as_many_batches_if_there_are_rows_enough(count, batch_size, world_size, workers, task):
    found, counts = [], []
    for rank in range(world_size):
        deal = dealing.Deal(batch_size, rank, world_size, even=False)
        hands = [hand for n in range(workers) for hand in deal.hands([pa.table({"n": range(count)})], task, n, workers)]
        found += [n for table, _ in hands for n in table["n"].to_pylist()]
        sizes = [size for _, steps in hands for size, _ in steps]
        assert len(sizes) == deal.batch_count(count) and max(sizes, default=0) <= batch_size
        counts.append(len(sizes))
    assert sorted(found) == list(range(count))
    assert (min(counts) == max(counts)) == (count >= max(counts) * world_size)


@pytest.mark.parametrize("world_size", [1, 3])
def test_drop_last_leaves_only_full_batches(tdc, world_size):
    passes = [list(loader) for loader in ranks(tdc, world_size, "train", 8, drop_last=True)]
    steps = len(stored(tdc)) // (8 * world_size)
    assert [[len(batch["labels"]) for batch in batches] for batches in passes] == [[8] * steps] * world_size
    assert len({n for batches in passes for n in numbers(batches)}) == steps * 8 * world_size


@pytest.mark.parametrize("split", ["train", "validation"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_only_an_eager_loader_has_a_length(kind, tdc, split, drop_last):
    for loader in ranks(tdc, 5, split, 4, drop_last=drop_last):
        assert isinstance(loader, DataLoader)
        if kind is TextDataController:
            assert len(loader) == sum(1 for _ in loader)
        else:
            with pytest.raises(TypeError, match="no length"):
                len(loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "test"}, "no 'test' split"),
        ({"batch_size": 0}, "batch_size"),
        ({"rank": 2, "world_size": 2}, "rank must be"),
        ({"world_size": 2}, "needs a rank"),
        ({"pad_to_multiple_of": 0}, "pad_to_multiple_of"),
        ({"num_workers": 1, "in_order": False}, "in_order"),
    ],
)
def test_bad_arguments_are_named(tdc, options, message):
    with pytest.raises(ValueError, match=message):
        tdc.dataloader(**options)


# Epochs


def test_only_train_is_shuffled_by_default(tdc):
    assert numbers(tdc.dataloader()) != numbers(tdc.dataloader(shuffle=False)) == stored(tdc)
    assert numbers(tdc.dataloader("validation", shuffle=True)) != numbers(tdc.dataloader("validation"))
    assert numbers(tdc.dataloader("validation")) == stored(tdc, "validation")


def test_an_epoch_has_its_own_order_and_augmentations(tdc):
    loader = tdc.dataloader()
    first, second, again = (list(at_epoch(loader, epoch)) for epoch in (0, 1, 0))
    assert sorted(ids(first)) == sorted(map(tuple, stored(tdc, column="input_ids")))
    assert numbers(first) != numbers(second) and sorted(numbers(first)) == sorted(numbers(second))
    assert len(set(ids(first)) & set(ids(second))) < 0.1 * len(ids(first))
    assert plain(again) == plain(first) and plain(loader) == plain(second)
    assert plain(at_epoch(tdc.dataloader("validation"), 3)) == plain(tdc.dataloader("validation"))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_each_pass_is_the_next_epoch_and_a_look_is_none(tdc, options):
    epochs = [plain(at_epoch(tdc.dataloader(batch_size=8), epoch)) for epoch in range(5)]
    loader = tdc.dataloader(batch_size=8, **options)
    assert plain(islice(loader, 1)) == epochs[0][:1]
    assert plain(loader) == epochs[0]
    assert plain(islice(loader, 2)) == epochs[1][:2]
    assert plain(loader) == epochs[2]
    left_open = iter(loader)
    next(left_open)
    assert [plain(loader), plain(loader)] == epochs[3:]
    assert loader.state_dict()["epoch"] == 4


def test_a_pass_within_a_pass_leaves_the_state(tdc):
    loader = tdc.dataloader(batch_size=8)
    outer = iter(loader)
    start = plain(islice(outer, 3))
    state = loader.state_dict()
    next(iter(loader))
    list(loader)
    assert loader.state_dict() == state
    assert start + plain(outer) == plain(tdc.dataloader(batch_size=8))


def test_a_resumed_loader_goes_on_through_the_epochs_by_itself(tdc):
    loader, resumed = at_epoch(tdc.dataloader(batch_size=8), 1), tdc.dataloader(batch_size=8)
    start = plain(islice(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    next(iter(resumed))
    assert start + plain(resumed) == plain(at_epoch(loader, 1))
    assert plain(resumed) == plain(at_epoch(loader, 2))


@pytest.mark.parametrize("epoch", [-1, 1.5, None])
def test_an_epoch_is_a_whole_number(tdc, epoch):
    with pytest.raises(ValueError, match="epoch"):
        tdc.dataloader().set_epoch(epoch)


def test_eager_and_streaming_epochs_hold_the_same_rows(small):
    upsampling = [("n", lambda n: n % 3 == 0)]
    eager, streaming = (
        sorted(ids(at_epoch(prepared(kind, small, upsampling_list=upsampling).dataloader(), 2)))
        for kind in (TextDataController, TextDataControllerStreaming)
    )
    assert eager == streaming


@pytest.mark.parametrize("num_workers", [0, 2])
def test_global_random_state_is_untouched(tdc, num_workers):
    def state():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before = state()
    list(at_epoch(tdc.dataloader(num_workers=num_workers, group_by_length=True), 1))
    assert state() == before


# Resume

LEGS = st.lists(
    st.tuples(st.integers(1, 4), st.integers(1, 9), st.integers(0, 12), st.sampled_from([0] * 19 + [2])),
    min_size=1,
    max_size=4,
)


def check_chain(tdc, legs, epoch, split, **options):
    """Each leg is (world size, batch size, steps, workers of rank 0); the last one runs to the end."""
    whole = ids(at_epoch(tdc.dataloader(split, legs[0][1], **options), epoch))
    state, seen = None, []
    for leg, (world_size, batch_size, steps, workers) in enumerate(legs, 1):
        loaders = ranks(tdc, world_size, split, batch_size, **options)
        loaders[0] = tdc.dataloader(split, batch_size, rank=0, world_size=world_size, num_workers=workers, **options)
        for loader in loaders:
            if state:
                loader.load_state_dict(json.loads(state))
            loader.set_epoch(epoch)
        passes = [list(islice(loader, steps if leg < len(legs) else None)) for loader in loaders]
        dealt = [row for step in range(len(passes[0])) for batches in passes for row in ids(batches[step : step + 1])]
        left = len(whole) - len(seen)
        assert len(dealt) - left < (world_size if split == "train" else 1) and set(dealt[left:]) <= set(dealt[:left])
        seen += dealt[:left]
        states = {json.dumps(loader.state_dict()) for loader in loaders}
        assert len(states) == 1 or split != "train"  # a rank may be stopped before it finds that it has no batch left
        state = json.dumps(loaders[-1].state_dict())
        assert len(state) < 1024
    assert seen == whole


@needs_fork
@settings(max_examples=20)
@given(LEGS, st.integers(0, 2), st.sampled_from(["train", "train", "validation"]), st.booleans(), st.booleans())
def test_resume_chains_give_the_rows_of_one_pass(tdc, legs, epoch, split, shuffle, grouped):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dealing, "SHUFFLE_WINDOW", 25)
        patch.setattr(dealing, "BATCHES_PER_LENGTH_WINDOW", 4)
        check_chain(tdc, legs, epoch, split, shuffle=shuffle, group_by_length=grouped)


@needs_fork
@settings(max_examples=8)
@given(LEGS, st.integers(0, 2), st.booleans())
def test_resume_chains_of_packed_blocks(packed, legs, epoch, shuffle):
    check_chain(packed, legs, epoch, "train", shuffle=shuffle)


def test_prefetched_batches_do_not_count(tdc):
    legs = [(2, 4, 2, 2), (1, 5, 3, 3), (3, 2, 1, 0), (1, 7, 0, 1)]
    check_chain(tdc, legs, 1, "train", group_by_length=True)


def test_persistent_workers_follow_epochs_and_states(tdc):
    kept, reference = tdc.dataloader(batch_size=8, num_workers=2, persistent_workers=True), tdc.dataloader(batch_size=8)
    assert plain(kept) == plain(reference)
    start = plain(islice(at_epoch(kept, 1), 3))
    state = kept.state_dict()
    assert plain(at_epoch(kept, 2)) == plain(at_epoch(reference, 2))
    kept.load_state_dict(state)
    assert start + plain(kept) == plain(at_epoch(reference, 1)) == plain(at_epoch(kept, 1))


@pytest.mark.parametrize("leaves_the_loop", [False, True])
def test_a_state_from_the_end_goes_on_with_the_next_epoch(tdc, leaves_the_loop):
    loader, resumed = at_epoch(tdc.dataloader(batch_size=8), 1), tdc.dataloader(batch_size=3)
    count = len(list(loader))
    list(islice(at_epoch(loader, 1), count + leaves_the_loop))
    resumed.load_state_dict(loader.state_dict())
    passes = [ids(at_epoch(resumed, epoch)) for epoch in range(resumed.epoch, 3)]
    assert passes == [[], ids(at_epoch(loader, 2))]


def test_a_loaded_state_survives_being_saved_again(tdc):
    loader, resumed = at_epoch(tdc.dataloader(), 1), tdc.dataloader()
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert resumed.state_dict() == loader.state_dict()


def test_a_state_outlives_the_controller(kind, small, tmp_path):
    rows().to_csv(tmp_path / "rows.csv")
    first, second = (prepared(kind, small, tmp_path / "rows.csv", batch_size=size) for size in (16, 50))
    loader = first.dataloader(batch_size=8)
    start = ids(islice(loader, 2))
    first.save(tmp_path / "saved")
    for other in (second, kind.load(tmp_path / "saved", trust_code=True)):
        resumed = other.dataloader()
        resumed.load_state_dict(loader.state_dict())
        assert start + ids(resumed) == ids(first.dataloader())


def test_a_state_fits_although_an_augmentation_cannot_be_seeded(kind, small):
    def unseeded(text):
        return f"{text} {random.SystemRandom().random()}"

    loader, resumed = (prepared(kind, small, content_augmentations=unseeded).dataloader() for _ in range(2))
    start = numbers(islice(loader, 1))
    resumed.load_state_dict(loader.state_dict())
    assert start + numbers(resumed) == numbers(loader)


@pytest.mark.parametrize(
    "change",
    [
        {"inp": rows(160)},
        {"inp": rows().replace({"text": {"zipper": "button"}}, regex=True)},
        {"inp": rows()[::-1]},
        {"seed": 1},
        {"val_ratio": 0.3},
        {"filter_dict": {"keep": lambda keep: not keep}},
        {"content_augmentations": keyboard_typos(p=0.5)},
        {"content_transformations": str.upper},
        {"tokens": {"max_length": 8}},
        {"tokens": {"trn_size": 50}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_state_from_other_data_or_another_declaration_is_refused(kind, tdc, small, change):
    with pytest.raises(ValueError, match="other data or another declaration"):
        prepared(kind, small, **change).dataloader().load_state_dict(tdc.dataloader().state_dict())


def test_a_state_from_another_order_is_refused(tdc):
    state = tdc.dataloader().state_dict()
    for options in ({"shuffle": False}, {"group_by_length": True}):
        with pytest.raises(ValueError, match="shuffle=True and group_by_length=False"):
            tdc.dataloader(**options).load_state_dict(state)
    for broken in ({}, json.dumps(state), state | {"format": 99}, state | {"seen": -1}, state | {"epoch": "1"}):
        with pytest.raises(ValueError, match="not the state_dict"):
            tdc.dataloader().load_state_dict(broken)


def test_only_rows_that_are_handed_out_are_augmented(kind, small):
    transformed = []

    def note(text):
        transformed.append(int(text.split()[0]))
        return text

    tdc = prepared(kind, small, content_augmentations=note)
    loader, resumed = at_epoch(tdc.dataloader(batch_size=8), 1), tdc.dataloader(batch_size=4, rank=1, world_size=2)
    list(islice(loader, 7))
    resumed.load_state_dict(loader.state_dict())
    transformed.clear()
    handed_out = numbers(resumed)
    assert handed_out and transformed == handed_out


# Workers


@pytest.mark.parametrize(
    "options", [{}, {"rank": 1, "world_size": 3, "group_by_length": True}, {"split": "validation"}]
)
def test_batches_do_not_depend_on_workers(tdc, options):
    alone, shared = (plain(at_epoch(tdc.dataloader(batch_size=4, num_workers=n, **options), 1)) for n in (0, 3))
    assert alone == shared


def test_packed_batches_do_not_depend_on_workers(packed):
    assert plain(at_epoch(packed.dataloader(batch_size=4, num_workers=2), 1)) == plain(
        at_epoch(packed.dataloader(batch_size=4), 1)
    )


def test_batches_do_not_depend_on_the_controllers_processes(kind, tdc, small):
    loader = at_epoch(prepared(kind, small, num_proc=2).dataloader(batch_size=4), 1)
    assert plain(loader) == plain(at_epoch(tdc.dataloader(batch_size=4), 1))
    next(iter(loader))
    assert not multiprocessing.active_children()


def test_a_spawned_worker_takes_lambdas(small):
    ending = "!"
    tdc = prepared(TextDataControllerStreaming, small, content_transformations=lambda text: text + ending)
    options = {"collate_fn": lambda rows: [row["input_ids"] for row in rows]}
    spawned = tdc.dataloader(num_workers=1, multiprocessing_context="spawn", persistent_workers=True, **options)
    for epoch in range(2):
        assert list(at_epoch(spawned, epoch)) == list(at_epoch(tdc.dataloader(**options), epoch))


def test_ranks_do_not_share_their_workers_seeds(tdc):
    loaders = ranks(tdc, 2, num_workers=1, collate_fn=lambda rows: torch.rand(1).item())
    assert next(iter(loaders[0])) != next(iter(loaders[1]))


# A stream in the user's own DataLoader


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for part in range(3):
        rows()[50 * part : 50 * part + 50].to_json(folder / f"{part}.jsonl", orient="records", lines=True)
    return sorted(map(str, folder.iterdir()))


@pytest.fixture(scope="module", params=["one file", "a stream of files", "a stream of rows"])
def source(request, files):
    if request.param == "one file":
        return files[1]
    if request.param == "a stream of files":
        return datasets.IterableDataset.from_json(files)
    return datasets.Dataset.from_pandas(rows()).to_iterable_dataset(3).map(lambda row: row)


@pytest.fixture(scope="module")
def streaming(source, small):
    return prepared(TextDataControllerStreaming, small, source)


def test_workers_neither_repeat_nor_lose_a_row(streaming):
    num_workers = 4  # more than there are files
    own = DataLoader(streaming.main_ddict["train"], 8, num_workers=num_workers, collate_fn=streaming.collator)
    assert sorted(ids(own)) == sorted(map(tuple, stored(streaming, column="input_ids")))
    assert plain(streaming.dataloader(num_workers=num_workers)) == plain(streaming.dataloader())


@pytest.mark.parametrize(
    "change",
    [
        lambda stream: stream.map(lambda row: {"size": len(row["input_ids"])}),
        lambda stream: stream.take(21),
        lambda stream: stream.skip(5).filter(lambda row: row["n"] % 2),
        lambda stream: stream.shuffle(seed=0, buffer_size=10),
        lambda stream: stream.with_format("torch"),
        lambda stream: stream.shard(3, 1),
    ],
    ids=["map", "take", "skip and filter", "shuffle", "with_format", "shard"],
)
@pytest.mark.parametrize("source", ["a stream of files", "a stream of rows"], indirect=True)
def test_a_stream_can_be_changed_like_any_other(streaming, change):
    stream = change(streaming.main_ddict["train"])
    expected = [int(row["n"]) for row in stream]
    assert len(expected) == len(set(expected)) > 0
    assert sorted(numbers(DataLoader(stream, 8, num_workers=2, collate_fn=streaming.collator))) == sorted(expected)


def test_set_epoch_reaches_a_changed_stream_but_not_one_that_was_cut(small):
    def epoch(stream, number, **options):
        stream.set_epoch(number)
        return ids(DataLoader(stream, 1, collate_fn=tdc.collator, **options))

    tdc = prepared(TextDataControllerStreaming, small)
    taken, mapped = tdc.main_ddict["train"].take(9), tdc.main_ddict["train"].map(lambda row: row)
    assert epoch(taken, 2) == epoch(taken, 0)
    for number in range(2):
        assert sorted(epoch(mapped, number, num_workers=2)) == sorted(ids(at_epoch(tdc.dataloader(), number)))


@pytest.mark.parametrize("num_workers", [0, 2, 3])
def test_a_stream_can_be_split_by_node(small, num_workers):
    tdc = prepared(TextDataControllerStreaming, small)
    parts = (split_dataset_by_node(tdc.main_ddict["train"], rank, 2) for rank in range(2))
    loaders = (DataLoader(part, 8, num_workers=num_workers, collate_fn=tdc.collator) for part in parts)
    assert sorted(n for loader in loaders for n in numbers(loader)) == stored(tdc)


def test_a_source_that_is_split_by_node_is_not_dealt_again(small, files):
    part = split_dataset_by_node(datasets.IterableDataset.from_json(files), 0, 2)
    with pytest.raises(ValueError, match="split_dataset_by_node"):
        prepared(TextDataControllerStreaming, small, part).dataloader(rank=0, world_size=2)


def test_a_streams_own_state_resumes_it(streaming):
    stream, resumed = (streaming.main_ddict["train"].with_format(None) for _ in range(2))
    start = [row["n"] for row in islice(stream, 9)]
    resumed.load_state_dict(stream.state_dict())
    assert start + [row["n"] for row in resumed] == stored(streaming)


@pytest.mark.parametrize("of_rows", [False, True])
def test_validating_in_mid_epoch_loses_no_row(small, tmp_path, of_rows):
    frame = rows(6000)
    for part in range(3):
        frame[part::3].to_json(tmp_path / f"{part}.jsonl", orient="records", lines=True)
    stream = datasets.IterableDataset.from_json(sorted(map(str, tmp_path.iterdir())))
    stream = stream.map(lambda row: row) if of_rows else stream
    tdc = prepared(TextDataControllerStreaming, small, stream, content_augmentations=(), batch_size=1024)
    loader = tdc.dataloader(batch_size=512, shuffle=False)
    batches = iter(loader)
    seen = numbers(islice(batches, 1))
    loader.state_dict()
    seen += numbers(tdc.dataloader("validation", 512)) + numbers(batches)
    assert sorted(seen) == frame["n"][frame["keep"]].tolist()


# Padding


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("multiple", [None, 8])
def test_padding_is_the_tokenizers(kind, load_tokenizer, side, multiple):
    bert = copy.copy(load_tokenizer("google-bert/bert-base-uncased"))
    bert.padding_side = side
    frame = rows(20).assign(other=lambda frame: frame["text"][::-1].tolist())
    tdc = prepared(kind, bert, frame, text_pair="other", content_augmentations=(), filter_dict=None, val_ratio=None)
    for batch in plain(tdc.dataloader(batch_size=6, pad_to_multiple_of=multiple)):
        texts = frame.iloc[[int(n) for n in batch.pop("labels")]]
        assert batch == dict(bert(list(texts["text"]), list(texts["other"]), padding=True, pad_to_multiple_of=multiple))


def test_the_collator_makes_the_loaders_batches(tdc):
    own = DataLoader(tdc.main_ddict["validation"], 8, collate_fn=tdc.collator)
    for theirs, ours in zip(own, tdc.dataloader("validation", 8), strict=True):
        assert plain([theirs]) == plain([ours])
        assert [tensor.dtype for tensor in theirs.values()] == [tensor.dtype for tensor in ours.values()]


def test_a_replaced_split_keeps_its_labels(small):
    tdc = prepared(TextDataController, small, content_augmentations=())
    tdc.main_ddict["train"] = tdc.main_ddict["train"].select(range(0, 40, 2)).rename_column("label", "labels")
    assert sorted(numbers(tdc.dataloader(batch_size=4, group_by_length=True))) == sorted(stored(tdc))


def test_grouping_cuts_the_padding_of_the_reviews(kind, roberta, real_data):
    filters = {"Review Text": bool, "Department Name": bool}
    reviews = real_data / "Womens_Clothing_Reviews.csv"
    tdc = kind(reviews, "Review Text", "Department Name", filter_dict=filters, metadatas="Title", verbose=False)
    tdc.process_and_tokenize(roberta)
    masks = [batch["attention_mask"] for batch in tdc.dataloader(group_by_length=True)]
    assert 1 - sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks) < 0.15
    widths = [mask.shape[1] for mask in masks]
    assert abs(np.corrcoef(widths[:-1], widths[1:])[0, 1]) < 0.2


# Packing


def test_packed_blocks_are_the_tokenizers_ids_joined(kind, roberta, real_data):
    path = real_data / "wikitext-2-raw" / "wiki.valid.raw"
    lines = [line for line in path.read_text("utf-8").split("\n") if line.strip()]
    joined = [token for line in roberta(lines, verbose=False)["input_ids"] for token in line]
    tdc = kind(path, "text", filter_dict={"text": str.strip}, val_ratio=None, read_options={"format": "text"})
    tdc.process_and_tokenize(roberta, 128, shuffle_trn=False, pack=True)
    joined += [roberta.pad_token_id] * (-len(joined) % 128)
    expected = [joined[start : start + 128] for start in range(0, len(joined) - 127, 128)]
    assert stored(tdc, column="input_ids") == expected
    *whole, last = expected
    last = [token for token in last if token != roberta.pad_token_id]
    assert ids(tdc.dataloader(shuffle=False)) == list(map(tuple, [*whole, last]))
    assert Counter(map(len, ids(tdc.dataloader()))) == {128: len(whole), len(last): 1}


@pytest.mark.parametrize("mlm", [False, True])
def test_packed_blocks_feed_a_language_model_collator(packed, small, mlm):
    from transformers import DataCollatorForLanguageModeling

    collator = DataCollatorForLanguageModeling(small, mlm=mlm)
    expected = stored(packed, column="input_ids")[:16]
    ours = packed.dataloader(batch_size=16, shuffle=False, collate_fn=collator)
    for loader in (ours, DataLoader(packed.main_ddict["train"], 16, collate_fn=collator)):
        batch = next(iter(loader))
        scored = batch["labels"] != -100
        assert scored.any() and scored.all() != mlm
        assert torch.where(scored, batch["labels"], batch["input_ids"]).tolist() == expected


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"group_by_length": True}, {"num_workers": 2}])
@pytest.mark.parametrize("trn_size", [None, 700])
def test_a_stream_resumes_from_its_bookmark(options, trn_size, tmp_path, monkeypatch):
    monkeypatch.setattr(dealing, "SHUFFLE_WINDOW", 64)
    paths = [tmp_path / f"{part}.csv" for part in range(4)]
    for part, path in enumerate(paths):
        path.write_text(
            "text,n\n" + "".join(f"{'so ' * (n % 9)}{n},{n}\n" for n in range(150 * part, 150 * (part + 1)))
        )
    filtered = []

    def loader(**changes):
        tdc = TextDataControllerStreaming(
            paths,
            "text",
            "n",
            "regression",
            filter_dict={"n": lambda n: filtered.append(n) or n % 7},
            upsampling_list=[("n", lambda n: n % 2)] * 2,
            val_ratio=0.1,
            num_proc=1,
            verbose=False,
        )
        tdc.process_and_tokenize(vocab({"so": 1, "<pad>": 1, **{str(n): 1 for n in range(600)}}), trn_size=trn_size)
        return tdc.dataloader(batch_size=2, **options | changes)

    def numbers(batches):
        return [batch["labels"].tolist() for batch in batches]

    expected, found, state = numbers(loader()), [], None
    for count in (32, 150, 1, 120, None):
        resumed = loader() if count is None else loader(num_workers=0)
        if state:
            resumed.load_state_dict(json.loads(json.dumps(state)))
        filtered.clear()
        found += numbers(islice(resumed, count))
        state = resumed.state_dict()
    assert found == expected
    assert state["bookmark"][0] > 0 and len(set(filtered)) < 450
    if trn_size or options.get("shuffle") is False:  # the others draw from all files
        assert state["bookmark"][3] > 0
        assert all(n >= 150 for n in filtered)
