defaults: [llama_tiny, _self_]
shape:
  hidden_size: 4096
  num_attention_heads: 32
  num_key_value_heads: 32
  num_hidden_layers: 32
  intermediate_size: 11008
  max_position_embeddings: 4096
