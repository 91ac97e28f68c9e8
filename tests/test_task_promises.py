"""Every task keeps the promises: the same rows on any engine, saves, the cache, ranks, resume and TextTrainer."""

import json
from html import escape
from itertools import islice

import datasets
import pytest
import torch
from datasets import load_dataset
from own_tasks import MultipleChoice

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.cli import main
from that_nlp_library.core.read import cutting
from that_nlp_library.tasks import (
    Answers,
    Chat,
    Completion,
    LanguageModel,
    Preference,
    Seq2Seq,
    Spans,
    Texts,
    TokenTags,
)
from that_nlp_library.text_augmentation import keyboard_typos

BERT, T5, SMOL = "google-bert/bert-base-uncased", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS = {"max_length": 16, "stride": 4}
# The task, how it is typed at the shell, its tokenizer and options, and its kind of model.
CASES = {
    "tags": (TokenTags(), "TokenTags", BERT, WINDOWS, "TokenClassification"),
    "spans": (Spans(), "spans", BERT, WINDOWS, "TokenClassification"),
    "answers": (Answers(context="text"), "Answers:context=text", BERT, WINDOWS, "QuestionAnswering"),
    "seq2seq": (Seq2Seq("text", "question"), "Seq2Seq:source=text,target=question", T5, {}, "Seq2SeqLM"),
    "chat": (Chat(), "Chat", SMOL, {"max_length": 200}, "CausalLM"),
    "packed chat": (Chat(), "Chat", SMOL, {"max_length": 200, "pack": "whole"}, "CausalLM"),
    "completion": (Completion("text", "question"), "Completion:prompt=text,completion=question", SMOL, {}, "CausalLM"),
    "preference": (Preference("text"), "Preference:prompt=text", SMOL, {"max_length": 200}, None),
    "language model": (LanguageModel(), "LanguageModel", SMOL, {"max_length": 32, "pack": True}, "CausalLM"),
    "masked words": (LanguageModel(masked=0.3), "LanguageModel:masked=0.3", BERT, WINDOWS, "MaskedLM"),
    "texts": (Texts("text", "question"), "Texts:columns=[text,question]", BERT, {}, None),
    "custom": (MultipleChoice(), "own_tasks:MultipleChoice", BERT, {"max_length": 20}, "MultipleChoice"),
    "lists of texts": (
        Texts("text", "tokens", samples={"tokens": 2}, prefixes={"text": "query: "}, max_lengths={"text": 12}),
        'Texts:columns=[text,tokens],samples={"tokens":2},prefixes={"text":"query: "},max_lengths={"text":12}',
        BERT,
        {},
        None,
    ),
}
each_task = pytest.mark.parametrize("case", CASES)
both = pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming], ids=["eager", "streaming"])


def example(number):
    before, name = (
        f"Review {number} says " + "very " * (number % 13) + "soft coats from ",
        ("Oslo", "New York")[number % 2],
    )
    text, words = f"{before}{name} are warm", name.split()
    return {
        "text": text,
        "tokens": text.split(),
        "tags": ["O"] * len(before.split()) + ["B-LOC", "I-LOC"][: len(words)] + ["O", "O"],
        "spans": [[len(before), len(before + name), "LOC"]],
        "question": "From where?",
        "premise": text,
        "choice1": "Oslo",
        "choice2": "New York",
        "label": number % 2,
        "chosen": {"from": "gpt", "value": name},
        "rejected": {"from": "gpt", "value": "Nowhere"},
        "answers": {"text": [name], "answer_start": [len(before)]},
        "messages": [{"role": "user", "content": text}, {"role": "assistant", "content": name}],
    }


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    for part in range(2):
        (folder / f"{part}.jsonl").write_text(
            "\n".join(json.dumps(example(n)) for n in range(30 * part, 30 * part + 30))
        )
    return str(folder)


@pytest.fixture
def make(files, load_tokenizer):
    def make(kind, case, **options):
        task, _, name, tokens, _ = CASES[case]
        steps = {"content_transformations": str.lower, "content_augmentations": keyboard_typos(p=0.5)}
        tdc = kind(files, task=task, val_ratio=0.2, verbose=False, **steps, **options)
        tdc.process_and_tokenize(load_tokenizer(name), shuffle_trn=False, **tokens)
        return tdc

    return make


def rows_of(splits):
    return {name: list(split) for name, split in splits.items()}


def as_lists(batches):
    return [{name: torch.as_tensor(values).tolist() for name, values in batch.items()} for batch in batches]


@each_task
def test_the_same_rows_everywhere(case, make, files, tmp_path, monkeypatch):
    expected = rows_of((tdc := make(TextDataController, case, num_proc=1)).main_ddict)
    assert rows_of(make(TextDataControllerStreaming, case, num_proc=2, batch_size=7).main_ddict) == expected
    tdc.save(tmp_path / "saved")
    loaded = TextDataController.load(tmp_path / "saved", trust_code=case == "custom")
    assert rows_of(loaded.main_ddict) == expected
    assert loaded.prepare_test_dataset(files).to_list() == tdc.prepare_test_dataset(files).to_list()
    assert str(loaded.explain(example(3))) == str(tdc.explain(example(3)))

    monkeypatch.setattr(cutting, "_LEAST_BYTES", 2**12)
    _, typed, name, tokens, _ = CASES[case]
    words = [
        files,
        "--task",
        typed,
        "--tokenizer",
        name,
        "--transform",
        "lower",
        "--augment",
        "keyboard_typos:p=0.5",
        "-q",
    ]
    words += [f"--{option.replace('_', '-')}={value}" for option, value in tokens.items()]
    assert main(["prepare", *words, "--out", str(tmp_path / "out")]) == 0
    assert rows_of(load_dataset(str(tmp_path / "out"), cache_dir=tmp_path / "cache")) == expected
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert [finding for finding in tdc.report().findings if escape(finding) not in page] == []


