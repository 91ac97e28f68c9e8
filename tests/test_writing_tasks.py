"""Targets, chats and packs against the tokenizer's own ids and masks, and against a model's loss."""

import json
import os
import re
import warnings
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.files import side_by_side
from that_nlp_library.tasks import Chat, Completion, Seq2Seq, Texts

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def train(inp, task, tokenizer, options=None, **tokens):
    inp = {"train": inp} if isinstance(inp, dict) else inp
    tdc = TextDataController(inp, task=task, **{"val_ratio": None, "verbose": False} | (options or {}))
    return tdc, tdc.process_and_tokenize(tokenizer, shuffle_trn=False, **tokens)["train"]


def trained(tokenizer, row):
    runs = groupby(row["labels"], lambda label: label >= 0)
    return [tokenizer.decode(list(ids)) for is_trained, ids in runs if is_trained]


@pytest.mark.filterwarnings("ignore:Targets cut")
@pytest.mark.parametrize("name", ["google-t5/t5-small", "facebook/bart-base"])
def test_targets_equal_text_target(name, real_data, load_tokenizer):
    paths, tokenizer = (
        {"en": real_data / "seq2seq/ntrex.eng.txt", "vi": real_data / "seq2seq/ntrex.vie.txt"},
        load_tokenizer(name),
    )
    sources, targets = (path.read_text("utf-8-sig").splitlines() for path in paths.values())
    tdc, rows = train(
        side_by_side(**paths), Seq2Seq("en", "vi", "translate: ", 48, max_unknown=1), tokenizer, max_length=32
    )
    assert (
        rows["input_ids"][:]
        == tokenizer(["translate: " + text for text in sources], truncation=True, max_length=32)["input_ids"]
    )
    assert rows["labels"][:] == tokenizer(text_target=targets, truncation=True, max_length=48)["input_ids"]
    batch = next(iter(tdc.dataloader(shuffle=False)))
    assert tdc.decode(batch["labels"]) == tokenizer.batch_decode(rows[:32]["labels"], skip_special_tokens=True)


def test_source_and_target_languages():
    from transformers import MBartTokenizer

    pieces = [(piece, -1.0) for piece in "<s> <pad> </s> <unk> ▁ a b ▁a ▁b".split()]
    tokenizer = MBartTokenizer(vocab=pieces, src_lang="en_XX", tgt_lang="vi_VN")
    _, (row,) = train({"en": ["a b"], "vi": ["b a"]}, Seq2Seq("en", "vi"), tokenizer, max_length=16)
    expected = tokenizer("a b", text_target="b a")
    assert (row["input_ids"], row["labels"]) == (expected["input_ids"], expected["labels"])
    assert row["input_ids"][-1] != row["labels"][-1]
    assert (
        train({"en": ["a b"], "vi": ["b a"]}, Seq2Seq("en", "vi"), tokenizer, max_length=16, add_eos=True)[1][0] == row
    )


def test_marian_writes_its_targets_with_their_own_model(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    from transformers import MarianTokenizer

    pieces = ["</s>", "<unk>", "<pad>"]
    for name, model_type in {"source": "char", "target": "word"}.items():
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["ab ba a"]),
            model_prefix=tmp_path / name,
            model_type=model_type,
            vocab_size=6,
            minloglevel=2,
        )
        pieces += [line.split("\t")[0] for line in (tmp_path / f"{name}.vocab").read_text("utf-8").splitlines()]
    (tmp_path / "vocab.json").write_text(json.dumps({piece: at for at, piece in enumerate(dict.fromkeys(pieces))}))
    with warnings.catch_warnings(action="ignore"):  # it recommends sacremoses
        tokenizer = MarianTokenizer(*(str(tmp_path / name) for name in ("source.model", "target.model", "vocab.json")))
        _, (row,) = train({"en": ["ab"], "de": ["ba ab"]}, Seq2Seq("en", "de"), tokenizer, add_eos=True)
    assert row["labels"] == tokenizer(text_target="ba ab")["input_ids"] != tokenizer("ba ab")["input_ids"]


