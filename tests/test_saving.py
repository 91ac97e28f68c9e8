"""A saved controller comes back whole, from this release and from every earlier format."""

import errno
import json
import os
import pickle
import shutil
from pathlib import Path

import pandas as pd
import pytest
from processes import finish, start
from transformers import AutoTokenizer

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.core.base.shelf import Shelf
from that_nlp_library.core.storage import saving as store
from that_nlp_library.text_augmentation import keyboard_typos, sometimes
from that_nlp_library.text_transformation import normalize_text

FIXTURES = Path(__file__).parent / "fixtures"
FRAME = pd.DataFrame({"text": [f"A lovely dress, number {n}" for n in range(20)], "kind": ["b", "a"] * 10})
FRAME["stars"] = 4


@pytest.fixture(scope="module")
def tokenizer():
    return TextDataController.load(FIXTURES / "format_1").tokenizer


def controller(tokenizer, kind=TextDataController, inp=FRAME, **arguments):
    steps = {"content_transformations": [normalize_text, str.lower], "content_augmentations": keyboard_typos()}
    tdc = kind(inp, "text", ["kind", "stars"], ["classification", "regression"], verbose=False, **steps | arguments)
    tdc.process_and_tokenize(tokenizer, max_length=32)
    return tdc


def epoch(tdc, number):
    loader = tdc.dataloader(batch_size=4)
    loader.set_epoch(number)
    return [batch["input_ids"].tolist() for batch in loader]


def test_format_1():
    tdc = TextDataController.load(FIXTURES / "format_1")
    expected = json.loads((FIXTURES / "format_1.json").read_text(encoding="utf-8"))
    assert {name: split.to_list() for name, split in tdc.main_ddict.items()} == expected["rows"]
    assert (tdc.label_lists, tdc.seed, tdc.max_length) == ([["Dresses", "Tops"], []], 7, 24)
    assert tdc.prepare_test_dataset_from_raws("So SOFT, so warm")[0] == expected["new row"]
    assert sum(map(len, epoch(tdc, 1))) == len(expected["rows"]["train"])


def test_a_round_trip_without_code(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    tokenizer.padding_side = tokenizer.truncation_side = "left"
    tokenizer.add_tokens(["lovely dress"])
    tdc = controller(
        tokenizer, label_tfm_dict={"kind": str.upper}, filter_dict={"text": bool}, stratify_cols="kind", seed=None
    )
    tdc.save(tmp_path)
    loaded = TextDataController.load(tmp_path)
    assert not list(tmp_path.rglob("*.pkl"))
    for name, split in tdc.main_ddict.items():
        assert (loaded.main_ddict[name].to_list(), loaded.main_ddict[name].features) == (
            split.to_list(),
            split.features,
        )
    assert (loaded.seed, loaded.id2label, epoch(loaded, 3)) == (tdc.seed, tdc.id2label, epoch(tdc, 3))
    loaded.dataloader().load_state_dict(tdc.dataloader().state_dict())
    loaded.save(tmp_path)  # over the files that it is reading
    assert epoch(TextDataController.load(tmp_path), 3) == epoch(loaded, 3)


def test_inference_needs_no_training_code(tmp_path, tokenizer):
    tdc = controller(tokenizer, content_augmentations=sometimes(lambda text: text[::-1], 0.5))
    tdc.save(tmp_path / "all")
    tdc.save(tmp_path / "lean", data=False)
    with pytest.raises(ValueError, match=r"<lambda>.*trust_code=True"):
        TextDataController.load(tmp_path / "all")
    assert epoch(TextDataController.load(tmp_path / "all", trust_code=True), 1) == epoch(tdc, 1)
    assert not list((tmp_path / "lean").rglob("*.arrow"))
    for lean in (TextDataController.load(tmp_path / "lean"), TextDataController.load(tmp_path / "all", data=False)):
        assert lean.prepare_test_dataset(FRAME).to_list() == tdc.prepare_test_dataset(FRAME).to_list()
        with pytest.raises(ValueError, match="without data"):
            lean.dataloader()


def test_stored_code_does_not_run_untrusted(tmp_path, tokenizer, monkeypatch):
    controller(tokenizer, filter_dict={"stars": lambda stars: stars > 1}).save(tmp_path)
    monkeypatch.setattr(pickle, "loads", lambda data: pytest.fail("stored code was opened"))
    with pytest.raises(ValueError, match="runs that code"):
        TextDataController.load(tmp_path)


def test_a_stream_over_files_streams_again(tmp_path, tokenizer):
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    tdc = controller(tokenizer, TextDataControllerStreaming, tmp_path / "rows.csv")
    tdc.save(tmp_path / "saved")
    assert epoch(TextDataControllerStreaming.load(tmp_path / "saved"), 2) == epoch(tdc, 2)
    eager = TextDataController.load(tmp_path / "saved")
    assert eager.prepare_test_dataset(FRAME).to_list() == tdc.prepare_test_dataset(FRAME).to_list()


def test_an_interrupted_save_leaves_the_earlier_one(tmp_path, tokenizer, monkeypatch):
    first = controller(tokenizer, seed=1)
    first.save(tmp_path)

    def killed():
        store.flush_to_disk = lambda folder: os._exit(9)
        TextDataController.load(FIXTURES / "format_1").save(tmp_path)

    def no_room(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert finish(start(killed)) == 9
    monkeypatch.setattr(Shelf, "put", no_room)
    with pytest.raises(OSError, match="No space left"):
        controller(tokenizer, seed=2).save(tmp_path)
    assert epoch(TextDataController.load(tmp_path), 1) == epoch(first, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": store.FORMAT + 1}, "upgrade"), ({"parts": "../elsewhere"}, "damaged"), (None, "damaged")],
)
def test_folders_that_cannot_be_read(change, message, tmp_path):
    manifest = shutil.copytree(FIXTURES / "format_1", tmp_path / "copy") / "controller.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change) if change else "{")
    with pytest.raises(ValueError, match=message):
        TextDataController.load(manifest.parent)
    with pytest.raises(FileNotFoundError, match="not a saved controller"):
        TextDataController.load(tmp_path)
