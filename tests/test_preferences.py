"""Preference pairs and language models: layouts, the split, dropped rows and masks."""

import json

import numpy as np
import pytest
import torch
from transformers import DataCollatorForLanguageModeling

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.errors import InputError
from that_nlp_library.tasks import LanguageModel, Preference

BERT, SMOL = "google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = "prompt_ids", "chosen_ids", "rejected_ids"
SYSTEM = {"role": "system", "content": "Be brief."}
ASKED = {"role": "user", "content": "Warm?"}
YES = {"role": "assistant", "content": "Very."}
NO = {"role": "assistant", "content": "It is not warm."}
LAYOUTS = [
    {"prompt": [SYSTEM, ASKED], "chosen": [YES], "rejected": [NO]},
    {"chosen": [SYSTEM, ASKED, YES], "rejected": [SYSTEM, ASKED, NO]},
    {"prompt": "Warm?", "chosen": [SYSTEM, ASKED, YES], "rejected": [SYSTEM, ASKED, NO]},
    {"messages": [SYSTEM, ASKED], "chosen": YES, "rejected": NO},
    {"system": "Be brief.", "instruction": "Warm?", "input": "", "chosen": "Very.", "rejected": NO["content"]},
    {
        "system": "Be brief.",
        "conversations": [{"from": "human", "value": "Warm?"}],
        "chosen": {"from": "gpt", "value": "Very."},
        "rejected": {"from": "gpt", "value": NO["content"]},
    },
]


@pytest.fixture
def prepared(load_tokenizer):
    def prepared(rows, task, name=SMOL, kind=TextDataController, val_ratio=None, **options):
        tdc = kind({"train": rows}, task=task, val_ratio=val_ratio, num_proc=1, verbose=False)
        tdc.process_and_tokenize(load_tokenizer(name), shuffle_trn=False, **options)
        return tdc

    return prepared


@pytest.mark.parametrize("rows", [[row] for row in LAYOUTS] + [LAYOUTS])
def test_every_layout_gives_the_same_pair(rows, prepared, tmp_path):
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tdc = prepared(str(tmp_path / "pairs.jsonl"), Preference())
    prompt = tdc.tokenizer.apply_chat_template([SYSTEM, ASKED], add_generation_prompt=True, tokenize=False)
    found = [[tdc.tokenizer.decode(row[name]) for name in IDS] for row in tdc.main_ddict["train"]]
    assert found == [[prompt, "Very.<|im_end|>\n", "It is not warm.<|im_end|>\n"]] * len(rows)


@pytest.mark.parametrize("has_prompt", [True, False])
def test_the_split_keeps_the_pairs_of_a_prompt_together(has_prompt, prepared):
    prompts = [f"Human: Is coat {n // 4} warm?\n\nAssistant:" for n in range(120)]
    openings = [" It is", " Well, it is", "", " I think"] * 30
    sides = {"chosen": [f"{o} warm" for o in openings], "rejected": [f"{o} thin" for o in openings]}
    if has_prompt:
        rows = {"prompt": prompts, **sides}
    else:
        rows = {name: list(map(str.__add__, prompts, answers)) for name, answers in sides.items()}
    splits = prepared(rows, Preference(), val_ratio=0.3).main_ddict
    train, validation = ({prompt.split()[3] for prompt in split["prompt"]} for split in splits.values())
    assert train and validation and not train & validation
    assert sum(splits.num_rows.values()) == 120


def test_equal_pairs_are_dropped_and_the_longer_wins_are_counted(prepared):
    long = " very" * 9
    rows = {
        "prompt": ["a", "b", "c", "d", "e"],
        "chosen": [" yes", f"{long} warm", " yes it is", " yes it is", " no"],
        "rejected": [" yes", f"{long} thin", " no", " no", " yes it is"],
    }
    with pytest.warns(UserWarning, match="raise max_length"):
        tdc = prepared(rows, Preference(), max_length=8)
    assert tdc.main_ddict["train"]["prompt"] == ["c", "d", "e"]
    assert tdc.dropped == {"equal answers": 1, "equal answers after truncation": 1}
    assert "Pairs in which the longer answer wins: 2 (66.7% in train)." in tdc.report().findings
    with pytest.warns(UserWarning, match="cut in part: 1"):
        assert len(tdc.prepare_test_dataset(rows)) == 5


def test_a_pair_is_too_long_if_the_prompt_with_either_side_is(prepared):
    rows = {"prompt": ["a b c", "a b c"], "chosen": [" d", " d"], "rejected": [" e", " e f g"]}
    tdc = prepared(rows, Preference(), max_length=5, truncation="drop")
    assert (tdc.main_ddict["train"]["rejected"], tdc.dropped) == ([" e"], {"too long": 1})


