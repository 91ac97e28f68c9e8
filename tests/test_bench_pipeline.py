import datasets
import pandas as pd
import pytest
import torch
from datasets import Dataset
from transformers import BertConfig, BertForSequenceClassification

from that_nlp_library import benchmark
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


def test_the_comparisons_that_the_benchmark_page_leaves_out(real_data, load_tokenizer, tmp_path):
    reviews = pd.read_csv(real_data / "Womens_Clothing_Reviews.csv", nrows=70)
    reviews.to_csv(tmp_path / "reviews.csv", index=False)
    corpus = benchmark.Corpus(str(tmp_path / "reviews.csv"), copies=2)
    texts = reviews["Review Text"].dropna().tolist()
    chats = Dataset.from_dict({"messages": [[{"role": role, "content": texts[0]} for role in ("user", "assistant")]]})
    bert = load_tokenizer("google-bert/bert-base-uncased")
    sizes = {"hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = BertForSequenceClassification(BertConfig(num_labels=6, **sizes))

    assert (benchmark.compare_memory(corpus, bert) > 100).all(axis=None)
    assert len(benchmark.compare_loaders(corpus, bert, runs=1)) == 4
    assert (benchmark.compare_lookups(texts)["Vocab (s)"] > 0).all()
    turns = benchmark.compare_turns(chats, load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), 400, runs=1)
    assert list(turns.index) == [2, 20, 200]
    padding = benchmark.compare_grouping(corpus, bert, model, steps=1)["share of padding"]
    assert padding[True] < padding[False]
