"""A user's own task: what `encode` gets, how its columns are batched, and the errors for a wrong one."""

import json
import random

import datasets
import numpy as np
import pytest
import torch
from own_tasks import MultipleChoice

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.errors import InputError
from that_nlp_library.tasks import CustomTask

ROWS = {
    "premise": ["It is cold.", "The long summer has come at last.", "It rains."],
    "choice1": ["Wear a coat.", "Wear a fur.", "Take an umbrella along."],
    "choice2": ["Swim.", "Swim.", "Sunbathe."],
    "label": [0, 1, 0],
}


def task_of(encode):
    class Own(CustomTask):
        inputs = "premise"
        targets = "label"

        def encode(self, rows, tokenizer):
            return encode(rows, tokenizer(rows["premise"]).input_ids)

    return Own()


@pytest.fixture
def make(roberta):
    def make(task, rows=ROWS, tokenizer=roberta, tokens=None, **declaration):
        tdc = TextDataController({"train": rows}, task=task, val_ratio=None, verbose=False, **declaration)
        tdc.process_and_tokenize(tokenizer, shuffle_trn=False, **tokens or {})
        return tdc

    return make


def test_batches_equal_those_of_transformers_own_collator(make, roberta):
    from transformers import DataCollatorForMultipleChoice

    tdc = make(MultipleChoice(), tokens={"max_length": 14})
    rows = tdc.main_ddict["train"].select_columns(["input_ids", "attention_mask", "labels"]).to_list()
    expected = DataCollatorForMultipleChoice(roberta, pad_to_multiple_of=8)([dict(row) for row in rows])
    (batch,) = tdc.dataloader(shuffle=False, pad_to_multiple_of=8)
    torch.testing.assert_close(batch, dict(expected))
    torch.testing.assert_close(tdc.collator(rows), next(iter(tdc.dataloader(shuffle=False))))
    assert (max(map(len, rows[1]["input_ids"])), roberta.model_max_length) == (14, 512)


def test_each_kind_of_column(make):
    def encode(rows, ids):
        return {
            "input_ids": ids,
            "labels": [row[:2] if len(row) > 8 else row[:1] for row in ids],
            "weights": [np.full(len(row), 0.5) for row in ids],
            "topics": torch.tensor([[1.0, 0.0]] * len(ids)),
            "others_input_ids": [[[7, 8]] * (1 + label) for label in rows["label"]],
            "is_second": [label == 1 for label in rows["label"]],
            "note": rows["choice2"],
        }

    tdc = make(task_of(encode), cols_to_keep="choice2")
    (batch,) = tdc.dataloader(shuffle=False, pad_to_multiple_of=4)
    assert batch.pop("input_ids").shape == batch["weights"].shape == (3, 12)
    assert batch.pop("weights").sum(1).tolist() == [3, 5, 2.5]
    assert {name: values.tolist() for name, values in batch.items()} == {
        "labels": [[0, -100], [0, 133], [0, -100]],
        "topics": [[1, 0]] * 3,
        "others_input_ids": [[[7, 8, 1, 1], [1] * 4], [[7, 8, 1, 1]] * 2, [[7, 8, 1, 1], [1] * 4]],
        "is_second": [0, 1, 0],
    }
    assert tdc.main_ddict["train"]["note"] == ROWS["choice2"]


def test_targets_arrive_as_they_are_written(tmp_path, roberta):
    labels = [{"start": 1, "words": ["NA", "007"]}, {"start": 2, "words": []}, None]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"premise": "Hi", "label": one}) for one in labels))
    task = task_of(lambda rows, ids: {"input_ids": ids, "seen": list(map(json.dumps, rows["label"]))})
    tdc = TextDataControllerStreaming(tmp_path / "rows.jsonl", task=task, verbose=False)
    with pytest.warns(UserWarning, match="1 with no label"):
        assert [json.loads(row["seen"]) for row in tdc.process_and_tokenize(roberta)["train"]] == labels[:2]


