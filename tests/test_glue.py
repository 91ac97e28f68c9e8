"""GLUE's batches against the tokenizer itself, from files, a stand-in for the Hub, and made-up rows."""

import socket

import datasets
import pytest
import torch

from that_nlp_library import glue
from that_nlp_library.glue import glue_dataloader

NLI, ENTAILS = ["entailment", "neutral", "contradiction"], ["entailment", "not_entailment"]
# folder, header of train and dev, text columns, label column, labels in the order of the Hub's ids
LAYOUTS = {
    "cola": ("CoLA", "source label mark sentence", "sentence", "label", ["0", "1"]),
    "SST-2": ("SST-2", "sentence label", "sentence", "label", ["0", "1"]),
    "mrpc": ("MRPC", "Quality #1_ID #2_ID #1_String #2_String", "#1_String #2_String", "Quality", ["0", "1"]),
    "STS-B": ("STS-B", "index genre sentence1 sentence2 score", "sentence1 sentence2", "score", ["0.000", "1.000"]),
    "qqp": ("QQP", "id question1 question2 is_duplicate", "question1 question2", "is_duplicate", ["0", "1"]),
    "mnli": ("MNLI", "index sentence1 sentence2 label1 gold_label", "sentence1 sentence2", "gold_label", NLI),
    "qnli": ("QNLI", "index question sentence label", "question sentence", "label", ENTAILS),
    "rte": ("RTE", "index sentence1 sentence2 label", "sentence1 sentence2", "label", ENTAILS),
    "wnli": ("WNLI", "index sentence1 sentence2 label", "sentence1 sentence2", "label", ["0", "1"]),
}
TEXTS = ['"An open quote', "NA", "", 'closed"', "NA", "a long one " * 20]


def rows_of(loader):
    """The ids and the labels of all batches, without padding."""
    batches = list(loader)
    ids = [
        row[mask.bool()].tolist()
        for batch in batches
        for row, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]
    return ids, torch.cat([batch["labels"] for batch in batches]).tolist() if "labels" in batches[0] else None


def write(path, header, rows, with_header=True):
    lines = [[row.get(name, "x") for name in header] for row in rows]
    path.parent.mkdir(exist_ok=True)
    lines = [[name.replace("_", " ") if name[0] == "#" else name for name in header]] * with_header + lines
    path.write_text("".join("\t".join(line) + "\n" for line in lines))


@pytest.mark.parametrize("task", LAYOUTS)
def test_every_row_of_every_task_arrives(task, tmp_path, roberta):
    folder, header, texts, label, classes = LAYOUTS[task]
    header, columns = header.split(), dict(zip(texts.split(), [TEXTS, TEXTS[::-1]], strict=False))
    ids = [n % len(classes) for n in range(len(TEXTS), 0, -1)]
    rows = [{label: classes[ids[n]], **{name: cells[n] for name, cells in columns.items()}} for n in range(len(TEXTS))]
    suffix = "_matched" * (task == "mnli")
    for name in ("train", f"dev{suffix}"):
        write(tmp_path / folder / f"{name}.tsv", header, rows, with_header=task != "cola")
    write(tmp_path / folder / f"test{suffix}.tsv", ["index", *columns], rows)
    expected = roberta(*columns.values(), truncation=True, max_length=16)["input_ids"]

    def load(split, **options):
        return rows_of(glue_dataloader(task, roberta, split, data_dir=tmp_path, max_seq_length=16, **options))

    assert load("validation", batch_size=4) == load("train", shuffle=False) == (expected, ids)
    assert load("test") == (expected, None)


def test_mnli_sets_and_missing_labels(tmp_path, roberta):
    header = ["sentence1", "sentence2", "gold_label"]
    for name, labels in [
        ("train", ["neutral", "-", ""]),
        ("dev_mismatched", ["contradiction"]),
        ("dev_matched", ["yes"]),
    ]:
        write(tmp_path / "MNLI" / f"{name}.tsv", header, [{"gold_label": label} for label in labels])

    def labels(task, split):
        return rows_of(glue_dataloader(task, roberta, split, data_dir=tmp_path / "MNLI", shuffle=False))[1]

    assert labels("mnli", "train") == [1, -100, -100]
    assert labels("mnli", "validation_mismatched") == labels("mnli_mismatched", "validation") == [2]
    with pytest.raises(Exception, match=r"(?s)dev_matched\.tsv.*'yes' is not one of the classes"):
        labels("mnli", "validation")
    with pytest.raises(FileNotFoundError, match=r"test_matched\.tsv"):
        labels("mnli", "test")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder laid out like the Hub's repository."""
    folder, card = tmp_path / "glue", "---\nconfigs:\n"
    for task, labels, kind in [
        ("rte", [1, 0], datasets.ClassLabel(names=ENTAILS)),
        ("stsb", [4.5, 0.0], datasets.Value("float32")),
    ]:
        card += f"- config_name: {task}\n  data_files:\n"
        for split in ("validation", "test"):
            columns = {"sentence1": ["Soft", ""], "sentence2": ["Warm", "Thin"], "idx": [0, 1]}
            rows = datasets.Dataset.from_dict(columns | {"label": [-1, -1] if split == "test" else labels})
            rows.cast_column("label", kind).to_parquet(folder / task / f"{split}.parquet")
            card += f"  - split: {split}\n    path: {task}/{split}.parquet\n"
    (folder / "README.md").write_text(card + "---\n")
    monkeypatch.setattr(glue, "_HUB_NAME", str(folder))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def test_the_hub(hub, roberta):
    expected = roberta(["Soft", ""], ["Warm", "Thin"])["input_ids"]
    for task, labels in [("rte", [1, 0]), ("stsb", [4.5, 0.0])]:
        assert rows_of(glue_dataloader(task, roberta, "validation")) == (expected, labels)
        assert rows_of(glue_dataloader(task, roberta, "test")) == (expected, None)


