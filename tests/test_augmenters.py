"""The promises that every augmenter keeps, on hard text."""

import json
import pickle
import random
import unicodedata
from collections import Counter
from functools import partial

import nlpaug.augmenter.char as nac
import nlpaug.augmenter.word as naw
import nlpaug.flow
import numpy as np
import pandas as pd
import pytest
import regex

from that_nlp_library import text_augmentation as ta
from that_nlp_library._bench.augmenters import share_changed
from that_nlp_library.core.base.randomness import global_state, make_keys
from that_nlp_library.core.base.user_functions import RowFailure
from that_nlp_library.core.text_steps.step import as_step, step_from_json, step_to_json
from that_nlp_library.text_transformation import batched

MAKERS = {
    name: getattr(ta, name)
    for name in "keyboard_typos ocr_noise swap_chars delete_chars insert_chars swap_words delete_words crop_words "
    "split_words insert_punctuation telex_typos".split()
}
MAKERS["replace_words"] = partial(ta.replace_words, {"soft": ["warm", "very nice"], "not": "so", "a soft": "the"})
each_augmenter = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)

EMOJI = ["👩‍👩‍👧", "🇻🇳", "1️⃣", "❤️", "👍🏽", "ℹ️"]
WORDS = "a a soft soft Soft not NOT don't 10 việt Đường йод 中文字符 हिन्दी क्षत्रिय ที่นี่ 한국어".split()
WORDS += [unicodedata.normalize("NFD", word) for word in ("việt", "đường", "한국어")]
GAPS = [" ", " ", " ", "  ", ", ", "-", "\n", "\t", ". ", " (", ") ", "\xa0", "\0", "\ud800"]


def hard_texts(how_many, seed=0):
    rng = random.Random(seed)
    texts = ["", " ", "\n\t", "a", "é", "e\u0301", "\u0301", "...", "ab", "x" * 5000, "a soft việt " * 500, *EMOJI]
    for _ in range(how_many):
        pieces = [rng.choice(WORDS + EMOJI) + rng.choice(GAPS) for _ in range(rng.randint(1, 9))]
        texts.append(rng.choice(["", " "]) + "".join(pieces)[: rng.choice([None, -1])])
    return texts


TEXTS = hard_texts(300)
KEYS = make_keys(0, np.arange(len(TEXTS)))


@each_augmenter
@pytest.mark.parametrize("protect", [(), ("not", "a soft", "❤️")])
def test_a_row_does_not_depend_on_its_batch(make, protect):
    step = make(p=0.8, word_p=0.4, protect=protect)
    whole = step.apply(TEXTS, KEYS)
    assert whole != TEXTS
    assert [step.apply([text], KEYS[row : row + 1])[0] for row, text in enumerate(TEXTS[:120])] == whole[:120]
    assert step.apply(TEXTS[::-1] * 8, np.tile(KEYS[::-1], 8)) == whole[::-1] * 8
    assert step.apply([], KEYS[:0]) == []


@each_augmenter
@pytest.mark.parametrize("word_p", [0.3, 1])
def test_nothing_is_emptied_cut_or_respaced(make, word_p):
    step = make(word_p=word_p)
    for before, after in zip(TEXTS, step.apply(TEXTS, KEYS), strict=True):
        assert after.strip() if before.strip() else after == before
        old, new = (Counter(regex.findall(r"\X", text)) for text in (before, after))
        assert all(cluster.isascii() or cluster in old for cluster in new)
        if step.name != "crop_words":
            inside_phrases = "" if step.name == "replace_words" else "\n\t\xa0"
            kept = [*EMOJI, *"\0\ud800()-", *inside_phrases]
            assert [new[mark] for mark in kept] == [old[mark] for mark in kept]


@pytest.mark.parametrize("name", [name for name in MAKERS if not name.endswith(("words", "punctuation"))])
def test_character_edits_keep_every_gap(name):
    gaps = regex.compile(r"[\s,.()-]+").findall
    assert list(map(gaps, MAKERS[name](word_p=1).apply(TEXTS, KEYS))) == list(map(gaps, TEXTS))


@each_augmenter
def test_protected_words_stay(make):
    found = regex.compile(r"(?i)\b(?:not|việt|vie\u0323\u0302t|don't)\b|❤️").findall
    step = make(word_p=1, protect={"Not", "việt", "don’t", "❤️"})
    assert list(map(found, step.apply(TEXTS, KEYS))) == list(map(found, TEXTS))


@each_augmenter
def test_saved_and_pickled_steps_are_the_same(make):
    protect = ["not"]
    step = make(p=np.float32(0.5), protect=protect)
    protect.append("soft")
    saved = json.loads(json.dumps(step_to_json(step, on_code=pytest.fail), sort_keys=True))
    for copy in (step_from_json(saved, on_code=pytest.fail), pickle.loads(pickle.dumps(step))):
        assert copy.apply(TEXTS, KEYS) == step.apply(TEXTS, KEYS)