def test_prompts_alone_end_in_the_generation_prompt(prepared):
    tdc = prepared({name: [value] for name, value in LAYOUTS[0].items()}, Preference())
    (row,) = tdc.prepare_test_dataset_from_raws([SYSTEM, ASKED])
    assert row["input_ids"] == tdc.main_ddict["train"][0]["prompt_ids"]


TEXTS = {"text": [f"Coat {n} is " + "warm and soft and light , " * (5 + n % 7) for n in range(400)]}


def shares(batches, mask_id):
    shown, labels, real = (
        torch.cat([batch[name].flatten() for batch in batches]) for name in ("input_ids", "labels", "attention_mask")
    )
    asked = labels != -100
    assert real[asked].all() and not np.isin(labels, [101, 102]).any()
    parts = asked[real > 0], shown[asked] == mask_id, shown[asked] == labels[asked]
    return [part.float().mean().item() for part in parts]


@pytest.mark.parametrize("masked, options", [(True, {}), (0.4, {"pack": True, "max_length": 64})])
def test_masks_have_the_shares_of_transformers(masked, options, prepared):
    tdc = prepared(TEXTS, LanguageModel(masked=masked), BERT, **options)
    collator = DataCollatorForLanguageModeling(
        tdc.tokenizer, mlm_probability=0.15 if masked is True else masked, seed=0
    )
    theirs = collator(tdc.main_ddict["train"].select_columns(["input_ids", "attention_mask"]).to_list())
    mask_id = tdc.tokenizer.mask_token_id
    assert shares(list(tdc.dataloader()), mask_id) == pytest.approx(shares([theirs], mask_id), abs=0.025)


def test_masks_change_with_the_epoch_and_with_nothing_else(prepared):
    def masks(tdc, split, epoch, **options):
        loader = tdc.dataloader(split, shuffle=False, **options)
        loader.set_epoch(epoch)
        return [row.nonzero().flatten().tolist() for batch in loader for row in batch["labels"] != -100]

    rows = {"text": TEXTS["text"][:40]}
    tdc = prepared(rows, LanguageModel(masked=True), BERT, val_ratio=0.25)
    stream = prepared(rows, LanguageModel(masked=True), BERT, TextDataControllerStreaming, val_ratio=0.25)
    assert masks(tdc, "train", 0) != masks(tdc, "train", 1) == masks(stream, "train", 1, batch_size=3, num_workers=2)
    assert masks(tdc, "validation", 0) == masks(tdc, "validation", 1)


@pytest.mark.parametrize("pack", [False, True, "whole"])
def test_a_causal_model_learns_every_token_and_no_padding(pack, prepared):
    rows = {"text": TEXTS["text"][:5]}
    tdc = prepared(rows, LanguageModel(), max_length=64, pack=pack, add_eos=True)
    ids = [token for text in rows["text"] for token in [*tdc.tokenizer.encode(text), tdc.tokenizer.eos_token_id]]
    (batch,) = tdc.dataloader(shuffle=False)
    trained = batch["labels"] != -100
    assert torch.equal(batch["labels"][trained], batch["input_ids"][trained])
    assert trained.sum() == len(ids) - (5 if pack == "whole" else 0)  # nothing predicts the start of an example


@pytest.mark.parametrize("name", [SMOL, "FacebookAI/roberta-base"])
def test_overlapping_windows_train_each_token_once(name, prepared):
    tdc = prepared({"text": TEXTS["text"][:2]}, LanguageModel(), name, max_length=12, stride=4)
    unspecial = {-100, *tdc.tokenizer.all_special_ids}
    trained = [label for labels in tdc.main_ddict["train"]["labels"] for label in labels if label not in unspecial]
    assert tdc.tokenizer.decode(trained) == "".join(TEXTS["text"][:2])


def test_pairs_are_grouped_by_their_length(prepared):
    sizes = [1 + 7 * n % 16 for n in range(16)]
    rows = {"prompt": ["Warm?"] * 16, "chosen": [" yes" * size for size in sizes], "rejected": [" no"] * 16}
    tdc = prepared(rows, Preference())
    for options in ({"batch_size": 2, "group_by_length": True}, {"max_tokens": 80}):
        masks = [batch["completion_mask"].sum(1).chunk(2)[0] for batch in tdc.dataloader(**options)]
        assert sorted(torch.cat(masks).tolist()) == [size + 1 for size in sorted(sizes)]
        assert all(mask.max() - mask.min() == len(mask) - 1 for mask in masks)


def test_a_masked_model_refuses_whole_packs(prepared):
    with pytest.raises(InputError, match="cannot go with pack='whole'"):
        prepared(TEXTS, LanguageModel(masked=True), BERT, pack="whole", max_length=64)
