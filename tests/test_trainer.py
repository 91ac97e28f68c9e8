"""TextTrainer does what Trainer does, and model_for has a model for every declaration."""

import dataclasses
import gc
import json
import signal

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from tiny_training import (
    TASKS,
    TEMPLATE,
    arguments,
    columns,
    declared,
    difference_from_trainer,
    new_model,
    trained,
    trained_plainly,
    weights,
    write_checkpoints,
)
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, GenerationConfig, Seq2SeqTrainer, Trainer, TrainerCallback, pipeline

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.core.training.arguments import REFUSED
from that_nlp_library.training import TextTrainer, model_for

pytest.importorskip("transformers", minversion="5.27")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    with torch.random.fork_rng():
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, roberta):
    write_checkpoints(folder := tmp_path_factory.mktemp("tiny"), roberta)
    gc.freeze()  # Trainer collects garbage as each run starts, which takes longer than these runs
    yield folder
    gc.unfreeze()


@pytest.fixture
def trainer_for(tiny, tmp_path):
    def trainer_for(task="classes", tdc=None, options=None, trainer=TextTrainer, **given):
        tdc = tdc or declared(tiny, task)
        return trainer(new_model(tiny, task, tdc), arguments(tmp_path, **given), controller=tdc, **options or {})

    return trainer_for


def ids(batches):
    return [row[row != 1].tolist() for batch in batches for row in batch["input_ids"]]


# Arguments

FOLLOWED_BY_US = """per_device_train_batch_size per_device_eval_batch_size num_train_epochs max_steps
gradient_accumulation_steps average_tokens_across_devices label_smoothing_factor auto_find_batch_size seed data_seed
ignore_data_skip dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
dataloader_prefetch_factor dataloader_multiprocessing_context remove_unused_columns label_names output_dir push_to_hub
save_on_each_node enable_jit_checkpoint predict_with_generate generation_max_length generation_num_beams
generation_config prediction_loss_only"""
LEFT_TO_TRAINER = """learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim optim_args weight_decay
adam_beta1 adam_beta2 adam_epsilon optim_target_modules max_grad_norm bf16 fp16 bf16_full_eval fp16_full_eval tf32
activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing gradient_checkpointing_kwargs
torch_compile torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config use_cache
neftune_noise_alpha torch_empty_cache_steps logging_strategy logging_steps logging_first_step log_on_each_node
logging_nan_inf_filter include_num_input_tokens_seen log_level log_level_replica disable_tqdm report_to run_name project
trackio_space_id trackio_bucket_id trackio_static_space_id eval_strategy eval_steps eval_delay eval_on_start
eval_do_concat_batches eval_use_gather_object eval_accumulation_steps include_for_metrics batch_eval_metrics
save_only_model save_strategy save_steps save_total_limit hub_token hub_private_repo hub_model_id hub_strategy
hub_always_push hub_revision load_best_model_at_end metric_for_best_model greater_is_better
restore_callback_states_from_checkpoint full_determinism use_cpu ddp_find_unused_parameters ddp_bucket_cap_mb
ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout fsdp fsdp_config deepspeed debug skip_memory_metrics
do_train do_eval do_predict resume_from_checkpoint local_rank"""


def test_every_training_argument_has_been_decided_on():
    """For a new one, read where Trainer uses it. If that is in a method that we override, follow it or refuse it."""
    fields = {field.name for field in dataclasses.fields(transformers.Seq2SeqTrainingArguments)}
    assert fields - {*FOLLOWED_BY_US.split(), *LEFT_TO_TRAINER.split(), *REFUSED} == set()


