"""The cache hits when nothing changed, and only then."""

import copy
import errno
import functools
import importlib
import os
import signal
import sys
import threading

import datasets
import pandas as pd
import pyarrow
import pytest
from processes import finish, start

from that_nlp_library import TextDataController
from that_nlp_library.core.base import shelf
from that_nlp_library.core.controller import memory_rows
from that_nlp_library.core.storage import cache
from that_nlp_library.text_augmentation import keyboard_typos


@pytest.fixture
def entries(tmp_path, monkeypatch, no_cache):
    """The finished entries in a cache of this test's own."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    datasets.enable_caching()
    return lambda: [path for path in cache.cache_folder().glob("*") if path.suffix != ".partial"]


@pytest.fixture
def csv(tmp_path):
    path = tmp_path / "reviews.csv"
    path.write_text("text,kind\n" + "".join(f"lovely review {n},{'ab'[n % 2]}\n" for n in range(30)) + ",a\n")
    return path


def texts(inp, tokenizer=None, options=None, **arguments):
    arguments = {"filter_dict": {"text": lambda text: text is not None}, "verbose": False} | arguments
    tdc = TextDataController(inp, "text", "kind", **arguments)
    splits = tdc.process_and_tokenize(tokenizer, **options or {}) if tokenizer else tdc.do_all_preprocessing()
    return {name: split.to_list() for name, split in splits.items()}, tdc.dropped, tdc.label_lists


def in_new_process(work):
    folder = datasets.config.HF_DATASETS_CACHE

    def with_cache():
        datasets.config.HF_DATASETS_CACHE = folder
        datasets.enable_caching()
        work()

    return start(with_cache)


def test_a_hit_in_a_new_process(entries, csv, roberta, monkeypatch):
    steps = {"content_transformations": lambda text: text + "!", "content_augmentations": keyboard_typos()}
    racers = [in_new_process(lambda: texts(csv, "FacebookAI/roberta-base", **steps)) for _ in range(2)]
    assert [finish(racer) for racer in racers] == [0, 0]
    assert len(list(cache.cache_folder().iterdir())) == 1
    with monkeypatch.context() as patch:
        patch.setattr(memory_rows, "_compute", None)
        hit = texts(csv, roberta, **steps)
    datasets.disable_caching()
    assert hit == texts(csv, roberta, **steps)


def test_every_change_misses(entries, csv, roberta):
    with_token, left = copy.deepcopy(roberta), copy.copy(roberta)
    with_token.add_tokens(["review 1"])
    left.truncation_side = "left"
    variants = [{}, {"seed": 1}, {"val_ratio": 0.3}, {"class_names_predefined": ["b", "a"]}]
    variants += [{"content_augmentations": keyboard_typos(p=p)} for p in (0.5, 0.6)]
    variants += [{"content_transformations": lambda text, end=end: text + end} for end in "!?"]
    variants += [{"tokenizer": tokenizer} for tokenizer in (roberta, with_token, left)]
    variants += [{"tokenizer": roberta, "options": o} for o in ({"max_length": 4}, {"shuffle_trn": False})]
    for count, variant in enumerate(variants, 1):
        assert texts(csv, **variant) == texts(csv, **variant)
        assert len(entries()) == count


def test_changed_data_misses(entries, csv):
    before, stamp = texts(csv), csv.stat()
    frame = pd.read_csv(csv)
    assert texts(frame) == texts(datasets.Dataset.from_pandas(frame)) == before
    csv.write_text(csv.read_text().replace("lovely", "shabby"))
    os.utime(csv, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))  # the same size and time
    frame = pd.read_csv(csv)
    assert texts(csv) == texts(frame) == texts(datasets.Dataset.from_pandas(frame)) != before


def test_a_changed_helper_in_the_users_module_misses(entries, csv, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for method in ("upper", "title"):
        source = f"def helper(text): return text.{method}()\ndef clean(text): return helper(text)\n"
        (tmp_path / "my_cleaning.py").write_text(source)
        importlib.invalidate_caches()
        module = importlib.reload(importlib.import_module("my_cleaning"))
        text = texts(csv, content_transformations=module.clean)[0]["train"][0]["text"]
        assert text == getattr(text, method)()


def read_plainly(folder):
    return (folder / "end.txt").read_text() if (folder / "end.txt").exists() else ""


def read_all(folder):
    return "".join(path.read_text() for path in folder.iterdir())


@pytest.mark.parametrize(("read", "num_proc"), [(read_plainly, 1), (read_plainly, 2), (read_all, 1)])
def test_the_cache_follows_a_file_that_a_function_reads(entries, csv, tmp_path, monkeypatch, read, num_proc):
    (folder := tmp_path / "words").mkdir()
    steps = {"content_transformations": lambda text: text + read(folder), "num_proc": num_proc, "batch_size": 2}
    for end in "!?":
        (folder / ("end.txt" if read is read_plainly else str(ord(end)))).write_text(end)
        made = texts(csv, **steps)
        assert made[0]["train"][0]["text"].endswith(read(folder))
        with monkeypatch.context() as patch:
            patch.setattr(memory_rows, "_compute", None)
            assert texts(csv, **steps) == made


def test_a_file_that_is_read_unseen_or_remembered(entries, csv, tmp_path):
    path = str(tmp_path / "end.txt")
    remembered = functools.cache(lambda: pyarrow.OSFile(path).read().decode())
    step = {"content_transformations": lambda text: text + remembered()}
    for end in "!?":
        (tmp_path / "end.txt").write_text(end)
        texts(csv, **step)  # the second time, with the old text in memory
        remembered.cache_clear()
        assert texts(csv, **step)[0]["train"][0]["text"].endswith(end)


def test_a_file_that_a_function_only_writes_costs_no_hit(entries, csv, tmp_path):
    (log := tmp_path / "log.txt").write_text("")

    def logged(text):
        with log.open("a") as file:
            file.write(".")
        return text

    texts(csv, content_transformations=logged)
    calls = log.read_text()
    texts(csv, content_transformations=logged)
    assert log.read_text() == calls != ""


def test_what_cannot_be_fingerprinted_runs_again(entries, csv):
    lock = threading.Lock()
    with pytest.warns(UserWarning, match="not cached"):
        texts(csv, content_transformations=lambda text: text + str(lock.locked()))
    assert entries() == []


def test_disabled_caching_writes_nothing(entries, csv):
    datasets.disable_caching()
    texts(csv)
    assert not cache.cache_folder().exists()


def test_a_damaged_entry_is_made_again(entries, csv):
    expected = texts(csv)
    train = next(entries()[0].glob("*.arrow"))
    train.write_bytes(train.read_bytes()[:-8])
    assert texts(csv) == expected == texts(csv)


def test_a_full_disk_leaves_no_entry(entries, csv, monkeypatch):
    write = shelf._Hashing.write

    def no_room(sink, data):
        write(sink, data)
        if ".partial" in sink.file.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shelf._Hashing, "write", no_room)
    with pytest.warns(UserWarning, match="No space left"):
        assert len(texts(csv)[0]["train"]) > 0
    assert list(cache.cache_folder().iterdir()) == []


def test_a_kill_leaves_no_entry(entries, csv):
    def killed():
        cache.write_index = lambda *_: os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        texts(csv)

    assert finish(in_new_process(killed)) != 0
    assert (entries(), len(list(cache.cache_folder().iterdir()))) == ([], 1)


def test_the_cache_is_bounded(entries, csv, monkeypatch):
    monkeypatch.setenv("THAT_NLP_CACHE_GB", "0")
    for seed in range(3):
        texts(csv, seed=seed)
    assert len(entries()) == 1
