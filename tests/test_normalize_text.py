"""The Vietnamese steps against underthesea itself, and every transformation on hard text."""

import csv
import pickle
import random
import sys
import unicodedata
from functools import partial

import numpy as np
import pytest

from that_nlp_library import text_transformation as tt
from that_nlp_library.core.base.randomness import make_keys
from that_nlp_library.core.base.user_functions import RowFailure
from that_nlp_library.core.text_steps import normalizer, segmenter
from that_nlp_library.core.text_steps.step import as_step, step_from_json, step_to_json

PIECES = [
    *" " * 12,
    *"\n\t\r\x1c\x85\xa0\u2003\u2028\0\ud800\u0301\u0323\u0340ðÐĐƯéİ²٣中😀♥‿°ʺ×’“",
    *".....,,!?:;'\"()()[]<>{}/-_+&@=%$xvDSsAC123",
    *"Th Th These XP. Tp. Mr. ThS qui Qui QUI hoà baỏ bíết lựơng e-mail NĐ-CP v.v :D :) <3 => 12 2014".split(),
    *"http: https:// ftp:/ a.com www. .vn/ ab a@b.c 43H-05 soft Warm".split(),
]
URL_PIECES = [*"((()))!.<a/ ", "http:", "http://", "b.co/"]
CLEANERS = [
    tt.normalize_text,
    tt.normalize_unicode,
    tt.normalize_whitespace,
    tt.html_to_text,
    tt.replace_urls,
    tt.replace_emails,
    tt.replace_mentions,
]


def generated(pieces, how_many, longest, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(pieces, k=rng.randint(0, longest))) for _ in range(how_many)]


def in_batch(fn, texts):
    return as_step(fn).apply(texts, make_keys(0, np.arange(len(texts))))


@pytest.fixture(scope="module")
def underthesea():
    import underthesea

    return underthesea


@pytest.fixture(scope="module")
def real_texts(real_data):
    def column(name, position):
        with open(real_data / name, encoding="utf-8", newline="") as file:
            return [row[position] for row in csv.reader(file)]

    return {
        "reviews": column("Womens_Clothing_Reviews.csv", 4)[::20],
        "news": column("ag_news/test.csv", 2)[::5],
        "feedback": (real_data / "uit_vsfc/dev/sents.txt").read_text("utf-8").splitlines(),
        "wiki": (real_data / "wikitext-2-raw/wiki.valid.raw").read_text("utf-8").splitlines(keepends=True)[::8],
    }


@pytest.mark.parametrize("pieces", [PIECES, URL_PIECES], ids=["mixed", "urls"])
def test_normalize_text_equals_underthesea(underthesea, pieces):
    texts = generated(pieces, 4000, 12)
    expected = [underthesea.text_normalize(text) for text in texts]
    assert in_batch(tt.normalize_text, texts) == expected
    assert [tt.normalize_text(text) for text in texts] == expected


@pytest.mark.parametrize("name", ["reviews", "news", "feedback", "wiki"])
def test_normalize_text_equals_underthesea_on_real_text(underthesea, real_texts, name):
    texts = real_texts[name]
    assert in_batch(tt.normalize_text, texts) == [underthesea.text_normalize(text) for text in texts]


def test_undertheseas_own_function_becomes_ours(underthesea):
    assert as_step(underthesea.text_normalize).recipe == ("normalize_text", {})


def test_other_rules_are_left_to_underthesea(underthesea, monkeypatch):
    text = "Giảng viên dạy rất dễ hiểu, hoà đồng"
    expected = tt.apply_vnmese_word_tokenize(text, True, ["rất dễ hiểu"])
    monkeypatch.setattr(normalizer, "rules_are_known", lambda: False)
    monkeypatch.setattr(segmenter, "_model", lambda: None)
    assert tt.apply_vnmese_word_tokenize(text, True, ["rất dễ hiểu"]) == expected
    assert "rất_dễ_hiểu" not in underthesea.word_tokenize(text, format="text")


