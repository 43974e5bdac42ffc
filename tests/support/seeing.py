"""Tiny random models that read images, and the stock processor and forward that everything is compared with."""

import copy
import json

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText, AutoTokenizer

from tests.support import tiny

_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_TOKENS = {
    "qwen": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    "smol": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES],
    "gemma": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
}
_PLACEHOLDERS = {"qwen": "<|vision_start|><|image_pad|><|vision_end|>", "smol": "<image>", "gemma": "<start_of_image>"}
IMAGE = tiny.VOCABULARY + 1  # after the newline
VOCABULARY = IMAGE + 8

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.2}
_QWEN_TOWER = {**_TOWER, "depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 32}
_SIGLIP = {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_QWEN_IDS = {"vision_start_token_id": IMAGE + 1, "vision_end_token_id": IMAGE + 2, "video_token_id": IMAGE + 3}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}, "head_dim": 8}
_QWEN_PIXELS = ("Qwen2VLImageProcessorPil", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}})
_SMOL_PIXELS = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}

# By the model's type: its family, its text's and its tower's settings, the others, and its image processor.
CASES = {
    "qwen2_5_vl": (
        "qwen",
        _MROPE,
        {**_QWEN_TOWER, "window_size": 16, "fullatt_block_indexes": [1]},
        _QWEN_IDS,
        _QWEN_PIXELS,
    ),
    "qwen3_vl": (
        "qwen",
        _MROPE,
        {**_QWEN_TOWER, "deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        _QWEN_IDS,
        _QWEN_PIXELS,
    ),
    "qwen3_vl_moe": (
        "qwen",
        {**_MROPE, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        {**_QWEN_TOWER, "deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        _QWEN_IDS,
        _QWEN_PIXELS,
    ),
    "qwen3_5": (
        "qwen",
        {**tiny.HYBRIDS["qwen3_5"][1], **_MROPE, "partial_rotary_factor": 1.0},
        {**_QWEN_TOWER, "num_position_embeddings": 16},
        _QWEN_IDS,
        _QWEN_PIXELS,
    ),
    "idefics3": (
        "smol",
        {"model_type": "llama"},
        _SIGLIP,
        {"scale_factor": 2, "pad_token_id": 0},
        ("Idefics3ImageProcessorPil", _SMOL_PIXELS),
    ),
    "smolvlm": (
        "smol",
        {"model_type": "llama"},
        _SIGLIP,
        {"scale_factor": 2, "pad_token_id": 0},
        ("SmolVLMImageProcessorPil", _SMOL_PIXELS),
    ),
    "gemma3": (
        "gemma",
        {**tiny.FAST["gemma3_windows"][1], "sliding_window": 3},
        {**_SIGLIP, "vision_use_head": False},
        {"mm_tokens_per_image": 4, "boi_token_id": IMAGE + 1, "eoi_token_id": IMAGE + 2},
        ("Gemma3ImageProcessorPil", {"size": {"height": 16, "width": 16}}),
    ),
}


def save(folder, case):
    family, text, tower, others, (processor, settings) = copy.deepcopy(CASES[case])
    text = tiny.COMMON | text | {"vocab_size": VOCABULARY}
    torch.manual_seed(0)
    config = AutoConfig.for_model(case, text_config=text, vision_config=tower, image_token_id=IMAGE, **others)
    stock = tiny.with_long_memory(AutoModelForImageTextToText.from_config(config))
    for name, parameter in stock.named_parameters():
        if parameter.ndim > 1 or "mm_input" in name:
            parameter.data.normal_(std=0.2)
    stock.save_pretrained(folder)
    getattr(transformers, processor)(**settings).save_pretrained(folder)

    part = f"{{{{ p.text | trim if p.type == 'text' else '{_PLACEHOLDERS[family]}' }}}}"
    parts = f"{{% for p in m.content %}}{part}{{% endfor %}}"
    content = f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{parts}{{% endif %}}"
    tokenizer = tiny.tokenizer(tiny.TEMPLATE.replace("{{ m.content }}", content))
    tokenizer.add_tokens(["\n"])
    tokenizer.add_tokens(_TOKENS[family], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


def picture(seed, size=(24, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8))


def stock_processor(folder):
    """The family's own class. Its constructor would want a processor of videos, and so torchvision."""
    case = json.loads((folder / "config.json").read_text())["model_type"]
    family = CASES[case][0]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    images = AutoImageProcessor.from_pretrained(folder)
    if family == "smol":
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=tokenizer.chat_template)
    if family == "gemma":
        names = dict(zip(["image_token", "boi_token", "eoi_token"], _TOKENS[family], strict=True))
        tokenizer = AutoTokenizer.from_pretrained(folder, **names)
        return transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, image_seq_length=4)

    class WithoutVideos(transformers.Qwen2_5_VLProcessor):
        def check_argument_for_proper_class(self, name, argument):
            pass

    return WithoutVideos(images, tokenizer, None, tokenizer.chat_template)


def stock_inputs(processor, messages, pictures):
    """The stock inputs for a prompt."""
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    if not pictures:
        return {"input_ids": processor.tokenizer(text, return_tensors="pt")["input_ids"]}
    options = {"return_mm_token_type_ids": True} if "Idefics" not in type(processor).__name__ else {}
    inputs = dict(processor(text=[text], images=[list(pictures)], return_tensors="pt", **options))
    inputs.pop("attention_mask")
    return inputs


def stock_log_probs(stock, inputs, response):
    response = torch.tensor([[int(token) for token in response]])
    whole = dict(inputs, input_ids=torch.cat([inputs["input_ids"], response], 1))
    for name in whole.keys() & {"token_type_ids", "mm_token_type_ids"}:
        whole[name] = torch.cat([inputs[name], torch.zeros_like(response)], 1)
    logits = stock(**whole, use_cache=False).logits[0, inputs["input_ids"].shape[1] - 1 : -1]
    return logits.log_softmax(-1).gather(1, response.T)[:, 0]
