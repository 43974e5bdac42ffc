# Moments in 8 bits, through bitsandbytes. Those of embeddings stay in fp32.
name: adamw_8bit
needs: {state_bytes: 2, embedding_state_bytes: 8, head_state_bytes: 2, bitsandbytes: true}
