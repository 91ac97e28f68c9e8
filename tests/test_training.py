"""Batches of every kind of single-head label fit a transformers model and its Trainer."""

import math
import os
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers import AutoModelForSequenceClassification, BertConfig, Trainer, TrainingArguments

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.text_augmentation import keyboard_typos

KINDS = pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming], ids=["eager", "streaming"])
COMPLETE = {"filter_dict": {"Review Text": bool, "Department Name": bool}, "main_text": "Review Text"}
TSV = {"quoting": False}

# For each task: the loss that the model must choose, the real file and its declaration, and a stand-in on the sample.
TASKS = {
    "reviews": (
        "single_label_classification",
        "Womens_Clothing_Reviews.csv",
        COMPLETE | {"label_names": "Department Name"},
        {"label_names": "Department Name"},
    ),
    "GoEmotions": (
        "multi_label_classification",
        "goemotions/dev.tsv",
        {
            "main_text": "text",
            "label_names": "emotions",
            "label_tfm_dict": {"emotions": lambda ids: ids.split(",")},
            "read_options": TSV | {"columns": ["text", "emotions", "id"], "column_types": {"emotions": str}},
        },
        {"label_names": "Department Name", "label_tfm_dict": {"Department Name": lambda name: [name, "Clothes"]}},
    ),
    "STS-B": (
        "regression",
        "glue/STS-B/dev.tsv",
        {
            "main_text": "sentence1",
            "text_pair": "sentence2",
            "label_names": "score",
            "sup_types": "regression",
            "read_options": TSV,
        },
        {"label_names": "Rating", "sup_types": "regression"},
    ),
    "MRPC": (
        "single_label_classification",
        "glue/MRPC/dev.tsv",
        {"main_text": "#1 String", "text_pair": "#2 String", "label_names": "Quality", "read_options": TSV},
        {"label_names": "Recommended IND", "text_pair": "Department Name"},
    ),
}


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its settings in a singleton, and Trainer seeds the global generators."""
    with torch.random.fork_rng():
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def prepare(sample_csv, load_tokenizer):
    def prepare(kind, task):
        _, path, declaration, stand_in = TASKS[task]
        real = os.environ.get("THAT_NLP_DATA")
        inp, declaration = (Path(real, path), declaration) if real else (sample_csv, COMPLETE | stand_in)
        tdc = kind(inp, **declaration, content_augmentations=keyboard_typos(), val_ratio=0.02, verbose=False)
        tdc.process_and_tokenize(load_tokenizer("google-bert/bert-base-uncased"), max_length=48, trn_size=64)
        return tdc

    return prepare


def tiny_model(tdc):
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    return AutoModelForSequenceClassification.from_config(
        BertConfig(**sizes, id2label=tdc.id2label, label2id=tdc.label2id)
    )


@KINDS
@pytest.mark.parametrize("task", TASKS)
def test_a_model_and_its_trainer_take_the_rows(prepare, tmp_path, kind, task):
    tdc = prepare(kind, task)
    model, batch = tiny_model(tdc), next(iter(tdc.dataloader(batch_size=8)))
    output = model(**batch)
    assert output.loss.isfinite() and model.config.problem_type == TASKS[task][0]
    assert len(tdc.decode(output)) == 8
    if task == "MRPC":
        assert batch["token_type_ids"].any(dim=1).all()

    model = tiny_model(tdc)
    before = model.classifier.weight.detach().clone()
    arguments = TrainingArguments(
        tmp_path, max_steps=3, per_device_eval_batch_size=128, save_strategy="no", use_cpu=True, disable_tqdm=True
    )
    splits = {"train_dataset": tdc.main_ddict["train"], "eval_dataset": tdc.main_ddict["validation"]}
    trainer = Trainer(model, arguments, tdc.collator, **splits)
    result = trainer.train()
    assert result.global_step == 3 and math.isfinite(result.training_loss)
    assert model.config.problem_type == TASKS[task][0] and not model.classifier.weight.equal(before)
    assert math.isfinite(trainer.evaluate()["eval_loss"])


@KINDS
def test_accelerate_is_told_not_to_prepare_the_loader(prepare, kind):
    tdc = prepare(kind, "reviews")
    with pytest.raises(ValueError, match=r"leave it out of accelerator\.prepare"):
        Accelerator(cpu=True).prepare(tiny_model(tdc), tdc.dataloader())
