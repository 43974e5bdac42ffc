"""From files to the packs that a model reads.

`readers/` parses files into records, and `sources/` turns those into rows with the columns that the trainer knows.
For SFT and RL, `chat/` renders a row as text, and `tokenized/` keeps its tokens in the cache. For pretraining,
`corpus/` cuts a stream of tokens into windows. An algorithm makes a `Sample` of either, and samples are merged into a
`Pack` for each forward pass.
"""
