"""Token streams for pretraining, in Megatron's indexed format."""
