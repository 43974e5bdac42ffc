"""LoRA adapters, and the 4-bit base that they can be trained on."""
