"""Conversations and targets in the layouts of other tools give the same rows from a file, a Dataset and Parquet."""

import json

import pandas as pd
import pytest
from datasets import Dataset, load_dataset
from test_chat_templates import TOOLS, encoder_of

from that_nlp_library import Mix, TextDataController, TextDataControllerStreaming
from that_nlp_library.tasks import Chat, Completion, Seq2Seq


def rows_of(inp, task=None, kind=TextDataController, **declaration):
    inp = {"train": inp} if isinstance(inp, dict) else inp
    tdc = kind(inp, task=task or Chat(), val_ratio=None, verbose=False, **declaration)
    return list(tdc.process_and_tokenize(encoder_of("qwen3").tokenizer, -1, shuffle_trn=False)["train"])


def saved(path, *rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


SYSTEM, ASKED = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Warm?\nOslo"}
SAID, FUNCTION = {"role": "assistant", "content": "No."}, call("weather", city="Oslo")["function"]
CALLED = {"role": "assistant", "content": "", "tool_calls": [call("weather", city="Oslo")]}
PLAIN = [SYSTEM, ASKED, CALLED, {"role": "tool", "content": "4"}, SAID]
AS_TEXT = FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}
LAYOUTS = {
    "OpenAI": {
        "messages": [
            *PLAIN[:2],
            {"role": "assistant", "content": None, "tool_calls": [{"function": AS_TEXT}]},
            *PLAIN[3:],
        ],
        "tools": TOOLS,
    },
    "OpenAI's older one": {
        "messages": [
            *PLAIN[:2],
            {"role": "assistant", "function_call": AS_TEXT},
            {"role": "function", "content": "4"},
            SAID,
        ],
        "functions": [TOOLS[0]["function"]],
    },
    "ShareGPT": {
        "conversations": [
            {"from": role, "value": text}
            for role, text in {
                "human": "Warm?\nOslo",
                "function_call": json.dumps(FUNCTION),
                "observation": "4",
                "gpt": "No.",
            }.items()
        ],
        "system": "Be brief.",
        "tools": json.dumps([TOOLS[0]["function"]]),
    },
    "parts": {
        "messages": [
            {"role": m["role"], "content": [{"type": "text", "text": m["content"]}]}
            if m["content"]
            else {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(FUNCTION)}]}
            for m in PLAIN
        ],
        "tools": TOOLS,
    },
}
ALPACA = {"instruction": "Warm?", "input": "Oslo", "output": "No.", "system": "Be brief."}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_read_without_an_argument(layout, tmp_path):
    (row,) = rows_of(saved(tmp_path / "a.jsonl", LAYOUTS[layout]))
    assert (row["messages"], json.loads(row["tools"])) == (PLAIN, TOOLS)
    assert row["input_ids"] == encoder_of("qwen3").tokenizer.apply_chat_template(PLAIN, TOOLS, return_dict=False)


def test_alpaca_from_csv_and_with_history(tmp_path):
    pd.DataFrame([ALPACA, ALPACA | {"input": "", "output": "1.10"}]).to_csv(tmp_path / "a.csv", index=False)
    first, second = rows_of(tmp_path / "a.csv")
    assert first["messages"] == [SYSTEM, ASKED, SAID]
    assert [message["content"] for message in second["messages"]] == ["Be brief.", "Warm?", "1.10"]
    (row,) = rows_of(saved(tmp_path / "a.jsonl", ALPACA | {"history": [["Hi", "Hello"]]}), Chat(system=False))
    assert [message["content"] for message in row["messages"]] == ["Hi", "Hello", "Warm?\nOslo", "No."]


@pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming])
def test_each_source_has_its_own_layout(kind, tmp_path):
    rows = [LAYOUTS["ShareGPT"], ALPACA, {"messages": [{"role": "user", "content": "Hi"}, SAID]}]
    paths = [saved(tmp_path / f"{number}.jsonl", row) for number, row in enumerate(rows)]
    expected = [row for path in paths for row in rows_of(path)]
    assert rows_of(paths, kind=kind) == expected
    assert sorted(rows_of(Mix(paths), kind=kind), key=str) == sorted(expected, key=str)


def from_everywhere(path, tmp_path):
    dataset = load_dataset("json", data_files=str(path), cache_dir=tmp_path / "cache")["train"]
    dataset.to_parquet(tmp_path / "a.parquet")
    return dataset, dataset.to_iterable_dataset(), tmp_path / "a.parquet"


