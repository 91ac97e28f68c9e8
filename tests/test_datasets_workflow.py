"""The job as people drive it from `datasets`: star imports, a folder given to `load_dataset`, a profiler around it."""

import random
from functools import partial
from itertools import islice

import nlpaug.augmenter.char as nac
import pytest
from datasets import load_dataset
from memory_profiler import memory_usage
from transformers import RobertaTokenizer
from underthesea import text_normalize

MODULES = ["text_transformation", "text_augmentation", "text_main", "text_main_streaming", "files", "loader", "glue"]
MODULES += ["vocab", "report", "benchmark", "cli", "distributed"]


def star_import(module):
    names = {}
    exec(f"from that_nlp_library.{module} import *", names)
    return names


@pytest.mark.parametrize("module", MODULES)
def test_star_imports_bring_only_our_names(module):
    values = [value for name, value in star_import(module).items() if name != "__builtins__"]
    assert values
    assert all(value.__module__.startswith("that_nlp_library.") for value in values if callable(value))


@pytest.mark.parametrize("streaming", [False, True])
def test_under_a_memory_profiler(streaming, sample_csv, monkeypatch):
    def maybe_augmented(text, aug=None, p=0.5):
        candidates = aug.augment(text)
        return candidates[0] if random.random() < p else text

    monkeypatch.chdir(sample_csv.parent.parent)
    rows = load_dataset("sample_data", data_files=[sample_csv.name], split="train", streaming=streaming)
    names = star_import("text_main") | star_import("text_main_streaming")
    classes = ["Bottoms", "Dresses", "Intimate", "Jackets", "Tops", "Trend"]
    tdc = names["TextDataControllerStreaming" if streaming else "TextDataController"](
        rows,
        main_text="Review Text",
        label_names="Department Name",
        sup_types="classification",
        filter_dict={"Review Text": lambda x: x is not None, "Department Name": lambda x: x is not None},
        metadatas=["Title", "Division Name"],
        content_transformations=[text_normalize, str.lower],
        content_augmentations=[partial(maybe_augmented, aug=nac.KeyboardAug(aug_char_max=3)), str.lower],
        batch_size=30,
        num_proc=4,
        seed=42,
        verbose=False,
        **({"class_names_predefined": classes} if streaming else {"val_ratio": None}),
    )
    tokenizer = RobertaTokenizer.from_pretrained("FacebookAI/roberta-base")

    def job():
        tdc.process_and_tokenize(tokenizer, max_length=512, **{"line_by_line" if streaming else "shuffle_trn": True})
        return list(islice(tdc.main_ddict["train"], tdc.batch_size * 10))

    _, found = memory_usage((job, []), retval=True)
    assert [row["input_ids"] for row in found] == tokenizer([row["Review Text"] for row in found]).input_ids
    assert len(found) == 300
    assert all(classes[row["label"]] == row["Department Name"] for row in found)
