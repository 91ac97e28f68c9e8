import copy
import importlib
import json
import os
import random
import runpy
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pandas as pd
import pytest

from that_nlp_library.core.base.user_functions import UserFunction
from that_nlp_library.core.storage.fingerprint import fingerprint
from that_nlp_library.core.storage.value_walk import Unfingerprintable
from that_nlp_library.core.text_steps.step import as_step

MANY_VALUES = """
import collections, dataclasses, enum, functools, json, logging, operator, pathlib, random, re, sys, typing
import numpy as np, pandas as pd, regex, torch
import nlpaug.augmenter.char as nac
import nlpaug.augmenter.word as naw
from random import choice
from that_nlp_library.core.storage.fingerprint import fingerprint
from that_nlp_library.core.text_steps.step import as_step

WORDS = {"a", "b", "c", "d", "e"}
class Mode(enum.Enum):
    SOFT = "soft"
    HARD = "hard"
class Pair(typing.NamedTuple):
    left: str
    right: frozenset
@dataclasses.dataclass(frozen=True)
class Cleaner:
    words: frozenset = frozenset(WORDS)
    last: typing.Callable = lambda text: text
    def __call__(self, text): return self.strip(text)
    def strip(self, text): return text in {"x", "y", "z"} or Mode.SOFT
    @functools.cached_property
    def size(self): return len(self.words)
@functools.singledispatch
def show(value): return str(value)
@functools.lru_cache
def ping(n): return pong(n - 1)
def pong(n): return n and ping(n)
values = {
    "lambda": lambda text: [word for word in text.split() if word in WORDS],
    "random": as_step(lambda text: choice(text) * np.random.randint(3) * random.randint(1, 2)),
    "partial": functools.partial(re.sub, "a", "b"),
    "objects": [Cleaner(), Cleaner().strip, Pair("a", frozenset(WORDS)), {Mode.SOFT, Mode.HARD}, show],
    "cycle": {ping, pong},
    "nlpaug": [nac.KeyboardAug().augment, nac.OcrAug(), naw.RandomWordAug(stopwords=WORDS)],
    "regex": [re.compile("[abc]").sub, regex.compile(r"[\\p{L}xyz]|\\L<w>", w=WORDS)],
    "arrays": [np.arange(6).reshape(2, 3), np.array(["a", None]), np.log, np.float32(1)],
    "frame": pd.DataFrame({"text": ["a", None], "n": [1, 2], "kind": pd.Categorical(["x", "y"])}),
    "torch": torch.nn.Sequential(torch.nn.Embedding.from_pretrained(torch.ones(2, 2, dtype=torch.bfloat16))),
    "stdlib": [collections.Counter("abca"), operator.itemgetter(1), pathlib.Path("a"), logging.getLogger("a")],
    "prints": lambda text: print(text, file=sys.stderr),
}
print(json.dumps({name: [fingerprint(value), fingerprint(value, loose=True)] for name, value in values.items()}))
"""


def test_equal_in_another_process_file_and_line(tmp_path, capsys):
    (tmp_path / "here.py").write_text(MANY_VALUES)
    (tmp_path / "there.py").write_text("\n\n" + MANY_VALUES)
    # nlpaug imports transformers if it can, which is most of a new process's time.
    script = "import runpy, sys; sys.modules['transformers'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
    command = [sys.executable, "-c", script, tmp_path / "there.py"]
    with subprocess.Popen(command, env={**os.environ, "PYTHONHASHSEED": "4321"}, stdout=subprocess.PIPE) as other:
        runpy.run_path(str(tmp_path / "here.py"), run_name="__main__")
        there, _ = other.communicate()
    here = json.loads(capsys.readouterr().out)
    assert other.returncode == 0
    assert json.loads(there) == here
    assert len({strict for strict, _ in here.values()}) == len(here)


