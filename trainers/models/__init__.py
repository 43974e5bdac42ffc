"""Stock transformers models, run over packs."""
