import pandas as pd
import pytest

from that_nlp_library.text_main import StepError, TextDataController
from that_nlp_library.text_main_streaming import TextDataControllerStreaming
from that_nlp_library.vocab import (
    TextSequentialTransforms,
    ToLongTensor,
    Vocab,
    VocabTransform,
    basic_english,
    basic_english_normalize,
    vocab_from_controller,
)

both_controllers = pytest.mark.parametrize("controller", [TextDataController, TextDataControllerStreaming])
ROWS = pd.DataFrame({"text": [f"Soft, {'very ' * (n % 4)}item{n}" for n in range(40)], "kind": ["a", "b"] * 20})


@both_controllers
def test_only_original_train_texts_are_counted(controller):
    train = pd.DataFrame({"text": ["b x", "a b", "c"], "other": ["p", "p", "p"], "kind": ["rare", "u", "u"]})
    validation = pd.DataFrame({"text": ["leak"], "other": ["leak"], "kind": ["u"]})
    tdc = controller(
        {"train": train, "validation": validation},
        "text",
        "kind",
        text_pair="other",
        content_transformations=[lambda text: text.replace("c", "d")],
        content_augmentations=[lambda text: f"{text} noise"],
        upsampling_list=[("kind", lambda kind: kind == "rare")] * 3,
        verbose=False,
    )
    assert vocab_from_controller(tdc).get_itos() == ["<unk>", "<pad>", "p", "b", "a", "d", "x"]


@both_controllers
@pytest.mark.parametrize("num_workers", [0, 1])
def test_batches_have_the_vocabularys_ids(controller, num_workers):
    tdc = controller(ROWS, "text", "kind", val_ratio=0.25, verbose=False)
    words = vocab_from_controller(tdc, splitter=lambda text: text.upper().split())
    splits = tdc.process_and_tokenize(words.as_tokenizer(padding_side="left"), max_length=3)
    expected = [words(row["text"].upper().split())[:3] for row in splits["validation"]]
    assert any(words["<unk>"] in ids for ids in expected)
    (batch,) = tdc.dataloader("validation", batch_size=40, num_workers=num_workers)
    assert batch["input_ids"].tolist() == [[words["<pad>"]] * (3 - len(ids)) + ids for ids in expected]
    assert batch["attention_mask"].sum(dim=1).tolist() == list(map(len, expected))


@both_controllers
def test_saving_needs_trust_only_for_a_users_splitter(controller, tmp_path):
    tdc = controller(ROWS, "text", "kind", verbose=False)
    words = vocab_from_controller(tdc)
    tdc.process_and_tokenize(TextSequentialTransforms(basic_english_normalize(), VocabTransform(words), ToLongTensor()))
    tdc.save(tmp_path / "built_in", data=False)
    served = controller.load(tmp_path / "built_in").prepare_test_dataset_from_raws("Very new, soft")
    assert served[0]["input_ids"] == words(basic_english("Very new, soft"))

    tdc.process_and_tokenize(words.as_tokenizer(lambda text: text.split("|")))
    tdc.save(tmp_path / "own", data=False)
    with pytest.raises(Exception, match="trust_code"):
        controller.load(tmp_path / "own")
    served = controller.load(tmp_path / "own", trust_code=True).prepare_test_dataset_from_raws("very|soft")
    assert served[0]["input_ids"] == words(["very", "soft"])


@both_controllers
def test_an_unknown_token_names_its_row(controller):
    tdc = controller(pd.DataFrame({"text": ["a", "a a", "a b"]}), "text", val_ratio=None, verbose=False)
    with pytest.raises(StepError, match=r"row 2 .*'b' not found"):
        list(tdc.process_and_tokenize(Vocab(["a"]))["train"])
