"""The loss mask on every real chat template that trl ships, read from the installed package."""

import json
import re
from contextlib import suppress
from datetime import date
from functools import cache
from importlib.util import find_spec
from itertools import groupby, product
from pathlib import Path
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from that_nlp_library import TextDataController
from that_nlp_library.core.base.user_functions import RowFailure
from that_nlp_library.core.plan import plan
from that_nlp_library.core.tasks.chat_marks import shared_length
from that_nlp_library.core.tasks.chat_mask import _frame, _Masker, chat_template_of
from that_nlp_library.core.tasks.chat_template import Form
from that_nlp_library.core.tasks.messages import Conversation, conversation
from that_nlp_library.core.tasks.writing import Example, Rendering, render_examples
from that_nlp_library.core.tokens.encoder import TokenOptions, make_encoder
from that_nlp_library.tasks import Chat

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
CONTROL = r"<\|[\w/\"]+\|?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|<｜[^｜]+｜>"
CONTROL += "|</?(?:think|tool_call|tool_response)>"


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def encoder_of(name):
    """One token for each byte, and the template's control tokens."""
    backend = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(
        [AddedToken(token, normalized=False) for token in sorted(set(re.findall(CONTROL, source_of(name))))]
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source_of(name)
    )
    return make_encoder(tokenizer, TokenOptions(-1), pair=False)


def asks(n):
    return {"role": "user", "content": f"USER{n} asks."}


def says(n, before="", **more):
    return {"role": "assistant", "content": f"{before}ANSWER{n} here.", **more}


def thinks(n):
    return says(n, f"<think>\nREASON{n} goes.\n</think>\n\n")


def reasons(n):
    return says(n, reasoning_content=f"REASON{n} goes.")


def call_id(n):
    return f"vm{n}kpq7zr"  # unlike the one with which a template is asked for its conventions


def calls(*numbers, spell=dict, **more):
    made = [
        {
            "id": call_id(n),
            "type": "function",
            "function": {"name": "weather", "arguments": spell({"city": f"ARG{n}"})},
        }
        for n in numbers
    ]
    return {"role": "assistant", "content": "", "tool_calls": made} | more


def result(n):
    return {"role": "tool", "tool_call_id": call_id(n), "name": "weather", "content": f"RESULT{n}"}


CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "SCHEMA1", "parameters": CITY}}]
CASES = {
    "single": [asks(1), says(1)],
    "multi": [asks(1), says(1), asks(2), says(2)],
    "system": [{"role": "system", "content": "SYSTEM1 rules."}, asks(1), says(1), asks(2), says(2)],
    "think": [asks(1), thinks(1)],
    "think twice": [asks(1), thinks(1), asks(2), thinks(2)],
    "reason": [asks(1), reasons(1)],
    "reason twice": [asks(1), reasons(1), asks(2), reasons(2)],
    "tool": [asks(1), calls(1), result(1), says(1), asks(2), says(2)],
    "tool twice": [asks(1), calls(1, 2), result(1), result(2), says(1)],
    "tool as OpenAI writes it": [asks(1), calls(1, spell=json.dumps, content=None), result(1), says(1)],
    "tool with reasoning": [asks(1), calls(1, reasoning_content="REASON1 goes."), result(1), reasons(2)],
    "tool with a text": [asks(1), calls(1, content="REASON1 goes."), result(1), says(2)],
    "tool with an empty result": [asks(1), calls(1), result(1) | {"content": ""}, says(1)],
    "call at the end": [asks(1), calls(1)],
    "call without schemas": [asks(1), calls(1), result(1), says(1)],
}


def example_of(case):
    return Example(conversation(CASES[case]), 0, TOOLS if case.startswith(("tool", "call at")) else None)


def transformers_texts(name, case):
    """What `apply_chat_template` makes of a case, in each form that the template takes."""
    example, tokenizer = example_of(case), encoder_of(name).tokenizer
    for form in (Form(*flags) for flags in product((False, True), repeat=2)):
        with suppress(Exception):
            yield tokenizer.apply_chat_template(list(map(form.of, example.messages)), example.tools, tokenize=False)


def must_show(case):
    """The words of a case that a template may not drop: all but the reasoning of earlier turns."""
    *earlier, last = CASES[case]
    words = re.findall(
        r"(?:USER|SYSTEM|RESULT|ANSWER|ARG|SCHEMA)\d", json.dumps([earlier, last, example_of(case).tools])
    )
    return words + re.findall(r"REASON\d", json.dumps(last))


