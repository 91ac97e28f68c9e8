"""One rank that runs the script of the cluster page, as it stands there."""

import json
import re
import sys
import threading
from pathlib import Path

import ranks
import torch.distributed as dist
import transformers

from that_nlp_library.training import TextTrainer

PAGE = Path(__file__).parent.parent / "nbs" / "guide" / "cluster.ipynb"


def run(rank, world_size, folder, pipe, stall_after):
    """Sends the ids of its steps: at the end, or before it stalls to be killed."""
    ranks.join(rank, world_size, folder)
    page = "".join("".join(cell["source"]) for cell in json.loads(PAGE.read_text("utf-8"))["cells"])
    steps, step, arguments = [], TextTrainer.training_step, transformers.TrainingArguments

    def watched(self, model, batch, *others):
        if len(steps) == stall_after:
            pipe.send({"steps": steps})
            threading.Event().wait()
        steps.append(ranks.rows_of(batch))
        return step(self, model, batch, *others)

    TextTrainer.training_step = watched
    transformers.TrainingArguments = lambda *given, **options: arguments(*given, use_cpu=True, **options)
    sys.argv = ["train.py", *(str(folder / name) for name in ("prepared", "bert", "run"))]
    if stall_after is None:
        sys.argv.append("--resume")
    exec(re.search(r"(?s)# train\.py\n(.*?)```", page)[1], {})
    pipe.send({"steps": steps})
    dist.barrier()
