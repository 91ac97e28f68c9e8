"""Saves, loader states and pickles that each release wrote still open, and give the rows that they gave then.

Only public names are used here, so that moving the library's inner modules never calls for a change to this file.
"""

import json
import pickle
import sys
from itertools import islice
from pathlib import Path

import datasets
import pytest
from fixtures.format_2 import write as format_2
from fixtures.format_3 import write as format_3
from fixtures.released_1 import write as released
from fixtures.released_2 import write as released_2
from processes import finish, start

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.vocab import Vocab

FOLDER = Path(__file__).parent / "fixtures" / "released_1"
SAVES, STATES, STEPS, WORDS = (
    json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8")) for name in ("saves", "states", "steps", "words")
)
RAW = {"compare": "raw"}
BYTECODE = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="it depends on the bytecode of Python 3.11")


def cases(names):
    return [pytest.param(name, marks=[BYTECODE] if name.endswith("_code") else []) for name in names]


@pytest.fixture(autouse=True)
def in_the_folder(monkeypatch):
    monkeypatch.chdir(FOLDER)


def resumed(loader, state):
    loader.load_state_dict(state)
    return released.batches(loader)


def assert_infers(tdc, expected):
    found = released.inference(tdc)
    assert found == {key: expected[key] for key in found}


@pytest.mark.parametrize("name", cases(released.SAVES))
def test_a_save(name):
    kind = TextDataControllerStreaming if name == "stream" else TextDataController
    trust_code, expected = name.endswith("_code") or name == "nlpaug", SAVES[name]
    tdc = kind.load(f"saves/{name}", trust_code=trust_code)
    assert released.splits(tdc.main_ddict) == expected["rows"]
    assert released.mid_epoch(tdc.dataloader(batch_size=4))["rest"] == expected["rest"]
    assert_infers(tdc, expected)
    assert_infers(kind.load(f"saves/{name}", data=False, trust_code=trust_code), expected)
    assert resumed(tdc.dataloader(batch_size=4), expected["state"]) == expected["rest"]


def test_a_prepared_folder(tmp_path):
    shards = datasets.load_dataset(str(FOLDER / "saves" / "prepared"), cache_dir=str(tmp_path))
    assert released.splits(shards) == SAVES["prepared"]["rows"]
    assert_infers(TextDataController.load("saves/prepared"), SAVES["prepared"])


@pytest.mark.parametrize("name", cases(released.STATES))
@pytest.mark.parametrize("kind", released.KINDS)
def test_a_loader_state(kind, name, monkeypatch):
    expected = STATES[f"{kind}-{name}"]
    if name in ("built_in", "lambdas_code", "options"):  # cleaning, or a pair, now makes another split
        with pytest.raises(ValueError, match="compare='raw'"):
            resumed(released.state_loader(kind, name), expected["state"])
        monkeypatch.setitem(released.STATES, name, lambda declared=released.STATES[name]: declared() | RAW)
    assert resumed(released.state_loader(kind, name), expected["state"]) == expected["rest"]


@pytest.mark.parametrize("kind", released.KINDS)
def test_a_state_of_another_declaration_is_refused(kind):
    with pytest.raises(ValueError, match="another declaration"):
        released.state_loader(kind, "plain").load_state_dict(STATES[f"{kind}-built_in"]["state"])


@pytest.fixture(scope="module")
def long_texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(FOLDER)
        released.write_long_texts(folder)
    return folder


@pytest.mark.parametrize("name", released.LONG_STOPS)
def test_a_state_at_the_edge_of_a_shuffle_window(name, long_texts):
    rest = resumed(released.long_loader(long_texts), STATES[name]["state"])
    assert released.hash_of(rest) == STATES[name]["rest"]


def in_a_fresh_process(work, tmp_path):
    """What `work` returns in a process that has imported nothing of the library. It must not refer to this module."""
    result = tmp_path / "result.json"

    def run():
        assert not [name for name in sys.modules if name.startswith("that_nlp_library")]
        result.write_text(json.dumps(work()))

    assert finish(start(run)) == 0
    return json.loads(result.read_text())


def from_each_release(file, use, tmp_path):
    """What `use` gives for the pickle `file`, which must be the same for each release that wrote it."""
    paths = [FOLDER.parent / release / "pickles" / file for release in ("released_1", "released_2")]
    first, second = in_a_fresh_process(lambda: [use(path) for path in paths], tmp_path)
    assert first == second
    return first


@pytest.mark.parametrize("name", cases(STEPS))
def test_a_pickled_step(name, tmp_path):
    texts, keywords = released.TEXTS, STEPS[name]["keywords"]

    def outputs(path):
        steps = pickle.loads(path.read_bytes())
        return [[step(text, **given) for text in texts] for step, given in zip(steps, keywords, strict=True)]

    assert from_each_release(f"{name}.pkl", outputs, tmp_path) == STEPS[name]["outputs"]


def test_a_pickled_vocab(tmp_path):
    texts = released.TEXTS

    def outputs(path):
        words = pickle.loads(path.read_bytes())
        return {"tokens": words.get_itos(), "ids": words.as_tokenizer().encode_batch(texts)}

    assert from_each_release("vocab.pkl", outputs, tmp_path) == WORDS["vocab"]


