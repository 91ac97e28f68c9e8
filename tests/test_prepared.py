"""Training from the folder that `prepare` wrote. The eager controller is the reference."""

import json
import multiprocessing
import shutil
import threading
from contextlib import nullcontext
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path

import datasets
import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from fixtures.released_2 import write as released_2
from huggingface_hub import DatasetCard
from transformers import AutoTokenizer

from that_nlp_library import Mix, TextDataController, TextDataControllerStreaming, tasks
from that_nlp_library.core.controller.scored_rows import scored_rows
from that_nlp_library.core.plan.plan import encoder_for
from that_nlp_library.core.prepare.prepare import folder_for, prepare
from that_nlp_library.core.select.executors import Inline
from that_nlp_library.core.storage import mapped_splits

pytestmark = pytest.mark.filterwarnings("ignore::that_nlp_library.errors.DataWarning")
FIXTURES = Path(__file__).parent / "fixtures"
KINDS = TextDataController, TextDataControllerStreaming
FILES = ["a.jsonl", "b.jsonl"]
LABELLED = released_2.LABELLED
CHAT = {"task": tasks.Chat(chat_template=released_2.TEMPLATE)}
MIX = {"inp": Mix(FILES, [1, 3], stop="all")}
CASES = {
    "classes": (LABELLED | {"content_transformations": str.upper, "test_ratio": 0.2}, {}),
    "heads": (LABELLED | {"label_names": ["kind", "group"], "sup_types": ["classification", "regression"]}, {}),
    "multilabel": (LABELLED | {"label_names": "tags", "sup_types": "multilabel"}, {}),
    "class_windows": (LABELLED, {"max_length": 12, "stride": 2}),
    "balanced": (LABELLED | {"balance": "up"}, {}),
    "mix": (LABELLED | MIX, {}),
    "texts": ({"task": tasks.Texts("text", "linked")}, {}),
    "seq2seq": ({"task": tasks.Seq2Seq("text", "kind", max_unknown=1)}, {}),
    "tags": ({"task": tasks.TokenTags()}, {"max_length": 12}),
    "mixed_spans": ({"task": tasks.Spans()} | MIX, {"max_length": 12}),
    "chats": (CHAT, {"max_length": 128}),
    "packed_text": ({"main_text": "text"}, {"max_length": 32, "pack": True}),
    "mixed_packed_chats": (CHAT | MIX, {"max_length": 128, "pack": "whole"}),
}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(FIXTURES / "released_1/tokenizer", eos_token="[SEP]")


@pytest.fixture
def made(tmp_path, monkeypatch, tokenizer):
    """Prepares a case into `out`, and returns the eager controller of the same declaration."""
    monkeypatch.chdir(tmp_path)
    lines = (FIXTURES / "released_2/rows.jsonl").read_text("utf-8").splitlines(keepends=True)
    Path("a.jsonl").write_text("".join(lines[:-12]), "utf-8")
    Path("b.jsonl").write_text("".join(lines[-12:]), "utf-8")

    def make(name="classes", out="out"):
        declaration, options = CASES[name]
        tdc = TextDataController(**{"inp": FILES, "num_proc": 1, "verbose": False} | declaration)
        encoder = encoder_for(tdc._rows.spec, tokenizer, **options)
        prepare(tdc._rows, encoder, folder_for(tdc._rows, out, True), nullcontext(Inline()))
        tdc.process_and_tokenize(tokenizer, shuffle_trn=False, **options)
        return tdc

    return make


def plain(value):
    return json.dumps(value, sort_keys=True, default=torch.Tensor.tolist)


def batches(tdc, split="train", epoch=0, **options):
    loader = tdc.dataloader(split, 3, **options)
    loader.set_epoch(epoch)
    return list(map(plain, loader))


@pytest.mark.parametrize("name", CASES)
def test_everything_is_as_in_the_eager_controller(made, name):
    eager = made(name)
    written = datasets.load_dataset("out", cache_dir="cache")
    for kind in KINDS:
        loaded = kind.load("out")
        assert list(loaded.main_ddict) == list(written) == list(eager.main_ddict)
        for split, rows in eager.main_ddict.items():
            assert list(loaded.main_ddict[split]) == list(rows) == list(written[split])
            assert loaded.main_ddict[split].features == rows.features
            for options in ({}, {"epoch": 1, "rank": 1, "world_size": 3}, {"group_by_length": True}):
                assert batches(loaded, split, **options) == batches(eager, split, **options)
            if "packed" not in name:
                numbers = range(-1, len(rows), 5)
                assert [loaded.origin(n, split) for n in numbers] == [eager.origin(n, split) for n in numbers]
        assert loaded.dropped == eager.dropped
        assert plain(loaded.class_weights) == plain(eager.class_weights)
    shutil.rmtree("out/__selected")  # as in a folder of an earlier release
    assert plain(TextDataController.load("out").class_weights) == plain(eager.class_weights)
    TextDataController.load("out").save("saved")
    assert plain(TextDataController.load("saved").class_weights) == plain(eager.class_weights)


