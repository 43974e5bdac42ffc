"""One rank of a large run, on tensors that have no values, so that its memory can be counted without its devices."""
