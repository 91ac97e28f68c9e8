"""Ids equal the tokenizer's own, whichever engine made them."""

import csv
import pickle
import random
import subprocess
import sys
from functools import cache
from importlib.metadata import version

import pyarrow as pa
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers
from transformers import (
    AutoTokenizer,
    ByT5Tokenizer,
    GemmaTokenizer,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
    RobertaTokenizer,
)

from that_nlp_library import TextDataController
from that_nlp_library._bench.trained_tokenizers import trained_pieces
from that_nlp_library.core.base.tally import Tally
from that_nlp_library.core.base.user_functions import StepError
from that_nlp_library.core.tokens import fast_path, loading
from that_nlp_library.core.tokens.byte_pairs import BytePairEngine, SentencePieceEngine
from that_nlp_library.core.tokens.encoder import TokenOptions, make_encoder
from that_nlp_library.core.tokens.private_tokenizer import PrivateTokenizer, copy_tokenizer
from that_nlp_library.core.tokens.word_cache import WordEngine

ROBERTA, BERT = "FacebookAI/roberta-base", "google-bert/bert-base-uncased"
NAMES = [ROBERTA, "openai-community/gpt2", BERT, "google-bert/bert-base-cased"]
SMOL, MODERN = "HuggingFaceTB/SmolLM2-135M-Instruct", "answerdotai/ModernBERT-base"
NAMES += ["FacebookAI/xlm-roberta-base", "google-t5/t5-small", SMOL, MODERN]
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
PIECES += ["<|im_start|>", "<|im_end|>", "\u0338", "\x04", "    ", "|||EMAIL_ADDRESS|||", "[SEP]", "12345"]
PIECES += ["maxi", "Maxi", "[NEW]", "true to size"]


def hard_strings(count):
    rng = random.Random(0)

    def piece():
        code = rng.randrange(0x80, sys.maxunicode if rng.random() < 0.2 else 0x3000)
        return chr(code) if rng.random() < 0.04 and not 0xD800 <= code <= 0xDFFF else rng.choice(PIECES)

    return ["".join(piece() for _ in range(rng.randrange(12))) for _ in range(count)]


@pytest.fixture(scope="module")
def private_of(load_tokenizer):
    """One engine for each name. Building it and probing the characters is most of a test's time."""
    return cache(lambda name: PrivateTokenizer(load_tokenizer(name)))


def warm_encoder(tokenizer, private, pair=False, **options):
    encoder = make_encoder(tokenizer, TokenOptions(**options), pair=pair)
    encoder.private = private or encoder.private
    encoder.warm()
    return encoder


def assert_equal_ids(tokenizer, columns, private=None, **options):
    encoder = warm_encoder(tokenizer, private, pair=len(columns) == 2, **options)
    arguments = {"truncation": True, **options} if options.get("max_length") != -1 else {"verbose": False}
    assert encoder(columns).to_pydict() == dict(tokenizer(*columns, **arguments))
    tokenizer.backend_tokenizer.no_truncation() if tokenizer.is_fast else None
    return encoder


def assert_equal_offsets(tokenizer, texts, private=None):
    encoder = warm_encoder(tokenizer, private)
    tokens = encoder.tokens(texts, offsets=True)
    expected = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    starts, ends = (rows.to_arrow(pa.int32()).to_pylist() for rows in (tokens.starts, tokens.ends))
    assert [list(zip(*ours, strict=True)) for ours in zip(starts, ends, strict=True)] == expected
    return encoder


def is_slow(name):
    """transformers 5.0 builds these two in a shape that no engine takes."""
    return version("transformers").startswith("5.0.") and ("xlm-roberta" in name or "SmolLM2" in name)


@pytest.mark.parametrize("name", NAMES)
def test_hard_strings(name, load_tokenizer, private_of):
    tokenizer = copy_tokenizer(load_tokenizer(name))
    private = private_of(name)
    texts = hard_strings(3000)
    assert assert_equal_ids(tokenizer, [texts], private, max_length=-1).engine or is_slow(name)
    assert assert_equal_ids(tokenizer, [texts[:500], texts[500:1000]], private, max_length=20).engine or is_slow(name)
    tokenizer.truncation_side = "left"
    assert assert_equal_ids(tokenizer, [texts[:1000]], private, max_length=6).engine or is_slow(name)

    tokenizer.truncation_side = "right"
    tokenizer.add_tokens(["maxi", AddedToken("the", single_word=True), AddedToken("[NEW]", lstrip=True, rstrip=True)])
    assert_equal_ids(tokenizer, [texts], max_length=9)
    tokenizer.add_tokens(["true to size"])
    assert_equal_ids(tokenizer, [texts[:500]], max_length=-1)