@pytest.mark.parametrize(
    ("task", "given"),
    [
        ("classes", {"train_sampling_strategy": "batch_rebalance"}),
        ("classes", {"length_column_name": "size", "train_sampling_strategy": "group_by_length"}),
        ("classes", {"sortish_sampler": True}),
        ("classes", {"dataloader_in_order": False}),
        ("classes", {"accelerator_config": {"split_batches": True}}),
        ("classes", {"predict_with_generate": True}),
        ("packs", {"predict_with_generate": True}),
        ("multi-label", {"label_smoothing_factor": 0.1}),
        ("answers", {"label_smoothing_factor": 0.1}),
    ],
)
@pytest.mark.filterwarnings("ignore:Label smoothing is not compatible")
def test_what_cannot_be_followed_is_refused_by_name(trainer_for, task, given):
    with pytest.raises(ValueError, match=next(iter(given))):
        trainer_for(task, **given)


def test_an_old_transformers_is_refused_by_its_number(trainer_for, monkeypatch):
    trainer = trainer_for()
    monkeypatch.setattr("that_nlp_library.core.training.arguments.transformers.__version__", "5.20.0")
    with pytest.raises(ImportError, match=r"5\.27"):
        TextTrainer(trainer.model, trainer.args, controller=trainer.controller)


@pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming])
def test_seeds_draw_the_order(tiny, trainer_for, kind):
    tdc = declared(tiny, "classes", kind=kind)

    def order(**given):
        return ids(trainer_for(tdc=tdc, train_sampling_strategy="random", max_steps=1, **given).get_train_dataloader())

    assert order() == ids(tdc.dataloader()) != order(seed=1) != order(seed=2) == order(seed=1, data_seed=2)
    assert sorted(order(seed=1)) == sorted(order())


def test_the_options_of_the_loaders_are_followed(trainer_for):
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "dataloader_prefetch_factor": 7}
    trainer = trainer_for(size=4, dataloader_drop_last=True, **workers)
    loader = trainer.get_train_dataloader()
    assert (len(loader), loader.num_workers, loader.persistent_workers, loader.prefetch_factor) == (3, 1, True, 7)
    assert trainer.get_eval_dataloader() is trainer.get_eval_dataloader(trainer.eval_dataset)
    assert len(trainer.predict(trainer.eval_dataset).predictions) == 7


# The same result as Trainer


@pytest.mark.parametrize("task", TASKS)
def test_the_weights_are_those_of_a_plain_trainer(tiny, tmp_path, task):
    assert difference_from_trainer(tiny, task, tmp_path) == 0


@pytest.mark.parametrize("task", ["decoder classes", "tags", "chat", "packs"])
def test_label_smoothing_is_that_of_a_plain_trainer(tiny, tmp_path, task):
    assert difference_from_trainer(tiny, task, tmp_path, label_smoothing_factor=0.2) < 1e-3


def test_label_smoothing_of_an_encoder_decoder(tiny, tmp_path):
    tdc = declared(tiny, "seq2seq")
    shift = new_model(tiny, "seq2seq", tdc).prepare_decoder_input_ids_from_labels
    batches = [one | {"decoder_input_ids": shift(one["labels"])} for one in tdc.dataloader("train", 2, shuffle=False)]
    args = arguments(tmp_path, label_smoothing_factor=0.2)
    plain = trained_plainly(tiny, "seq2seq", tdc, args, batches)
    assert torch.allclose(trained(tiny, "seq2seq", tdc, args), plain, atol=1e-5)


def test_evaluation_is_that_of_a_plain_trainer(trainer_for):
    ours = trainer_for(per_device_eval_batch_size=3)
    plain = Trainer(ours.model, ours.args, ours.controller.collator, eval_dataset=ours.eval_dataset)
    assert ours.evaluate()["eval_loss"] == plain.evaluate()["eval_loss"]


# Weights and kept columns


