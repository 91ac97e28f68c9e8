"""Tiny declarations and checkpoints for each task, shared by the trainer's tests in one process and on several."""

import random

import torch
import transformers
from torch.utils.data import DataLoader
from transformers import Seq2SeqTrainingArguments, Trainer

from that_nlp_library import TextDataController
from that_nlp_library.tasks import Answers, Chat, Completion, Seq2Seq, Texts, TokenTags
from that_nlp_library.training import TextTrainer, model_for

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
WORDS = "soft warm thin itchy lovely fabric".split()


def columns(count=14):
    draw = random.Random(0)
    words = [[str(n), *draw.choices(WORDS, k=draw.randint(1, 5))] for n in range(count)]
    texts = [" ".join(row) for row in words]
    replies = [" ".join(row[:0:-1]) for row in words]
    return {
        "text": texts,
        "reply": replies,
        "kind": ["coat" if n % 4 == 0 else "top" for n in range(count)],
        "about": [["fit", "cloth"] if n % 3 else ["price"] for n in range(count)],
        "stars": [n % 5 + 0.5 for n in range(count)],
        "some_stars": [None if n % 3 else n / 4 for n in range(count)],
        "some_about": [None if n % 2 else [WORDS[n % 3]] for n in range(count)],
        "trust": [float(n % 3) for n in range(count)],
        "words": words,
        "tags": [["B-NUM"] + ["O"] * (len(row) - 1) for row in words],
        "answers": [{"text": [row[1]], "answer_start": [len(row[0]) + 1]} for row in words],
        "messages": [
            [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
            for text, reply in zip(texts, replies, strict=True)
        ],
    }


HEADS = {
    "label_names": ["kind", "some_stars", "some_about"],
    "sup_types": ["classification", "regression", "multilabel"],
    "partial_labels": True,
}
# For each: the checkpoint, the declaration, and the options of the tokenizer.
TASKS = {
    "classes": ("bert", {"main_text": "text", "label_names": "kind"}, {}),
    "decoder classes": ("llama", {"main_text": "text", "label_names": "kind"}, {}),
    "multi-label": ("bert", {"main_text": "text", "label_names": "about", "sup_types": "multilabel"}, {}),
    "regression": ("bert", {"main_text": "text", "label_names": "stars", "sup_types": "regression"}, {}),
    "heads": ("bert", {"main_text": "text", **HEADS}, {}),
    "tags": ("bert", {"task": TokenTags("words", "tags")}, {}),
    "answers": ("bert", {"task": Answers("reply", "text", "answers")}, {}),
    "seq2seq": ("t5", {"task": Seq2Seq("text", "reply")}, {}),
    "completion": ("llama", {"task": Completion("text", "reply")}, {}),
    "chat": ("llama", {"task": Chat(chat_template=TEMPLATE)}, {}),
    "packs": ("llama", {"task": Completion("text", "reply")}, {"pack": "whole", "max_length": 32}),
    "texts": ("bert", {"task": Texts("text", "reply")}, {}),
    "scored texts": ("bert", {"task": Texts("text", "reply"), "label_names": "kind"}, {}),
}


def write_checkpoints(folder, roberta):
    tokenizer = roberta.train_new_from_iterator([*columns()["text"], "user: assistant:"], 320, show_progress=False)
    tokenizer.save_pretrained(folder / "tokenizer")
    common = {"vocab_size": len(tokenizer), "pad_token_id": 1, "eos_token_id": 2}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, **common}
    t5 = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 1, **common}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.BertModel(transformers.BertConfig(**sizes, **no_dropout)).save_pretrained(folder / "bert")
        llama = transformers.LlamaConfig(**sizes, bos_token_id=0, initializer_range=0.5)
        transformers.LlamaForCausalLM(llama).save_pretrained(folder / "llama")
        transformers.T5ForConditionalGeneration(transformers.T5Config(**t5, dropout_rate=0)).save_pretrained(
            folder / "t5"
        )


def declared(folder, task, rows=None, kind=TextDataController, **changes):
    _, declaration, options = TASKS[task]
    rows = rows or columns()
    splits = {"train": rows, "validation": {name: values[14:] for name, values in columns(21).items()}}
    tdc = kind(splits, **declaration | changes, num_proc=1, verbose=False)
    tdc.process_and_tokenize(str(folder / "tokenizer"), shuffle_trn=False, **options)
    return tdc


def new_model(folder, task, tdc):
    torch.manual_seed(0)
    model = model_for(tdc, folder / TASKS[task][0])
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    return model


def arguments(out, size=2, accumulated=2, **given):
    usual = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "num_train_epochs": 1, "save_strategy": "no"}
    usual |= {"train_sampling_strategy": "sequential", "use_cpu": True, "disable_tqdm": True}
    usual |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulated}
    return Seq2SeqTrainingArguments(str(out), **usual | given)


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def trained(folder, task, tdc, args, **options):
    trainer = TextTrainer(new_model(folder, task, tdc), args, controller=tdc, **options)
    trainer.train()
    return weights(trainer.model)


def trained_plainly(folder, task, tdc, args, batches):
    class OnBatches(Trainer):
        def get_train_dataloader(self):
            return DataLoader(batches, batch_size=None, collate_fn=dict)

    trainer = OnBatches(new_model(folder, task, tdc), args)
    trainer.train()
    return weights(trainer.model)


def difference_from_trainer(folder, task, out, **given):
    """How far our weights end from a plain Trainer's on the same batches, as a share of how far they moved."""
    tdc = declared(folder, task)
    ours = trained(folder, task, tdc, arguments(out, **given))
    plain = trained_plainly(folder, task, tdc, arguments(out, **given), list(tdc.dataloader("train", 2, shuffle=False)))
    return float((ours - plain).norm() / (plain - weights(new_model(folder, task, tdc))).norm())
