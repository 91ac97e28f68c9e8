"""`predict`, `evaluate` and `tune_thresholds` on tiny models, against references that share no code with them."""

import csv
import gc
import json
import os

import numpy as np
import pandas as pd
import pytest
import sacrebleu
import torch
import transformers
from scipy.stats import pearsonr, spearmanr
from sklearn import metrics as sk
from tiny_training import TASKS, TEMPLATE, arguments, columns, declared, new_model, write_checkpoints

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.cli import main
from that_nlp_library.tasks import Answers, Chat, CustomTask, LanguageModel, Preference, Spans, TokenTags
from that_nlp_library.training import TextTrainer, model_for

pytestmark = [
    pytest.mark.usefixtures("needs_text_trainer"),
    pytest.mark.filterwarnings("ignore:Labels that are none of the classes"),
]
VALIDATION = {name: values[14:] for name, values in columns(21).items()}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, roberta):
    write_checkpoints(folder := tmp_path_factory.mktemp("tiny"), roberta)
    gc.freeze()  # Trainer collects garbage as each run starts, which takes longer than these runs
    yield folder
    gc.unfreeze()


def ready(tiny, inp, *declaration, tokens=None, **more):
    tdc = TextDataController(inp, *declaration, **{"val_ratio": None, "num_proc": 1, "verbose": False} | more)
    tdc.process_and_tokenize(str(tiny / "tokenizer"), **tokens or {})
    return tdc


def random_logits(*shape):
    return np.random.default_rng(0).normal(size=shape)


@pytest.mark.parametrize("task", TASKS)
def test_every_route_gives_the_same_scores(tiny, tmp_path, task):
    tdc = declared(tiny, task)
    model = new_model(tiny, task, tdc).train()
    writing = {"max_new_tokens": 3} if TASKS[task][0] != "bert" and task != "decoder classes" else {}
    evaluation = tdc.evaluate(model, **writing)
    assert all(module.training for module in model.modules())
    wanted = pd.json_normalize(evaluation.metrics, sep="_").iloc[0].to_dict()
    stream = declared(tiny, task, kind=TextDataControllerStreaming)
    for other in (
        tdc.evaluate(model, VALIDATION, batch_size=1, **writing),
        tdc.evaluate(model, tdc.prepare_test_dataset(VALIDATION), **writing),
        stream.evaluate(model, **writing),
    ):
        assert pd.json_normalize(other.metrics, sep="_").iloc[0].to_dict() == pytest.approx(wanted, abs=1e-4, rel=1e-4)
    frame = tdc.predict(model, VALIDATION, keep="trust", **writing)
    assert frame["row"].tolist() == list(range(7))
    assert frame["trust"].tolist() == VALIDATION["trust"]
    assert list(evaluation.mistakes(2))[-3:] == ["label", "prediction", "confidence"]

    args = arguments(tmp_path, max_steps=1, predict_with_generate=bool(writing) and task != "packs")
    logged = TextTrainer(model, args, controller=stream).evaluate(**writing if args.predict_with_generate else {})
    names = {"perplexity"} if task == "packs" else wanted.keys() - {"loss"}
    assert {name: logged[f"eval_{name}"] for name in names} == pytest.approx(
        {name: wanted[name] for name in names}, abs=1e-4, rel=1e-4
    )


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.filterwarnings("ignore::that_nlp_library.errors.DataWarning")
def test_one_new_row_is_what_a_test_set_gives(tiny, task):
    tdc = declared(tiny, task, content_transformations=str.upper, cols_to_keep="trust")
    labels = tdc._plan.task.reads.labels
    for data in (columns(70), {name: values for name, values in columns(70).items() if name not in labels}):
        whole = tdc.prepare_test_dataset(data)
        for at in (0, 1, 69):
            one = tdc.prepare_test_dataset({name: values[at : at + 1] for name, values in data.items()})
            assert one.features == whole.features
            assert repr(one[0] | {"example": 0}) == repr(whole[at] | {"example": 0})


