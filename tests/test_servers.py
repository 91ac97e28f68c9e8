"""Threads, forks, long documents, damaged saves, and files on web servers and object stores, all on loopback."""

import http.server
import io
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pandas as pd
import pytest
from processes import finish, start

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.cli import main
from that_nlp_library.core.base.tables import BATCH_BYTES
from that_nlp_library.core.read.web_file import WebFile
from that_nlp_library.text_augmentation import keyboard_typos

SAVE = Path(__file__).parent / "fixtures" / "format_1"
FRAME = pd.DataFrame({"text": [f"row {n} is soft" for n in range(3000)], "label": ["a", "b"] * 1500})
both = pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming], ids=["eager", "streaming"])


@pytest.fixture
def tokenizer():
    return TextDataController.load(SAVE).tokenizer


def prepared(inp, tokenizer, kind=TextDataController, label="label", **options):
    tdc = kind(inp, "text", label, **{"val_ratio": None, "verbose": False} | options)
    tdc.process_and_tokenize(tokenizer, 16, shuffle_trn=False)
    return tdc


def test_threads_share_a_controller_and_its_tokenizer(tokenizer):
    tdc, text = prepared(FRAME, tokenizer, content_transformations=lambda text: text.lower()), "so soft " * 200
    expected = tokenizer(text, truncation=True, max_length=16)["input_ids"]

    def serve(number):
        tokenizer(text, verbose=False)  # another user of it turns truncation off
        return tdc.prepare_test_dataset_from_raws(text)[0]["input_ids"], random.random()

    with ThreadPoolExecutor(8) as threads:
        ids, draws = zip(*threads.map(serve, range(200)), strict=True)
    assert list(ids) == [expected] * 200 and len(set(draws)) == 200


@both
def test_a_tokenizer_that_is_changed_later_changes_no_id(kind, tokenizer):
    tdc = prepared(FRAME, tokenizer, kind)
    before = list(tdc.main_ddict["train"])
    tokenizer.add_tokens(["is soft"])
    assert list(tdc.main_ddict["train"]) == before
    assert tdc.prepare_test_dataset(FRAME[:1])[0]["input_ids"] == before[0]["input_ids"]


def test_thread_pools_do_not_hang_workers():
    def work():
        os.environ["TOKENIZERS_PARALLELISM"] = "true"
        tokenizer, pool = TextDataController.load(SAVE).tokenizer, ThreadPoolExecutor(2)
        tokenizer(list(FRAME["text"]))
        pool.submit(int).result()
        steps = [lambda text: pool.submit(str.upper, text).result(), keyboard_typos()]
        tdc = prepared(FRAME, tokenizer, TextDataControllerStreaming, content_augmentations=steps, num_proc=2)
        for workers in (0, 2):
            assert sum(len(batch["labels"]) for batch in tdc.dataloader(num_workers=workers)) == 3000

    assert finish(start(work), 120) == 0


@both
def test_long_documents_come_in_bounded_batches(kind, tmp_path):
    from that_nlp_library.text_transformation import batched

    pd.DataFrame({"text": [f"{n} " + "x" * 500_000 for n in range(40)]}).to_csv(tmp_path / "long.csv", index=False)
    sizes = []
    watch = batched(lambda texts: sizes.append(sum(map(len, texts))) or texts)
    tdc = kind(tmp_path / "long.csv", "text", content_transformations=watch, val_ratio=None, num_proc=1, verbose=False)
    assert len(list(tdc.do_all_preprocessing(shuffle_trn=True)["train"])) == 40
    assert max(sizes) <= BATCH_BYTES


def test_sparse_labels_cost_only_those_that_are_set(tokenizer):
    rows = FRAME.assign(label=[[n, 19_999 - n] for n in range(3000)])
    options = {"sup_types": "multilabel", "class_names_predefined": list(range(20_000)), "sparse_labels": True}
    tdc = prepared(rows, tokenizer, **options)
    assert tdc.main_ddict["train"].data.nbytes < 500 * len(rows)
    assert next(iter(tdc.dataloader(shuffle=False)))["labels"][1].nonzero().flatten().tolist() == [1, 19_998]