def test_a_test_set_needs_no_targets(make):
    tdc = make(MultipleChoice())
    test = tdc.prepare_test_dataset({name: ROWS[name] for name in MultipleChoice.inputs})
    assert test.to_list() == tdc.main_ddict["train"].remove_columns("labels").to_list()
    assert list(next(iter(tdc.dataloader(test)))) == ["input_ids", "attention_mask"]
    assert tdc.decode(torch.tensor([[0.0, 1], [1, 0], [0, 1]]), rows=test) == [1, 0, 1]
    partly = tdc.prepare_test_dataset(ROWS | {"label": [1, None, 0]})
    assert next(iter(tdc.dataloader(partly)))["labels"].tolist() == [1, -100, 0]

    tdc = make(task_of(lambda rows, ids: {"input_ids": ids, "labels": [label + 1 for label in rows["label"]]}))
    with pytest.raises(
        RuntimeError, match=r"Own.encode, which must allow for rows without \['label'\], failed on row 0"
    ):
        tdc.prepare_test_dataset_from_raws("It snows.")


def test_long_rows_are_dropped_or_refused(make):
    tdc = make(MultipleChoice(), tokens={"max_length": 14, "truncation": "drop"})
    assert (tdc.main_ddict["train"]["labels"], tdc.dropped) == ([0, 0], {"too long": 1})
    with pytest.raises(ValueError, match=r"row 1 .* it made 10 ids, and max_length is 8. Call the tokenizer with"):
        make(task_of(lambda rows, ids: {"input_ids": ids}), tokens={"max_length": 8})


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        (lambda rows, ids: None, "returned None. It should return a dict of columns"),
        (lambda rows, ids: [{"input_ids": row} for row in ids], "It should return a dict of columns"),
        (lambda rows, ids: {"ids": ids}, "no column whose name ends in input_ids"),
        (lambda rows, ids: {"input_ids": 2 * ids}, "6 values in 'input_ids' for a batch of 3"),
        (lambda rows, ids: {"input_ids": ids, "labels": 1}, "returned 1 in 'labels'"),
        (lambda rows, ids: {"input_ids": rows["premise"]}, "no list of token ids"),
        (lambda rows, ids: {"input_ids": ids, "more": [{"a": 1} for _ in ids]}, "returned struct"),
        (lambda rows, ids: {"input_ids": ids, "labels": [one or None for one in rows["label"]]}, "None in 'labels'"),
        (
            lambda rows, ids: {"input_ids": [row + [1] * (max(map(len, ids)) - len(row)) for row in ids]},
            "Leave padding",
        ),
        (lambda rows, ids: {"input_ids": [[random.getrandbits(15)] for _ in ids]}, "random changes"),
    ],
)
def test_a_wrong_encode_is_told_what_to_return(encode, message, make):
    with pytest.raises(InputError, match=f"Own.encode .*{message}"):
        make(task_of(encode))


def test_an_error_names_its_row(make):
    with pytest.raises(RuntimeError, match=r"Own.encode failed on row 1 .* ZeroDivisionError"):
        make(task_of(lambda rows, ids: {"input_ids": ids, "labels": [1 / (1 - one) for one in rows["label"]]}))


def test_the_cache_follows_the_code_and_a_save_holds_it(make, tmp_path, monkeypatch):
    def shifted(by):
        return task_of(lambda rows, ids: {"input_ids": ids, "labels": [label + by for label in rows["label"]]})

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    datasets.enable_caching()
    assert [make(shifted(by)).main_ddict["train"]["labels"][0] for by in (1, 2)] == [1, 2]
    (tdc := make(shifted(2))).save(tmp_path / "saved")
    with pytest.raises(InputError, match="trust_code=True"):
        TextDataController.load(tmp_path / "saved")
    loaded = TextDataController.load(tmp_path / "saved", trust_code=True)
    assert loaded.prepare_test_dataset(ROWS)["labels"] == [2, 3, 2]
    assert loaded.dataloader().state_dict() == tdc.dataloader().state_dict()
    assert loaded.do_tokenization(loaded.tokenizer)["train"].to_list() == tdc.main_ddict["train"].to_list()


def test_real_choices(real_data, roberta):
    path = real_data / "choices/xcopa_test.vi.jsonl"
    tdc = TextDataController(path, task=MultipleChoice(), val_ratio=None, cols_to_keep="idx", verbose=False)
    rows = tdc.process_and_tokenize(roberta, shuffle_trn=False)["train"]
    for row, raw in zip(rows, map(json.loads, path.read_text("utf-8").splitlines()), strict=True):
        assert row["input_ids"] == roberta([raw["premise"]] * 2, [raw["choice1"], raw["choice2"]]).input_ids
        assert (row["labels"], row["idx"]) == (raw["label"], raw["idx"])