def test_network_faults_are_retried(hub, roberta, monkeypatch):
    load, faults = datasets.load_dataset, []

    def flaky(*args, **kwargs):
        if faults:
            raise faults.pop()
        return load(*args, **kwargs)

    monkeypatch.setattr(datasets, "load_dataset", flaky)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(glue.time, "sleep", lambda seconds: None)
    disguised = FileNotFoundError("Couldn't find any data file")  # as `datasets` reports a Hub that is down
    disguised.__context__ = ConnectionError("reset")
    faults[:] = [ConnectionError("reset"), disguised] * 5
    assert len(glue_dataloader("rte", roberta, "validation")) == 1
    faults[:] = [TimeoutError("slow")] * 3
    with pytest.raises(ConnectionError, match="data_dir="):
        glue_dataloader("rte", roberta, "validation", max_network_retries=2)
    for status, calls in ((503, 2), (404, 1)):  # the client has tried a busy server six times in each call
        answer = ConnectionError("refused")
        answer.__cause__ = type("Answered", (OSError,), {"response": type("Response", (), {"status_code": status})})()
        faults[:] = [answer] * 20
        with pytest.raises(ConnectionError, match="data_dir="):
            glue_dataloader("rte", roberta, "validation")
        assert len(faults) == 20 - calls
    faults[:] = [PermissionError("read-only cache")]
    with pytest.raises(PermissionError):
        glue_dataloader("rte", roberta, "validation")


@pytest.mark.parametrize("task", ["cola", "mnli", "stsb"])
def test_synthetic_rows_need_no_network(task, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *args: pytest.fail("used the network"))
    options = {"synthetic": True, "synthetic_rows": 50, "max_seq_length": 32}
    ids, labels = rows_of(glue_dataloader(task, "google-bert/bert-base-uncased", "validation", **options))
    assert len(ids) == 50 and max(map(len, ids)) <= 32 and len(set(map(len, ids))) > 5
    assert len(set(labels)) == {"cola": 2, "mnli": 3, "stsb": 50}[task]
    assert (ids, labels) == rows_of(glue_dataloader(task, None, "validation", **options))


def test_train_is_shuffled_even_across_ranks_and_resumable():
    def load(**options):
        return glue_dataloader("stsb", None, "train", synthetic=True, synthetic_rows=41, batch_size=4, **options)

    in_order, shuffled = rows_of(load(shuffle=False))[1], rows_of(load())[1]
    assert in_order != shuffled and sorted(in_order) == sorted(shuffled)
    ranks = [load(rank=rank, world_size=2) for rank in range(2)]
    assert len(list(ranks[0])) == len(list(ranks[1]))
    assert {*rows_of(ranks[0])[1], *rows_of(ranks[1])[1]} == set(in_order)
    first, resumed = load(), load()
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    assert rows_of(resumed)[1] == shuffled[4:]


def test_arguments_are_checked():
    with pytest.warns(UserWarning, match="multiple of 8"):
        loader = glue_dataloader("sst2", None, "test", synthetic=True, max_seq_length=300, padding="max_length")
    assert {batch["input_ids"].shape[1] for batch in loader} == {300}
    with pytest.raises(ValueError, match="tokenizer"):
        glue_dataloader("sst2", None, "train")
    with pytest.raises(ValueError, match="train, validation, test"):
        glue_dataloader("sst2", "any", None)


@pytest.mark.parametrize(
    ("task", "size"), [("cola", 1043), ("SST-2", 872), ("mrpc", 408), ("STS-B", 1500), ("rte", 277), ("wnli", 71)]
)
def test_real_validation_sets(task, size, real_data, roberta):
    folder, header, texts, label, classes = LAYOUTS[task]
    text = (real_data / "glue" / folder / "dev.tsv").read_text("utf-8-sig")
    lines = [line.split("\t") for line in text.rstrip("\n").split("\n")]
    names = header.split() if task == "cola" else [name.replace(" ", "_") for name in lines.pop(0)]
    columns = dict(zip(names, map(list, zip(*lines, strict=True)), strict=True))
    ids, labels = rows_of(glue_dataloader(task, roberta, "validation", data_dir=real_data / "glue"))
    assert len(ids) == size
    assert ids == roberta(*(columns[name] for name in texts.split()), truncation=True, max_length=256)["input_ids"]
    assert labels == pytest.approx(list(map(float if task == "STS-B" else classes.index, columns[label])))


@pytest.mark.parametrize(("folder", "size", "classes"), [("MNLI", 48, 3), ("QQP", 32, 2)])
def test_real_train_layouts(folder, size, classes, real_data, tmp_path):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "train.tsv").write_bytes(
        (real_data / "glue" / folder / f"train_sample{size}.tsv").read_bytes()
    )
    ids, labels = rows_of(glue_dataloader(folder, "FacebookAI/roberta-base", "train", data_dir=tmp_path))
    assert (len(ids), set(labels)) == (size, set(range(classes)))