def test_arrow_adds_no_keys(tmp_path):
    chats = [[ASKED, CALLED], [ASKED | {"name": "Al"}, CALLED | {"tool_calls": [call("stock", size="M")]}]]
    path = saved(tmp_path / "a.jsonl", *({"messages": chat} for chat in chats))
    expected = rows_of(path)
    assert [row["messages"] for row in expected] == chats
    pd.DataFrame({"messages": chats}).to_parquet(structs := tmp_path / "structs.parquet")
    typed = Dataset.from_parquet(str(structs), cache_dir=tmp_path / "cache")
    finished = Dataset.from_list(expected, on_mixed_types="use_json")
    for inp in (
        *from_everywhere(path, tmp_path),
        structs,
        pd.read_parquet(structs),
        typed.to_iterable_dataset(),
        finished,
    ):
        assert rows_of(inp) == expected


@pytest.mark.parametrize(
    "name", ["alpaca_en.json", "messages_kto_en.json", "parts_reasoning_tools.jsonl", "sharegpt_glaive_tools_en.json"]
)
def test_real_files(name, real_data, tmp_path):
    path = real_data / "chats" / name
    expected = rows_of(path)
    assert len(expected) == len(pd.read_json(path, lines=name.endswith("l")))
    for inp in from_everywhere(path, tmp_path):
        assert rows_of(inp) == expected


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"dialog": [ASKED, SAID]}, r"no column 'messages'.*\['dialog'\]"),
        ({"messages": [ASKED, {"role": "assistant", "answer": "No."}]}, "line 1.*needs its text as 'content'"),
        ({"messages": [ASKED, SAID | {"weight": 0.5}]}, "weight that is not 0 or 1"),
        ({"messages": [SYSTEM, ASKED, SAID], "system": "Be kind."}, "system=False"),
        ({"messages": [ASKED, SAID], "tools": "hammer"}, "list of tools"),
    ],
)
def test_what_cannot_be_read_is_an_error(row, said, tmp_path):
    with pytest.raises(ValueError, match=said):
        rows_of(saved(tmp_path / "a.jsonl", row))


def test_a_row_with_nothing_to_train_on_is_dropped():
    chats = [[ASKED, SAID], [ASKED, SAID | {"content": " "}], [ASKED, SAID | {"weight": 0}]]
    with pytest.warns(UserWarning, match="nothing to train on: 2"):
        assert [row["messages"] for row in rows_of({"messages": chats})] == chats[:1]


def test_the_leak_check_compares_all_user_turns():
    def chat(number):
        return [{"role": "user", "content": "Hi"}, SAID, {"role": "user", "content": f"Order {number}?"}, SAID]

    inp = {"train": {"messages": [chat(1), chat(2), [ASKED, SAID]]}, "validation": {"messages": [chat(2)]}}
    for compare, left in {"cleaned": 2, "raw": 1}.items():
        assert (
            len(TextDataController(inp, task=Chat(), compare=compare, verbose=False).do_all_preprocessing()["train"])
            == left
        )


def test_a_completion_may_be_one_message(tmp_path):
    row = {"conversations": [{"from": "human", "value": "Warm?\nOslo"}], "chosen": {"from": "gpt", "value": "No."}}
    (found,) = rows_of(saved(tmp_path / "a.jsonl", row), Completion("conversations", "chosen"))
    assert found["labels"] == rows_of({"messages": [[ASKED, SAID]]})[0]["labels"]


def test_targets_as_lists_beside_texts_and_in_the_hubs_layout(tmp_path):
    mixed = [{"en": "Soft", "de": ["Weich", "Sanft"]}, {"en": "Warm", "de": "Warm"}]
    hub = [{"translation": {"en": "Soft", "de": "Weich"}}, {"translation": {"en": "Warm", "de": "Warm"}}]
    sources = (
        saved(tmp_path / "a.jsonl", *mixed),
        pd.DataFrame(mixed),
        saved(tmp_path / "b.jsonl", *hub),
        Dataset.from_list(hub),
    )
    for inp in sources:
        assert [row["de"] for row in rows_of(inp, Seq2Seq("en", "de"))] == ["Weich", "Warm"]
    with pytest.raises(ValueError, match=r"no column 'fr'.*\['en', 'de'\]"):
        rows_of(sources[2], Seq2Seq("en", "fr"))