@pytest.mark.parametrize("task", ["classes", "multi-label", "heads", "tags", "answers", "seq2seq", "chat"])
def test_weights_give_one_step_however_it_is_cut(tiny, tmp_path, task):
    tdc = declared(tiny, task, cols_to_keep="trust")
    options = {"sample_weights": "trust", "class_weights": bool(tdc.label_lists)}
    smoothing = {"label_smoothing_factor": 0 if task in ("multi-label", "answers") else 0.1}
    if task == "answers":  # its softmax runs over the padding too
        tdc.process_and_tokenize(tdc.tokenizer, 32, padding="max_length", shuffle_trn=False)
    whole, cut = (
        trained(tiny, task, tdc, arguments(tmp_path, *step, **smoothing), **options) for step in [(14, 1), (3, 5)]
    )
    assert torch.allclose(whole, cut, atol=1e-5)
    assert not torch.allclose(whole, trained(tiny, task, tdc, arguments(tmp_path, 14, 1, **smoothing)), atol=1e-5)


@pytest.mark.parametrize("task", ["classes", "multi-label", "regression", "heads", "tags", "seq2seq", "completion"])
def test_a_rows_weight_counts_as_so_many_copies(tiny, tmp_path, task):
    rows = columns()
    copies = [n for n, trust in enumerate(rows["trust"]) for _ in range(int(trust) + 1)]
    weighted = declared(tiny, task, rows | {"trust": [trust + 1 for trust in rows["trust"]]}, cols_to_keep="trust")
    repeated = declared(tiny, task, {name: [values[n] for n in copies] for name, values in rows.items()})
    args = arguments(tmp_path, 64, 1)
    ours = trained(tiny, task, weighted, args, sample_weights="trust")
    assert torch.allclose(ours, trained(tiny, task, repeated, args), atol=1e-5)


def test_weights_that_cannot_work_are_refused(tiny, trainer_for):
    with pytest.raises(ValueError, match="cols_to_keep"):
        trainer_for(options={"sample_weights": "trust"})
    with pytest.raises(ValueError, match="a step has one row"):
        trainer_for(options={"class_weights": True}, size=1, accumulated=1).train()
    with pytest.raises(ValueError, match="head with classes"):
        trainer_for("regression", options={"class_weights": True})
    tdc = declared(tiny, "classes", cols_to_keep="trust")
    with pytest.raises(ValueError, match="batches lack 'trust'"):
        trainer_for(tdc=tdc, options={"sample_weights": "trust", "data_collator": tdc.collator}).train()
    for column, value in {"some_stars": "nan", "reply": "'.*'"}.items():
        with pytest.raises(ValueError, match=f"'{column}' holds {value}"):
            trainer_for(tdc=declared(tiny, "classes", cols_to_keep=column), options={"sample_weights": column}).train()


class WithSideFeature(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 2), []

    def forward(self, input_ids, attention_mask, stars, labels=None):
        self.seen += stars.tolist()
        logits = self.layer(stars[:, None])
        loss = {} if labels is None else {"loss": torch.nn.functional.cross_entropy(logits, labels)}
        return loss | {"logits": logits}


@pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming])
def test_the_model_gets_the_kept_columns_that_it_names(tiny, tmp_path, kind):
    tdc, model = declared(tiny, "classes", kind=kind, cols_to_keep=["stars", "trust", "reply"]), WithSideFeature()
    trainer = TextTrainer(model, arguments(tmp_path, max_steps=4), controller=tdc, sample_weights="trust", keep="reply")
    trainer.train()
    trainer.evaluate()
    test = tdc.prepare_test_dataset({"text": ["soft"], "stars": [9.5], "reply": ["warm"]})
    assert trainer.predict(test).predictions.shape == (1, 2)
    assert model.seen == [*columns(21)["stars"], 9.5]


# Overrides


def test_an_own_loss_gets_the_kept_columns(tiny, trainer_for):
    class Own(TextTrainer):
        def compute_loss(self, model, inputs, **_):
            seen.extend(inputs.pop("reply"))
            return model(**inputs).loss

    seen, tdc = [], declared(tiny, "classes", cols_to_keep="reply")
    trainer_for(tdc=tdc, trainer=Own, options={"keep": ["reply"]}).train()
    trainer_for(tdc=tdc, trainer=Own, remove_unused_columns=False).train()
    assert seen == columns()["reply"] * 2


