import io
import json
import pickle
import random
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from that_nlp_library.core.base.user_functions import RowFailure
from that_nlp_library.core.storage.fingerprint import fingerprint
from that_nlp_library.core.tokens.splitters import split_batch
from that_nlp_library.vocab import (
    TextSequentialTransforms,
    ToLongTensor,
    Vocab,
    VocabTransform,
    basic_english,
    basic_english_normalize,
    build_vocab_from_iterator,
    to_tensor,
    vocab,
    vocab_from_file_object,
    vocab_from_raw_text_file_object,
    vocab_from_texts,
    vocab_from_tokenizer,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
needs_script = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")

PIECES = [*"'\".,()!?;: \t\n\r\x00\x1c\x85\xa0\u2028\u3000\u200baAÉÀİΣσς\u0301ǅẞ中😀ÿ", "<br />", "<BR", "/>", "Soft"]
hard_texts = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


def by_the_rules(text):
    """Basic English in the order that torchtext documents."""
    text = text.lower().replace("'", " ' ").replace('"', "").replace(".", " . ").replace("<br />", " ")
    for mark in ",()!?":
        text = text.replace(mark, f" {mark} ")
    return text.replace(";", " ").replace(":", " ").split()


def rows_of(words):
    return [[words.distinct[code] for code in row] for row in np.split(words.codes, words.offsets[1:-1])]


def reloaded(module):
    stored = io.BytesIO()
    torch.jit.save(torch.jit.script(module), stored)
    return torch.jit.load(io.BytesIO(stored.getvalue()))


@pytest.fixture(scope="module")
def scripted_splitter():
    return reloaded(basic_english_normalize())


@settings(max_examples=150)
@given(st.lists(hard_texts, min_size=1, max_size=10))
def test_a_batch_splits_like_its_texts(texts):
    expected = list(map(by_the_rules, texts))
    assert list(map(basic_english, texts)) == expected
    assert rows_of(split_batch(texts, "basic_english")) == expected
    assert rows_of(split_batch(texts, "whitespace")) == [text.split() for text in texts]


def test_arrow_and_python_agree_on_every_character():
    characters = [chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code <= 0xDFFF]
    texts = ["x".join(characters[start : start + 500]) for start in range(0, len(characters), 500)]
    assert rows_of(split_batch(texts, "basic_english")) == list(map(by_the_rules, texts))
    assert rows_of(split_batch(["a\ud800 b"] * 3, "basic_english")) == [["a\ud800", "b"]] * 3


@needs_script
def test_scripted_and_plain_split_alike(scripted_splitter):
    draw = random.Random(0)
    texts = ["".join(draw.choices(PIECES, k=draw.randrange(12))) for _ in range(3000)]
    texts += [c * 2 for c in map(chr, range(0x20000)) if c.lower() != c or c.isspace()]
    texts += ["Héllo ÉÀ", "<br\t/>", '<br "/>', "<br:/>", "<br<br />/>", "ΑΣ'Α", "Α'Σ", "Σ"]
    assert list(map(scripted_splitter, texts)) == list(map(by_the_rules, texts))


@needs_script
def test_a_scripted_vocab_has_every_method():
    words = torch.jit.script(vocab_from_texts(["b a é"], splitter=lambda text: text.split(), specials=None))
    assert (len(words), "é" in words, words["b"], words.get_default_index()) == (3, True, 1, None)
    words = reloaded(words)
    words.insert_token("first", 0)
    words.append_token("last")
    words.set_default_index(-1)
    assert words(["a", "last", "other"]) == [1, 4, -1]
    assert words.lookup_tokens([0, 3]) == ["first", "é"]
    assert words.get_stoi() == {token: index for index, token in enumerate(words.get_itos())}


@needs_script
def test_where_scripted_and_plain_differ(scripted_splitter):
    words = Vocab(["a"])
    scripted = torch.jit.script(words)
    words.append_token("b")
    with pytest.raises(torch.jit.Error, match="Token b not found"):
        scripted["b"]
    with pytest.raises(RuntimeError, match="cannot infer type"):
        torch.jit.script(VocabTransform(words))([])
    assert VocabTransform(words)([]) == []
    with pytest.raises(NotImplementedError):
        len(reloaded(words))
    with pytest.raises(RuntimeError):
        scripted_splitter("\ud800")
    assert basic_english_normalize()("\ud800") == ["\ud800"]


@needs_script
def test_scripted_stages_take_batches_and_empty_texts():
    words = vocab_from_texts(["a b"])
    for lookup in (words, VocabTransform(words)):
        pipeline = TextSequentialTransforms(basic_english_normalize(), lookup, ToLongTensor())
        for text in ("", "B c"):
            torch.testing.assert_close(reloaded(pipeline)(text), pipeline(text))
    batch = reloaded(TextSequentialTransforms(VocabTransform(words), ToLongTensor(padding_value=1)))
    assert batch([["a", "b"], ["c"]]).tolist() == [[2, 3], [0, 1]]
    assert vocab_from_raw_text_file_object(io.StringIO("B a b"), torch.jit.script(pipeline[0]))(["b", "a"]) == [1, 2]


def test_nothing_else_needs_torchscript(monkeypatch):
    monkeypatch.delattr(torch.jit, "script", raising=False)
    pipeline = TextSequentialTransforms(basic_english_normalize(), VocabTransform(Vocab(["a"])), ToLongTensor())
    assert pickle.loads(pickle.dumps(pipeline))("A a").tolist() == pipeline.as_tokenizer().encode_batch(["A a"])[0]


def test_torchtexts_edges():
    counts = {"a": 1, "<unk>": 5, "b": 2}
    words = vocab(counts, specials=["<unk>"], special_first=False)
    assert words.get_itos() == ["a", "b", "<unk>"] and "<unk>" in counts
    words.get_itos().clear()
    words.get_stoi().clear()
    words.set_default_index(2)
    words.insert_token("c", 0)
    assert (words["other"], words["<unk>"], words.lookup_tokens(torch.tensor([0, 1]))) == (2, 3, ["c", "a"])
    for call in (lambda: words.lookup_token(-1), lambda: words.lookup_token(4), lambda: words.insert_token("d", 5)):
        with pytest.raises(RuntimeError, match="out of bounds"):
            call()
    for call in (
        lambda: list(words),
        lambda: words("abc"),
        lambda: Vocab(counts),
        lambda: vocab(counts, specials="<s>"),
    ):
        with pytest.raises(TypeError):
            call()
    with pytest.raises(RuntimeError, match="Duplicate token"):
        vocab(counts, specials=["<s>", "<s>"])
    assert build_vocab_from_iterator([["é", "z", "Z", "z"]]).get_itos() == ["z", "Z", "é"]
    assert to_tensor([[1, 2], [3]], padding_value=2**40 + 1).tolist() == [[1, 2], [3, 2**40 + 1]]


@pytest.mark.parametrize("mode", ["r", "rb"])
def test_a_token_file_as_editors_save_it(tmp_path, mode):
    (tmp_path / "vocab.txt").write_bytes("\ufeff[PAD]\r\n[UNK] \r\n\u2028\r\nnew york\r\n\r\n".encode())
    with open(tmp_path / "vocab.txt", mode, encoding=None if "b" in mode else "utf-8") as file:
        for _ in range(2):
            words = vocab_from_file_object(file, unk_token="[UNK]")
            assert (words.get_itos(), words["other"]) == (["[PAD]", "[UNK]", "\u2028", "new york"], 1)
    assert words.as_tokenizer().pad_token_id == 0


def test_saved_files(tmp_path):
    path = tmp_path / "vocab.json"
    vocab_from_texts(["a\nB"], splitter=list).save(path)
    with pytest.raises(UnicodeEncodeError):
        Vocab(["\ud800"]).save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert Vocab.load(path).as_tokenizer(list).encode_batch(["B\n"]) == [[3, 2]]
    with pytest.raises(ValueError, match="your own splitter"):
        Vocab.load(path).as_tokenizer()
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 2}))
    with pytest.raises(ValueError, match="version 2"):
        Vocab.load(path)
    path.write_text("a\nb\n")
    with pytest.raises(ValueError, match="vocab_from_file_object"):
        Vocab.load(path)


