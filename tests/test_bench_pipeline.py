import datasets
import pytest
import torch

from that_nlp_library._bench import pipeline as _bench_pipeline
from that_nlp_library._bench.pipeline import compare_pipelines, read_rows


@pytest.fixture(autouse=True)
def loaded_once(monkeypatch, load_tokenizer):
    monkeypatch.setattr(_bench_pipeline.AutoTokenizer, "from_pretrained", load_tokenizer)


@pytest.fixture
def glue_dir(tmp_path):
    (tmp_path / "STS-B").mkdir()
    rows = ["sentence1\tsentence2\tscore", '"Soft\tVery soft and warm.\t4.5', "Itchy\tFine\t0.2", "Small\tBig\t1"]
    (tmp_path / "STS-B" / "dev.tsv").write_text("\n".join(rows))
    return tmp_path


def test_a_glue_pair_with_token_types(glue_dir):
    datasets.enable_caching()
    before = torch.get_rng_state()
    table = compare_pipelines("STSB", 2, data_dir=glue_dir, tokenizer="google-bert/bert-base-uncased", max_length=8)
    assert table.attrs == {"source": "STS-B validation", "rows": 3}
    assert table.shape == (3, 4) and (table > 0).all(axis=None)
    assert datasets.is_caching_enabled() and torch.equal(torch.get_rng_state(), before)


def test_unequal_tensors_are_reported(glue_dir, monkeypatch):
    def other_labels(tokenizer, job):
        run = _bench_pipeline._row_by_row(tokenizer, job)
        return lambda: [batch | {"labels": batch["labels"] + 1} for batch in run()]

    monkeypatch.setitem(_bench_pipeline._WAYS, "native", other_labels)
    with pytest.raises(RuntimeError, match="differ in the labels of batch 0"):
        compare_pipelines("stsb", data_dir=glue_dir)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"dataset_name": "SST2"}, "There is no .*SST-2"),
        ({"columns": ["text"]}, "a text and a label"),
        ({"columns": ["sentense1", "label"]}, "Did you mean 'sentence1'"),
        ({"batch_size": 0}, "batch_size"),
        ({"max_length": 3}, "no room"),
        ({"split": "trian"}, "Its splits are"),
    ],
)
def test_mistakes(glue_dir, mistake, message):
    with pytest.raises(ValueError, match=message):
        compare_pipelines(**{"dataset_name": "stsb", "data_dir": glue_dir, **mistake})


@pytest.mark.parametrize(("task", "size"), [("SST2", 872), ("cola", 8551), ("MRPC", 408), ("stsb", 1500), ("rte", 277)])
def test_every_glue_row_is_read(real_data, task, size):
    assert len(read_rows(task, ["text", "label"], real_data / "glue", None)[0]) == size