def stop_tokens(name):
    """Model-labelled, from the templates."""
    stops = {
        "cohere": "<|END_OF_TURN_TOKEN|>",
        "deepseek": "<｜end▁of▁sentence｜>",
        "diffusion_gemma|gemma4": "<turn|> <|tool_response>",
        "gemma": "<end_of_turn>",
        "glm": "<|user|> <|observation|>",
        "gptoss": "<|return|> <|call|> <|end|>",
        "idefics|smolvlm": "<end_of_utterance>",
        "inkling": "<|content_model_end_sampling|>",
        "laguna": "</assistant>",
        "llama": "<|eot_id|>",
        "llava|mistral": "</s>",
        "muse": "<|eot|>",
        "olmo": "<|im_end|> </s>",
        "phi3|phi4_mini": "<|end|>",
        "lfm|nemotron|phi4|qwen|smollm": "<|im_end|>",
    }
    return next((tuple(tokens.split()) for family, tokens in stops.items() if re.match(family, name)), "")


def places(spans):
    return {place for start, end in spans for place in range(start, end)}


def joined_runs(text, chosen):
    runs = groupby(enumerate(sorted(chosen)), lambda pair: pair[1] - pair[0])
    return {"".join(text[place] for _, place in run) for _, run in runs}


# Where we differ from a template's `_training` twin, and why we are right.
ONLY_THE_TWIN_TRAINS = {
    "\n": "it follows the stop token, so no model writes it",
    "</s>": "Phi has stopped at <|end|> before it",
    "\n</s>": "the same",
    "<think>": "the generation prompt writes it",
    "<|channel>thought\n": "the same",
}
ONLY_WE_TRAIN = {
    r"\n": "the prompt ends after <think> and one newline, so the second is the model's",
    r"</think>": "the prompt ends in <think>, which an earlier turn lacks; the model writes all from there",
    r"(<think>\n)?REASON\d goes\.\n</think>\n*": "the reasoning is the model's, though the default prompt skips it",
    r"<\|turn>model\n": "there is no generation prompt after a tool's result, so the model must write the header",
}


def compare_with_twin(name, case, found):
    example = example_of(case)
    messages = list(map(chat_template_of(encoder_of(name), None).form.of, example.messages))
    (text,), (marked,) = render_jinja_template(
        [messages], example.tools, None, source_of(f"{name}_training"), True, bos_token="<s>", eos_token="</s>"
    )
    # Some twins also change the text, for example to keep all reasoning. Then only the start is compared.
    longer = max(text, found.text, key=len)
    is_same = longer.startswith(text) and longer.startswith(found.text)
    shared = places([(0, len(longer) if is_same else shared_length(text, found.text))])
    ours, theirs = shared & places(stretch[1:] for stretch in found.stretches), shared & places(marked)
    assert joined_runs(longer, theirs - ours) <= ONLY_THE_TWIN_TRAINS.keys(), case
    for more in joined_runs(longer, ours - theirs):
        assert any(re.fullmatch(known, more) for known in ONLY_WE_TRAIN), case
    return len(ours & theirs)


@pytest.mark.parametrize("name", NAMES)
def test_a_real_template(name):
    compared = 0
    for case in CASES:
        try:
            (found,) = render_examples([example_of(case)], [False], Rendering(), encoder_of(name))
        except RowFailure:
            assert case not in ("single", "multi")
            assert not any(all(word in text for word in must_show(case)) for text in transformers_texts(name, case)), (
                case
            )
            continue
        assert any(
            found.text in (text, text + "<|user|>", text + "<|observation|>") for text in transformers_texts(name, case)
        )
        assert all(word in found.text for word in must_show(case)), case
        written = [found.text[start:end] for _, start, end in found.stretches]
        assert re.findall(r"[A-Z]+\d", "".join(written)) == re.findall(r"(?:ANSWER|REASON|ARG)\d", found.text), case
        assert not re.search(r'\\"city|\{\'city|\bNone\b', "".join(written)), case
        if case != "tool with a text":  # Gemma 4 moves that text behind the result
            assert len(written) == sum(message["role"] == "assistant" for message in CASES[case]), case
            assert all(text.endswith(stop_tokens(name)) for text in written), case
        if (FOLDER / f"{name}_training.jinja").exists():
            compared += compare_with_twin(name, case, found)
    assert compared or not (FOLDER / f"{name}_training.jinja").exists()


def trained(name, messages, task=None, **columns):
    tdc = TextDataController(
        {"train": {"messages": [messages], **columns}}, task=task or Chat(), val_ratio=None, verbose=False
    )
    rows = tdc.process_and_tokenize(encoder_of(name).tokenizer, -1, shuffle_trn=False)["train"]
    return tdc, [tdc.tokenizer.decode([label for label in row["labels"] if label >= 0]) for row in rows]


def test_reasoning_is_trained_counted_or_refused():
    tdc, (text,) = trained("qwen3", CASES["reason twice"])
    assert text == "ANSWER1 here.<|im_end|><think>\nREASON2 goes.\n</think>\n\nANSWER2 here.<|im_end|>"
    assert "reasoning the chat template drops" in str(tdc.report())
    tdc, texts = trained("qwen3", CASES["reason twice"], Chat(train_on="each"))
    assert texts == [f"<think>\nREASON{n} goes.\n</think>\n\nANSWER{n} here.<|im_end|>" for n in (1, 2)]
    assert [len(row["messages"]) for row in tdc.main_ddict["train"]] == [2, 4]
    with pytest.raises(ValueError, match=r"row 0.*reasoning='drop'"):
        trained("llama3", CASES["reason"])
    assert trained("llama3", CASES["reason"], Chat(reasoning="drop"))[1] == ["ANSWER1 here.<|eot_id|>"]