@pytest.mark.parametrize("is_ours", [True, False])
def test_an_own_train_loader_trains_and_resumes(trainer_for, tmp_path, is_ours):
    class Own(TextTrainer):
        def get_train_dataloader(self):
            plain = DataLoader(self.train_dataset, 3, collate_fn=self.data_collator)
            return self.accelerator.prepare(self.controller.dataloader("train", 3) if is_ours else plain)

    unbroken = trainer_for(trainer=Own, num_train_epochs=2, save_strategy="steps", save_steps=4)
    assert unbroken.train().global_step == 6
    resumed = trainer_for(trainer=Own, num_train_epochs=2)
    resumed.train(str(tmp_path / "checkpoint-4"))
    assert weights(resumed.model).equal(weights(unbroken.model))


# Generation


def test_an_encoder_decoder_generates_as_under_seq2seq_trainer(trainer_for):
    ours = trainer_for("seq2seq", predict_with_generate=True, generation_max_length=20, generation_num_beams=2)
    plain = Seq2SeqTrainer(ours.model, ours.args, ours.controller.collator)
    found, expected = ours.predict(ours.eval_dataset), plain.predict(ours.eval_dataset)
    assert found.predictions.tolist() == expected.predictions.tolist()
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"])
    assert ours.predict(ours.eval_dataset, max_length=3).predictions.shape == (7, 3)


def test_a_causal_model_writes_the_answer_from_the_prompt_alone(trainer_for):
    config = GenerationConfig(repetition_penalty=1.0, eos_token_id=2, max_new_tokens=4)
    trainer = trainer_for("chat", predict_with_generate=True, generation_config=config, per_device_eval_batch_size=3)
    tdc, rows = trainer.controller, columns(21)
    prompts = tdc.prepare_test_dataset({"messages": [turns[:1] for turns in rows["messages"][14:]]})
    alone = [trainer.model.generate(torch.tensor([row]))[0, len(row) :].tolist() for row in prompts["input_ids"]]
    expected = tdc.tokenizer.batch_decode(alone, skip_special_tokens=True)

    found = trainer.predict(trainer.eval_dataset)
    assert tdc.tokenizer.batch_decode(found.predictions, skip_special_tokens=True) == expected
    assert tdc.decode(found.label_ids) == rows["reply"][14:] and len(set(expected)) > 1
    assert tdc.decode(trainer.predict(prompts).predictions, rows=prompts) == tdc.decode(alone)


# Saving and resuming


@pytest.mark.parametrize("task", ["classes", "decoder classes", "multi-label", "tags"])
def test_pipeline_serves_a_saved_folder_as_decode_does(tiny, tmp_path, task):
    tdc = declared(tiny, task)
    auto = "AutoModelForTokenClassification" if task == "tags" else "AutoModelForSequenceClassification"

    def model_init():
        options = {"num_labels": len(tdc.id2label), "pad_token_id": None}
        return getattr(transformers, auto).from_pretrained(tiny / TASKS[task][0], **options)

    trainer = TextTrainer(None, arguments(tmp_path), controller=tdc, model_init=model_init, class_weights=True)
    trainer.train()
    trainer.save_model()
    if task == "tags":
        served = pipeline("token-classification", str(tmp_path), ignore_labels=[])("soft warm")
        assert {token["entity"] for token in served} <= set(tdc.label2id)
        return
    test = tdc.prepare_test_dataset_from_raws("soft warm")
    (decoded,) = tdc.decode(trainer.predict(test).predictions, threshold=0)
    served = pipeline("text-classification", str(tmp_path), top_k=None)("soft warm")[0]
    scores = {one["label"]: one["score"] for one in served}
    for one in decoded if task == "multi-label" else [decoded]:
        assert scores[one["label"]] == pytest.approx(one["score"], abs=1e-5)