def test_a_state_resumes_on_another_world_size_in_a_copy(made):
    made("mixed_packed_chats")
    shutil.copytree("out", "copy")
    loader = TextDataController.load("out").dataloader(batch_size=1, rank=1, world_size=2)
    list(islice(loader, 3))
    whole = list(map(plain, TextDataController.load("out").dataloader(batch_size=1)))
    for rank in range(3):
        resumed = TextDataControllerStreaming.load("copy").dataloader(batch_size=1, rank=rank, world_size=3)
        resumed.load_state_dict(loader.state_dict())
        rest = list(map(plain, resumed))
        assert len(rest) == -(-(len(whole) - 6) // 3) > 1
        assert rest[:-1] == whole[6 + rank :: 3][: len(rest) - 1]
    made("chats", "other")
    with pytest.raises(ValueError, match="other data"):
        TextDataController.load("other").dataloader().load_state_dict(loader.state_dict())


def without_addresses(text):
    return text.replace("ana@example.org", "ADDRESS") + "!"


class Copying(tasks.CustomTask):
    inputs = "text"

    def encode(self, rows, tokenizer):
        return {"input_ids": tokenizer(rows["text"])["input_ids"]}


HIDING = {
    "pairs": {"main_text": "text", "text_pair": "other", "label_names": "kind", "metadatas": "kind_of_shop"},
    "seq2seq": {"task": tasks.Seq2Seq("text", "kind", max_unknown=1)},
    "lists": {"task": tasks.Texts("text", "many", samples={"many": 2})},
    "chats": CHAT,
    "completions": {"task": tasks.Completion("text", "kind")},
    "preferences": {"task": tasks.Preference("text", "kind", "kind_of_shop")},
    "custom": {"task": Copying()},
}


@pytest.mark.parametrize("name", HIDING)
def test_what_a_step_takes_out_is_nowhere_in_the_folder(made, monkeypatch, name):
    texts = [f"soft coat {n % 25} of ana@example.org" for n in range(30)]
    kinds = ["coat", "top"] * 15
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "yes"}] for text in texts]
    rows = {"text": texts, "other": texts[::-1], "many": [[text] * 3 for text in texts], "messages": chats}
    pd.DataFrame(rows | {"kind": kinds, "kind_of_shop": "web"}).to_json("mail.jsonl", orient="records", lines=True)
    declaration = HIDING[name] | {"inp": "mail.jsonl", "content_transformations": without_addresses}
    monkeypatch.setitem(CASES, "hiding", (declaration, {"max_length": 128}))
    eager = made("hiding")
    stored = [pa.ipc.open_stream(path).read_all() for path in Path("out/__selected").rglob("*.arrow")]
    stored += [pq.read_table(path) for path in Path("out").rglob("*.parquet")]
    assert "ana@" not in str([table.to_pylist() for table in stored]) + Path("out/report.html").read_text("utf-8")
    for kind in KINDS:
        loaded = kind.load("out", trust_code=True)
        (portion,) = scored_rows(loaded._rows, "validation").portions(100)
        assert portion.finished.to_pylist() == eager.main_ddict["validation"].data.table.to_pylist()
        assert "ADDRESS!" in str(loaded.explain(0, "validation"))
    if name == "pairs":
        logits = [[1.0, 0.0]] * len(portion.finished)
        assert loaded.evaluate(logits).metrics == eager.evaluate(logits).metrics
        assert loaded.evaluate(logits).mistakes()["text"].str.endswith("ADDRESS!").all()
        assert loaded.predict(logits, "validation").equals(eager.predict(logits, "validation"))


def test_held_out_rows_keep_their_text_and_train_does_not(made):
    eager, loaded = made("heads"), TextDataController.load("out")
    assert str(loaded.explain(0, "validation")) == str(eager.explain(0, "validation"))
    with pytest.raises(ValueError, match="raw text of train"):
        loaded.explain(0)
    with pytest.raises(ValueError, match=r"report\.html"):
        loaded.report()


