"""The Ray engine on a real cluster of two nodes.

Ray asks the network for its host's address and for a cloud's metadata, even with usage reports off. So it only ever
starts in a network namespace that has nothing but loopback: outside one, this file runs itself again inside one.
"""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path
from urllib.parse import quote, unquote

import cluster_script
import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ranks
import tiny_training
from datasets import load_dataset
from test_distributed import in_order, launch

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.cli import main
from that_nlp_library.core.base.user_functions import StepError
from that_nlp_library.core.read import cutting
from that_nlp_library.distributed import prepare_on_ray
from that_nlp_library.tasks import CustomTask, Texts
from that_nlp_library.text_augmentation import keyboard_typos
from that_nlp_library.vocab import build_vocab_from_iterator

ISOLATED = sys.platform == "linux" and [name for _, name in socket.if_nameindex()] == ["lo"]
ISOLATE = ["unshare", "-n" if os.name == "posix" and os.geteuid() == 0 else "-rn", "sh", "-c"]
ISOLATE += ['ip link set lo up && exec "$@"', "sh"]


def isolated(test):
    """Leaves `test` uncollected outside the namespace."""
    test.__test__ = ISOLATED
    return test


@pytest.mark.skipif(ISOLATED, reason="the tests of this file run directly")
def test_in_a_loopback_namespace(roberta):  # the fixture downloads it while there is a network
    pytest.importorskip("ray")
    if not shutil.which("unshare") or subprocess.run([*ISOLATE, "true"], capture_output=True).returncode:
        pytest.skip("Ray starts only in a network namespace, and `unshare -n` or `ip` does not work here")
    command = [*ISOLATE, sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", __file__]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTEST_ADDOPTS": ""}  # the outer run's options are not for it
    environment["RAY_worker_niceness"] = "0"  # or its workers would wait for all other tests
    inner = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert inner.returncode == 0, inner.stdout[-6000:] + inner.stderr[-2000:]
    hidden = [name for name, test in globals().items() if name.startswith("test_") and hasattr(test, "__test__")]
    assert hidden and all(f"::{name} PASSED" in inner.stdout for name in hidden)


class FlatStore(fsspec.AbstractFileSystem):
    """An object store that several processes can reach: keys with no folders and no rename, kept in `home`."""

    protocol = "flat"

    def __init__(self, home):
        super().__init__()
        self.home = Path(home)

    def _file(self, key):
        return self.home / quote(key, safe="")

    def ls(self, path, detail=True, **_):
        found = {}
        for key in (unquote(file.name) for file in self.home.iterdir()):
            if key == path or key.startswith(f"{path}/") or not path:
                name = "/".join(key.split("/")[: path.count("/") + 1 + bool(path)])
                kind = "file" if name == key else "directory"
                found[name] = {"name": name, "type": kind, "size": self._file(key).stat().st_size * (name == key)}
        if not found:
            raise FileNotFoundError(path)
        return list(found.values()) if detail else list(found)

    def _open(self, path, mode="rb", **_):
        return self._file(path).open(mode)

    def cp_file(self, source, target, **_):
        if self._file(source).exists():
            shutil.copy(self._file(source), self._file(target))

    def _rm(self, path):
        self._file(path).unlink(missing_ok=True)


@pytest.fixture
def small_stretches(monkeypatch):
    monkeypatch.setattr(cutting, "_LEAST_BYTES", 2**16)


@pytest.fixture
def words(sample_csv):
    """A vocabulary, since each worker would take seconds to import transformers."""
    vocab = build_vocab_from_iterator([sample_csv.read_text(encoding="utf-8").lower().split()], specials=["<unk>"])
    vocab.set_default_index(0)
    return vocab


@pytest.fixture(scope="class")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # every address is 127.0.0.1
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)  # for FlatStore
        ray = pytest.importorskip("ray")
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        from ray.cluster_utils import Cluster

        nodes, node = Cluster(), {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 200 * 2**20}
        try:
            nodes.add_node(include_dashboard=False, **node)
            nodes.add_node(**node)
            ray.init(address=nodes.address, log_to_driver=False)
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"] * 2
            yield ray
        finally:
            ray.shutdown()
            nodes.shutdown()


