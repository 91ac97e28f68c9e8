"""Ids equal the tokenizer's own, whichever engine made them."""

import copy
import csv
import random
import sys

import pytest
from tokenizers import AddedToken, normalizers
from transformers import AutoTokenizer, ByT5Tokenizer, RobertaTokenizer

from that_nlp_library.core.tokens.encoder import TokenOptions, make_encoder
from that_nlp_library.core.tokens.engines import BytePairEngine, WordEngine

ROBERTA, BERT = "FacebookAI/roberta-base", "google-bert/bert-base-uncased"
NAMES = [ROBERTA, "openai-community/gpt2", BERT, "google-bert/bert-base-cased"]
NAMES += ["FacebookAI/xlm-roberta-base", "google-t5/t5-small"]
PIECES = [*" " * 12, "  ", "\t", "\n", "\r\n", "\u00a0", "\u3000", "\u2028", "\u200b", "\u200d", "\x00", "\x1f", "\x85"]
PIECES += ["'s", "'LL", "n't", "'", "’", "<s>", "</s>", "<mask>", "[MASK]", "[unk]", "<|endoftext|>", "<extra_id_3>"]
PIECES += [
    "é",
    "e\u0301",
    "\u0301",
    "\u0323",
    "İ",
    "ß",
    "Σ",
    "ǅ",
    "ﬁ",
    "＜s＞",
    "ệ",
    "日本",
    "語",
    "한",
    "ำ",
    "\u0600",
    "▁",
]
PIECES += [
    "😍",
    "👩‍👩‍👧",
    "🏽",
    "🇻🇳",
    "\ufe0f",
    "12",
    "3.5",
    "!",
    "...",
    "-",
    "##",
    "the",
    "Dress",
    "unbelievably",
    "x" * 101,
]
PIECES += ["maxi", "Maxi", "[NEW]", "true to size"]


def hard_strings(count):
    rng = random.Random(0)

    def piece():
        code = rng.randrange(0x80, sys.maxunicode if rng.random() < 0.2 else 0x3000)
        return chr(code) if rng.random() < 0.04 and not 0xD800 <= code <= 0xDFFF else rng.choice(PIECES)

    return ["".join(piece() for _ in range(rng.randrange(12))) for _ in range(count)]


def assert_equal_ids(tokenizer, columns, **options):
    encoder = make_encoder(tokenizer, TokenOptions(**options), pair=len(columns) == 2)
    encoder.warm()
    arguments = {"truncation": True, **options} if options.get("max_length") != -1 else {"verbose": False}
    assert encoder(columns).to_pydict() == dict(tokenizer(*columns, **arguments))
    tokenizer.backend_tokenizer.no_truncation() if tokenizer.is_fast else None
    return encoder


@pytest.mark.parametrize("name", NAMES)
def test_hard_strings(name, load_tokenizer):
    tokenizer, texts = copy.deepcopy(load_tokenizer(name)), hard_strings(3000)
    assert assert_equal_ids(tokenizer, [texts], max_length=-1).engine is not None
    assert assert_equal_ids(tokenizer, [texts[:500], texts[500:1000]], max_length=20).engine is not None
    tokenizer.truncation_side = "left"
    assert assert_equal_ids(tokenizer, [texts[:1000]], max_length=6).engine is not None

    tokenizer.truncation_side = "right"
    tokenizer.add_tokens(["maxi", AddedToken("the", single_word=True), AddedToken("[NEW]", lstrip=True, rstrip=True)])
    assert_equal_ids(tokenizer, [texts], max_length=9)
    tokenizer.add_tokens(["true to size"])
    assert_equal_ids(tokenizer, [texts[:500]], max_length=-1)


@pytest.mark.parametrize("name", NAMES)
def test_real_texts(name, load_tokenizer, real_data):
    with (real_data / "Womens_Clothing_Reviews.csv").open(encoding="utf-8", newline="") as file:
        texts = [row["Review Text"] for row in csv.DictReader(file)][::5]
    texts += (real_data / "uit_vsfc/dev/sents.txt").read_text(encoding="utf-8").splitlines()
    texts += (real_data / "goemotions/dev.tsv").read_text(encoding="utf-8").splitlines()[:2000]
    assert_equal_ids(load_tokenizer(name), [texts], max_length=100)


@pytest.mark.parametrize("side", ["left", "right"])
def test_stored_padding_and_only_second(side):
    tokenizer = AutoTokenizer.from_pretrained(BERT, padding_side=side)
    columns = [["Short"] * 200, hard_strings(200)]
    assert_equal_ids(tokenizer, columns, max_length=16, padding="max_length", truncation="only_second")


def test_unusual_tokenizers():
    class Shouting(RobertaTokenizer):
        def _encode_plus(self, text, **options):
            return super()._encode_plus([one.replace("Dress", "DRESS") for one in text], **options)

    rewriting = AutoTokenizer.from_pretrained(BERT)
    rewriting.backend_tokenizer.normalizer = normalizers.Replace("to size", "small")
    tokenizers = [AutoTokenizer.from_pretrained(ROBERTA, add_prefix_space=True), rewriting, ByT5Tokenizer()]
    tokenizers += [AutoTokenizer.from_pretrained(BERT, split_special_tokens=True), Shouting.from_pretrained(ROBERTA)]
    for tokenizer in tokenizers:
        assert_equal_ids(tokenizer, [hard_strings(400)], max_length=30)


def test_the_tokenizer_is_left_as_it_was():
    tokenizer = AutoTokenizer.from_pretrained(BERT)
    tokenizer(["a", "b c"], padding="max_length", truncation=True, max_length=5)
    before = tokenizer.backend_tokenizer.to_str()
    encoder = make_encoder(tokenizer, TokenOptions(max_length=9), pair=False)
    encoder.warm()
    found = encoder([hard_strings(200)]).to_pydict()
    assert tokenizer.backend_tokenizer.to_str() == before
    assert found == dict(tokenizer(hard_strings(200), truncation=True, max_length=9))


def test_emptying_a_cache_changes_no_id(load_tokenizer, monkeypatch):
    monkeypatch.setattr(BytePairEngine, "CHARACTERS_PER_LIFE", 100)
    monkeypatch.setattr(WordEngine, "WORDS_KEPT", 10)
    for engine in (BytePairEngine(load_tokenizer(ROBERTA)), WordEngine(load_tokenizer(BERT))):
        first, second = (engine(hard_strings(50)).values.tolist() for _ in range(2))
        assert first == second
    engine(["one"])
    assert list(engine.known) == ["one"]