HELPERS = """
import functools, threading
UNUSED = threading.Lock()
LIMIT = {0}
def helper(text): return text[:{0}]
def indirect(text): return helper(text)
def with_default(text, limit={0}): return text[:limit]
def with_keyword(text, *, limit={0}): return text[:limit]
@functools.lru_cache
def cached(text): return helper(text)
def decorate(fn):
    @functools.wraps(fn)
    def wrapper(text): return fn(text)[:{0}]
    return wrapper
@functools.singledispatch
def dispatched(value): return value
dispatched.register(str, helper)
class Base:
    def cut(self, text): return helper(text)
class Child(Base):
    def __call__(self, text): return self.cut(text)
class Forgetful:
    def __init__(self, limit): self.limit = limit
    def __getstate__(self): return None
class Slotted:
    __slots__ = ("limit",)
    def __init__(self, limit): self.limit = limit
"""
USES = [
    "from mine.helpers import helper as f",
    "from mine.helpers import indirect\ndef f(t): return [indirect(w) for w in t]",
    "import mine.helpers\ndef f(t): return mine.helpers.helper(t)",
    "from mine import helpers\ndef f(t): return t[:helpers.LIMIT]",
    "from mine import helpers\nf = (lambda module: lambda t: module.helper(t))(helpers)",
    "from mine import helpers\nf = (lambda limit: lambda t: t[:limit])(helpers.LIMIT)",
    "from mine import small\ndef f(t): return getattr(small, 'LIM' + 'IT')",
    "from mine.helpers import with_default as f",
    "from mine.helpers import with_keyword as f",
    "from mine.helpers import cached as f",
    "from mine.helpers import dispatched as f",
    "from mine.helpers import decorate\nf = decorate(str.lower)",
    "from mine.helpers import decorate\nimport json\nf = decorate(json.dumps)",
    "from mine.helpers import Child\nf = Child()",
    "from mine.helpers import Child\nf = Child().cut",
    "from mine.helpers import Child\ndef f(t): return Child()(t)",
    "from mine.helpers import Forgetful, LIMIT\nf = Forgetful(LIMIT)",
    "from mine.helpers import Slotted, LIMIT\nf = Slotted(LIMIT)",
    "from mine.helpers import helper\nimport numpy\nf = numpy.vectorize(helper)",
    "from mine.helpers import helper\nimport contextlib\nf = contextlib.contextmanager(helper)",
    "def f(t):\n from mine.helpers import UNUSED_TOO, helper\n return helper(t)",
    "def f(t):\n import mine.helpers\n return mine.helpers.helper(t)",
    "def f(t):\n import mine.helpers as h\n return [h.helper(w) for w in t]",
    "def f(t):\n from . import helpers\n return helpers.helper(t)",
]


