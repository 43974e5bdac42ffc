defaults: [llama_tiny, _self_]
shape:
  hidden_size: 8192
  num_attention_heads: 64
  num_key_value_heads: 8
  num_hidden_layers: 80
  intermediate_size: 28672
  max_position_embeddings: 4096