@pytest.mark.parametrize("name", NAMES)
def test_real_texts(name, load_tokenizer, private_of, real_data):
    with (real_data / "Womens_Clothing_Reviews.csv").open(encoding="utf-8", newline="") as file:
        texts = [row["Review Text"] for row in csv.DictReader(file)][::5]
    texts += (real_data / "uit_vsfc/dev/sents.txt").read_text(encoding="utf-8").splitlines()
    texts += (real_data / "goemotions/dev.tsv").read_text(encoding="utf-8").splitlines()[:2000]
    assert_equal_ids(load_tokenizer(name), [texts], private_of(name), max_length=100)


@pytest.mark.parametrize("side", ["left", "right"])
def test_stored_padding_and_only_second(side, load_tokenizer):
    tokenizer = copy_tokenizer(load_tokenizer(BERT))
    tokenizer.padding_side = side
    columns = [["Short"] * 200, hard_strings(200)]
    assert_equal_ids(tokenizer, columns, max_length=16, padding="max_length", truncation="only_second")


def test_unusual_tokenizers(load_tokenizer):
    class Shouting(RobertaTokenizer):
        def _encode_plus(self, text, **options):
            return super()._encode_plus([one.replace("Dress", "DRESS") for one in text], **options)

    rewriting = copy_tokenizer(load_tokenizer(BERT))
    rewriting.backend_tokenizer.normalizer = normalizers.Replace("to size", "small")
    tokenizers = [load_tokenizer(ROBERTA, add_prefix_space=True), rewriting, ByT5Tokenizer()]
    tokenizers += [AutoTokenizer.from_pretrained(BERT, split_special_tokens=True), Shouting.from_pretrained(ROBERTA)]
    for tokenizer in tokenizers:
        assert_equal_ids(tokenizer, [hard_strings(400)], max_length=30)


def test_the_tokenizer_is_left_as_it_was(load_tokenizer):
    tokenizer = copy_tokenizer(load_tokenizer(BERT))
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


MARKS = [
    *"   \n\u200c\u200d\u064e\u0301\u0323\u0e33\u093f\u0600\u0d4e\ufe0f\uff9e\u034f\u1100\u1161\u11a8ae\u0645",
    "🏽",
    "buy",
]
QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def mark_sequences(count):
    rng = random.Random(1)
    return ["".join(rng.choices(MARKS, k=rng.randrange(9))) for _ in range(count)]


@pytest.mark.parametrize("name", NAMES)
def test_sequences_of_marks_joiners_and_spaces(name, load_tokenizer, private_of):
    encoder = assert_equal_ids(load_tokenizer(name), [mark_sequences(6000)], private_of(name), max_length=-1)
    assert encoder.engine or is_slow(name)


def shaped_like(family, load_tokenizer):
    """SmolLM2's vocabulary behind the normalizer and the splitting of another family."""
    backend = Tokenizer.from_str(load_tokenizer(SMOL).backend_tokenizer.to_str())
    if family == "digits":
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
    else:
        pattern = QWEN if family == "qwen" else QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
        bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_])
        backend.normalizer = normalizers.NFC() if family == "qwen" else None
        backend.model.ignore_merges = family == "llama3"
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("family", ["qwen", "llama3", "digits"])
def test_modern_shapes(family, load_tokenizer):
    texts = hard_strings(3000) + mark_sequences(2000)
    encoder = assert_equal_ids(shaped_like(family, load_tokenizer), [texts], max_length=-1)
    assert isinstance(encoder.engine, BytePairEngine) or family == "digits"


@pytest.mark.parametrize("name", [ROBERTA, MODERN, SMOL])
def test_special_tokens_and_cut_pairs_stay_on_the_fast_path(name, load_tokenizer, private_of, monkeypatch):
    tokenizer = load_tokenizer(name)
    rng, mark = random.Random(0), tokenizer.all_special_tokens[0]
    columns = [[f"a  {mark}" + " soft" * rng.randrange(30) for _ in range(400)] for _ in range(2)]
    private_of(name).warm()  # the engine's own check needs by_backend
    monkeypatch.setattr(fast_path, "by_backend", None)
    for length in (20, 21):
        assert assert_equal_ids(tokenizer, columns, private_of(name), max_length=length).engine or is_slow(name)


