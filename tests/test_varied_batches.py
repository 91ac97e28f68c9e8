"""max_tokens and distinct: what a batch holds, equal ranks, exact resume, and each row's share of the loss."""

import gc
import json
from itertools import islice

import pytest
import tiny_training
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_training import arguments, declared, new_model, weights

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.cli import main
from that_nlp_library.core.batches import ordering
from that_nlp_library.tasks import Texts
from that_nlp_library.text_augmentation import keyboard_typos
from that_nlp_library.training import TextTrainer
from that_nlp_library.vocab import vocab

KINDS = {"eager": TextDataController, "streaming": TextDataControllerStreaming}
ROWS = 70
PAIRS = {
    "query": [f"query {n} " + "so " * (n * 5 % 9) for n in range(ROWS)],
    "passage": [f"a passage about topic {n % 9}" + " warm" * (n % 9) for n in range(ROWS)],
    "n": list(range(ROWS)),
}
PAIRS["query"][3] = PAIRS["passage"][4]  # one text in two columns
OPTIONS = st.sampled_from(
    [
        {"max_tokens": 130},
        {"max_tokens": 300, "pad_to_multiple_of": 8},
        {"max_tokens": 400, "distinct": True},
        {"batch_size": 4, "distinct": True},
        {"batch_size": 12, "distinct": True, "group_by_length": True},
    ]
)


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(ordering, "SHUFFLE_WINDOW", 32)
    with torch.random.fork_rng():
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, roberta):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_training.write_checkpoints(folder, roberta)
    gc.freeze()  # Trainer collects garbage as each run starts
    yield folder
    gc.unfreeze()


@pytest.fixture(scope="module")
def pairs(tiny):
    def made(kind):
        task = Texts("query", "passage")
        options = {"cols_to_keep": "n", "content_augmentations": keyboard_typos(p=0.5), "num_proc": 1, "verbose": False}
        held_out = PAIRS | {"query": [text.upper() + "?" for text in PAIRS["query"]]}
        tdc = kind({"train": PAIRS, "validation": held_out}, task=task, **options)
        tdc.process_and_tokenize(str(tiny / "tokenizer"), shuffle_trn=False)
        return tdc

    return {name: made(kind) for name, kind in KINDS.items()}


def numbers(batches, options=None):
    """The rows of each batch, which is checked against `options`."""
    options = options or {}
    found = []
    for batch in batches:
        rows = batch["n"].tolist()
        found.append(rows)
        assert batch["query_input_ids"].numel() + batch["passage_input_ids"].numel() <= options.get("max_tokens", 9999)
        assert len(rows) <= options.get("batch_size", ROWS)
        if options.get("distinct"):
            assert len({PAIRS[column][n] for n in rows for column in ("query", "passage")}) == 2 * len(rows)
    return found


def on_ranks(tdc, options, world_size, state=None, split="train"):
    loaders = [
        tdc.dataloader(split, keep="n", rank=rank, world_size=world_size, **options) for rank in range(world_size)
    ]
    for loader in loaders:
        loader.load_state_dict(json.loads(json.dumps(state))) if state else loader.set_epoch(1)
    return loaders


def flat(ranks):
    return sorted(n for batches in ranks for rows in batches for n in rows)


@settings(max_examples=12)
@given(
    kind=st.sampled_from(list(KINDS)),
    stages=st.lists(st.tuples(OPTIONS, st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=3),
)
def test_every_row_comes_once_however_a_run_is_resumed(pairs, kind, stages):
    distinct = stages[0][0].get("distinct", False)
    stages = [(options, *rest) for options, *rest in stages if options.get("distinct", False) == distinct]
    state = None
    seen = []
    for number, (options, world_size, steps) in enumerate(stages, 1):
        loaders = on_ranks(pairs[kind], options, world_size, state)
        ranks = [numbers(islice(loader, None if number == len(stages) else steps), options) for loader in loaders]
        assert len({len(batches) for batches in ranks}) == 1
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
        seen += flat(ranks)
    assert sorted(set(seen)) == PAIRS["n"]
    assert len(seen) - ROWS < world_size and (
        len(seen) == ROWS or all(len(batches[-1]) == 1 for batches in ranks if batches)
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{"max_tokens": 400}, {"batch_size": 8, "distinct": True}])
def test_a_resume_at_any_step_gives_the_same_batches(pairs, kind, options):
    ranks = [numbers(loader, options) for loader in on_ranks(pairs[kind], options, 4)]
    assert flat(ranks) == PAIRS["n"]
    first = on_ranks(pairs[kind], options, 4)[0]
    if kind == "eager":
        assert {len(batches) for batches in ranks} == {len(first)}
    for done, _ in enumerate(first, 1):
        resumed = on_ranks(pairs[kind], options, 4, first.state_dict())
        assert [numbers(loader) for loader in resumed] == [batches[done:] for batches in ranks]


