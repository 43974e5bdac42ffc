# JSONL in data.train, and optionally in data.eval.
source: file
