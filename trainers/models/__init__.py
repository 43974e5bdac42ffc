"""The models that engines train: stock transformers models that run over packs, and the user's own modules.

`source.py` reads the configured model, `builder.py` builds one for each role, and `causal_lm.py` runs it.
"""
