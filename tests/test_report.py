"""The report and `explain`, against independent counts and the data that the controllers really make."""

import itertools
import multiprocessing
import pickle
import re
import time
from collections import Counter
from html.parser import HTMLParser

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library._bench.near_copy_scores import score_planted
from that_nlp_library.core.select.near_copies import THRESHOLD, NearCopies, similarity
from that_nlp_library.core.tokens.word_tokenizer import WordTokenizer
from that_nlp_library.text_augmentation import keyboard_typos

both = pytest.mark.parametrize("controller", [TextDataController, TextDataControllerStreaming])
WORDS = WordTokenizer("<unk> <pad> the a and i it is . ,".split(), unk_token_id=0, pad_token_id=1)
TEXT, LABEL = "Review Text", "Department Name"


@pytest.fixture(scope="module")
def reviews(sample_csv):
    return pd.read_csv(sample_csv).dropna(subset=[TEXT, LABEL, "Title"]).head(200).reset_index(drop=True)


def make(controller, data, *args, **kwargs):
    return controller(data, *args, **{"val_ratio": 0.25, "verbose": False, "num_proc": 1} | kwargs)


def augmented(controller, reviews, **kwargs):
    steps = {"content_transformations": [str.lower], "content_augmentations": [keyboard_typos(p=1)]}
    upsampling = [("Rating", lambda stars: stars < 3)]
    return make(controller, reviews, TEXT, LABEL, metadatas="Title", upsampling_list=upsampling, **steps, **kwargs)


def assert_same_tables(first, second):
    for name in ("classes", "targets", "tokens", "lengths", "repeats", "conflicts", "near_copies"):
        pd.testing.assert_frame_equal(getattr(first, name), getattr(second, name))
    pd.testing.assert_frame_equal(first.steps.iloc[:, :6], second.steps.iloc[:, :6])


@both
@pytest.mark.parametrize("pair", [None, "Class Name"])
def test_counts_equal_those_of_the_data(controller, pair, reviews, roberta):
    tdc = augmented(controller, reviews, text_pair=pair)
    splits = tdc.process_and_tokenize(roberta, max_length=60, padding="max_length")
    report = tdc.report()
    for split, dataset in splits.items():
        rows = pd.DataFrame(list(dataset))
        lengths = np.array(list(map(len, roberta(*(list(rows[c]) for c in (TEXT, pair) if c))["input_ids"])))
        tokens = report.tokens.set_index("split").loc[split]
        assert report.rows[split] == len(rows)
        assert +Counter(dict(report.classes[["class", split]].to_numpy())) == Counter(rows[LABEL])
        assert dict(report.lengths.query("split == @split")[["tokens", "rows"]].to_numpy()) == Counter(lengths)
        assert 0 < tokens["truncated_share"] == (lengths > 60).mean()
        assert (lengths <= tokens["max_length_99"]).mean() >= 0.99 > (lengths < tokens["max_length_99"]).mean()


def test_a_whole_stream_reports_what_the_eager_run_does(reviews):
    reports = []
    for controller in (TextDataController, TextDataControllerStreaming):
        tdc = augmented(controller, pd.concat([reviews, reviews[:9].assign(**{LABEL: "Tops"})]), check_val_leak="near")
        tdc.process_and_tokenize(WORDS, max_length=30)
        reports.append(tdc.report())
    assert len(reports[0].repeats) >= 9 and len(reports[0].conflicts)
    assert_same_tables(*reports)


def test_unknown_share(reviews):
    tdc = make(TextDataController, reviews, TEXT)
    ids = np.concatenate(list(tdc.process_and_tokenize(WORDS)["train"]["input_ids"]))
    assert tdc.report().tokens["unknown_share"][0] == (ids == 0).mean() > 0


def test_a_step_is_charged_with_its_own_time(reviews):
    def slow(text):
        time.sleep(0.02)
        return text

    tdc = make(TextDataController, reviews[:10], TEXT, content_transformations=[str.lower, slow], val_ratio=None)
    tdc.do_all_preprocessing()
    steps = tdc.report().steps.set_index("step")
    assert steps.loc["transformation 2: slow", "seconds"] >= 0.2
    assert np.allclose(steps["time_share"] * steps["seconds"].sum(), steps["seconds"])


