"""Real process groups, with gloo on loopback."""

import multiprocessing
import shutil

import pandas as pd
import pytest
import ranks
import tiny_training
import torch
from accelerate.state import AcceleratorState
from processes import context
from ranks import BATCH_SIZE, EPOCHS, SAVE_EVERY

pytestmark = pytest.mark.skipif("forkserver" not in multiprocessing.get_all_start_methods(), reason="needs forkserver")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, roberta):
    folder = tmp_path_factory.mktemp("inputs")
    texts = [f"review {n} says" + " lovely fabric" * (1 + n % 4) for n in range(130)]
    pd.DataFrame({"text": texts, "n": range(130)}).to_csv(folder / "rows.csv", index=False)
    roberta.train_new_from_iterator(texts, 300, show_progress=False).save_pretrained(folder / "tokenizer")
    return folder


@pytest.fixture
def folder(inputs, tmp_path):
    return shutil.copytree(inputs, tmp_path / "run")


def launch(work, world_size, folder, *args, kill=False):
    """What each rank sends. The ranks are forked from a server that has imported torch but has run nothing."""
    pipes, processes = [], []
    try:
        for rank in range(world_size):
            ours, theirs = context.Pipe()
            process = context.Process(target=work, args=(rank, world_size, folder, theirs, *args))
            process.start()
            theirs.close()
            pipes.append(ours)
            processes.append(process)
        assert all(pipe.poll(240) for pipe in pipes), "a rank hangs"
        results = [pipe.recv() for pipe in pipes]
        for process in () if kill else processes:
            process.join(60)
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()


def in_order(results, steps=None):
    by_step = zip(*(result["steps"][:steps] for result in results), strict=True)
    return [row for step in by_step for batch in step for row in batch]


@pytest.mark.parametrize(
    ("recipe", "kind"), [("torch", "streaming"), ("accelerate", "eager"), ("trainer", "streaming")]
)
def test_two_ranks_are_killed_and_resumed_as_three(folder, recipe, kind, needs_text_trainer):
    loader, epochs = ranks.controller(kind, folder).dataloader(), []
    for epoch in range(EPOCHS):
        loader.set_epoch(epoch)
        epochs.append([row for batch in loader for row in ranks.rows_of(batch)])
    assert sorted(epochs[0]) != sorted(epochs[1])

    # The last checkpoint is early in the second epoch, and the work of one step after it is lost.
    size = len(epochs[0])
    first_epoch = -(-size // (2 * BATCH_SIZE))
    into_second = SAVE_EVERY - (first_epoch % SAVE_EVERY if recipe == "trainer" else 0)
    saved, left = first_epoch + into_second, size - into_second * 2 * BATCH_SIZE
    max_steps = saved + -(-left // (3 * BATCH_SIZE))
    killed = launch(ranks.train, 2, folder, recipe, kind, saved + 1, max_steps, kill=True)
    resumed = launch(ranks.train, 3, folder, recipe, kind, None, max_steps)

    def evened(rows, world_size):
        last_step = len(rows) % (world_size * BATCH_SIZE)
        return rows + (rows[-last_step:] * world_size)[: max(world_size - last_step, 0) if last_step else 0]

    assert in_order(killed, saved) == evened(epochs[0], 2) + epochs[1][:-left]
    assert in_order(resumed) == evened(epochs[1][-left:], 3)
    assert resumed[0]["weights"] == resumed[1]["weights"] == resumed[2]["weights"]


def test_defaults_guards_and_a_plain_trainer_on_two_ranks(folder, needs_text_trainer):
    first, second = launch(ranks.look_around, 2, folder)
    assert "before torch.distributed started" in first["early"]
    for kind in ranks.KINDS:
        one, other = first[kind], second[kind]
        splits = ranks.controller(kind, folder).main_ddict
        train, validation = ([row["n"] for row in splits[split]] for split in ("train", "validation"))
        assert sorted(one["validation"] + other["validation"]) == one["alone"] == other["alone"] == validation
        assert one["gathered"] == other["gathered"] == validation
        assert set(one["prepared"] + other["prepared"]) == set(train) and len(one["prepared"]) <= len(train) // 2 + 1
        trained = set(one["trainer"] + other["trainer"])
        assert len(trained) == 4 * 2 * BATCH_SIZE and trained <= set(train if kind == "eager" else train[:32])
        assert one["predicted"] == validation


@pytest.fixture
def tiny(tmp_path, roberta, needs_text_trainer):
    tiny_training.write_checkpoints(tmp_path, roberta)
    return tmp_path


def test_two_ranks_train_as_a_plain_trainer_and_weigh_as_one_rank(tiny):
    first, second = launch(ranks.compare_with_trainer, 2, tiny)
    assert first == second
    assert first["differences"] == dict.fromkeys(tiny_training.TASKS, 0)
    assert first["answers"] == tiny_training.columns(21)["reply"][14:]
    with torch.random.fork_rng():
        alone = ranks.weighted_step(tiny, 14, 1)
        under_budget = ranks.step_under_a_budget(tiny)
    AcceleratorState._reset_state(reset_partial_state=True)
    assert torch.allclose(torch.tensor(first["weighted"]), alone, atol=1e-5)
    assert torch.allclose(2 * torch.tensor(first["budget"]), under_budget, atol=1e-5)  # a full step is twice as large


def test_two_ranks_log_the_metrics_of_one(tiny):
    first, second = launch(ranks.evaluate_in_training, 2, tiny)
    with torch.random.fork_rng():
        alone = ranks.logged_metrics(tiny)
    AcceleratorState._reset_state(reset_partial_state=True)
    assert {"tags eval_f1", "completion eval_perplexity", "completion eval_chrf"} <= alone.keys()
    assert first == second == pytest.approx(alone, rel=1e-4, abs=1e-4)


def test_the_processes_of_one_model_get_the_same_batches(tiny):
    first, second = launch(ranks.share_a_model, 2, tiny)
    assert first == second and len(first["trainer"]) == len(first["own"]) == 7
    assert first["gathered"] == tiny_training.declared(tiny, "classes").main_ddict["validation"]["label"][:]
    assert "ranks were grouped" in first["early"]