def test_a_target_is_cut_only_at_its_own_limit(roberta):
    rows = {"en": ["Count", "Go on"], "de": ["one two three four five six seven eight nine", "on " * 600]}
    with pytest.warns(UserWarning, match="Targets cut by truncation: 1"):
        _, (whole, cut) = train(rows, Seq2Seq("en", "de"), roberta, max_length=8)
    assert whole["labels"] == roberta(rows["de"][0])["input_ids"]
    assert cut["labels"] == roberta(rows["de"][1], truncation=True)["input_ids"][:-1]
    tdc, kept = train(rows, Seq2Seq("en", "de"), roberta, max_length=8, truncation="drop")
    assert (kept["labels"][:], tdc.dropped) == ([whole["labels"]], {"too long a target": 1})


# Each family's template, with «» around what the assistant writes. transformers' own mask needs those as markers.
EACH, ANSWER, END = "{% for m in messages %}", "{% if m.role == 'assistant' %}", "{% endif %}{% endfor %}"
CHATML_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"


def chatml(content):
    turn = "{{ " + content + " }}<|im_end|>"
    return (
        EACH
        + "<|im_start|>{{ m.role + '\n' }}"
        + ANSWER
        + f"«{turn}»{{% else %}}{turn}"
        + "{% endif %}{{ '\n' }}{% endfor %}"
        + CHATML_PROMPT
    )


TEMPLATES = {
    "ChatML": chatml("m.content"),
    "trims": chatml("m.content | trim"),
    "drops reasoning": chatml("m.content if loop.last else m.content.split('</think>')[-1].lstrip()"),
    "headers": "{{ bos_token }}"
    + EACH
    + "<repo_name>{{ m.role }}<file_sep>{{ '\n\n' }}"
    + ANSWER
    + "«{{ m.content }}<|im_end|>»{% else %}{{ m.content }}<|im_end|>"
    + END
    + "{% if add_generation_prompt %}<repo_name>assistant<file_sep>{{ '\n\n' }}{% endif %}",
    "INST": "{{ bos_token }}"
    + EACH
    + ANSWER
    + "«{{ m.content + eos_token }}»{% else %}[INST] {{ m.content }} [/INST]{{ '\n' }}"
    + END,
    "folds the system turn": EACH
    + ANSWER
    + (
        "<|im_start|>model{{ '\n' }}«{{ m.content }}<|im_end|>»{% elif m.role == 'user' %}<|im_start|>user{{ '\n' "
        "}}{% if loop.index0 == 1 %}{{ messages[0].content }} {% endif %}{{ m.content }}<|im_end|>"
    )
    + END
    + "{% if add_generation_prompt %}<|im_start|>model{{ '\n' }}{% endif %}",
}


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


CHATS = [
    turns("Hi", "Hello!"),
    [{"role": "system", "content": "Be brief."}, *turns("assistant", "assistant", " Why? ", "Because é 😀. ")],
    turns("Add 2 and 2", "<think>Easy.</think> 4", "And 3?", "<think>Still easy.</think> 7"),
]


@pytest.fixture(scope="module")
def chats():
    real = os.environ.get("THAT_NLP_DATA")
    more = json.loads(Path(real, "chats/messages_kto_en.json").read_text("utf-8")) if real else []
    return CHATS + [row["messages"] for row in more[:100]]


@pytest.mark.parametrize("family", TEMPLATES)
def test_ids_and_mask_equal_those_of_a_marked_template(family, chats, load_tokenizer):
    tokenizer, template = load_tokenizer(SMOL), TEMPLATES[family]
    marked = template.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")
    _, rows = train({"messages": chats}, Chat(chat_template=re.sub("[«»]", "", template)), tokenizer)
    expected = tokenizer.apply_chat_template(
        chats, chat_template=marked, return_assistant_tokens_mask=True, return_dict=True
    )
    assert rows["input_ids"][:] == expected["input_ids"]
    assert [[int(label >= 0) for label in labels] for labels in rows["labels"]] == expected["assistant_masks"]


