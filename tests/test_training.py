"""Batches of every kind of single-head label fit a transformers model and its Trainer."""

import math
import os
import random
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers import AutoModelForSequenceClassification, BertConfig, Trainer, TrainingArguments

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.text_augmentation import keyboard_typos
from that_nlp_library.training import TextTrainer
from that_nlp_library.vocab import vocab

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
def test_accelerate_prepares_the_loader(prepare, kind):
    tdc, accelerator = prepare(kind, "reviews"), Accelerator(cpu=True)
    loader, reference = accelerator.prepare(tdc.dataloader(batch_size=24)), tdc.dataloader(batch_size=24)
    for epoch in range(2):
        reference.set_epoch(epoch)
        found = [(batch["input_ids"].tolist(), accelerator.gradient_state.end_of_dataloader) for batch in loader]
        assert found == list(
            zip([batch["input_ids"].tolist() for batch in reference], [False, False, True], strict=True)
        )


def trainer_of(tdc, folder, model=None, class_weights=False, **options):
    torch.manual_seed(0)
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=6, gradient_accumulation_steps=2, use_cpu=True, disable_tqdm=True, **options
    )
    return TextTrainer(model or tiny_model(tdc), arguments, controller=tdc, class_weights=class_weights)


@KINDS
@pytest.mark.parametrize("step", [4, 6, 8])
def test_a_resumed_trainer_ends_with_the_same_weights(prepare, kind, step, tmp_path, needs_text_trainer):
    tdc = prepare(kind, "reviews")
    length = {"num_train_epochs": 2} if kind is TextDataController else {"max_steps": 12}
    unbroken = trainer_of(tdc, tmp_path, save_steps=2, **length)
    assert unbroken.train().global_step == 12
    resumed = trainer_of(tdc, tmp_path / "again", save_strategy="no", **length)
    resumed.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}"))
    assert all(map(torch.equal, unbroken.model.parameters(), resumed.model.parameters()))


def test_class_weights_weight_the_loss(prepare, tmp_path, needs_text_trainer):
    tdc = prepare(TextDataController, "reviews")
    trainer, batch = trainer_of(tdc, tmp_path, class_weights=True), next(iter(tdc.dataloader()))
    model = trainer.model.eval()
    assert trainer.compute_loss(model, batch) == torch.nn.CrossEntropyLoss(tdc.class_weights)(
        model(**batch).logits, batch["labels"]
    )
    with pytest.raises(ValueError, match="outputs for"):
        trainer_of(
            tdc,
            tmp_path,
            AutoModelForSequenceClassification.from_config(
                BertConfig(hidden_size=12, num_hidden_layers=0, num_labels=99)
            ),
        )


def test_every_epoch_of_packs_runs_to_its_end(tmp_path, load_tokenizer, needs_text_trainer):
    from transformers import GPT2Config, GPT2LMHeadModel

    texts = {"train": {"text": [f"review {n} is so very soft and warm" for n in range(50)]}}
    tdc = TextDataController(
        texts, "text", content_augmentations=lambda text: text * random.randint(1, 3), val_ratio=None, verbose=False
    )
    tdc.process_and_tokenize(load_tokenizer("openai-community/gpt2"), 48, pack="whole", add_eos=True)
    model, seen, loader = GPT2LMHeadModel(GPT2Config(n_embd=4, n_layer=1, n_head=1)), [], tdc.dataloader(batch_size=1)
    trainer = trainer_of(tdc, tmp_path, model, num_train_epochs=3, save_strategy="no")
    model.register_forward_pre_hook(lambda _, args, batch: seen.append(len(batch["input_ids"])), with_kwargs=True)
    trainer.train()
    sizes = [loader.set_epoch(epoch) or len(loader) for epoch in range(3)]
    assert sum(seen) == sum(sizes) and len(set(sizes)) > 1


def test_a_plain_trainer_saves_a_checkpoint_with_a_vocab(tmp_path):
    tdc = TextDataController(
        {"train": {"text": ["a b", "b"] * 4, "kind": [0, 1] * 4}}, "text", "kind", val_ratio=None, verbose=False
    )
    tdc.process_and_tokenize(vocab({"<pad>": 1, "a": 1, "b": 1}))
    arguments = TrainingArguments(tmp_path, max_steps=1, use_cpu=True, disable_tqdm=True)
    Trainer(tiny_model(tdc), arguments, tdc.collator, tdc.main_ddict["train"]).train()
    assert (tmp_path / "checkpoint-1" / "model.safetensors").exists()


@KINDS
@pytest.mark.parametrize(("stop", "estimates"), [(3, False), (4, False), (6, False), (6, True)])
def test_lightning_gets_fresh_epochs_and_resumes(prepare, kind, stop, estimates, tmp_path):
    import lightning

    tdc = prepare(kind, "reviews")

    class Watcher(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def training_step(self, batch):
            self.seen.append(batch["input_ids"].tolist())
            return self.weight.sum()

        def train_dataloader(self):
            return tdc.dataloader(batch_size=16)

        def configure_optimizers(self):
            if estimates:
                assert self.trainer.estimated_stepping_batches == (12 if kind is TextDataController else -1)
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(checkpoint=None):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        lightning.Trainer(max_epochs=3, accelerator="cpu", callbacks=saving, **quiet).fit(
            module := Watcher(), ckpt_path=checkpoint
        )
        return module.seen

    loader = tdc.dataloader(batch_size=16)
    expected = [batch["input_ids"].tolist() for epoch in range(3) for batch in (loader.set_epoch(epoch) or loader)]
    assert fit() == expected
    assert fit(tmp_path / f"step={stop}.ckpt") == expected[stop:]


@pytest.mark.parametrize("stop", ["mid-epoch", "epoch's end"])
def test_lightning_trains_and_validates_epochs_of_changing_length(tmp_path, load_tokenizer, stop):
    import lightning

    texts = {"train": {"text": [f"sweater {n}" for n in range(60)]}}
    longer = [lambda text: text + " more" * random.randrange(12)]
    tdc = TextDataController(texts, "text", content_augmentations=longer, val_ratio=2, verbose=False)
    tdc.process_and_tokenize(load_tokenizer("openai-community/gpt2"), max_length=16, pack="whole")
    loader = tdc.dataloader(batch_size=1)
    epochs = [[batch["input_ids"].tolist() for batch in loader] for _ in range(5)]
    assert len({len(epoch) for epoch in epochs}) > 2

    class Watcher(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def training_step(self, batch):
            self.seen.append(batch["input_ids"].tolist())
            return self.weight.sum()

        def validation_step(self, batch):
            self.seen.append("validated")

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 5 * len(epochs[0])
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(checkpoint=None):
        every = {"every_n_epochs": 1} if stop == "epoch's end" else {"every_n_train_steps": len(epochs[0]) + 3}
        saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **every)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=5, accelerator="cpu", callbacks=saving, num_sanity_val_steps=0, **quiet)
        module = Watcher()
        trainer.fit(module, tdc.dataloader(batch_size=1), tdc.dataloader("validation"), ckpt_path=checkpoint)
        return module.seen

    expected = [event for epoch in epochs for event in [*epoch, "validated"]]
    assert fit() == expected
    if stop == "mid-epoch":
        assert fit(tmp_path / f"step={len(epochs[0]) + 3}.ckpt") == expected[len(epochs[0]) + 4 :]
    else:
        step = len(epochs[0]) + len(epochs[1])
        assert fit(tmp_path / f"step={step}.ckpt") == expected[step + 2 :]