@pytest.mark.parametrize("name", NAMES)
def test_offsets_are_the_tokenizers_own(name, load_tokenizer, private_of):
    encoder = assert_equal_offsets(load_tokenizer(name), hard_strings(1500), private_of(name))
    assert bool(encoder.private._fast_with_offsets) == bool(encoder.engine)


@pytest.mark.parametrize("side", ["left", "right"])
def test_windows_equal_the_tokenizers_overflow(side, load_tokenizer):
    tokenizer = copy_tokenizer(load_tokenizer(BERT))
    tokenizer.truncation_side = side
    texts = [" ".join(map(str, range(size))) for size in range(40)]
    for columns, truncation in (([texts], True), ([["which one"] * 40, texts], "only_second")):
        options = {"max_length": 14, "stride": 3, "truncation": truncation}
        expected = tokenizer(*columns, **options, return_overflowing_tokens=True)
        outputs, rows = make_encoder(tokenizer, TokenOptions(**options), len(columns) > 1).encode(
            columns, Tally().of("")
        )
        assert rows.tolist() == expected.pop("overflow_to_sample_mapping")
        assert pa.table(outputs).to_pydict() == dict(expected)


def test_a_pair_that_cannot_be_cut_is_an_error_with_any_tokenizer(load_tokenizer):
    for tokenizer in (load_tokenizer(BERT), ByT5Tokenizer()):
        rows = {"train": {"a": ["x", "y"], "b": ["z", "long " * 30]}}
        tdc = TextDataController(rows, "a", text_pair="b", val_ratio=None, verbose=False)
        with pytest.raises(StepError, match=r"row 1 .* Raise max_length"):
            tdc.process_and_tokenize(tokenizer, 16, truncation="only_first")


def test_an_engine_that_fails_to_load_says_so_once(roberta, monkeypatch):
    monkeypatch.setattr(BytePairEngine, "_restart", lambda self: 1 / 0)
    texts = [f"review {number} " * 20 for number in range(3000)]
    tdc = TextDataController({"train": {"text": texts}}, "text", val_ratio=None, verbose=False, num_proc=1)
    with pytest.warns(UserWarning, match="failed to load .ZeroDivisionError") as caught:
        rows = tdc.process_and_tokenize(roberta, shuffle_trn=False)["train"]
    assert len(caught) == 1 and rows[-1]["input_ids"] == roberta(texts[-1]).input_ids


@pytest.mark.parametrize("name", NAMES)
def test_the_shortcut_picks_the_class_of_autotokenizer(name, load_tokenizer):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    assert getattr(transformers, loading._known_class(name)) is type(load_tokenizer(name))