def test_a_pickled_word_tokenizer(tmp_path):
    texts = released.TEXTS

    def outputs(path):
        return pickle.loads(path.read_bytes()).encode_batch(texts)

    assert from_each_release("word_tokenizer.pkl", outputs, tmp_path) == WORDS["vocab"]["ids"]


def test_a_pipeline_saved_by_torch(tmp_path):
    texts = released.TEXTS

    def outputs(path):
        import torch

        pipeline = torch.load(path, weights_only=False)
        return [[pipeline(text).tolist() for text in texts], pipeline.as_tokenizer().encode_batch(texts)]

    assert from_each_release("pipeline.pt", outputs, tmp_path) == [WORDS["vocab"]["ids"]] * 2


def test_a_saved_vocab():
    words = Vocab.load("vocab.json")
    assert {"tokens": words.get_itos(), "ids": words.as_tokenizer().encode_batch(released.TEXTS)} == WORDS["vocab"]


@pytest.mark.parametrize("name", format_2.CASES)
def test_a_save_and_a_state_of_format_2(name, monkeypatch):
    monkeypatch.chdir(FOLDER.parent / "format_2")
    expected = json.loads(Path("expected.json").read_text(encoding="utf-8"))[name]
    assert format_2.seen(format_2.kind_of(name).load(name), expected["state"]) == expected["seen"]


@pytest.fixture
def expected_2(monkeypatch):
    monkeypatch.chdir(FOLDER.parent / "released_2")
    return json.loads(Path("expected.json").read_text(encoding="utf-8"))


def rest_after(state, tdc):
    loader = tdc.dataloader(batch_size=2)
    loader.load_state_dict(state)
    return released_2.batches(loader)


@pytest.mark.parametrize("name", released_2.SAVED_STREAMS)
def test_a_saved_stream_of_format_2(name, expected_2):
    expected, tdc = expected_2[f"streaming-{name}"], TextDataControllerStreaming.load(f"streams/{name}")
    assert released_2.model_rows(tdc.main_ddict) == expected["rows"]
    assert rest_after(expected["state"], tdc) == expected["rest"]


@pytest.mark.parametrize("name", released_2.PREPARED)
def test_a_prepared_folder_of_format_2(name, expected_2, tmp_path):
    shards = datasets.load_dataset(f"prepared/{name}", cache_dir=str(tmp_path))
    assert released_2.model_rows(shards) == expected_2[f"prepared/{name}"]


# Where a new default selects other rows: the arguments that give the old ones, or None if the epoch must start afresh.
OTHER_ROWS = {"cleaning_makes_copies": RAW, "pairs": RAW, "long_chats": RAW, "test_set": {"check_test_leak": False}}
OTHER_ROWS |= dict.fromkeys(["pairs_cleaned", "twins", "digits", "lonely", "mix", "streaming-sorted_limited"])


@pytest.mark.parametrize("name", released_2.CASES)
@pytest.mark.parametrize("kind", released_2.KINDS)
def test_a_loader_state_of_format_2(kind, name, expected_2):
    expected, tokenizer = expected_2[f"{kind}-{name}"], released_2.load_tokenizer()
    tdc = released_2.controller(kind, name, tokenizer)
    if (arguments := OTHER_ROWS.get(name, OTHER_ROWS.get(f"{kind}-{name}", {}))) != {}:
        with pytest.raises(ValueError, match=r"compare='raw', check_test_leak=False.*set_epoch\(1\)"):
            rest_after(expected["state"], tdc)
        if arguments is None:
            return
        tdc = released_2.controller(kind, name, tokenizer, **arguments)
    assert rest_after(expected["state"], tdc) == expected["rest"]


@pytest.mark.parametrize("name", ["balance_up", "tags", "packed_text"])
@pytest.mark.parametrize("kind", released_2.KINDS)
def test_an_older_epoch_can_be_left_again_and_the_next_is_new(kind, name, expected_2):
    expected, tdc = expected_2[f"{kind}-{name}"], released_2.controller(kind, name, released_2.load_tokenizer())
    older, new = tdc.dataloader(batch_size=2), tdc.dataloader(batch_size=2)
    older.load_state_dict(expected["state"])
    assert released_2.batches(islice(older, 3)) == expected["rest"][:3]
    assert rest_after(json.loads(json.dumps(older.state_dict())), tdc) == expected["rest"][3:]
    for loader in older, new:
        loader.set_epoch(2)
    assert released_2.batches(older) == released_2.batches(new)


@pytest.fixture
def expected_3(monkeypatch):
    monkeypatch.chdir(FOLDER.parent / "format_3")
    return json.loads(Path("expected.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("folder", [*format_3.SAVES, *(f"prepared/{name}" for name in format_3.PREPARED)])
def test_a_folder_and_a_state_of_format_3(folder, expected_3):
    expected = expected_3[folder]
    assert format_3.seen(format_3.load(folder), folder, expected["state"]) == expected["seen"]


@pytest.mark.usefixtures("needs_text_trainer")
def test_a_saved_model_with_two_heads(expected_3):
    assert format_3.stars_by("two_heads") == pytest.approx(expected_3["two_heads"], abs=1e-5)