@both
def test_every_kind_of_label_and_an_unlabelled_test_set(controller):
    train = pd.DataFrame(
        {
            "text": ["same", "SAME ", "other"],
            "tags": [["a", "b"], ["b", "a"], []],
            "stars": [1.0, 2.5, 4.0],
            "good": [True, False, True],
            "size": [10, 10, 2],
        }
    )
    kinds = ["classification", "regression", "classification", "classification"]
    inp = {"train": train, "test": train[["text"]][:1]}
    tdc = make(controller, inp, "text", list(train)[1:], kinds, val_ratio=None, check_test_leak=False)
    tdc.process_and_tokenize(WORDS)
    report = tdc.report()
    assert report.classes[["class", "train"]].to_numpy().tolist() == [
        *[["a", 2], ["b", 2]],
        *[[False, 1], [True, 2]],
        *[[2, 1], [10, 2]],
    ]
    assert report.targets[["rows", "mean"]].to_numpy().tolist() == [[3, 2.5]]
    assert list(report.repeats["rows"]) == [{"train": [0, 1], "test": [0]}]
    assert dict(report.conflicts[["label", "counts"]].to_numpy()) == {"stars": {1: 1, 2.5: 1}, "good": {1: 1, 0: 1}}
    assert "stars: 1.0 (1×), 2.5 (1×)" in str(report)


@both
def test_packed_data_is_reported_as_its_texts(controller, reviews):
    packed, unpacked = make(controller, reviews, TEXT), make(controller, reviews, TEXT)
    packed.process_and_tokenize(WORDS, max_length=16, pack=True)
    unpacked.process_and_tokenize(WORDS)
    assert_same_tables(packed.report(), unpacked.report())
    assert packed.explain("it is " * 20).input_ids == [6, 7] * 20
    with pytest.raises(ValueError, match="block of many texts"):
        packed.explain(0)


@both
def test_before_and_without_a_tokenizer(controller, reviews):
    tdc = augmented(controller, reviews)
    assert "have not run yet" in str(tdc.report())
    assert tdc.explain("SOFT").steps["text"].iloc[-1] == " . soft"
    row = next(iter(tdc.do_all_preprocessing()["train"]))
    report, explained = tdc.report(), tdc.explain(0)
    assert report.tokens.empty and "augmentation 1: keyboard_typos" in str(report)
    assert (explained.steps["text"].iloc[-1], explained.tokens) == (row[TEXT], [])
    if controller is TextDataController:
        assert str(tdc.explain(row)) == str(explained)
    else:
        with pytest.raises(ValueError, match="already processed"):
            tdc.explain(row)
    row = next(iter(tdc.do_tokenization(WORDS, trn_size=20)["train"]))
    assert (tdc.report().rows["train"], tdc.explain(0).input_ids) == (20, row["input_ids"])


@both
def test_after_load(controller, reviews, tmp_path):
    reviews.to_csv(tmp_path / "reviews.csv")
    tdc = augmented(controller, tmp_path / "reviews.csv")
    tdc.process_and_tokenize(WORDS, max_length=30)
    tdc.save(tmp_path / "saved")
    loaded = controller.load(tmp_path / "saved", trust_code=True)
    assert_same_tables(loaded.report(), pickle.loads(pickle.dumps(tdc.report())))
    assert loaded.explain(5).steps.equals(tdc.explain(5).steps)
    bare = controller.load(tmp_path / "saved", data=False, trust_code=True)
    assert bare.explain("It is").input_ids == tdc.explain("It is").input_ids
    with pytest.raises(ValueError, match="without data"):
        bare.report()


