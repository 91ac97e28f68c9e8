"""What each process of test_distributed.py does. The training loops are those of the tutorial, read from its cells."""

import gc
import json
import os
import socket
import threading
from datetime import timedelta
from pathlib import Path

import datasets
import tiny_training
import torch
import torch.distributed as dist
from accelerate import Accelerator, ParallelismConfig
from transformers import AutoModelForSequenceClassification, BertConfig, Trainer, TrainingArguments

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.text_augmentation import keyboard_typos
from that_nlp_library.training import TextTrainer

TUTORIAL = Path(__file__).parent.parent / "nbs" / "tutorials" / "training.ipynb"
RECIPE_CELLS = ("import tempfile", "def train_with_", "class LoaderTrainer")
KINDS = {"eager": TextDataController, "streaming": TextDataControllerStreaming}
BATCH_SIZE, EPOCHS, SAVE_EVERY = 4, 2, 3


def recipes():
    names = {}
    for cell in json.loads(TUTORIAL.read_text("utf-8"))["cells"]:
        if cell["cell_type"] == "code" and (code := "".join(cell["source"])).startswith(RECIPE_CELLS):
            exec(code, names)
    return names


def controller(kind, folder):
    """A row's label is its number. The filter falls on the start of the file only, as would hang a split by file."""
    tdc = KINDS[kind](
        folder / "rows.csv",
        "text",
        "n",
        "regression",
        filter_dict={"n": lambda n: n > 20 or n % 5 == 0},
        content_augmentations=keyboard_typos(),
        val_ratio=0.2,
        num_proc=1,
        verbose=False,
    )
    tdc.process_and_tokenize(str(folder / "tokenizer"))
    return tdc


def rows_of(batch):
    columns = batch["labels"], batch["input_ids"], batch["attention_mask"]
    return [[int(n), ids[mask == 1].tolist()] for n, ids, mask in zip(*columns, strict=True)]


def watched_model(tdc, steps, before_step=lambda: None):
    def note(model, args, batch):
        if model.training:
            before_step()
            steps.append(rows_of(batch))

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = AutoModelForSequenceClassification.from_config(BertConfig(**sizes, vocab_size=300, num_labels=1))
    model.register_forward_pre_hook(note, with_kwargs=True)
    return model


def arguments(folder, **options):
    return TrainingArguments(
        folder / "checkpoint", per_device_train_batch_size=BATCH_SIZE, use_cpu=True, disable_tqdm=True, **options
    )


def join(rank, world_size, folder):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
    os.environ.update({name: str(value) for name, value in places.items()})
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    datasets.disable_caching()
    store = dist.FileStore(str(folder / f"store of {world_size}"), world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(minutes=3))


def train(rank, world_size, folder, pipe, recipe, kind, stall_after, max_steps):
    """Sends the rows of its steps: at the end, or before it stalls to be killed."""
    join(rank, world_size, folder)
    tdc, steps, code, checkpoint = controller(kind, folder), [], recipes(), folder / "checkpoint"

    def stall():
        if len(steps) == stall_after:
            pipe.send({"steps": steps})
            threading.Event().wait()

    model = watched_model(tdc, steps, stall)
    if recipe == "torch":
        code["train_with_torch"](model, tdc, checkpoint, EPOCHS, BATCH_SIZE, SAVE_EVERY)
    elif recipe == "accelerate":
        code["train_with_accelerate"](Accelerator(cpu=True), model, tdc, checkpoint, EPOCHS, BATCH_SIZE, SAVE_EVERY)
    else:
        args = arguments(folder, max_steps=max_steps, save_steps=SAVE_EVERY)
        TextTrainer(model, args, controller=tdc).train(resume_from_checkpoint=stall_after is None)
    pipe.send({"steps": steps, "weights": model.classifier.weight.tolist()})
    dist.barrier()


def error_of(function):
    try:
        function()
    except ValueError as error:
        return str(error)


