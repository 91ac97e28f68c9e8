"""TRL's own trainers on what `to_trl` gives, and our pairs against TRL's own preparation."""

import json

import pytest
import torch
import transformers
from datasets import Dataset
from tiny_training import TEMPLATE, arguments, columns, write_checkpoints

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library._bench import tasks as bench
from that_nlp_library._bench.plain_tasks import place_turns
from that_nlp_library.errors import InputError
from that_nlp_library.tasks import Chat, LanguageModel, Preference
from that_nlp_library.training import TextTrainer, model_for

trl = pytest.importorskip("trl", minversion="1.20")
pytest.importorskip("transformers", minversion="5.27")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = ["prompt_ids", "chosen_ids", "rejected_ids"]
ROWS = columns()
TEXTS = {"prompt": ROWS["text"], "chosen": [f" {reply}" for reply in ROWS["reply"]], "rejected": ["ish no"] * 14}
WORSE = [[{"role": "assistant", "content": "no"}]] * 14
CHATS = {"prompt": [m[:1] for m in ROWS["messages"]], "chosen": [m[1:] for m in ROWS["messages"]], "rejected": WORSE}
both = pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming], ids=["eager", "streaming"])


def implicit(pairs):
    sides = "chosen", "rejected"
    return {side: [p + a for p, a in zip(pairs["prompt"], pairs[side], strict=True)] for side in sides}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, roberta):
    folder = tmp_path_factory.mktemp("trl")
    write_checkpoints(folder, roberta)
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    """Like Llama's, it puts BOS before a text and nothing after it."""
    from tokenizers import Tokenizer, processors

    backend = Tokenizer.from_file(str(folder / "tokenizer/tokenizer.json"))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    specials = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **specials)


@pytest.fixture(autouse=True)
def own_state():
    from accelerate.state import AcceleratorState

    with torch.random.fork_rng():
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


def prepared(rows, task, tokenizer, kind=TextDataController, **options):
    tdc = kind({"train": rows}, task=task, val_ratio=None, num_proc=1, verbose=False)
    tdc.process_and_tokenize(tokenizer, shuffle_trn=False, **options)
    return tdc