def test_a_name_does_not_import_torch():
    pytest.importorskip("transformers", minversion="5.27")
    code = f"""import sys; from that_nlp_library import TextDataController
TextDataController({{"train": {{"text": ["soft"]}}}}, "text", val_ratio=None).process_and_tokenize({MODERN!r})
sys.exit("torch" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def lines_of_every_corpus(folder):
    files = [path for path in sorted(folder.rglob("*.*")) if path.is_file()]
    return [line for path in files for line in path.read_text(encoding="utf-8")[:60_000].split("\n")]


def test_every_corpus(load_tokenizer, real_data):
    texts = lines_of_every_corpus(real_data)
    for tokenizer in (load_tokenizer(MODERN), load_tokenizer(SMOL), shaped_like("qwen", load_tokenizer)):
        assert_equal_ids(tokenizer, [texts], max_length=-1)


def test_a_pickled_encoder_breaks_ties_as_its_tokenizer_does(load_tokenizer):
    tokenizer, texts = load_tokenizer("google-t5/t5-small"), ["-" * size for size in range(40)]
    encoder = pickle.loads(pickle.dumps(make_encoder(tokenizer, TokenOptions(), pair=False)))
    assert encoder([texts]).to_pydict() == dict(tokenizer(texts))


def test_offsets_with_an_added_space(load_tokenizer):
    texts = [*hard_strings(500), "</s>so soft", "<mask>so <mask> soft"]
    assert assert_equal_offsets(load_tokenizer(ROBERTA, add_prefix_space=True), texts).private._fast_with_offsets


def test_a_text_never_changes_the_ids_of_its_neighbours(load_tokenizer):
    tokenizer = copy_tokenizer(load_tokenizer(ROBERTA, add_prefix_space=True))
    tokenizer.add_tokens([AddedToken("[NEW]", lstrip=True, rstrip=True)])
    edges = ["", "\0", "a\0\0b", "a  ", "  a", "[NEW]", "</", "s>", "it", "'s", "\n", "e", "\u0301"]
    texts = [text for first in edges for second in edges for text in (first, second)] * 2
    assert assert_equal_ids(tokenizer, [texts], max_length=-1).engine
    tokenizer.add_tokens(["a\0"])
    assert "null character" in assert_equal_ids(tokenizer, [texts], max_length=-1).engine_note


LAYOUTS = ["gemma", "llama", "legacy llama", "llama without a prefix", "older file", "split at spaces"]


def sentencepiece_style(layout, vocab, merges):
    if layout == "gemma":  # runs of white space are added tokens too
        tokenizer = GemmaTokenizer(vocab=dict(vocab), merges=merges, bos_token="<s>", eos_token="</s>")
        tokenizer.add_tokens([AddedToken(run, normalized=False) for run in ("\n", "\n\n", "\t", "▁▁", "▁▁▁")])
        return tokenizer
    options = {"legacy": layout == "legacy llama", "add_prefix_space": layout != "llama without a prefix"}
    tokenizer = LlamaTokenizer(vocab=dict(vocab), merges=merges, **options)
    backend = tokenizer.backend_tokenizer
    if layout == "older file":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.pre_tokenizer = None
    if layout == "split at spaces":
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
    return tokenizer


@pytest.fixture(scope="module")
def small_pieces():
    """As in Gemma, one piece has a space in the middle."""
    vocab, merges = trained_pieces(hard_strings(3000), 1000)
    return vocab | {"!▁the": len(vocab)}, [*merges, ("!", "▁the")]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sentencepiece_style_on_hard_strings(layout, small_pieces):
    tokenizer = sentencepiece_style(layout, *small_pieces)
    private = PrivateTokenizer(tokenizer)
    texts = hard_strings(1500) + mark_sequences(300) + ["! the", "so! the so", "!  the"]
    assert isinstance(assert_equal_ids(tokenizer, [texts], private, max_length=-1).engine, SentencePieceEngine)
    assert assert_equal_offsets(tokenizer, texts, private).private._fast_with_offsets
    assert_equal_ids(tokenizer, [texts[:300], texts[300:600]], private, max_length=20)

    tokenizer.add_tokens(["maxi", "true to size", AddedToken("Dress", single_word=True)])
    tokenizer.add_tokens(
        [AddedToken("[NEW]", lstrip=True, rstrip=True), AddedToken("[SEP]", rstrip=True, normalized=False)]
    )
    encoder = assert_equal_ids(tokenizer, [texts], max_length=-1)
    assert encoder.engine
    assert_equal_offsets(tokenizer, texts, encoder.private)


@pytest.mark.parametrize("layout", ["gemma", "llama"])
def test_sentencepiece_style_with_pieces_of_two_words(layout):
    texts = hard_strings(500)
    vocab, merges = trained_pieces(texts, 1000, pattern=r"▁*[^▁]+(▁[^▁]+)?")
    assert any("▁" in piece.strip("▁") for piece in vocab)
    tokenizer = sentencepiece_style(layout, vocab, merges)
    encoder = assert_equal_ids(tokenizer, [texts], max_length=-1)
    assert assert_equal_offsets(tokenizer, texts, encoder.private).private._fast_with_offsets


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sentencepiece_style_keeps_a_chat_on_the_fast_path(layout, small_pieces):
    texts = ["<s>[INST] Très  doux 😍? [/INST] Yes.\n\nIt is.</s><s>日本", " so soft ", ""]
    engine = SentencePieceEngine(sentencepiece_style(layout, *small_pieces))
    assert not engine.tokens(texts, offsets=True)[1].any()
    assert not len(engine.tokens([], offsets=True)[0].ids.values)


def test_sentencepiece_style_with_a_missing_byte(small_pieces):
    vocab, merges = small_pieces
    for byte, has_engine in (("<0x20>", False), ("<0xF0>", False), ("<0x74>", True)):  # t has a token of its own
        renamed = {"<unused>" if piece == byte else piece: index for piece, index in vocab.items()}
        encoder = assert_equal_ids(sentencepiece_style("gemma", renamed, merges), [hard_strings(300)], max_length=-1)
        assert bool(encoder.engine) == has_engine


def test_sentencepiece_style_on_every_corpus(real_data):
    texts = lines_of_every_corpus(real_data)
    pieces = trained_pieces(texts[::2], 16_000)
    for layout in ("gemma", "llama", "older file"):
        tokenizer = sentencepiece_style(layout, *pieces)
        encoder = assert_equal_ids(tokenizer, [texts], max_length=-1)
        assert encoder.engine
        assert assert_equal_offsets(tokenizer, texts, encoder.private).private._fast_with_offsets