def test_template_arguments_move_the_end_of_the_prompt():
    thinking, direct = "<think>\n\n</think>\n\nANSWER1 here.<|im_end|>", "ANSWER1 here.<|im_end|>"
    task = Chat(template_args={"enable_thinking": False})
    assert trained("qwen3", CASES["single"])[1] == [thinking]
    assert trained("qwen3", CASES["single"], task)[1] == [direct]
    assert trained("qwen3", CASES["single"], task, chat_template_kwargs=[{"enable_thinking": True}])[1] == [thinking]


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "mistral_medium_3_5", "gptoss"])
def test_an_empty_answer_and_a_weight_of_zero_have_no_loss(name):
    chat = [asks(1), says(1, weight=0), asks(2), {"role": "assistant", "content": ""}, asks(3), says(3, weight=1)]
    if "mistral" in name:  # it refuses an empty answer
        del chat[2:4]
    assert trained(name, chat)[1] == trained(name, [asks(3), says(3)])[1]
    everything = trained(name, chat, Chat(train_on="all"))[1][0]
    assert re.findall(r"[A-Z]+[13]", everything) == ["USER1", "USER3", "ANSWER3"]


def test_a_template_that_looks_at_the_ends_of_a_text():
    chat = [asks(1), thinks(1), {"role": "user", "content": "<tool_response>RESULT1</tool_response>"}, says(2)]
    tdc, (text,) = trained("qwen3", chat)
    assert re.findall(r"[A-Z]+\d", text) == ["REASON1", "ANSWER1", "ANSWER2"]
    assert tdc.main_ddict["train"][0]["input_ids"] == tdc.tokenizer.apply_chat_template(chat, return_dict=False)


def test_the_date_is_that_of_the_declaration(tmp_path, monkeypatch):
    def on(day):
        monkeypatch.setattr(plan, "date", SimpleNamespace(today=lambda: date(2026, 3, day)))
        tdc = TextDataController({"train": {"messages": [CASES["single"]]}}, task=Chat(), val_ratio=None, verbose=False)
        tdc.process_and_tokenize(encoder_of("llama3_2").tokenizer, 512)
        return tdc

    first = on(1)
    first.save(tmp_path)
    on(2).dataloader().load_state_dict(first.dataloader().state_dict())
    loaded = TextDataController.load(tmp_path)
    for row in (first.main_ddict["train"][0], loaded.prepare_test_dataset_from_raws("Hi")[0]):
        assert "01 Mar 2026" in first.tokenizer.decode(row["input_ids"])


@pytest.mark.parametrize(("name", "stops"), [("gptoss", "<|return|> <|call|>"), ("glm5", "<|user|> <|observation|>")])
def test_the_tokens_at_which_generation_stops(name, stops):
    ids = chat_template_of(encoder_of(name), None).stop_ids
    assert encoder_of(name).tokenizer.convert_ids_to_tokens(list(ids)) == stops.split()


ODD_TEXTS = [
    "Plain.",
    " spaces at both ends \n",
    "<b>&'\"\\ {{ x }} %s {0}",
    "/no_think /think /system_override",
    "<tool_response>\nsunny\n</tool_response>",
    "two\r\nlines\n\nand <|channel|>final<|message|>",
    "Việt 你好 " * 200,
]


@pytest.mark.parametrize("name", NAMES)
def test_a_row_that_is_not_rendered_has_the_text_that_the_template_gives(name):
    template = chat_template_of(encoder_of(name), None)
    for roles, prompting in [("system user assistant", False), ("user assistant user", True)]:
        frame = _frame(template, tuple(roles.split()), prompting)
        if frame is None or not frame.is_certain:
            continue
        for first in range(len(ODD_TEXTS)):
            contents = (ODD_TEXTS * 2)[first : first + 3]
            messages = [{"role": role, "content": text} for role, text in zip(roles.split(), contents, strict=True)]
            found = _Masker(template)._without_rendering(Conversation(messages), frame)
            assert found is None or found.text == template.text(Conversation(messages), prompting) + frame.added


def test_the_usual_templates_are_known_to_only_copy():
    frames = {name: _frame(chat_template_of(encoder_of(name), None), ("user", "assistant"), False) for name in NAMES}
    certain = {name for name, frame in frames.items() if frame and frame.is_certain}
    assert certain >= {"llama3", "qwen2_5", "gemma3", "phi3"}
    assert "qwen3" not in certain  # it looks for reasoning in each answer