def trainer_of(name, folder, tokenizer, rows, **settings):
    head = "SequenceClassification" if name == "Reward" else "CausalLM"
    load = getattr(transformers, f"AutoModelFor{head}").from_pretrained
    usual = {"max_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True, "bf16": False, "max_length": None}
    usual |= {"save_strategy": "no", "disable_tqdm": True, "learning_rate": 0.01}
    config = getattr(trl, f"{name}Config")(str(folder / "out"), **usual | settings)
    model = load(folder / "llama", num_labels=1)
    return getattr(trl, f"{name}Trainer")(model, args=config, train_dataset=rows, processing_class=tokenizer)


def ids_of(rows):
    return [[row[name] for name in IDS] for row in rows]


@pytest.mark.parametrize("pairs", [TEXTS, CHATS, implicit(TEXTS), implicit(CHATS)], ids=["texts", "chats"] * 2)
def test_ids_and_batches_are_those_of_dpo(pairs, folder, tokenizer):
    tdc = prepared(pairs, Preference(), tokenizer)
    theirs = trainer_of("DPO", folder, tokenizer, Dataset.from_dict(pairs))
    assert ids_of(tdc.main_ddict["train"]) == ids_of(theirs.train_dataset)
    expected = theirs.data_collator(list(theirs.train_dataset)[:3])
    batch = next(iter(tdc.dataloader(batch_size=3, shuffle=False)))
    assert batch.keys() == {"input_ids", "attention_mask", "completion_mask"}
    assert all(torch.equal(batch[name], expected[name]) for name in batch)


@both
@pytest.mark.parametrize("pairs", [TEXTS, CHATS], ids=["texts", "chats"])
def test_dpo_trains_on_our_ids(kind, pairs, folder, tokenizer):
    tdc = prepared(pairs, Preference(), tokenizer, kind)
    trainer = trainer_of("DPO", folder, tokenizer, tdc.to_trl("dpo")["train"])
    assert ids_of(trainer.train_dataset) == ids_of(tdc.main_ddict["train"])
    assert 0 < trainer.train().training_loss < 2
    assert trainer.state.global_step == 2


def test_dpo_gets_the_declared_template_with_its_arguments_and_tools(folder, tokenizer):
    template = "{{ mood }}{{ tools | tojson }}" + TEMPLATE
    tools = [{"name": "look", "description": "soft"}]
    pairs = CHATS | {"chosen": [[{"role": "assistant", "content": "warm </s> soft"}], *CHATS["chosen"][1:]]}
    task = Preference(chat_template=template, template_args={"mood": "warm"}, tools=tools)
    tdc = prepared(pairs, task, tokenizer)
    trainer = trainer_of("DPO", folder, tokenizer, tdc.to_trl("dpo")["train"])
    assert ids_of(trainer.train_dataset) == ids_of(tdc.main_ddict["train"])
    assert tokenizer.decode(trainer.train_dataset[0]["prompt_ids"]).startswith('warm[{"type": "function"')


@both
def test_texts_that_look_like_json_stay_texts(kind, tokenizer):
    pairs = {"prompt": ["12", '"hi"'], "chosen": ["42", '{"a": 1}'], "rejected": ["null", "[1]"]}
    tdc = prepared(pairs, Preference(), tokenizer, kind)
    for rows in (tdc.main_ddict["train"], tdc.to_trl("dpo")["train"]):
        assert {name: [row[name] for row in rows] for name in pairs} == pairs


@both
def test_a_reward_model_trains_on_the_ids_that_trl_would_make(kind, folder, tokenizer):
    trainer = trainer_of(
        "Reward", folder, tokenizer, prepared(CHATS, Preference(), tokenizer, kind).to_trl("reward")["train"]
    )
    theirs = trainer_of("Reward", folder, tokenizer, Dataset.from_dict(CHATS)).train_dataset
    assert list(trainer.train_dataset) == theirs.select_columns(IDS[1:]).to_list()
    assert 0 < trainer.train().training_loss < 5
    assert trainer.state.global_step == 2


@pytest.mark.parametrize(
    "task, options",
    [
        (Chat(), {"pack": "whole", "max_length": 64}),
        (Chat(), {"max_length": 64}),
        (LanguageModel(), {"pack": True, "max_length": 25}),
    ],
    ids=["packs", "chats", "blocks"],
)
def test_sft_has_our_loss(task, options, folder, tokenizer):
    tdc = prepared(ROWS, task, tokenizer, **options)
    rows = tdc.to_trl("sft")["train"]
    is_packed = options.get("pack") == "whole"
    assert ("seq_lengths" in rows.column_names) == is_packed
    settings = {"per_device_train_batch_size": len(rows), "logging_steps": 1}
    trainer = trainer_of("SFT", folder, tokenizer, rows, **settings)
    (batch,) = tdc.dataloader(batch_size=len(rows))
    ours = model_for(tdc, folder / "llama")(**batch).loss.item()
    trainer.train()
    first, second = (step["loss"] for step in trainer.state.log_history[:2])
    assert first == pytest.approx(ours, rel=1e-4)
    assert second < first


def test_to_trl_refuses_rows_that_the_trainer_cannot_learn_from(folder, tokenizer):
    with pytest.raises(InputError, match="needs pairs of answers"):
        prepared(ROWS, Chat(), tokenizer).to_trl("dpo")
    with pytest.raises(InputError, match="for a MaskedLM model"):
        prepared(ROWS, LanguageModel(masked=True), str(folder / "tokenizer")).to_trl("sft")
    with pytest.raises(InputError, match="process_and_tokenize"):
        TextDataController({"train": ROWS}, task=Chat()).to_trl("sft")


def test_text_trainer_sends_pairs_to_trl(folder, tokenizer):
    tdc = prepared(CHATS, Preference(), tokenizer)
    trainer = TextTrainer(model_for(tdc, folder / "llama"), arguments(folder / "out"), controller=tdc)
    with pytest.raises(InputError, match="to TRL's DPOTrainer"):
        trainer.train()


def test_the_benchmark_gives_trl_the_same_job(tokenizer, monkeypatch):
    monkeypatch.setattr(bench, "WORKERS", None)
    pairs = bench._by_trl("preferences", Dataset.from_dict(CHATS), tokenizer)()
    assert ids_of(pairs) == ids_of(prepared(CHATS, Preference(), tokenizer).main_ddict["train"])
    chats = {"messages": ROWS["messages"]}
    assert (
        bench._by_trl("chat", Dataset.from_dict(chats), tokenizer)()["labels"]
        == place_turns(chats, tokenizer)["labels"]
    )


def test_real_pairs_have_the_ids_of_dpo(real_data, folder, load_tokenizer):
    path = real_data / "chats/sharegpt_preferences_en.json"
    roles = {"human": "user", "gpt": "assistant", "system": "system"}

    def turns(*messages):
        return [{"role": roles[message["from"]], "content": message["value"]} for message in messages]

    pairs = [
        {"prompt": turns(*row["conversations"]), "chosen": turns(row["chosen"]), "rejected": turns(row["rejected"])}
        for row in json.loads(path.read_text("utf-8"))
        if row["chosen"] != row["rejected"]
    ]
    smol = load_tokenizer(SMOL)
    theirs = trainer_of("DPO", folder, smol, Dataset.from_list(pairs)).train_dataset
    assert ids_of(prepared(str(path), Preference(), smol, max_length=-1).main_ddict["train"]) == ids_of(theirs)