def test_classes_are_scored_as_scikit_learn_does(tiny):
    labels = [f"class {n * n % 7 % 4}" for n in range(60)]
    data = {"text": [f"row {n}" for n in range(60)], "kind": labels, "shop": ["web", "mall", "web"] * 20}
    tdc = ready(tiny, {"train": data}, "text", "kind")
    data["kind"] = labels = [*labels[:-2], "unseen", None]
    logits = random_logits(60, 3)
    guesses = np.array(tdc.label_lists[0])[logits.argmax(1)]
    evaluation = tdc.evaluate(logits, data, by="shop")
    pair = labels[:-1], guesses[:-1]
    wanted = sk.accuracy_score(*pair), sk.f1_score(*pair, average="macro"), sk.matthews_corrcoef(*pair)
    assert tuple(evaluation.metrics.values()) == pytest.approx(wanted)
    assert (evaluation.confusion.to_numpy() == sk.confusion_matrix(*pair)).all()
    assert evaluation.by_class["recall"].tolist() == pytest.approx(sk.recall_score(*pair, average=None))
    mall = evaluation.slices.set_index("value").loc["mall"]
    assert mall["accuracy"] == pytest.approx(sk.accuracy_score(labels[1::3], guesses[1::3]))
    low, high = evaluation.interval("accuracy")
    assert low < wanted[0] < high
    mistakes = evaluation.mistakes(None)
    assert sorted(mistakes["row"]) == [n for n in range(59) if labels[n] != guesses[n]]
    assert mistakes["confidence"].is_monotonic_decreasing


def test_numbers_are_scored_as_scipy_does(tiny):
    guesses = random_logits(7)
    stars = VALIDATION["stars"]
    wanted = sk.root_mean_squared_error(stars, guesses), sk.mean_absolute_error(stars, guesses)
    wanted += pearsonr(stars, guesses).statistic, spearmanr(stars, guesses).statistic
    assert tuple(declared(tiny, "regression").evaluate(guesses).metrics.values()) == pytest.approx(wanted)


def test_thresholds_are_the_best_and_are_saved(tiny, tmp_path):
    tdc = declared(tiny, "multi-label")
    logits = random_logits(7, 3)
    truth = np.array(tdc.main_ddict["validation"]["label"][:])
    thresholds = tdc.tune_thresholds(logits)
    chances = 1 / (1 + np.exp(-logits))
    best = [max(sk.f1_score(has, p >= cut) for cut in p) for has, p in zip(truth.T, chances.T, strict=True)]
    metrics = tdc.evaluate(logits).metrics
    assert metrics["macro_f1"] == pytest.approx(np.mean(best))
    assert metrics["micro_f1"] == pytest.approx(sk.f1_score(truth, chances >= thresholds, average="micro"))
    tdc.save(tmp_path, data=False)
    assert TextDataController.load(tmp_path).decode(logits) == tdc.decode(logits, thresholds) != tdc.decode(logits, 0.5)


def one_hot_labels(rows, classes):
    return [np.eye(classes)[np.maximum(labels, 0)] * 9 for labels in rows["labels"]]


def test_windows_and_cleaning_do_not_change_what_is_scored(tiny):
    texts = [f"{'soft  ' * n}COAT in OSLO" for n in range(9)]
    spans = [[{"start": len(text) - 4, "end": len(text), "label": "LOC"}] for text in texts]
    data = {"text": texts, "spans": spans}
    options = {"content_transformations": [str.lower, lambda text: " ".join(text.split())]}
    tdc = ready(tiny, {"train": data}, task=Spans(), tokens={"max_length": 12}, **options)
    rows = tdc.main_ddict["train"]
    assert len(rows) > 9
    logits = one_hot_labels(rows, 3)
    assert tdc.evaluate(logits, "train").metrics == {"precision": 1, "recall": 1, "f1": 1, "accuracy": 1}
    frame = tdc.predict(logits, "train")
    assert [(found[0]["start"], found[0]["text"]) for found in frame["prediction"]] == [
        (len(text) - 4, "OSLO") for text in texts
    ]


def test_an_entity_that_is_cut_off_or_unknown_is_missed(tiny):
    train = {"tokens": [["soft"] * 30], "tags": [["B-X"] + ["O"] * 28 + ["B-X"]]}
    with pytest.warns(UserWarning):
        tdc = ready(tiny, {"train": train}, task=TokenTags("tokens", "tags"), tokens={"max_length": 8, "stride": False})
        test = tdc.prepare_test_dataset(train | {"tags": [["B-X", "B-NEW"] + ["O"] * 27 + ["B-X"]]})
    evaluation = tdc.evaluate(one_hot_labels(test, len(tdc.label_lists[0])), test)
    assert (evaluation.metrics["precision"], evaluation.metrics["recall"]) == (1, 1 / 3)
    assert "[soft: NEW]" in repr(evaluation)