@pytest.mark.parametrize("kind", KINDS)
def test_workers_change_nothing(pairs, kind):
    (alone,) = on_ranks(pairs[kind], {"max_tokens": 300}, 1)
    expected = numbers(alone)
    (loader,) = on_ranks(pairs[kind], {"max_tokens": 300, "num_workers": 2, "persistent_workers": True}, 1)
    assert numbers(islice(loader, 2)) == expected[:2]
    loader.load_state_dict(loader.state_dict())
    assert numbers(loader) == expected[2:]
    assert numbers(loader) == numbers(alone) != expected


def test_both_controllers_fill_the_same_batches(pairs):
    options = {"max_tokens": 400, "distinct": True}
    eager, streaming = (
        [numbers(one) for one in on_ranks(tdc, options, 3, split="validation")] for tdc in pairs.values()
    )
    assert eager == streaming and flat(eager) == PAIRS["n"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_plain_state_resumes_with_a_budget(pairs, kind):
    (plain,) = on_ranks(pairs[kind], {"batch_size": 5}, 1)
    seen = numbers(islice(plain, 3))
    (budget,) = on_ranks(pairs[kind], {"max_tokens": 300}, 1, plain.state_dict())
    assert flat([seen, numbers(budget)]) == PAIRS["n"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_prepared_folder(tiny, tmp_path, kind):
    rows = [dict(zip(PAIRS, values, strict=True)) for values in zip(*PAIRS.values(), strict=True)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = ["--task", "Texts:columns=[query,passage]", "--tokenizer", str(tiny / "tokenizer"), "--keep", "n"]
    assert main(["prepare", str(tmp_path / "train.jsonl"), *words, "-q", "--out", str(tmp_path / "out")]) == 0
    tdc = KINDS[kind].load(tmp_path / "out")
    options = {"max_tokens": 400, "distinct": True}
    loaders = on_ranks(tdc, options, 2)
    seen = [numbers(islice(loader, 1), options) for loader in loaders]
    options = {"batch_size": 3, "distinct": True}
    rest = [numbers(loader, options) for loader in on_ranks(tdc, options, 3, loaders[0].state_dict())]
    assert flat(seen + rest) == sorted(row["n"] for row in tdc.main_ddict["train"])


@pytest.mark.parametrize("kind", KINDS)
def test_what_cannot_work_is_refused(pairs, kind):
    tdc = pairs[kind]
    with pytest.raises(ValueError, match=r"starts '<s>.* tokens.* longer than max_tokens=40"):
        list(tdc.dataloader(max_tokens=40))
    for options in ({"max_tokens": 0}, {"max_tokens": 99, "batch_size": 4}, {"distinct": True, "drop_last": True}):
        with pytest.raises(ValueError, match="max_tokens"):
            tdc.dataloader(**options)
    loader = tdc.dataloader(max_tokens=300)
    next(iter(loader))
    with pytest.raises(ValueError, match="max_tokens=300"):
        tdc.dataloader().load_state_dict(loader.state_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_drawn_texts_are_told_apart_before_their_augmentation(tiny, kind):
    negatives = [[f"a long negative number {(n + step) % 20}" for step in range(4)] for n in range(40)]
    rows = {"query": PAIRS["query"][:40], "neg": negatives, "n": PAIRS["n"][:40]}
    task = Texts("query", "neg", samples={"neg": 2})

    def loader(**steps):
        tdc = KINDS[kind]({"train": rows}, task=task, cols_to_keep="n", val_ratio=None, verbose=False, **steps)
        tdc.process_and_tokenize(str(tiny / "tokenizer"), shuffle_trn=False)
        return on_ranks(tdc, {"batch_size": 6, "distinct": True}, 1)[0]

    clean = list(loader())
    for batch in clean:
        texts = [ids[ids != 1].tolist() for name in ("neg_1_input_ids", "neg_2_input_ids") for ids in batch[name]]
        assert len(set(map(tuple, texts))) == len(texts)
    augmented = loader(content_augmentations=keyboard_typos())
    assert [batch["n"].tolist() for batch in augmented] == [batch["n"].tolist() for batch in clean]


@pytest.mark.parametrize("kind", KINDS)
def test_under_accelerate(pairs, kind):
    accelerator = Accelerator(cpu=True)
    (alone,) = on_ranks(pairs[kind], {"max_tokens": 400}, 1)
    expected = numbers(alone)
    loader = accelerator.prepare(*on_ranks(pairs[kind], {"max_tokens": 400}, 1))
    found = [(*numbers([batch]), accelerator.gradient_state.end_of_dataloader, loader.state_dict()) for batch in loader]
    assert [(rows, is_last) for rows, is_last, _ in found] == [(rows, rows == expected[-1]) for rows in expected]
    assert numbers(*on_ranks(pairs[kind], {"max_tokens": 400}, 1, found[2][2])) == expected[3:]
    with pytest.raises(ValueError, match="gathers only batches of one size"):
        list(accelerator.prepare(on_ranks(pairs[kind], {"max_tokens": 400}, 2, split="validation")[0]))


@pytest.mark.parametrize("kind", KINDS)
def test_under_lightning(pairs, kind, tmp_path):
    import lightning

    options = {"max_tokens": 900, "distinct": True}

    class Watcher(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))
            self.seen = []

        def training_step(self, batch):
            self.seen += numbers([batch], options)
            return self.weight.sum() * self.trainer.train_dataloader.loss_weight(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(checkpoint=None):
        saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        module = Watcher()
        trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", callbacks=saving, **quiet)
        trainer.fit(module, pairs[kind].dataloader(keep="n", **options), ckpt_path=checkpoint)
        return module.seen

    loader = pairs[kind].dataloader(keep="n", **options)
    expected = numbers(loader) + numbers(loader)
    assert fit() == expected
    assert fit(tmp_path / "step=3.ckpt") == expected[3:]


def test_a_row_that_is_too_long_is_shown_in_the_words_of_a_vocab():
    tdc = TextDataController({"train": {"text": ["a b b a", "b"]}}, "text", val_ratio=None, verbose=False)
    tdc.process_and_tokenize(vocab({"<pad>": 1, "a": 1, "b": 1}))
    with pytest.raises(ValueError, match="starts 'a b b a' has 4 tokens"):
        len(tdc.dataloader(max_tokens=3))


def test_the_reviews_have_little_padding(sample_csv, roberta, monkeypatch):
    monkeypatch.undo()
    tdc = TextDataController(sample_csv, "Review Text", filter_dict={"Review Text": bool}, verbose=False)
    tdc.process_and_tokenize(roberta)
    masks = [batch["attention_mask"] for batch in tdc.dataloader(max_tokens=2048)]
    padded = sum(mask.numel() for mask in masks)
    assert sum(mask.sum() for mask in masks) > 0.96 * padded and padded > 0.9 * 2048 * len(masks)
    assert [mask.shape[1] for mask in masks] != sorted((mask.shape[1] for mask in masks), reverse=True)


def movement(tiny, task, tdc, args, trainer=TextTrainer, **options):
    """The direction in which an epoch moves the weights, if its steps are too small to change the gradients."""
    model = new_model(tiny, task, tdc).double()
    before = weights(model)
    trainer(model, args, controller=tdc, **options).train()
    moved = weights(model) - before
    return moved / moved.norm()


def in_one_batch_and_under_a_budget(tiny, out, task, declaration=None, **options):
    tdc = declared(tiny, task, **declaration or {})
    small = {"learning_rate": 1e-6, "lr_scheduler_type": "constant"}
    whole = movement(tiny, task, tdc, arguments(out, 64, 1, **small), **options)
    longest = max(
        len(row["input_ids"]) + len(row["labels"] if task == "seq2seq" else ()) for row in tdc.main_ddict["train"]
    )
    sizes = [len(batch["input_ids"]) for batch in tdc.dataloader(max_tokens=3 * longest - 1)]
    assert len(sizes) > 2 and len(set(sizes)) > 1
    return whole, movement(
        tiny, task, tdc, arguments(out, accumulated=3, **small), max_tokens=3 * longest - 1, **options
    )


@pytest.mark.parametrize("task", ["classes", "decoder classes", "multi-label", "tags", "seq2seq", "chat"])
def test_each_row_or_token_counts_equally(tiny, tmp_path, task, needs_text_trainer):
    whole, budget = in_one_batch_and_under_a_budget(tiny, tmp_path, task)
    assert (whole - budget).norm() < 1e-3


class OwnLoss(TextTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


def summed(outputs, labels, num_items_in_batch):
    return torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch


@pytest.mark.parametrize(
    "options",
    [{"trainer": OwnLoss}, {"compute_loss_func": summed}, {"class_weights": True, "sample_weights": "trust"}],
    ids=["subclass", "function", "weights"],
)
def test_each_row_counts_equally_in_other_losses(tiny, tmp_path, options, needs_text_trainer):
    whole, budget = in_one_batch_and_under_a_budget(tiny, tmp_path, "classes", {"cols_to_keep": "trust"}, **options)
    assert (whole - budget).norm() < 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_trainer_ends_with_the_same_weights(tiny, pairs, tmp_path, kind, needs_text_trainer):
    length = {"num_train_epochs": 2} if kind == "eager" else {"max_steps": 12}
    saves = {"save_strategy": "steps", "save_steps": 3, "train_sampling_strategy": "random"}

    def trained(checkpoint):
        model = new_model(tiny, "texts", pairs[kind])
        args = arguments(tmp_path, **length, **saves)
        trainer = TextTrainer(model, args, controller=pairs[kind], max_tokens=400, distinct=True, keep="n")
        seen = []
        model.register_forward_pre_hook(lambda _, __, batch: seen.append(batch), with_kwargs=True)
        trainer.train(checkpoint)
        return weights(model), numbers(seen, {"max_tokens": 400, "distinct": True})

    unbroken, batches = trained(None)
    resumed, rest = trained(str(tmp_path / "checkpoint-3"))
    assert rest == batches[6:] and resumed.equal(unbroken)
    if kind == "eager":
        assert flat([batches]) == sorted(PAIRS["n"] * 2)
