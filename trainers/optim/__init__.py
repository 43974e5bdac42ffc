"""One file for each optimizer, with the learning-rate schedule and fp16's loss scale."""