def test_the_threshold_of_answers_is_tuned(tiny):
    answers = [{"text": ["warm"], "answer_start": [5]}, {"text": [], "answer_start": []}] * 2
    data = {"question": list("abcd"), "context": ["soft warm thin"] * 4, "answers": answers}
    tdc = ready(tiny, {"train": data}, task=Answers())
    test = tdc.prepare_test_dataset(data)
    logits = np.zeros((2, 4, len(test[0]["input_ids"])))
    logits[0, :, test[0]["start_positions"]] = logits[1, :, test[0]["end_positions"]] = [3, 2, 4, 1]
    assert tdc.evaluate(tuple(logits), test).metrics["exact"] == 0.5
    assert 0.98 < tdc.tune_thresholds(tuple(logits), test) < 0.998
    assert tdc.evaluate(tuple(logits), test).metrics == {"exact": 1, "f1": 1}
    assert tdc.predict(tuple(logits), test)["prediction"].tolist() == ["warm", "", "warm", ""]


def test_a_chat_is_scored_by_token_and_writes_without_its_answer(tiny):
    tdc = declared(tiny, "chat")
    model = new_model(tiny, "chat", tdc)
    batch = next(iter(tdc.dataloader("validation", 7)))
    output = model(**batch)
    for given in (model, output):
        assert tdc.evaluate(given).metrics["loss"] == pytest.approx(output.loss.item(), abs=1e-5)
    texts = []
    for messages in VALIDATION["messages"]:
        prompt = tdc.tokenizer.apply_chat_template(
            messages[:1], chat_template=TEMPLATE, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, max_new_tokens=4)[0, prompt["input_ids"].shape[1] :]
        texts.append(tdc.tokenizer.decode(ids, skip_special_tokens=True))
    assert tdc.predict(model, "validation", max_new_tokens=4)["prediction"].tolist() == texts
    chrf = sacrebleu.corpus_chrf(texts, [VALIDATION["reply"]]).score
    assert tdc.evaluate(model, max_new_tokens=4).metrics["chrf"] == pytest.approx(chrf)


def test_each_turn_of_a_chat_counts_once(tiny):
    data = {"messages": [messages * 2 for messages in VALIDATION["messages"]]}
    whole, each = (
        ready(tiny, {"train": data}, task=Chat(chat_template=TEMPLATE, train_on=on)) for on in ("assistant", "each")
    )
    model = model_for(whole, tiny / "llama")
    assert each.evaluate(model, "train").metrics == pytest.approx(whole.evaluate(model, "train").metrics, rel=1e-4)
    assert len(each.predict(model, "train", max_new_tokens=1)) == 7


def test_overlapping_windows_of_plain_text_count_each_token_once(tiny):
    data = {"text": ["soft warm thin itchy lovely fabric " * 5]}
    counts = []
    for tokens in ({}, {"max_length": 12, "stride": 4}):
        tdc = ready(tiny, {"train": data}, task=LanguageModel(), tokens=tokens)
        evaluation = tdc.evaluate(model_for(tdc, tiny / "llama"), "train")
        counts.append(evaluation._cards["text"].measures[0].numbers[0, 1] - len(tdc.main_ddict["train"]))  # less EOS
    assert counts[0] == counts[1]


def test_a_masked_model_is_scored_on_the_masks_of_its_loader(tiny):
    tdc = ready(tiny, {"train": columns(), "validation": VALIDATION}, task=LanguageModel(masked=0.5))
    model = model_for(tdc, tiny / "bert")
    loss = model(**next(iter(tdc.dataloader("validation", 7)))).loss.item()
    assert tdc.evaluate(model).metrics["loss"] == pytest.approx(loss, abs=1e-5)
    assert tdc.predict(model, {"text": ["soft warm"]})["prediction"].tolist() == ["soft warm"]


def test_retrieval_ranks_among_the_texts_of_the_split(tiny):
    tdc = declared(tiny, "texts")
    vectors = random_logits(7, 2, 4)
    replies = VALIDATION["reply"]
    vectors[:, 1] = [vectors[replies.index(reply), 1] for reply in replies]
    distinct = list(dict.fromkeys(replies))
    scores = sk.pairwise.cosine_similarity(vectors[:, 0], vectors[[replies.index(one) for one in distinct], 1])
    truth = np.array([[reply == one for one in distinct] for reply in replies])
    metrics = tdc.evaluate(vectors).metrics
    assert metrics["mrr"] == pytest.approx(sk.label_ranking_average_precision_score(truth, scores))
    assert metrics["recall@1"] == pytest.approx(truth[range(7), scores.argmax(1)].mean())
    assert tdc.evaluate(np.ones((7, 2, 4))).metrics["recall@1"] == 0


