"""The metrics on real data, against scikit-learn, sacrebleu, and the usual recipes written out."""

import json
import re
import statistics
import string
from functools import cache
from itertools import groupby

import numpy as np
import pandas as pd
import pytest
import sacrebleu
import torch
from scipy.stats import pearsonr, spearmanr
from sklearn import metrics as sk
from transformers import AutoModelForQuestionAnswering, AutoModelForTokenClassification

from that_nlp_library import TextDataController
from that_nlp_library.tasks import Answers, Seq2Seq, TokenTags

pytestmark = pytest.mark.filterwarnings("ignore::that_nlp_library.errors.DataWarning")
BERT = "google-bert/bert-base-cased"


def whole(inp, *declaration, tokenizer=BERT, tokens=None, **more):
    tdc = TextDataController({"train": inp}, *declaration, val_ratio=None, num_proc=1, verbose=False, **more)
    tdc.process_and_tokenize(tokenizer, shuffle_trn=False, **tokens or {})
    return tdc


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def assert_scores(evaluation, *wanted):
    assert tuple(evaluation.metrics.values()) == pytest.approx(wanted, abs=1e-6)


def test_classes(real_data):
    rows = pd.read_csv(real_data / "ag_news/test.csv", names=["topic", "title", "text"])
    logits = 2 * np.eye(4)[rows["topic"] - 1] + noise(len(rows), 4)
    pair = rows["topic"], logits.argmax(1) + 1
    wanted = sk.accuracy_score(*pair), sk.f1_score(*pair, average="macro"), sk.matthews_corrcoef(*pair)
    assert_scores(whole(rows, "title", "topic").evaluate(logits, "train"), *wanted)


def test_several_classes(real_data):
    rows = pd.read_csv(real_data / "goemotions/dev.tsv", sep="\t", names=["text", "emotions", "id"])
    truth = rows["emotions"].str.get_dummies(",")[list(map(str, range(28)))].to_numpy()
    logits = 3 * truth - 3 + noise(*truth.shape)
    tdc = whole(rows, "text", "emotions", "multilabel", label_sep=",")
    for thresholds in (0.5, tdc.tune_thresholds(logits, "train")):
        found = 1 / (1 + np.exp(-logits)) >= thresholds
        wanted = (sk.f1_score(truth, found, average=kind) for kind in ("micro", "macro"))
        assert_scores(tdc.evaluate(logits, "train", threshold=thresholds), *wanted)


def test_numbers(real_data):
    rows = pd.read_csv(real_data / "glue/STS-B/dev.tsv", sep="\t", quoting=3, usecols=["sentence1", "score"])
    pair = rows["score"], (rows["score"] + noise(len(rows))).to_numpy()
    wanted = sk.root_mean_squared_error(*pair), sk.mean_absolute_error(*pair), pearsonr(*pair)[0], spearmanr(*pair)[0]
    assert_scores(whole(rows, "sentence1", "score", "regression").evaluate(pair[1], "train"), *wanted)


def conlleval(labels, predictions):
    """By a regular expression over the tags, written as one string."""

    def entities(sentences):
        lines = ["".join(f"<{tag}>" for tag in tags) for tags in sentences]
        return {
            (row, line[: found.start()].count("<"), found[0].count("<"), found[1])
            for row, line in enumerate(lines)
            for found in re.finditer(r"<[BI]-([^>]+)>(<I-\1>)*", line)
        }

    wanted, found = entities(labels), entities(predictions)
    hits = len(wanted & found)
    accuracy = sk.accuracy_score(np.concatenate(labels), np.concatenate(predictions))
    return hits / len(found), hits / len(wanted), 2 * hits / (len(wanted) + len(found)), accuracy


def sentences(path, word_field, tag_field):
    lines = (line for line in path.read_text("utf-8").split("\n") if not line.startswith("# "))
    groups = [
        [line.split("\t") for line in group] for is_text, group in groupby(lines, lambda x: bool(x.strip())) if is_text
    ]
    return {
        name: [[line[at] for line in group] for group in groups]
        for name, at in (("tokens", word_field), ("tags", tag_field))
    }


def test_entities_in_windows(real_data):
    rows = sentences(real_data / "tags/wnut17_dev.conll", 0, 1)
    tdc = whole(rows, task=TokenTags("tokens", "tags"), tokens={"max_length": 24})
    width = len(tdc.label_lists[0])
    generator = np.random.default_rng(0)
    windows = tdc.main_ddict["train"]["labels"]
    logits = [3 * np.eye(width)[np.maximum(ids, 0)] + generator.normal(size=(len(ids), width)) for ids in windows]
    assert len(logits) > len(rows["tags"])
    assert_scores(tdc.evaluate(logits, "train"), *conlleval(rows["tags"], tdc.predict(logits, "train")["prediction"]))


