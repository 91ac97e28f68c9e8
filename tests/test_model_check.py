"""`check_model` against what tiny random models of many families really do with our batches."""

from itertools import pairwise

import pytest
import torch
from test_chat_templates import encoder_of
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, modeling_flash_attention_utils

from that_nlp_library import TextDataController, TextDataControllerStreaming
from that_nlp_library.tasks import Completion

SIZES = {"vocab_size": 300, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 1}
APART = {kind: {} for kind in ("llama", "mistral", "qwen3", "gemma2", "phi3", "olmo2", "gpt2", "gpt_neox", "mixtral")}
LEAKING = {
    "bloom": {},
    "mpt": {},
    "mamba": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": LINEAR,
}


def tiny(kind, **more):
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | more)).eval()


def controller(kind=TextDataController, **options):
    rows = {"p": [f"{n}:" for n in range(8)], "c": ["y"] * 8}  # four tokens each
    tdc = kind({"train": rows}, task=Completion("p", "c"), val_ratio=None, verbose=False)
    tdc.process_and_tokenize(encoder_of("qwen3").tokenizer, 8, **options)
    return tdc


@pytest.fixture(scope="module")
def packs():
    return controller(pack="whole")


@torch.no_grad()
def assert_apart(model, tdc):
    batch = next(iter(tdc.dataloader(batch_size=2)))
    alone = model(batch["input_ids"][:, 4:], use_cache=False).logits
    torch.testing.assert_close(model(**batch).logits[:, 4:], alone)


@pytest.mark.parametrize("kind", APART)
def test_a_model_that_keeps_examples_apart_passes(kind, packs):
    model = tiny(kind)
    assert_apart(model, packs)
    packs.check_model(model)
    packs.check_model(model.bfloat16())


@pytest.mark.parametrize("kind", LEAKING)
def test_a_model_that_does_not_is_refused(kind, packs):
    model = tiny(kind, initializer_range=0.3, **LEAKING[kind])
    with pytest.raises((AssertionError, ValueError)):
        assert_apart(model, packs)
    for leaking in (tiny(kind, **LEAKING[kind]), model.bfloat16()):
        with pytest.raises(ValueError, match="Leave pack out"):
            packs.check_model(leaking)
    controller().check_model(model)


def test_flash_attention_gets_the_bounds(packs, monkeypatch):
    """transformers' own flash path runs; its two CUDA kernels are replaced by plain causal attention."""
    pytest.importorskip("transformers", minversion="5.27")

    def dense(q, k, v, **_):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)

    def varlen(q, k, v, cu_seqlens_q, **_):
        return torch.cat(
            [dense(q[None, a:b], k[None, a:b], v[None, a:b])[0] for a, b in pairwise(cu_seqlens_q.tolist())]
        )

    kernels = (dense, varlen, None, None, None), (lambda **_: {}, lambda **_: {})
    monkeypatch.setattr(modeling_flash_attention_utils, "lazy_import_flash_attention", lambda *a, **k: kernels)
    model = tiny("llama", initializer_range=0.3)
    model.config._attn_implementation = "flash_attention_2"
    assert_apart(model, packs)
    packs.check_model(model)


@pytest.mark.parametrize("kind", [TextDataController, TextDataControllerStreaming])
def test_ids_and_rows_that_are_too_large(kind):
    tdc = controller(kind)
    tdc.check_model(tiny("gpt2", max_position_embeddings=4))
    with pytest.raises(ValueError, match="resize_token_embeddings"):
        tdc.check_model(tiny("gpt2", vocab_size=100))
    with pytest.raises(ValueError, match="max_length=3"):
        tdc.check_model(tiny("gpt2", max_position_embeddings=3))