@pytest.fixture
def user_package(tmp_path, monkeypatch):
    """Writes a user's package with a given limit in its code, and imports it afresh."""
    (tmp_path / "mine").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "mine"]:
            del sys.modules[name]

    def load(use, limit):
        forget()
        files = {"__init__": "", "helpers": HELPERS.format(limit) + "UNUSED_TOO = 0", "small": f"LIMIT = {limit}"}
        for name, source in {**files, "use": use}.items():
            (tmp_path / "mine" / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return importlib.import_module("mine.use").f

    yield load
    forget()


@pytest.mark.parametrize("loose", [False, True])
@pytest.mark.parametrize("use", USES)
def test_an_edit_in_the_users_module_is_noticed(user_package, use, loose):
    first, again, edited = (fingerprint(as_step_or_value(user_package(use, limit)), loose) for limit in (3, 3, 4))
    assert first == again != edited


def as_step_or_value(value):
    return as_step(value) if callable(value) else value


def test_unlike_values_differ():
    import torch

    values = [1, 1.0, True, "1", b"1", None, [1], (1,), {1}, frozenset({1}), [[1]], [(1,)], [[1], []], [[], [1]]]
    values += [{"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": len, "b": abs}, {"b": abs, "a": len}, "a".join, "b".join]
    values += [np.zeros(2), np.zeros(2, int), np.zeros((1, 2)), torch.zeros(2), torch.ones(2), np.log, np.exp]
    values += [pd.DataFrame({"a": ["x"]}), pd.DataFrame({"a": ["y"]}), pd.DataFrame({"b": ["x"]})]
    values += [random.Random(1), random.Random(2), np.random.default_rng(1), np.random.default_rng(2)]
    values += [str.lower, str.upper, as_step(str.lower), as_step(str.upper), random.random, np.random.rand]
    assert len({fingerprint(value) for value in values}) == len(values)


def test_what_a_run_changes_does_not_count():
    function = UserFunction(lambda text: text * random.randint(1, 2) * np.random.randint(1, 3))
    before = fingerprint(function)
    function.fn("a")
    function.draws = True
    assert fingerprint(function) == before


def test_the_environment_counts_where_it_is_read(monkeypatch):
    readers = [lambda text: os.environ["SUFFIX"], lambda text: os.getenv("SUFFIX")]
    before = [fingerprint(reader) for reader in readers]
    monkeypatch.setenv("SUFFIX", "changed")
    assert not set(before) & {fingerprint(reader) for reader in readers}


def test_the_culprit_is_named():
    def capturing(culprit):
        return lambda text: culprit

    with open(__file__) as file:
        for culprit in (file, threading.Lock(), (word for word in "ab"), iter("ab"), random.SystemRandom()):
            with pytest.raises(Unfingerprintable, match=f"<lambda> -> captured culprit.*{type(culprit).__name__}"):
                fingerprint(as_step(capturing(culprit)))
            assert fingerprint(capturing(culprit), loose=True) != fingerprint(capturing(1), loose=True)
    with pytest.raises(Unfingerprintable, match="eval"):
        fingerprint(lambda text: eval("helper")(text))


def test_loose_ignores_logs_memos_and_counters():
    log, calls = [], 0

    def count():
        nonlocal calls
        calls += 1

    class Counting:
        def __init__(self):
            self.calls, self.seen = 0, set()

        def __call__(self, text, memo={}):  # noqa: B006
            self.calls += 1
            self.seen.add(text)
            log.append(calls)
            count()
            return memo.setdefault(text, text)

    step = Counting()
    strict, loose = fingerprint(step), fingerprint(step, loose=True)
    step("a")
    assert fingerprint(step) != strict
    assert fingerprint(step, loose=True) == loose


def test_loose_counts_the_declaration():
    def drop(text, words):
        return [word for word in text.split() if word not in words]

    declarations = [{"steps": [partial(drop, words=words)]} for words in (["a"], ["b"], {"a"}, ("a",))]
    assert len({fingerprint(declaration, loose=True) for declaration in declarations}) == 4


@pytest.fixture(scope="module")
def small_roberta(roberta):
    return roberta.train_new_from_iterator(["soft and warm"], vocab_size=300, show_progress=False)


@pytest.mark.parametrize("loose", [False, True])
def test_tokenizers(small_roberta, loose):
    from transformers import ByT5Tokenizer

    for tokenizer in (copy.deepcopy(small_roberta), ByT5Tokenizer()):
        seen = [fingerprint(tokenizer, loose)]
        tokenizer(["soft and warm", "no"], truncation=True, max_length=4, padding=True)
        assert fingerprint(tokenizer, loose) == seen[0]
        for name, value in [("padding_side", "left"), ("model_max_length", 9), ("split_special_tokens", True)]:
            setattr(tokenizer, name, value)
            seen.append(fingerprint(tokenizer, loose))
        tokenizer.add_tokens(["cardigan"])
        seen.append(fingerprint(tokenizer, loose))
        tokenizer.pad_token = tokenizer.eos_token
        seen.append(fingerprint(tokenizer, loose))
        assert len(set(seen)) == len(seen)