def test_berts_ids_are_kept(load_tokenizer):
    bert = load_tokenizer("google-bert/bert-base-uncased")
    words = vocab_from_tokenizer(bert, rename={"[UNK]": "<unk>", "[PAD]": "<pad>"})
    assert words.get_itos()[101:] == bert.convert_ids_to_tokens(range(101, len(bert)))
    assert (words["<pad>"], words["<unk>"], words["no such word"]) == (0, 100, 100)


def test_the_failing_row_is_found():
    with pytest.raises(RowFailure, match="'c' not found") as caught:
        Vocab(["a", "b"]).as_tokenizer().encode_flat(["a", "", "", "c b", "d"])
    assert caught.value.position == 3


@pytest.mark.parametrize("loose", [False, True])
def test_a_word_tokenizer_has_a_fingerprint(loose):
    def tokenizers():
        options = [{}, {"splitter": str.split}, {"splitter": lambda text: [text]}, {"padding_side": "left"}]
        vocabs = [Vocab(["a", "b"]), Vocab(["b", "a"]), Vocab(["a", "b"], 0)]
        return [fingerprint(words.as_tokenizer(**chosen), loose) for words in vocabs for chosen in options]

    assert tokenizers() == tokenizers() and len(set(tokenizers())) == 12


def test_ag_news_agrees_with_the_rules(real_data):
    texts = pd.read_csv(real_data / "ag_news" / "test.csv", header=None)[2]
    rows = list(map(by_the_rules, texts))
    words = vocab_from_texts(texts, min_freq=2)
    assert words.get_itos() == build_vocab_from_iterator(rows, 2, ["<unk>", "<pad>"]).get_itos()
    assert words.as_tokenizer().encode_batch(texts) == list(map(words, rows))


@pytest.mark.parametrize("loose", [False, True])
def test_encoding_leaves_the_fingerprint_as_it_was(loose):
    tokenizer = vocab_from_texts(["so soft"]).as_tokenizer()
    unused = fingerprint(tokenizer, loose)
    assert tokenizer.encode_batch(["so soft"] * 500) == tokenizer.encode_batch(["so soft"]) * 500
    assert fingerprint(tokenizer, loose) == unused
