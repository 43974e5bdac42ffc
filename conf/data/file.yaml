# JSONL in data.train, and optionally in data.eval. Pretraining also reads text files, folders and globs.
source: file
eval: ${if_equal:${data.split},null,null,split}