@each_augmenter
def test_used_alone(make):
    before, texts, step = global_state(), list(TEXTS), make()
    assert step(texts, seed=0) == step(texts, seed=0) != step(texts, seed=1)
    assert step(texts) != step(texts)
    assert step(texts[10], seed=0) == step([texts[10]], seed=0)[0]
    assert make(p=0)(texts) == make(word_p=0)(texts) == texts == TEXTS
    assert global_state() == before
    with pytest.raises(TypeError, match="None at position 1"):
        step(["soft", None])


@each_augmenter
@pytest.mark.parametrize("bad", [{"p": 50}, {"p": "0.5"}, {"word_p": -0.1}, {"word_p": np.nan}, {"protect": "not"}])
def test_bad_arguments_are_refused_at_once(make, bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        make(**bad)


def test_rates_mean_what_they_say():
    text = " ".join(["abcdefghij"] * 100)
    results = ta.keyboard_typos(p=0.3, word_p=0.07, char_p=0.2)([text] * 1000, seed=0)
    wrong = Counter(sum(map(str.__ne__, text, result)) for result in results)
    assert set(wrong) == {0, 7 * 2}
    assert 250 < wrong[14] < 350


def test_keyboard_typos_is_about_as_noisy_as_nlpaug(real_data):
    texts = pd.read_csv(real_data / "Womens_Clothing_Reviews.csv", nrows=500)["Review Text"].dropna().tolist()
    theirs = ta.nlp_aug_stochastic(texts, nac.KeyboardAug(aug_char_max=3, aug_char_p=0.1, aug_word_p=0.07), 1, seed=0)
    assert 0.8 < share_changed(texts, ta.keyboard_typos()(texts, seed=0)) / share_changed(texts, theirs) < 1.2


def test_accents_go_from_every_vietnamese_letter():
    letters = [*map(chr, range(0x1EA0, 0x1EFA)), *"àáâãèéêìíòóôõùúýăĩũơưÀÁÂÃÈÉÊÌÍÒÓÔÕÙÚÝĂĨŨƠƯ"]
    decomposed = [unicodedata.normalize("NFD", letter) for letter in letters]
    bare = [letter[0] for letter in decomposed]
    assert ta.remove_vnmese_accent(letters) == ta.remove_vnmese_accent(decomposed) == bare
    assert 250 < ta.remove_vnmese_accent(["đ"] * 1000, prob=0.3, seed=0).count("d") < 350
    with pytest.raises(ValueError, match="prob"):
        as_step(partial(ta.remove_vnmese_accent, prob=2))


def test_combinators_take_users_functions():
    typos = ta.keyboard_typos()
    step = ta.sometimes(ta.one_of(lambda text: f"{text}{random.random()}", lambda text: typos(text), str.upper))
    whole = step.apply(TEXTS[:80], KEYS[:80])
    assert pickle.loads(pickle.dumps(step)).apply(TEXTS[40:80], KEYS[40:80]) == whole[40:] != TEXTS[40:80]


def test_combinators_of_built_ins_need_no_code():
    step = ta.one_of(ta.sometimes(str.upper, 0.3), partial(ta.remove_vnmese_accent, prob=0.5), ta.swap_words())
    saved = json.loads(json.dumps(step_to_json(step, on_code=pytest.fail)))
    assert step_from_json(saved, on_code=pytest.fail).apply(TEXTS, KEYS) == step.apply(TEXTS, KEYS)


def test_combinators_pass_up_failures_and_in_process():
    texts = ["soft"] * 50 + [""] * 50
    with pytest.raises(RowFailure) as caught:
        ta.sometimes(ta.one_of(str.upper, lambda text: text[0])).apply(texts, KEYS[:100])
    assert caught.value.position >= 50
    assert isinstance(caught.value.__cause__, IndexError)
    assert ta.sometimes(ta.one_of(str.upper, batched(list, in_process=True))).in_process
    assert not ta.sometimes(batched(list)).in_process


@pytest.mark.parametrize(
    "aug", [nac.KeyboardAug(), naw.RandomWordAug("swap"), nlpaug.flow.Sequential([nac.OcrAug(), naw.SplitAug()])]
)
def test_nlpaug_is_seeded_for_each_row(aug):
    texts, before = ["", " ", *["a very soft and warm cardigan"] * 38], global_state()
    step = as_step(partial(ta.nlp_aug_stochastic, aug=aug, p=0.5))
    whole = step.apply(texts, KEYS[:40])
    assert pickle.loads(pickle.dumps(step)).apply(texts[20:], KEYS[20:40]) == whole[20:] != texts[20:]
    assert whole[:2] == texts[:2]
    assert global_state() == before