def test_preferences_are_judged_by_a_reward_or_a_likelihood(tiny):
    data = {"prompt": VALIDATION["text"], "chosen": VALIDATION["reply"], "rejected": ["thin fabric"] * 7}
    tdc = ready(tiny, {"train": columns() | {key: data[key] * 2 for key in data}}, task=Preference())
    torch.manual_seed(0)
    writer = model_for(tdc, tiny / "llama")
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(tiny / "llama", num_labels=1)

    def likelihood(prompt, answer):
        labels = torch.tensor([[-100] * len(prompt) + answer])
        return -writer(torch.tensor([prompt + answer]), labels=labels).loss * len(answer)

    test = tdc.prepare_test_dataset(data)
    for model, reward in ((writer, likelihood), (judge, lambda a, b: judge(torch.tensor([a + b])).logits)):
        wins = [
            bool(reward(r["prompt_ids"], r["chosen_ids"]) > reward(r["prompt_ids"], r["rejected_ids"])) for r in test
        ]
        assert (tdc.predict(model, data)["prediction"] == "chosen").tolist() == wins
        assert tdc.evaluate(model, data).metrics["accuracy"] == pytest.approx(np.mean(wins))


class Choosing(CustomTask):
    inputs = "text", "reply"
    targets = "right"
    model = "AutoModelForMultipleChoice"
    measure = "classes"

    def encode(self, rows, tokenizer):
        choices = [tokenizer(list(pair))["input_ids"] for pair in zip(rows["text"], rows["reply"], strict=True)]
        masks = [[[1] * len(ids) for ids in pair] for pair in choices]
        return {"input_ids": choices, "attention_mask": masks, "labels": rows["right"]}

    def decode(self, logits, rows):
        return logits.argmax(1)


def test_a_task_of_ones_own_is_scored_by_the_measure_that_it_names(tiny, tmp_path):
    data = VALIDATION | {"right": [0, 1, 1, 0, 1, 1, 1]}
    tdc = ready(tiny, {"train": columns() | {"right": [0, 1] * 7}, "validation": data}, task=Choosing())
    model = model_for(tdc, tiny / "bert")
    guesses = model(**next(iter(tdc.dataloader("validation", 7)))).logits.argmax(1).tolist()
    assert tdc.predict(model, VALIDATION, batch_size=2)["prediction"].tolist() == guesses
    logged = TextTrainer(model, arguments(tmp_path), controller=tdc).evaluate()
    assert (
        tdc.evaluate(model).metrics["accuracy"] == logged["eval_accuracy"] == sk.accuracy_score(data["right"], guesses)
    )


def test_rows_are_traced_to_their_files_and_joined_to_any_column(tiny, tmp_path):
    frame = pd.DataFrame(columns(30)).assign(id=[f"id{n}" for n in range(30)])[["id", "text", "kind"]]
    paths = [str(tmp_path / name) for name in ("a.csv", "b.csv")]
    frame[:12].to_csv(paths[0], index=False)
    frame[12:].to_csv(paths[1], index=False)
    tdc = ready(tiny, paths, "text", "kind", val_ratio=0.3, upsampling_list=[("kind", lambda kind: kind == "coat")])
    model = new_model(tiny, "classes", tdc)
    found = pd.concat(tdc.predict(model, split, keep="id") for split in ("train", "validation"))
    wanted = tdc.predict(model, paths, keep="id")
    assert wanted[["file", "row"]].iloc[13].tolist() == [paths[1], 1]
    assert found[found["file"] == paths[0]]["row"].diff().lt(0).sum() == 1  # each split is in order
    pd.testing.assert_frame_equal(found.sort_values(["file", "row"], ignore_index=True), wanted, atol=1e-6)
    frame[:12][::-1].to_csv(paths[0], index=False)
    with pytest.raises(ValueError, match="has changed"):
        tdc.predict(model, "validation", keep="id")


def test_near_copies_of_train_are_left_out_on_request(tiny):
    train = {"text": ["This coat is warm and very soft.", "A thin top"], "kind": ["coat", "top"]}
    test = {"text": ["this coat is warm, and very soft!!", "Runs small"], "kind": ["coat", "top"]}
    evaluation = ready(tiny, {"train": train}, "text", "kind").evaluate([[1.0, 0.0]] * 2, test)
    assert (evaluation.metrics["accuracy"], evaluation.without_near_copies["accuracy"]) == (0.5, 0)