@torch.no_grad()
def test_a_real_tagger_scores_as_by_the_usual_recipe(real_data):
    name = "dslim/bert-base-NER"
    rows = {key: values[:40] for key, values in sentences(real_data / "tags/uner_en_pud.iob2", 1, 2).items()}
    model = AutoModelForTokenClassification.from_pretrained(name)
    classes = [model.config.id2label[index] for index in range(9)]
    tdc = whole(rows, task=TokenTags("tokens", "tags"), class_names_predefined=classes, tokenizer=name)
    predictions = []
    for words in rows["tokens"]:
        inputs = tdc.tokenizer(words, is_split_into_words=True, return_tensors="pt")
        best = model(**inputs).logits[0].argmax(1)
        predictions.append([classes[best[inputs.word_ids().index(word)]] for word in range(len(words))])
    evaluation = tdc.evaluate(model, "train")
    assert_scores(evaluation, *conlleval(rows["tags"], predictions))
    assert evaluation.metrics["f1"] > 0.6


def squad_scores(reference, answer):
    bare = (
        "".join(letter for letter in text.lower() if letter not in string.punctuation) for text in (reference, answer)
    )
    wanted, found = (re.sub(r"\b(the|an?)\b", " ", text).split() for text in bare)
    shared = sum(min(wanted.count(word), found.count(word)) for word in set(found))
    if not shared:
        return wanted == found, wanted == found
    return wanted == found, statistics.harmonic_mean([shared / len(found), shared / len(wanted)])


@torch.no_grad()
def test_a_real_reader_scores_as_by_the_usual_recipe(real_data):
    name = "distilbert/distilbert-base-cased-distilled-squad"
    articles = json.loads((real_data / "answers/squad_v2_dev_a.json").read_text("utf-8"))["data"]
    asked = [(one, part["context"]) for article in articles for part in article["paragraphs"] for one in part["qas"]][
        ::70
    ]
    asked = [(one, context) for one, context in asked if len(context) < 900]
    rows = pd.DataFrame(
        {"question": one["question"], "context": context, "answers": one["answers"]} for one, context in asked
    )
    model = AutoModelForQuestionAnswering.from_pretrained(name)
    tdc = whole(rows, task=Answers(max_answer_length=30), tokenizer=name, tokens={"max_length": 512})
    scores = []
    for one, context in asked:
        inputs = tdc.tokenizer(one["question"].strip(), context, return_offsets_mapping=True, return_tensors="pt")
        offsets = inputs.pop("offset_mapping")[0]
        output = model(inputs["input_ids"])
        starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
        inside = [at for at, side in enumerate(inputs.sequence_ids()) if side == 1]
        score, first, last = max((starts[a] + ends[b], a, b) for a in inside for b in inside if 0 <= b - a < 30)
        text = context[offsets[first, 0] : offsets[last, 1]] if score >= starts[0] + ends[0] else ""
        references = [answer["text"] for answer in one["answers"]] or [""]
        scores.append(np.max([squad_scores(wanted, text) for wanted in references], axis=0))
    assert_scores(tdc.evaluate(model, "train"), *np.mean(scores, axis=0))


def rouge_l(text, reference):
    ours, theirs = (re.findall(r"[^\W_]+", one.lower()) for one in (text, reference))

    @cache
    def longest(a, b):
        if a == len(ours) or b == len(theirs):
            return 0
        return 1 + longest(a + 1, b + 1) if ours[a] == theirs[b] else max(longest(a + 1, b), longest(a, b + 1))

    return 2 * longest(0, 0) / (len(ours) + len(theirs))


def test_written_vietnamese(real_data):
    lines = (real_data / "seq2seq/ntrex.vie.txt").read_text("utf-8").splitlines()[:201]
    lines = [line.strip() for line in pd.Series(lines).str.normalize("NFC")]
    references = [[line, lines[at + 1]][: 1 + at % 2] for at, line in enumerate(lines[:-1])]
    rows = {"source": [f"line {at}" for at in range(200)], "target": references}
    tdc = whole(rows, task=Seq2Seq("source", "target"), tokenizer="FacebookAI/roberta-base")
    texts = [" ".join(word for at, word in enumerate(line.split()) if at % 6 != 5) for line in lines[:-1]]
    streams = [lines[:-1], [several[1] if several[1:] else None for several in references]]
    rouge = np.mean(
        [max(rouge_l(text, one) for one in several) for text, several in zip(texts, references, strict=True)]
    )
    wanted = sacrebleu.corpus_bleu(texts, streams).score, sacrebleu.corpus_chrf(texts, streams).score, rouge
    assert_scores(tdc.evaluate(tdc.tokenizer(texts)["input_ids"], "train"), *wanted)
