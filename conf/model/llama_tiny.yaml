# From scratch, with the vocabulary of model.tokenizer. With a model.path, that model is trained in its place.
shape:
  model_type: llama
  hidden_size: 128
  num_attention_heads: 4
  num_key_value_heads: 4
  num_hidden_layers: 4
  intermediate_size: 512
  max_position_embeddings: 2048
  rms_norm_eps: 1.0e-5
  initializer_range: 0.021
