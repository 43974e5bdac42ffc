# Muon on the hidden matrices and AdamW on the rest, scaled as in Liu et al. 2025, "Muon is Scalable for LLM Training".
# Its options are momentum (0.95), nesterov (true) and ns_steps (5).
name: muon
# Its momentum can be sharded, and the engine gathers each matrix for as long as it is orthogonalized.
needs: {state_bytes: 4, embedding_state_bytes: 8, head_state_bytes: 8, whole_parameters: false}
