defaults: [llama_tiny, _self_]
shape:
  hidden_size: 5120
  num_attention_heads: 40
  num_key_value_heads: 40
  num_hidden_layers: 40
  intermediate_size: 13824
  max_position_embeddings: 4096