def test_a_changed_split_is_fed_and_saved(made):
    made()
    loaded = TextDataController.load("out")
    loaded.save("whole")
    assert batches(TextDataController.load("whole")) == batches(loaded)
    loaded.main_ddict["train"] = loaded.main_ddict["train"].select(range(4))
    assert len(batches(loaded)) == 2
    with pytest.raises(ValueError, match="was replaced"):
        loaded.origin(0)


def test_the_card_has_the_splits_and_their_rows(made):
    eager = made()
    splits = DatasetCard.load("out/README.md").data["dataset_info"]["splits"]
    assert {split["name"]: split["num_examples"] for split in splits} == eager.main_ddict.num_rows
    some = datasets.load_dataset("out", data_files="train/000000-000000000000.parquet", cache_dir="cache")
    assert 0 < len(some["train"]) < len(eager.main_ddict["train"])
    with open("out/README.md", "a") as card:
        card.write("My notes.")
    eager = made("mix")
    assert DatasetCard.load("out/README.md").text.endswith("My notes.")
    assert datasets.load_dataset("out", cache_dir="cache").num_rows == eager.main_ddict.num_rows
    Path("out/README.md").unlink()
    assert datasets.load_dataset("out", cache_dir="cache").num_rows == eager.main_ddict.num_rows


@pytest.mark.parametrize("kind", KINDS)
def test_inference_needs_no_shard_and_training_needs_all(made, kind):
    expected = made().prepare_test_dataset_from_raws("soft")[0]
    first, last = sorted(Path("out/train").iterdir())
    for damage, message in ((partial(shutil.copy, first, last), "not as it was written"), (last.unlink, "is missing")):
        damage()
        loaded = kind.load("out")
        assert loaded.prepare_test_dataset_from_raws("soft")[0] == expected
        with pytest.raises(ValueError, match=f"{last.name} .*{message}"):
            batches(loaded)
    assert kind.load("out", data=False).main_ddict is None
    for split in ("train", "validation", "test"):
        shutil.rmtree(f"out/{split}")
    assert kind.load("out").main_ddict is None


def test_shards_are_not_those_of_another_controller_saved_beside_them(made):
    made()
    made("tags", "other").save("out", data=False)
    assert TextDataController.load("out").main_ddict is None


def test_a_folder_at_a_url(made, tmp_path):
    eager = made("tags")
    fsspec.filesystem("memory").put("out", f"/{tmp_path.name}", recursive=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            for url in (f"memory://{tmp_path.name}", f"http://127.0.0.1:{server.server_port}/out/?token=secret"):
                loaded = TextDataControllerStreaming.load(url)
                assert list(loaded.main_ddict["train"]) == list(eager.main_ddict["train"])
                assert batches(loaded) == batches(eager)
                assert loaded.origin(3) == eager.origin(3)
            shutil.rmtree("out/__selected")
            assert batches(TextDataController.load(url)) == batches(eager)
        finally:
            server.shutdown()
            fsspec.filesystem("memory").rm(f"/{tmp_path.name}", recursive=True)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_ranks_that_start_together_decode_once_and_a_new_run_is_seen(made, tmp_path, monkeypatch):
    expected = len(made().main_ddict["train"])
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    write, context = mapped_splits._write, multiprocessing.get_context("fork")
    writes, together = context.Value("i"), context.Barrier(3)

    def counted(prepared, split, *others):
        with writes.get_lock():
            writes.value += split == "train"
        write(prepared, split, *others)

    def rank():
        together.wait(60)
        assert len(loaded.main_ddict["train"]) == expected

    monkeypatch.setattr(mapped_splits, "_write", counted)
    datasets.enable_caching()
    loaded = TextDataController.load("out")
    ranks = [context.Process(target=rank, daemon=True) for _ in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    assert ([process.exitcode for process in ranks], writes.value) == ([0, 0, 0], 1)
    eager = made("mix")
    assert batches(TextDataController.load("out")) == batches(eager)


@pytest.mark.parametrize(
    "folder",
    ["released_1/saves/prepared", *(f"released_2/prepared/{name}" for name in ("classes", "packs", "windows"))],
)
@pytest.mark.parametrize("kind", KINDS)
def test_folders_of_earlier_releases_train(folder, kind):
    written = pd.read_parquet(FIXTURES / folder / "train")
    loaded = kind.load(FIXTURES / folder)
    fed = [batch["input_ids"][0].tolist() for batch in loaded.dataloader(batch_size=1, shuffle=False)]
    assert fed == [ids.tolist() for ids in written["input_ids"]]
    if "packs" not in folder:
        assert loaded.class_weights is not None
        with pytest.raises(ValueError, match="earlier release"):
            loaded.origin(0)