def test_after_a_cache_hit(reviews, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    datasets.enable_caching()
    first, second = augmented(TextDataController, reviews), augmented(TextDataController, reviews)
    first.process_and_tokenize(WORDS)
    second.process_and_tokenize(WORDS)
    assert second.report().steps.equals(first.report().steps)  # equal seconds: it was a hit
    assert_same_tables(first.report(), second.report())
    assert second.explain(3).input_ids == second.main_ddict["train"][3]["input_ids"]


def test_a_replaced_split(reviews):
    tdc = augmented(TextDataController, reviews)
    splits = tdc.process_and_tokenize(WORDS)
    splits["train"] = splits["train"].select([9, 4])
    report = tdc.report()
    assert report.lengths.query("split == 'train'")["rows"].sum() == report.rows["train"] == 2
    assert "was replaced" in str(report) and "Near copies across train and validation: none" not in str(report)
    with pytest.raises(ValueError, match="was replaced"):
        tdc.explain(0)


def test_max_rows_of_an_eager_run(reviews):
    tdc = make(TextDataController, reviews, TEXT, LABEL)
    tdc.process_and_tokenize(WORDS)
    report = tdc.report(max_rows=10)
    assert (report.classes["train"].sum(), report.lengths["rows"].sum()) == (10, 20)
    assert "first 10 rows of each split" in str(report)


def test_an_endless_stream_is_read_only_so_far():
    def endless():
        return ({"text": f"text {number}", "keep": number % 4 > 0} for number in itertools.count())

    stream = datasets.IterableDataset.from_generator(endless)
    tdc = make(TextDataControllerStreaming, stream, "text", filter_dict={"keep": bool}, val_ratio=None)
    next(iter(tdc.process_and_tokenize(WORDS)["train"]))
    before, report = tdc.dropped, tdc.report(max_rows=100)
    assert (report.rows, report.steps["dropped"].sum()) == ({"train": 75}, 25)
    assert "first 100 rows of the stream" in str(report)
    assert tdc.explain(3).steps["text"][0] == "text 5"
    assert "0 train rows, 1 dropped" in str(tdc.report(max_rows=1))
    assert tdc.dropped == before != {}


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


def test_markup_stays_text(tmp_path):
    def markup(where):
        return f'</td><script>{where}</script><a href="x" onclick="y">$\\frac{{$ &amp;'

    def step(text):
        return text + markup("edit")

    step.__name__, column, label = markup("step"), markup("column"), markup("label")
    train = pd.DataFrame({column: [markup("text") + "\x1b[2J"] * 2, label: [markup("class"), "plain"]})
    splits = {"train": train, "validation": train.assign(**{column: markup("text") + "!"})}
    tdc = make(TextDataController, splits, column, label, content_transformations=step, filter_dict={column: bool})
    tdc.process_and_tokenize(WordTokenizer([markup("token")], unk_token_id=0))
    report, explained = tdc.report(), tdc.explain(0)
    saved = report.save(tmp_path / "new" / "report.html").read_text(encoding="utf-8")
    assert len(report.near_copies) and len(report.conflicts)
    for html, places in [(saved, "step column label class text"), (explained._repr_html_(), "step text edit token")]:
        page = Parsed(html)
        assert not page.tags & {"script", "a"}
        assert all(value.startswith("data:") for name, value in page.attributes if name in ("src", "href", "onclick"))
        assert [place for place in places.split() if markup(place) not in page.text] == []
    assert "\x1b" not in str(report) + str(explained) + saved


def test_showing_a_report_changes_nothing_around_it(reviews):
    import matplotlib

    tdc = make(TextDataController, reviews, TEXT, LABEL)
    tdc.process_and_tokenize(WORDS)
    before = repr(dict.items(matplotlib.rcParams))  # looking "backend" up would choose one
    html = tdc.report()._repr_html_()
    assert repr(dict.items(matplotlib.rcParams)) == before
    (style,) = re.findall("<style>(.*?)</style>", html)
    selectors = re.findall(r"([^{}]+)\{", re.sub(r":is\(.*?\)", "", style))
    assert all(part.startswith((".tnl-page", "@media")) for selector in selectors for part in selector.split(","))


@both
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("pair", [None, "Class Name"])
def test_explain_gives_the_ids_of_the_data(controller, shuffle, pair, reviews, roberta):
    tdc = augmented(controller, reviews[:24], text_pair=pair, batch_size=7)
    for split, dataset in tdc.process_and_tokenize(roberta, max_length=50, shuffle_trn=shuffle).items():
        ids = [row["input_ids"] for row in dataset]
        assert [tdc.explain(number, split).input_ids for number in range(len(ids))] == ids
    new = tdc.prepare_test_dataset(reviews[:3])
    assert [tdc.explain(row).input_ids for row in reviews[:3].to_dict("records")] == list(new["input_ids"])


def test_explain_says_when_a_step_does_not_repeat_itself(reviews):
    calls = itertools.count()
    tdc = make(TextDataController, reviews, TEXT, content_transformations=lambda text: f"{text} {next(calls)}")
    tdc.do_all_preprocessing()
    assert "main_ddict holds another text" in str(tdc.explain(0))


@given(st.lists(st.text("ab !é", max_size=12)), st.lists(st.text("ab !é", max_size=12)), st.integers(0, 5))
def test_near_copies_are_true_and_independent_of_batches(known, asked, cut):
    whole, in_parts = NearCopies(), NearCopies()
    whole.add(known)
    in_parts.add(known[:cut])
    in_parts.find(asked)
    in_parts.add(known[cut:])
    found = whole.find(asked).tolist()
    assert [in_parts.find([text])[0] for text in asked] == found
    for text, match in zip(asked, found, strict=True):
        assert similarity(text, known[match]) >= THRESHOLD if match >= 0 else text not in known


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_near_copies_are_found_in_a_forked_worker():
    texts = [" ".join(map(str, range(start, start + 2))) for start in range(600)] + [str(list(range(30_000)))]
    index = NearCopies()
    index.add(texts)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(index.find, (texts,)).get(60).tolist() == index.find(texts).tolist()


def test_planted_near_copies_in_the_real_reviews(real_data):
    scores = score_planted(pd.read_csv(real_data / "Womens_Clothing_Reviews.csv")[TEXT].dropna())
    assert list(scores["precision"]) == [1] * 6
    *small_edits, different = scores["recall"]
    assert min(small_edits) >= 0.95 and different <= 0.01


def test_the_report_on_the_real_reviews(real_data):
    path = real_data / "Womens_Clothing_Reviews.csv"
    report = make(TextDataController, path, TEXT, LABEL, filter_dict={TEXT: bool}).report()
    frame = pd.read_csv(path).dropna(subset=[TEXT, LABEL])
    copies = frame[TEXT].str.casefold().str.split().str.join(" ").value_counts()
    assert dict(report.steps.query("dropped > 0")[["step", "dropped"]].to_numpy()) == {
        f"filter on {TEXT}": 845,
        "labels": 13,
    }
    assert list(report.repeats["copies"]) == list(copies[copies > 1])
    assert list(report.classes["train"] + report.classes["validation"]) == list(frame.groupby(LABEL).size())


def test_prepare_finds_all_near_copies_in_the_real_articles(real_data, tmp_path):
    from that_nlp_library.cli import main

    words = ["--text", "text", "--label", "label", "--tokenizer", "FacebookAI/roberta-base", "--out", f"{tmp_path}/out"]
    assert main(["prepare", str(real_data / "bbc_news/bbc_news.jsonl"), *words, "-q"]) == 0
    assert "16 of 443 validation texts have a near copy in train" in (tmp_path / "out/report.html").read_text("utf-8")


def test_prepare_reports_on_all_rows_of_a_sorted_file(tmp_path, monkeypatch):
    from that_nlp_library.cli import main

    monkeypatch.setattr("that_nlp_library.core.prepare.shards._WHOLE_BYTES", 2**20)
    texts = [f"row {n % 59_990} " + "is soft " * (1 + 9 * (n >= 50_000)) for n in range(60_000)]
    frame = pd.DataFrame({"text": [*texts[:-10], *texts[:10]], "label": ["early"] * 50_000 + ["late"] * 10_000})
    frame.to_csv(tmp_path / "sorted.csv", index=False)
    words = ["--text", "text", "--label", "label", "--val-ratio", "0", "--max-length", "16", "--out", f"{tmp_path}/out"]
    assert (
        main(["prepare", f"{tmp_path}/sorted.csv", *words, "--tokenizer", "google-bert/bert-base-uncased", "-q"]) == 0
    )
    page = Parsed((tmp_path / "out/report.html").read_text("utf-8")).text
    for said in (
        "late10,00016.7%",
        "16.7% of the train rows exceed",
        "10 repeated texts, 10 of them with",
        "from a sample",
    ):
        assert said in page