def test_the_saved_tokenizer_has_the_declared_template(trainer_for, tmp_path):
    trainer = trainer_for("chat")
    trainer.save_model()
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == TEMPLATE
    assert trainer.controller.tokenizer.chat_template is None


def test_every_upload_holds_the_controller_and_the_tokenizer(trainer_for, tmp_path, monkeypatch):
    from concurrent.futures import Future
    from types import SimpleNamespace

    def upload_folder(folder_path, **_):
        uploads.append({path.name for path in tmp_path.iterdir()})
        (done := Future()).set_result(None)
        return done

    uploads = []
    hub = SimpleNamespace(upload_folder=upload_folder, create_repo=lambda name, **_: SimpleNamespace(repo_id=name))
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: hub)
    monkeypatch.setattr(Trainer, "create_model_card", lambda self, **_: None)
    trainer = trainer_for(push_to_hub=True, save_strategy="steps", save_steps=2)
    trainer.train()
    trainer.save_model()
    assert len(uploads) == 3
    assert all({"controller.json", "tokenizer.json", "model.safetensors"} <= names for names in uploads)


@pytest.mark.parametrize("cut_at", ["model.safetensors", "optimizer.pt", "rng_state.pth", "trainer_state.json"])
def test_a_resume_passes_over_a_checkpoint_that_was_cut_off(trainer_for, tmp_path, cut_at):
    given = {"train_sampling_strategy": "random", "seed": 7, "num_train_epochs": 2}
    unbroken = trainer_for(save_strategy="steps", save_steps=6, **given)
    unbroken.train()
    last = tmp_path / "checkpoint-8"
    (last / cut_at).write_bytes((last / cut_at).read_bytes()[:100])
    if cut_at in ("model.safetensors", "optimizer.pt"):  # another rank's random state may be written after it
        (last / "trainer_state.json").unlink()
    resumed = trainer_for(**given)
    resumed.train(resume_from_checkpoint=True)
    assert resumed._initial_global_step == 6 and weights(resumed.model).equal(weights(unbroken.model))