def test_bad_input_is_named(tiny):
    tdc = declared(tiny, "classes")
    model = new_model(tiny, "classes", tdc)
    other = declared(tiny, "classes", columns() | {"kind": ["hat", "sock"] * 7}, check_val_leak=False)
    for call, message in [
        (lambda: tdc.evaluate(np.zeros((7, 3))), r"shape \(rows, 2\)"),
        (lambda: tdc.evaluate(np.zeros((8, 2))), "logits for 8 rows, but validation has 7"),
        (lambda: tdc.predict(np.zeros((6, 2)), "validation"), "logits for 6 rows"),
        (lambda: tdc.evaluate(model, {"text": ["soft"]}), "has no labels in the columns"),
        (lambda: tdc.evaluate(model, {"text": ["soft"], "kind": [None]}), "has no labels"),
        (lambda: other.predict(model, "validation"), "The model has the classes"),
        (lambda: tdc.evaluate(model.bert), "has no head"),
        (lambda: tdc.evaluate(model, "test"), "no 'test' split"),
        (lambda: tdc.evaluate(model, by="trust"), "cols_to_keep"),
        (lambda: tdc.predict(model, VALIDATION, keep="trusts"), "Did you mean 'trust'"),
        (lambda: tdc.predict(model, "validation", kep="id"), "no argument 'kep'"),
        (lambda: tdc.tune_thresholds(model), "none to tune"),
        (lambda: tdc.evaluate(model).interval("f1"), "The metrics are"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert list(tdc.predict(model, {"text": []})) == ["file", "row", "prediction"]


@pytest.mark.parametrize(("task", "name"), [("regression", "rmse"), ("completion", "perplexity"), ("seq2seq", "chrf")])
def test_the_best_model_is_chosen_by_a_metric_of_the_task(tiny, tmp_path, task, name):
    tdc = declared(tiny, task)
    every = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    args = arguments(tmp_path, **every, metric_for_best_model=name, generation_max_length=4)
    trainer = TextTrainer(new_model(tiny, task, tdc), args, controller=tdc)
    trainer.train()
    logged = [entry[f"eval_{name}"] for entry in trainer.state.log_history if f"eval_{name}" in entry]
    assert len(logged) == 2
    assert trainer.state.best_metric == (max if name == "chrf" else min)(logged)


def test_a_part_of_a_split_is_scored_in_training(tiny, tmp_path):
    tdc = declared(tiny, "regression")
    model = new_model(tiny, "regression", tdc)
    validation = tdc.main_ddict["validation"]
    parts = {"some": validation.select([5, 1, 2]), "first": validation.select(range(3))}
    logged = TextTrainer(model, arguments(tmp_path), controller=tdc, eval_dataset=parts).evaluate()
    errors = (tdc.predict(model, "validation")["prediction"] - VALIDATION["stars"]).abs()
    assert [logged["eval_some_mae"], logged["eval_first_mae"]] == pytest.approx(
        [errors[[5, 1, 2]].mean(), errors[:3].mean()]
    )


def test_the_commands_write_whole_files_in_which_text_stays_text(tiny, tmp_path, capsys):
    tdc = declared(tiny, "classes")
    model = new_model(tiny, "classes", tdc)
    folder = str(tmp_path / "model")
    TextTrainer(model, arguments(tmp_path), controller=tdc).save_model(folder)
    data = tmp_path / "data"
    data.mkdir()
    new = data / "new.csv"
    texts = ["=1+1", "<script>alert(1)</script>"]
    guesses = tdc.predict(model, {"text": texts})["prediction"].tolist()
    kinds = ["coat" if guess == "top" else "top" for guess in guesses]
    pd.DataFrame({"text": texts, "kind": kinds}).to_csv(new, index=False)
    before = new.read_bytes()
    assert main(["predict", folder, str(new), "--out", str(new)]) == 1
    assert main(["predict", folder, str(new), "--out", str(data / "x.csv"), "--keep", "nothing"]) == 1
    assert (os.listdir(data), new.read_bytes()) == (["new.csv"], before)
    assert "also an input" in capsys.readouterr().err

    for name in ("p.csv", "p.jsonl", "p.parquet"):
        assert main(["predict", folder, str(new), "--keep", "text", "--out", str(tmp_path / name)]) == 0
    with (tmp_path / "p.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["text"] for row in csv.DictReader(file)] == ["'=1+1", texts[1]]
    for frame in (pd.read_json(tmp_path / "p.jsonl", lines=True), pd.read_parquet(tmp_path / "p.parquet")):
        assert (frame["text"].tolist(), frame["prediction"].tolist()) == (texts, guesses)
    for name in ("scores.html", "scores.json"):
        assert main(["evaluate", folder, str(new), "--by", "text", "--out", str(tmp_path / name)]) == 0
    page = (tmp_path / "scores.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page and "<script" not in page and "new.csv, row 1" in page
    assert json.loads((tmp_path / "scores.json").read_text())["accuracy"] == 0