def test_the_cache_tells_tasks_apart(make, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    fresh = {case: rows_of(make(TextDataController, case).main_ddict) for case in CASES}
    datasets.enable_caching()
    for case in CASES:
        first, second = make(TextDataController, case), make(TextDataController, case)
        assert rows_of(first.main_ddict) == rows_of(second.main_ddict) == fresh[case]
        assert first.report().steps.equals(second.report().steps)  # equal seconds: it was a hit


@both
@each_task
def test_ranks_get_equal_batches_and_resume(kind, case, make):
    tdc = make(kind, case)
    loaders = [tdc.dataloader(batch_size=2, rank=rank, world_size=2) for rank in (0, 1)]
    whole = [as_lists(loader.set_epoch(1) or loader) for loader in loaders]
    assert len(whole[0]) == len(whole[1]) > 2
    loaders[0].set_epoch(1)
    assert as_lists(islice(loaders[0], 2)) == whole[0][:2]
    resumed = make(kind, case).dataloader(batch_size=2, rank=1, world_size=2)
    resumed.load_state_dict(json.loads(json.dumps(loaders[0].state_dict())))
    assert as_lists(resumed) == whole[1][2:]
    check_that_a_budget_loses_no_token_and_resumes(tdc, case)


def check_that_a_budget_loses_no_token_and_resumes(tdc, case):
    def in_epoch_1(**options):
        loader = tdc.dataloader(**options)
        loader.set_epoch(1)
        return loader

    def read_by_the_model(batch):
        names = [name for name in batch if name.endswith("input_ids") or (name, case) == ("labels", "seq2seq")]
        return sum(batch[name].numel() for name in names)

    def real_tokens(batches):
        if case == "packed chat":
            return sum(int((batch["labels"] != -100).sum()) for batch in batches)
        return sum(int(batch[name].sum()) for batch in batches for name in batch if name.endswith("attention_mask"))

    plain = list(in_epoch_1(batch_size=4))
    budget = max(map(read_by_the_model, plain))
    for distinct in (False, True):
        loaders = [in_epoch_1(max_tokens=budget, distinct=distinct, rank=rank, world_size=2) for rank in (0, 1)]
        batches = [next(iter(loader)) for loader in loaders]
        assert max(map(read_by_the_model, batches)) <= budget
        rest = in_epoch_1(max_tokens=budget // 2, distinct=distinct)
        rest.load_state_dict(json.loads(json.dumps(loaders[0].state_dict())))
        later = list(rest)
        assert max(map(read_by_the_model, later)) <= budget // 2
        assert real_tokens(batches + later) == real_tokens(plain)


@pytest.mark.parametrize("case", [case for case in CASES if CASES[case][4]])
def test_text_trainer_trains_and_evaluates(case, make, tmp_path, needs_text_trainer):
    import transformers
    from accelerate.state import AcceleratorState

    from that_nlp_library.training import TextTrainer

    tdc, head = make(TextDataController, case), CASES[case][4]
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {
        BERT: transformers.BertConfig(**sizes, num_labels=3 if "Token" in head else 2),
        T5: transformers.T5Config(d_model=4, d_ff=4, d_kv=4, num_layers=1, num_heads=1, decoder_start_token_id=0),
        SMOL: transformers.LlamaConfig(**sizes, vocab_size=49152),
    }[CASES[case][2]]
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, per_device_train_batch_size=2, use_cpu=True, disable_tqdm=True
    )
    with torch.random.fork_rng():
        (trainer := TextTrainer(model, arguments, controller=tdc)).train()
    assert 0 < trainer.evaluate()["eval_loss"] < 20
    if "stride" in CASES[case][3]:
        rows = tdc.main_ddict["validation"]
        assert len(tdc.decode(trainer.predict(rows).predictions, rows=rows)) == len(set(rows["example"]))
    assert (
        TextDataController.load(tmp_path / "checkpoint-2", trust_code=case == "custom").label_lists == tdc.label_lists
    )
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("case", ["custom", "lists of texts"])
def test_model_for_and_evaluate(case, make, files, tmp_path, needs_text_trainer):
    import transformers

    from that_nlp_library.training import model_for

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(tmp_path)
    tdc = make(TextDataController, case)
    model = model_for(tdc, tmp_path)
    assert model(**next(iter(tdc.dataloader()))).loss > 0
    metrics = tdc.evaluate(model, files).metrics
    if case == "custom":
        right = tdc.predict(model, files, keep="label").eval("prediction == label")
        assert metrics["accuracy"] == pytest.approx(right.mean())
    else:
        assert model.config.texts == ["text", "tokens_1", "tokens_2"]
        assert 0 < metrics["mrr"] <= 1
        assert tdc.predict(model, {"text": ["warm coats"]})["prediction"][0].shape == (4,)