def test_a_checkpoint_that_is_being_written_over_is_not_whole(trainer_for, tmp_path, monkeypatch):
    trainer_for(save_strategy="steps", save_steps=3).train()
    again = trainer_for(save_strategy="epoch")
    monkeypatch.setattr(again.model, "save_pretrained", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        again.train()
    resumed = trainer_for()
    resumed.train(resume_from_checkpoint=True)
    assert resumed._initial_global_step == 3


def test_a_checkpoint_in_the_middle_of_a_step_loses_no_batch(trainer_for, tmp_path):
    class Preempt(TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            jit.jit_manager.is_checkpoint_requested = state.global_step == 2

    handler = signal.getsignal(signal.SIGTERM)
    stopped = trainer_for(enable_jit_checkpoint=True, options={"callbacks": [Preempt()]})
    jit = next(one for one in stopped.callback_handler.callbacks if hasattr(one, "jit_manager"))
    stopped.train()
    signal.signal(signal.SIGTERM, handler)
    assert json.loads((tmp_path / "checkpoint-2" / "loader_state.json").read_text())["seen"] == 8


@pytest.mark.parametrize(("length", "last_step"), [({"num_train_epochs": 4}, 3 + 7), ({"max_steps": 5}, 5)])
def test_a_resume_with_smaller_steps_runs_to_the_end_of_its_schedule(trainer_for, tmp_path, length, last_step):
    trainer_for(size=14, accumulated=1, save_strategy="steps", save_steps=3, logging_steps=1, **length).train()
    resumed = trainer_for(size=2, accumulated=1, logging_steps=1, **length)
    assert resumed.train(str(tmp_path / "checkpoint-3")).global_step == last_step
    rates = [entry["learning_rate"] for entry in resumed.state.log_history if "learning_rate" in entry]
    assert rates[-1] == pytest.approx(0.1 / last_step)


def test_a_controller_without_data_predicts(trainer_for, tmp_path):
    trainer = trainer_for()
    trainer.save_model()
    served = TextDataController.load(tmp_path)
    opened = TextTrainer(model_for(served, tmp_path), trainer.args, controller=served)
    test = served.prepare_test_dataset_from_raws(["soft", "warm and thin"])
    assert opened.predict(test).predictions.tolist() == trainer.predict(test).predictions.tolist()


def test_ignore_data_skip_keeps_to_the_schedule(trainer_for, tmp_path):
    trainer_for(save_strategy="steps", save_steps=3).train()
    assert trainer_for(ignore_data_skip=True).train(str(tmp_path / "checkpoint-3")).global_step == 4


# Models


@pytest.mark.parametrize("given", [{"id2label": {0: "top", 1: "coat"}}, {"problem_type": "multi_label_classification"}])
def test_a_model_for_other_labels_is_refused(tiny, tmp_path, given):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny / "bert", **given)
    with pytest.raises(ValueError, match="model_for"):
        TextTrainer(model, arguments(tmp_path), controller=declared(tiny, "classes"))


def test_the_controller_checks_the_model(tiny, tmp_path):
    config = transformers.BloomConfig(vocab_size=400, hidden_size=8, n_layer=1, n_head=1, initializer_range=0.5)
    with pytest.raises(ValueError, match="pack"):
        TextTrainer(transformers.BloomForCausalLM(config), arguments(tmp_path), controller=declared(tiny, "packs"))
    with pytest.raises(ValueError, match="next token"):
        model_for(declared(tiny, "completion"), tiny / "bert")


def test_a_head_for_other_classes_starts_afresh(tiny, tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    for names in ["good", "bad"], ["good", "bad", "fair"]:
        other = auto.from_pretrained(tiny / "bert", id2label=dict(enumerate(names)))
        other.save_pretrained(tmp_path)
        model = model_for(declared(tiny, "classes"), tmp_path)
        assert model.config.id2label == {0: "coat", 1: "top"} and weights(model.bert).equal(weights(other.bert))
        assert not model.classifier.weight.equal(other.classifier.weight[:2])


@pytest.mark.parametrize(
    ("task", "checkpoint"), [("heads", "bert"), ("heads", "llama"), ("heads", "t5"), ("texts", "bert")]
)
def test_our_own_models_train_save_and_open(tiny, tmp_path, task, checkpoint):
    tdc = declared(tiny, task)
    model = model_for(tdc, tiny / checkpoint)
    assert weights(model.backbone).equal(weights(transformers.AutoModel.from_pretrained(tiny / checkpoint)))
    args = arguments(
        tmp_path, 14, 1, num_train_epochs=6, optim="adamw_torch", learning_rate=0.02, save_strategy="epoch"
    )
    trainer = TextTrainer(model, args, controller=tdc)
    before = trainer.evaluate(tdc.main_ddict["train"])["eval_loss"]
    trainer.train()
    assert trainer.evaluate(tdc.main_ddict["train"])["eval_loss"] < before

    served = TextDataController.load(tmp_path / "checkpoint-6")
    opened, batch = model_for(served, tmp_path / "checkpoint-6"), next(iter(tdc.dataloader("validation")))
    assert opened(**batch).loss == model.eval()(**batch).loss
    if task == "heads":
        decoded = served.decode(trainer.predict(trainer.eval_dataset).predictions)
        assert [one["label"] for one in decoded["kind"]] == [
            one["label"] for one in tdc.decode(opened(**batch))["kind"]
        ]
        assert list(decoded) == ["kind", "some_stars", "some_about"]
        with pytest.raises(ValueError, match="other heads"):
            TextTrainer(opened, args, controller=declared(tiny, "classes"))
