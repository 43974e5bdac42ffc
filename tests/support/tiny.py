"""Tiny random models of many families, and a tokenizer with one token for each character."""

import json

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

SPECIAL = ["<eos>", "<unk>", "<user>", "<assistant>", "<stop>"]
CHARACTERS = "0123456789+-? abcde"
VOCABULARY = len(SPECIAL) + len(CHARACTERS)
EOS, STOP = SPECIAL.index("<eos>"), SPECIAL.index("<stop>")
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,  # large enough that a wrong mask shows
    "eos_token_id": EOS,
    "bos_token_id": None,
    "pad_token_id": None,
}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LLAMA4 = {"head_dim": 8, "attention_chunk_size": 6, "num_local_experts": 2, "intermediate_size_mlp": 48}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
_DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 3,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_head": 16, "mamba_d_state": 6, "mamba_chunk_size": 16}

HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", _DELTA_RULE),
    "qwen3_next": ("qwen3_next", {"shared_expert_intermediate_size": 16, **_DELTA_RULE, **_EXPERTS}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "conv_bias": True}),
    "granite_mamba2": (
        "granitemoehybrid",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "num_local_experts": 4,
            "shared_intermediate_size": 16,
            **_MAMBA2,
        },
    ),
}
# By the name of a case: its model type and what sets it apart.
FAST = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3_moe": ("qwen3_moe", {"head_dim": 8, **_EXPERTS}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "mistral_window": ("mistral", {"sliding_window": 5}),
    "gemma2_soft_caps": (
        "gemma2",
        {"head_dim": 8, "attn_logit_softcapping": 0.3, "final_logit_softcapping": 2.0} | _MIXED,
    ),
    "gemma3_windows": ("gemma3_text", {"head_dim": 8, **_MIXED}),
    "cohere_scaled_logits": ("cohere", {"logit_scale": 0.5}),
    "granite_scaled_logits": ("granite", {"logits_scaling": 3.0, "attention_multiplier": 0.5}),
    "qwen2_moe_window_in_mask": (
        "qwen2_moe",
        {"use_sliding_window": True, "shared_expert_intermediate_size": 16, **_MIXED, **_EXPERTS},
    ),
    "phimoe_window_in_mask": ("phimoe", {"sliding_window": 5, "num_local_experts": 4}),
    "phi_head_bias": ("phi", {}),
    "gpt_oss_sinks": ("gpt_oss", {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, **_MIXED}),
    "llama4_chunks": ("llama4_text", {"attn_temperature_tuning": False, "no_rope_layers": [1, 0], **_LLAMA4}),
    **HYBRIDS,
}
PLAIN = {
    "mamba": ("mamba", {"state_size": 4}),
    "bloom_alibi": ("bloom", {}),
    "llama4_tuned": ("llama4_text", {"floor_scale": 4, "no_rope_layers": [1, 0], **_LLAMA4}),
    "phi3_longrope": ("phi3", {"original_max_position_embeddings": 32, "rope_parameters": _LONGROPE}),
}


def model(case="llama", seed=0, **overrides):
    """Stock, with eager attention: the only kind that honours every family's soft caps and sinks."""
    kind, settings = (FAST | PLAIN)[case]
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **(COMMON | settings | overrides))
    return with_long_memory(AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval())


def with_long_memory(stock):
    """As it starts, a hybrid forgets within a token or two, which would hide a wrong state."""
    for name, parameter in stock.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-5, -2)
    return stock


def tokenizer(template=TEMPLATE):
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *CHARACTERS])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<eos>",
        pad_token="<eos>",
        unk_token="<unk>",
        extra_special_tokens=SPECIAL[2:],
        chat_template=template,
    )


def save(folder, case="llama", **overrides):
    """A model whose pad token is its EOS, and which has a second EOS in its generation config."""
    stock = model(case, **overrides)
    stock.generation_config.eos_token_id = [EOS, STOP]
    stock.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_classifier(folder, labels=1, **overrides):
    torch.manual_seed(1)
    config = AutoConfig.for_model("llama", num_labels=labels, **(COMMON | overrides))
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_repository(folder, splits):
    """A data set laid out as on the hub, with the subset `main`."""
    (folder / "main").mkdir(parents=True)
    for split, rows in splits.items():
        write_rows(folder / "main" / f"{split}.jsonl", rows)
    files = [{"split": split, "path": f"main/{split}.jsonl"} for split in splits]
    header = json.dumps({"configs": [{"config_name": "main", "data_files": files}]})
    (folder / "README.md").write_text(f"---\n{header}\n---\n")
    return folder


def stock_log_probs(stock, prompt, response, temperature=1.0):
    """What everything is compared with: the stock forward, on one sequence."""
    ids = torch.tensor([*map(int, prompt), *map(int, response)], device=stock.device)
    logits = stock(input_ids=ids[None, :-1]).logits[0, len(prompt) - 1 :].float()
    return (logits / temperature).log_softmax(-1).gather(1, ids[len(prompt) :, None])[:, 0]