def test_the_word_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(normalizer, "_CACHED_WORDS", 10)
    assert in_batch(tt.normalize_text, [f"w{n}!!" for n in range(999)]) == [f"w{n} ! !" for n in range(999)]
    assert len(normalizer._normalize_word.__self__) <= 10


@pytest.mark.parametrize("fixed_words", [[], ["rất nhiệt tình", "giảng viên"]])
def test_segmentation_equals_underthesea(underthesea, real_texts, monkeypatch, fixed_words):
    rules = sys.modules["underthesea.pipeline.word_tokenize.regex_tokenize"]
    monkeypatch.setattr(rules, "patterns", rules.patterns)  # put back what the reference replaces
    texts = real_texts["feedback"][:200] + generated([piece for piece in PIECES if piece != "\ud800"], 150, 12)
    expected = [underthesea.word_tokenize(text, format="text", fixed_words=fixed_words) for text in texts]
    assert in_batch(partial(tt.apply_vnmese_word_tokenize, fixed_words=fixed_words), texts) == expected


def test_windows_leave_no_seam(real_texts, monkeypatch):
    text = " ".join(real_texts["feedback"][:100])
    whole = tt.apply_vnmese_word_tokenize(text)
    monkeypatch.setattr(segmenter, "_WINDOW", 333)
    assert tt.apply_vnmese_word_tokenize(text) == whole


def test_fixed_words_are_text_and_follow_normalization():
    assert "c++_(x" in tt.apply_vnmese_word_tokenize("học c++ (x nhé", fixed_words=["c++ (x"])
    fixed = [unicodedata.normalize("NFD", "rất hoà đồng")]
    assert "rất_hòa_đồng" in tt.apply_vnmese_word_tokenize("cô rất hoà đồng", True, fixed)


@pytest.mark.parametrize("unit", ["a", "!", "+", "-.", "1.a.", "This", "http:a(", "http://a(x)<", "a'", "www.(", "@a"])
def test_long_runs_finish_and_lose_nothing(unit):
    """At this length, a quadratic expression would hold up the suite for minutes."""
    text = unit * (40_000 // len(unit)) + "'/@"
    assert tt.normalize_text(text).replace(" ", "") == text
    assert tt.replace_emails(text) == text
    assert tt.replace_urls(text).endswith(("@", "URL"))


@pytest.mark.parametrize("cleaner", CLEANERS)
def test_cleaners_give_the_same_alone_pickled_and_saved(cleaner):
    texts = ["", " ", "a", "<frameset>", "đ 中 😀 " * 2000, *generated([*PIECES, "<p>", "&amp;", "<!--"], 300, 12)]
    saved = step_from_json(step_to_json(as_step(cleaner), on_code=pytest.fail), on_code=pytest.fail)
    assert in_batch(pickle.loads(pickle.dumps(saved)), texts) == [cleaner(text) for text in texts]


@pytest.mark.parametrize(
    "step",
    [
        partial(tt.normalize_unicode, form="nfx"),
        partial(tt.replace_urls, replacement=None),
        partial(tt.apply_vnmese_word_tokenize, fixed_words="sinh viên"),
    ],
)
def test_bad_options_fail_before_any_row(step):
    with pytest.raises((TypeError, ValueError), match=next(iter(step.keywords))):
        as_step(step)


def test_batched_names_the_row_that_fails():
    step = pickle.loads(pickle.dumps(tt.batched(lambda texts: [text[0] for text in texts], batch_size=3)))
    with pytest.raises(RowFailure) as caught:
        in_batch(step, ["a", "b", "c", "d", "", "f"])
    assert caught.value.position == 4
    assert isinstance(caught.value.__cause__, IndexError)


def test_batched_by_one_is_seeded_for_each_row():
    step = tt.batched(lambda texts: [f"{random.random()}" for _ in texts], batch_size=1)
    keys = make_keys(0, np.arange(4))
    assert step.apply(["a"] * 4, keys)[2:] == step.apply(["a"] * 2, keys[2:])