@pytest.mark.parametrize("pattern", ["data/*.arrow", "tokenizer/tokenizer.json"])
@pytest.mark.parametrize("fault", ["changed", "missing", "a link"])
def test_a_damaged_save_is_an_error(pattern, fault, tokenizer, tmp_path):
    prepared(FRAME, tokenizer).save(tmp_path / "save")
    path = next(tmp_path.glob(f"save/parts-*/{pattern}"))
    data = path.rename(tmp_path / "outside").read_bytes()
    if fault == "changed":
        path.write_bytes(data[:2000] + b"\0\0\0\x40" + data[2004:])
    if fault == "a link":
        path.symlink_to(tmp_path / "outside")
    with pytest.raises(ValueError, match="outside the save" if fault == "a link" else "damaged"):
        TextDataController.load(tmp_path / "save")


@pytest.fixture
def url(monkeypatch):
    """A server that takes ranges, and breaks off after 20,000 bytes of every answer."""
    data = FRAME.to_csv(index=False).encode()

    class Flaky(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            first = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
            self.send_response(403 if "denied" in self.path else 206 if "Range" in self.headers else 200)
            self.send_header("Accept-Ranges", "bytes")
            self.send_header("Content-Length", str(len(data) - first))
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(data[first : first + 20_000])

        def log_message(self, *_):
            pass

    monkeypatch.setattr(WebFile, "FIRST_PAUSE", 0)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://me:SECRET@127.0.0.1:{server.server_port}/rows.csv?token=SECRET"
        server.shutdown()


def test_a_url_is_read_whole_resumes_and_keeps_its_secrets(url, tokenizer, tmp_path):
    tdc = prepared(url, tokenizer, TextDataControllerStreaming, num_proc=1)
    assert [row["text"] for row in tdc.main_ddict["train"]] == list(FRAME["text"])
    whole = [batch["input_ids"].tolist() for batch in tdc.dataloader()]
    list(islice(loader := tdc.dataloader(), 5))
    resumed = prepared(url, tokenizer, TextDataControllerStreaming, num_proc=1).dataloader()
    resumed.load_state_dict(loader.state_dict())
    assert [batch["input_ids"].tolist() for batch in resumed] == whole[5:]
    with pytest.warns(UserWarning, match="never saved"):
        tdc.save(tmp_path / "stream")
    prepared(url, tokenizer).save(tmp_path / "eager")
    with pytest.raises(PermissionError) as refused:
        prepared(url.replace("rows", "denied"), tokenizer)
    written = [path.read_bytes().decode("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    assert not [
        text for text in (*written, str(tdc.report()), str(tdc.explain(0)), str(refused.value)) if "SECRET" in text
    ]


def test_prepare_into_an_object_store(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    for name in "abc":
        FRAME.assign(text=FRAME["text"] + name).to_csv(tmp_path / f"{name}.csv", index=False)

    def work():
        import s3fs
        from moto.server import ThreadedMotoServer

        (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
        os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test", AWS_EC2_METADATA_DISABLED="true")
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        (store := s3fs.S3FileSystem(use_listings_cache=False)).mkdir("bucket")
        words = ["prepare", f"{tmp_path}/*.csv", "--text", "text", "--tokenizer", f"{tmp_path}/tokenizer", "-q"]
        words += ["--out", "s3://bucket/out", "--overwrite", "--num-proc", "2"]
        assert main(words) == main(words) == 0
        earlier, move = store.cat(store.find("bucket")), s3fs.S3FileSystem.mv
        assert (
            sum(len(pd.read_parquet(io.BytesIO(data))) for name, data in earlier.items() if ".parquet" in name) == 9000
        )

        def failing(self, source, target, **options):
            if ".unfinished" in source and "/validation/" in target:
                raise OSError("the store is busy")
            move(self, source, target, **options)

        s3fs.S3FileSystem.mv = failing
        assert main([*words, "--seed", "1"]) == 1
        assert store.cat(store.find("bucket")) == earlier
        server.stop()

    assert finish(start(work), 200) == 0
