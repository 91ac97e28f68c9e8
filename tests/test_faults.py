"""A run that fails does so at once, and leaves nothing behind."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time

import pandas as pd
import psutil
import pyarrow.csv
import pytest
import torch
from processes import finish, start

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.text_main import StepError, WorkerDied

FRAME = pd.DataFrame({"text": [f"review number {n} " * 20 for n in range(2000)]})
both = pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming])
posix = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


@pytest.fixture(autouse=True)
def nothing_left(tmp_path_factory, monkeypatch):
    folder, earlier = tmp_path_factory.mktemp("temporary"), set(multiprocessing.active_children())
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield
    assert set(multiprocessing.active_children()) <= earlier
    assert [path for path in folder.iterdir() if not path.name.startswith("pymp-")] == []  # that is the tests' own


def train(kind, step, tokenizer=None):
    tdc = kind(FRAME, "text", content_transformations=step, val_ratio=None, num_proc=2, batch_size=50, verbose=False)
    return (tdc.process_and_tokenize(tokenizer) if tokenizer else tdc.do_all_preprocessing())["train"]


@posix
@both
def test_a_killed_worker(kind):
    def fatal(text):
        if " 700 " in text:
            os.kill(os.getpid(), signal.SIGKILL)
        return text

    with pytest.raises(WorkerDied, match="exit code -9"):
        list(train(kind, fatal))


@posix
def test_a_worker_killed_half_way_through_a_result():
    rows = iter(train(TextDataControllerStreaming, lambda text: text * 200))
    next(rows)
    time.sleep(0.3)  # lets the workers fill their pipes
    multiprocessing.active_children()[-1].kill()
    with pytest.raises(WorkerDied):
        list(rows)


@both
def test_an_exception_in_a_worker(kind):
    class Fussy(Exception):
        def __init__(self, reason, code):  # cannot be unpickled
            super().__init__(reason)

    def picky(text):
        if " 700 " in text:
            raise Fussy("no sevens", 7)
        return text

    with pytest.raises(StepError, match=r"picky failed on row 700 .* Fussy: no sevens.*review number 700") as caught:
        list(train(kind, picky))
    assert "in picky" in caught.value.__cause__.__notes__[0]


def test_a_half_read_stream(roberta):
    tdc = TextDataControllerStreaming(FRAME, "text", num_proc=2, batch_size=50, verbose=False)
    for source in (tdc.process_and_tokenize(roberta)["train"], tdc.dataloader(), tdc.main_ddict["train"].take(3)):
        for _ in source:
            workers = multiprocessing.active_children()
            break
        assert len(workers) == 2
        assert not any(worker.is_alive() for worker in workers)


@posix
@pytest.mark.parametrize("sent", ["SIGINT", "SIGKILL"])
def test_workers_end_with_their_parent(sent, tmp_path):
    def stuck(text):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(600)

    parent = start(lambda: train(TextDataController, stuck))
    while len(list(tmp_path.iterdir())) < 2 and parent.is_alive():
        time.sleep(0.05)
    workers = [psutil.Process(int(path.name)) for path in tmp_path.iterdir()]
    os.kill(parent.pid, getattr(signal, sent))
    assert finish(parent, 60) != 0
    _, alive = psutil.wait_procs(workers, timeout=5)
    assert len(workers) == 2
    assert [worker for worker in alive if worker.status() != psutil.STATUS_ZOMBIE] == []


def test_threads_that_ran_before_the_fork(sample_csv, capfd):
    def work():
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")

        def threaded(text=""):
            if text and " 700 " not in text:
                return text
            tokenizer(["many texts"] * 500)
            torch.ones(300, 300) @ torch.ones(300, 300)
            pyarrow.csv.read_csv(sample_csv, parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True))
            return text

        threaded()
        assert len(list(train(TextDataControllerStreaming, threaded, tokenizer))) == 2000

    assert finish(start(work), 120) == 0
    assert "fork" not in capfd.readouterr().err


def test_spawn_without_a_main_guard(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import multiprocessing, datasets\n"
        "from that_nlp_library import TextDataController\n"
        "datasets.disable_caching()\n"
        "multiprocessing.set_start_method('spawn', force=True)\n"
        "rows = {'train': {'text': ['a', 'b', 'c', 'd']}}\n"
        "TextDataController(rows, 'text', val_ratio=None, num_proc=2, batch_size=2).do_all_preprocessing()\n"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert 'if __name__ == "__main__":' in result.stderr.rpartition("WorkerDied: ")[2].partition("\n")[0]