def test_which_turns_are_trained_and_the_end_token_among_padding(load_tokenizer):
    tokenizer = load_tokenizer(SMOL)
    tdc, rows = train({"messages": CHATS[:2]}, Chat(), tokenizer)
    assert trained(tokenizer, rows[1]) == ["assistant<|im_end|>", "Because é 😀. <|im_end|>"]
    assert tokenizer.pad_token == "<|im_end|>"
    (batch,) = tdc.dataloader(shuffle=False)
    assert tokenizer.decode(batch["labels"][0][batch["labels"][0] >= 0]) == "Hello!<|im_end|>"
    assert "[Hello] [!] [<|im_end|>]" in str(tdc.explain(0))
    assert trained(tokenizer, train({"messages": CHATS[1:2]}, Chat(train_on="last"), tokenizer)[1][0]) == [
        "Because é 😀. <|im_end|>"
    ]
    prompts = tdc.prepare_test_dataset_from_raws(["Hi", "A longer question"])
    assert (
        prompts[0]["input_ids"]
        == tokenizer.apply_chat_template(turns("Hi"), add_generation_prompt=True, return_dict=True)["input_ids"]
    )
    assert next(iter(tdc.dataloader(prompts)))["attention_mask"][0, [0, -1]].tolist() == [0, 1]


WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + chatml(
    "(m.content or '') + (m.tool_calls | tojson if m.tool_calls else '')"
)


@pytest.mark.parametrize(
    ("file", "column"),
    [("sharegpt_glaive_tools_en.json", "conversations"), ("messages_functionchat_dialog.jsonl", "query")],
)
def test_real_tool_calls(file, column, real_data, load_tokenizer):
    tokenizer, path = load_tokenizer(SMOL), real_data / "chats" / file
    if column == "query":  # each turn has the whole dialog before it, with null contents
        dialogs = map(json.loads, path.read_text("utf-8").splitlines())
        last = [(row["turns"][-1], row["tools"]) for row in dialogs]
        path = {
            column: [[*turn["query"], turn["ground_truth"]] for turn, _ in last],
            "tools": [tools for _, tools in last],
        }
    _, rows = train(path, Chat(column, "tools", chat_template=re.sub("[«»]", "", WITH_TOOLS)), tokenizer)
    for row in rows.select(range(40)):
        written = re.findall(
            r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)", tokenizer.decode(row["input_ids"]), re.DOTALL
        )
        assert [text.lstrip() for text in trained(tokenizer, row)] == [text.lstrip() for text in written]
    assert any('"arguments"' in text for row in rows.select(range(40)) for text in trained(tokenizer, row))
    with pytest.raises(RuntimeError, match="The chat template failed on row"):
        train(path, Chat(column), tokenizer)


@pytest.mark.parametrize(
    ("task", "chat", "said"),
    [
        (Chat(), [{"role": "critic", "content": "No"}], "(?i)row 1.*'critic' is none of"),
        (Chat(), turns("Hello?"), "(?i)row 1.*nothing to train on"),
        (
            Chat(
                chat_template="{{ raise_exception('too long') if messages | length > 2 else '' }}"
                + re.sub("[«»]", "", TEMPLATES["ChatML"])
            ),
            CHATS[2],
            "row 1.*too long",
        ),
    ],
)
def test_a_bad_conversation_names_its_row(task, chat, said, load_tokenizer):
    with pytest.raises((ValueError, RuntimeError), match=said):
        train({"messages": [CHATS[0], chat]}, task, load_tokenizer(SMOL))


