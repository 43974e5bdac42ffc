# Ethayarajh et al. 2024, "KTO: Model Alignment as Prospect Theoretic Optimization".
name: kto
needs: {rows: labels, trained: [actor], frozen: [reference]}
_target_: trainers.algorithms.kto.KTO