def look_around(rank, world_size, folder, pipe):
    """Sends what the defaults, the guards and a plain Trainer do in a process group."""
    datasets.disable_caching()
    early = controller("eager", folder).dataloader()
    join(rank, world_size, folder)
    found = {"early": error_of(lambda: iter(early))}
    for kind in KINDS:
        tdc, steps = controller(kind, folder), []
        trainer = Trainer(
            watched_model(tdc, steps),
            arguments(folder, max_steps=4, save_strategy="no", accelerator_config={"dispatch_batches": False}),
            tdc.collator,
            tdc.main_ddict["train"],
        )
        trainer.train()
        found[kind] = {
            "trainer": [n for step in steps for n, _ in step],
            "predicted": trainer.predict(list(tdc.main_ddict["validation"])).label_ids.tolist(),
            "validation": [n for batch in tdc.dataloader("validation", BATCH_SIZE) for n, _ in rows_of(batch)],
            "alone": [n for batch in tdc.dataloader("validation", world_size=1) for n, _ in rows_of(batch)],
        }
        ours = TextTrainer(trainer.model, trainer.args, controller=tdc)
        found[kind]["gathered"] = ours.predict(tdc.main_ddict["validation"]).label_ids.tolist()
        found[kind]["prepared"] = [
            n for batch in ours.accelerator.prepare(tdc.dataloader("train", BATCH_SIZE)) for n, _ in rows_of(batch)
        ]
    pipe.send(found)
    dist.barrier()


def weighted_step(folder, size, accumulated):
    tdc = tiny_training.declared(folder, "heads", cols_to_keep="trust")
    args = tiny_training.arguments(folder / "out", size, accumulated, label_smoothing_factor=0.1)
    return tiny_training.trained(folder, "heads", tdc, args, class_weights=True, sample_weights="trust")


def step_under_a_budget(folder):
    """How the weights move in one step over all rows, which are in batches of several sizes."""
    tdc = tiny_training.declared(folder, "tags")
    before = tiny_training.weights(tiny_training.new_model(folder, "tags", tdc))
    args = tiny_training.arguments(folder / "out", accumulated=14)
    longest = max(map(len, tdc.main_ddict["train"]["input_ids"]))
    return tiny_training.trained(folder, "tags", tdc, args, max_tokens=3 * longest - 1) - before


def compare_with_trainer(rank, world_size, folder, pipe):
    """Sends how far our weights are from a plain Trainer's, a weighted step, and what is generated."""
    join(rank, world_size, folder)
    gc.freeze()  # Trainer collects garbage as each run starts
    found = {task: tiny_training.difference_from_trainer(folder, task, folder / "out") for task in tiny_training.TASKS}
    tdc = tiny_training.declared(folder, "completion")
    args = tiny_training.arguments(folder / "out", predict_with_generate=True, per_device_eval_batch_size=2)
    trainer = TextTrainer(tiny_training.new_model(folder, "completion", tdc), args, controller=tdc)
    answers = tdc.decode(trainer.predict(trainer.eval_dataset, max_new_tokens=2).label_ids)
    steps = {"weighted": weighted_step(folder, 2, 4).tolist(), "budget": step_under_a_budget(folder).tolist()}
    pipe.send({"differences": found, "answers": answers, **steps})
    dist.barrier()


def logged_metrics(folder):
    """The metrics that TextTrainer logs on streams, for seven rows in batches of two."""
    found = {}
    for task in ("heads", "tags", "answers", "texts", "completion"):
        tdc = tiny_training.declared(folder, task, kind=TextDataControllerStreaming)
        writing = {"predict_with_generate": task == "completion", "generation_max_length": 3}
        args = tiny_training.arguments(folder / "out", max_steps=1, per_device_eval_batch_size=2, **writing)
        logged = TextTrainer(tiny_training.new_model(folder, task, tdc), args, controller=tdc).evaluate()
        found |= {
            f"{task} {name}": value for name, value in logged.items() if not name.endswith(("loss", "time", "second"))
        }
    return found


def evaluate_in_training(rank, world_size, folder, pipe):
    join(rank, world_size, folder)
    pipe.send(logged_metrics(folder))
    dist.barrier()


def share_a_model(rank, world_size, folder, pipe):
    """Sends the batches of each half of a tensor-parallel model, and what is gathered from them."""
    join(rank, world_size, folder)
    ParallelismConfig._validate_accelerator = lambda self, accelerator: None  # it wants GPUs
    tdc = tiny_training.declared(folder, "classes")
    early = tdc.dataloader()
    args = tiny_training.arguments(
        folder / "out", per_device_eval_batch_size=2, parallelism_config=ParallelismConfig(tp_size=2)
    )
    trainer = TextTrainer(tiny_training.new_model(folder, "classes", tdc), args, controller=tdc)
    trainer.accelerator.prepare_model = lambda model, **_: model  # only the batches are under test
    loaders = {
        "trainer": trainer.get_train_dataloader(),
        "own": trainer.accelerator.prepare(tdc.dataloader("train", 2)),
    }
    found = {name: [batch["input_ids"].tolist() for batch in loader] for name, loader in loaders.items()}
    labels = trainer.predict(trainer.eval_dataset).label_ids.tolist()
    pipe.send(found | {"gathered": labels, "early": error_of(lambda: iter(early))})
    dist.barrier()