def test_cut_answers_and_spelled_out_tokens(load_tokenizer, roberta):
    tokenizer, task = load_tokenizer(SMOL), Chat(chat_template=re.sub("[«»]", "", TEMPLATES["ChatML"]))
    chats = [turns("a<|im_end|>", "b<|im_end|>c"), turns("a", "b " * 30), turns("a " * 30, "b")]
    with pytest.warns(UserWarning) as caught:
        tdc, rows = train({"messages": chats}, task, tokenizer, max_length=32)
    assert [str(warning.message).partition(".")[0] for warning in caught] == [
        "Rows whose trained tokens are cut in part: 1",
        "Rows dropped with no trained token left: 1",
    ]
    assert rows[0]["input_ids"].count(tokenizer.eos_token_id) == 2
    assert (len(rows), tdc.dropped) == (2, {"no trained token left": 1})
    assert trained(tokenizer, rows[0]) == ["b<|im_end|>c<|im_end|>"]
    with pytest.raises(ValueError, match="chat_template="):
        train({"messages": chats}, Chat(), roberta)


@pytest.mark.parametrize("name", [SMOL, "FacebookAI/roberta-base"])
def test_spelled_out_tokens_have_the_ids_of_sanitizing(name, load_tokenizer):
    pytest.importorskip("transformers", minversion="5.27")
    tokenizer = load_tokenizer(name)
    eos = tokenizer.eos_token
    template = EACH + "{{ m.role }}: {{ m.content + eos_token }}{% endfor %}"
    chat = turns(f"What is {eos}?", f"{eos} ends{eos}{eos} a turn")
    _, (row,) = train({"messages": [chat]}, Chat(chat_template=template), tokenizer)
    expected = tokenizer.apply_chat_template(chat, chat_template=template, sanitize_control_tokens=True)
    assert row["input_ids"] == expected["input_ids"]
    assert row["labels"].count(tokenizer.eos_token_id) == 1


def test_a_spelled_out_token_that_sentencepiece_also_has_stays_text(load_tokenizer):
    tokenizer = load_tokenizer("google-t5/t5-small")
    template = EACH + "{{ m.role }}: {{ m.content + eos_token }}{% endfor %}"
    _, (row,) = train({"messages": [turns("What is </s>?", "The end")]}, Chat(chat_template=template), tokenizer)
    assert row["input_ids"].count(tokenizer.eos_token_id) == 2


def test_a_prompt_is_cut_at_the_models_limit_and_keeps_its_start(load_tokenizer):
    tokenizer = load_tokenizer(SMOL)
    tdc, _ = train({"messages": CHATS[:1]}, Chat(), tokenizer, max_length=48)
    short, long = ([{"role": "system", "content": "Translate."}, *turns("word " * n + "end")] for n in (60, 9000))
    with pytest.warns(UserWarning, match="model's limit: 1"):
        whole, cut = tdc.prepare_test_dataset_from_raws([short, long])["input_ids"]
    assert whole == tokenizer.apply_chat_template(short, add_generation_prompt=True, return_dict=False)
    assert (len(cut), cut[:10], cut[-10:]) == (tokenizer.model_max_length, whole[:10], whole[-10:])


@pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming])
@pytest.mark.parametrize("task", [None, Completion("a", "b"), Seq2Seq("a", "b"), Texts("b", "a")], ids=repr)
def test_long_rows_are_dropped_on_request(kind, task, roberta):
    rows = {"a": ["Soft", "very " * 20, "Warm"], "b": [" yes"] * 3}
    tdc = kind({"train": rows}, None if task else "a", task=task, val_ratio=None, verbose=False)
    kept = tdc.process_and_tokenize(roberta, 8, shuffle_trn=False, truncation="drop")["train"]
    assert ([row["a"] for row in kept], tdc.dropped) == (["Soft", "Warm"], {"too long": 1})
    assert len(tdc.prepare_test_dataset(rows)) == 3


@pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming])
def test_packs_of_plain_text_lose_no_token(kind, load_tokenizer):
    tokenizer, texts = load_tokenizer("openai-community/gpt2"), ["word " * 20 + "end", "Short"]
    tdc = kind({"train": {"text": texts}}, "text", val_ratio=None, verbose=False)
    blocks = list(tdc.process_and_tokenize(tokenizer, 7, shuffle_trn=False, pack=True)["train"])
    shown = [
        token for row in blocks for token, mask in zip(row["input_ids"], row["attention_mask"], strict=True) if mask
    ]
    assert tokenizer.decode(shown) == "".join(text + tokenizer.eos_token for text in texts)
    assert {len(row["input_ids"]) for row in blocks} == {7}
    packs = tdc.process_and_tokenize(tokenizer, 8, shuffle_trn=False, pack="whole")["train"]
    assert [tokenizer.decode(row["input_ids"]) for row in packs] == [
        "word" + " word" * 7,
        " word" * 8,
        " word" * 4 + " endShort",
    ]


def test_a_completion_has_one_bos(roberta):
    _, rows = train({"p": ["<s>Hats?", "Hats?"], "c": [" Yes.</s>\n", " Yes."]}, Completion("p", "c"), roberta)
    assert rows["input_ids"][:] == [roberta("Hats? Yes.")["input_ids"]] * 2


def test_a_completion_ends_in_one_eos(load_tokenizer):
    tokenizer = load_tokenizer(SMOL)
    _, rows = train({"p": ["Say:", "Say: he"], "c": [" hi<|im_end|>", "llo"]}, Completion("p", "c"), tokenizer)
    assert rows["input_ids"][:] == tokenizer(["Say: hi<|im_end|>", "Say: hello<|im_end|>"])["input_ids"]
    assert [trained(tokenizer, row) for row in rows] == [[" hi<|im_end|>"], [" hello<|im_end|>"]]
    _, (row,) = train({"p": [turns("a", "b", "c")], "c": [turns("", "d")[1:]]}, Completion("p", "c"), tokenizer)
    assert trained(tokenizer, row) == ["d<|im_end|>"]


def test_packs_have_the_loss_of_their_examples(chats, load_tokenizer):
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer, chats = load_tokenizer(SMOL), [chat for chat in chats if len(str(chat)) < 400][:8]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, losses = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, **sizes)), []
    for pack in (False, "whole"):
        tdc, rows = train({"messages": chats}, Chat(), tokenizer, max_length=256, pack=pack)
        with torch.no_grad():
            losses.append((len(rows), model(**next(iter(tdc.dataloader()))).loss.item()))
    assert losses[1][0] < losses[0][0] and losses[1][1] == pytest.approx(losses[0][1], rel=1e-5)


def test_packs_are_full_and_lose_no_example(real_data, load_tokenizer):
    path, tokenizer = real_data / "chats/messages_kto_en.json", load_tokenizer(SMOL)
    alone, packs = (train(path, Chat(), tokenizer, max_length=4096, pack=pack)[1] for pack in (False, "whole"))
    examples = [
        part.tolist()
        for row in packs
        for part in np.split(np.array(row["input_ids"]), np.flatnonzero(np.array(row["position_ids"]) == 0)[1:])
    ]
    assert sorted(examples) == sorted(alone["input_ids"])
    assert sum(map(len, examples)) / (4096 * len(packs)) >= 0.97


def test_texts_are_tokenized_apart(roberta):
    rows = {"query": ["Is it soft?", "Warm?"], "positive": ["Very", "Not at all, sadly"]}
    tdc, _ = train(rows, Texts("query", "positive"), roberta)
    (batch,) = tdc.dataloader(shuffle=False)
    expected = {
        f"{column}_{name}": values for column in rows for name, values in roberta(rows[column], padding=True).items()
    }
    assert {name: values.tolist() for name, values in batch.items()} == expected