def witness(folder, fatal_call):
    """A step that notes each worker's node, and kills the first worker to reach `fatal_call`."""
    calls, identity = 0, None

    def step(text):
        nonlocal calls, identity
        import ray

        worker = ray.is_initialized() and ray.get_runtime_context()
        if worker and worker.worker.mode == ray.WORKER_MODE:
            calls += 1
            if identity is None:  # once each time that the job is unpickled
                identity = uuid.uuid4().hex
                (folder / f"{worker.get_node_id()}.{os.getpid()}.{identity}.seen").touch()
            if calls == fatal_call and not (folder / "killed").exists():
                (folder / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return text

    return step


@isolated
class TestOnTwoNodes:
    @pytest.mark.filterwarnings("ignore:Dropped", "error:The maximum number")
    def test_the_local_rows_reach_an_object_store_though_a_worker_is_killed(
        self, cluster, small_stretches, sample_csv, words, tmp_path
    ):
        header, _, rows = sample_csv.read_bytes().partition(b"\n")
        (tmp_path / "large.csv").write_bytes(header + b"\n" + rows * 6 + b"1,2,3,4,5,6,7,8,9,10,11,12,13\n")
        (home := tmp_path / "store").mkdir()
        tdc = TextDataControllerStreaming(
            [tmp_path / "large.csv", sample_csv, sample_csv],
            "Review Text",
            "Department Name",
            filter_dict={"Rating": lambda _: random.random() < 0.9},
            metadatas="Title",
            content_transformations=[witness(tmp_path, fatal_call=5000), str.lower],
            content_augmentations=keyboard_typos(p=0.5),
            upsampling_list=[("Rating", lambda stars: stars == 1)],
            group_col="Clothing ID",
            val_ratio=0.2,
            read_options={"on_bad_rows": "skip"},
            num_proc=1,
            verbose=False,
        )
        store = FlatStore(home)
        summary = prepare_on_ray(tdc, words, "bucket/reviews", 64, filesystem=store)

        assert (tmp_path / "killed").exists()
        seen = [file.name.split(".") for file in tmp_path.glob("*.seen")]
        assert len({node for node, *_ in seen}) == 2
        assert len({pid for _, pid, *_ in seen}) == len(seen), "a worker built its job more than once"
        assert sum(name.startswith("train/000000-") for name in summary["shards"]) > 2
        for split, stream in tdc.process_and_tokenize(words, 64).items():
            shards = sorted(store.ls(f"bucket/reviews/{split}", detail=False))
            written = pa.concat_tables(pq.read_table(pa.BufferReader(store.cat_file(name))) for name in shards)
            assert written.to_pylist() == list(stream)
            assert summary["rows"][split] == len(written)
        assert summary["dropped"] == tdc.dropped
        assert store.isfile("bucket/reviews/report.html")
        assert summary["dropped"]["unreadable: too many fields"] == 1
        assert not [key for key in store.find("bucket") if "unfinished" in key]
        store.get("bucket/reviews", str(tmp_path / "copy"), recursive=True)
        assert TextDataController.load(tmp_path / "copy", trust_code=True).label_lists == tdc.label_lists

    def test_the_cluster_page_prepares_trains_on_two_ranks_and_resumes_on_three(
        self, cluster, roberta, tmp_path, needs_text_trainer
    ):
        tiny_training.write_checkpoints(tmp_path, roberta)
        rows = pd.DataFrame({"text": tiny_training.columns(128)["text"], "n": range(128)})
        files = [tmp_path / "a.csv", tmp_path / "b.csv"]
        rows[:50].to_csv(files[0])
        rows[50:].to_csv(files[1])
        tdc = TextDataController(files, "text", "n", "regression", val_ratio=None, verbose=False)
        prepare_on_ray(tdc, str(tmp_path / "tokenizer"), tmp_path / "prepared", workers=1)
        tdc.process_and_tokenize(str(tmp_path / "tokenizer"), shuffle_trn=False)
        loaded, loader = TextDataController.load(tmp_path / "prepared"), tdc.dataloader()
        assert loaded.origin(50) == tdc.origin(50) == {"file": str(files[1]), "row": 0}
        expected = [row for _ in range(2) for batch in loader for row in ranks.rows_of(batch)]

        killed = launch(cluster_script.run, 2, tmp_path, 5, kill=True)  # one step after its first checkpoint
        resumed = launch(cluster_script.run, 3, tmp_path, None)
        assert in_order(killed, 4) + in_order(resumed) == expected

    @pytest.mark.filterwarnings("ignore:Dropped")
    def test_lists_a_users_task_and_a_benchmark(self, cluster, small_stretches, sample_csv, words, tmp_path):
        class Counting(CustomTask):
            inputs = "Review Text"
            targets = "Rating"

            def encode(self, rows, tokenizer):
                return {"input_ids": tokenizer.encode_batch(rows["Review Text"]), "labels": rows["Rating"]}

        benchmark = pd.read_csv(sample_csv)["Review Text"][:5]
        derive = {"parts": lambda row: (row["Review Text"] or "").split(".")}
        for number, task in enumerate([Counting(), Texts("Review Text", "parts", samples={"parts": 2})]):
            tdc = TextDataControllerStreaming(
                sample_csv, task=task, derive=derive, decontaminate=benchmark, num_proc=1, verbose=False
            )
            summary = prepare_on_ray(tdc, words, tmp_path / str(number), workers=1)
            written = pq.read_table(tmp_path / f"{number}/train")
            assert written.to_pylist() == list(tdc.process_and_tokenize(words)["train"])
            assert summary["dropped"]["overlapping the benchmark"] >= 4

    def test_a_failing_step_raises_its_own_error_and_leaves_nothing(self, cluster, sample_csv, words, tmp_path):
        tdc = TextDataController(sample_csv, "Review Text", content_transformations=lambda text: 1 / 0, verbose=False)
        with pytest.raises(StepError, match=r"row \d+ of Womens_Clothing_Reviews.csv") as failure:
            prepare_on_ray(tdc, words, tmp_path / "out", workers=1)
        assert isinstance(failure.value.__cause__, ZeroDivisionError)
        assert not (tmp_path / "out").exists()


@isolated
def test_the_command_starts_a_quiet_ray_of_its_own(sample_csv, tmp_path, monkeypatch, capsys):
    ray = pytest.importorskip("ray")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    started, init = {}, ray.init

    def watched(**options):
        started.update(options, usage=os.environ["RAY_USAGE_STATS_ENABLED"])
        return init(**options)

    monkeypatch.setattr(ray, "init", watched)
    words = ["prepare", str(sample_csv), "--text", "Review Text", "--label", "Rating", "--classes", *"54321"]
    words += ["--augment", "swap_words", "--tokenizer", "FacebookAI/roberta-base", "--quiet", "--out"]

    assert main([*words, str(tmp_path / "local")]) == 0
    environment = dict(os.environ)
    assert main([*words, str(tmp_path / "ray"), "--engine", "ray"]) == 0
    assert (started["usage"], started["include_dashboard"]) == ("0", False)
    assert dict(os.environ) == environment
    assert not ray.is_initialized()
    local, on_ray = (
        [file.read_bytes() for file in sorted(tmp_path.glob(f"{out}/*/*.parquet"))] for out in ("local", "ray")
    )
    assert local == on_ray
    assert load_dataset(str(tmp_path / "ray"), cache_dir=tmp_path / "cache")["train"].features["label"].names == [
        *"54321"
    ]

    with socket.socket() as unused:  # bound and not listening, so it refuses
        unused.bind(("127.0.0.1", 0))
        capsys.readouterr()
        assert main([*words, str(tmp_path / "none"), "--ray-address", f"127.0.0.1:{unused.getsockname()[1]}"]) == 1
    assert "No Ray cluster answers" in capsys.readouterr().err
    assert not (tmp_path / "none").exists()
