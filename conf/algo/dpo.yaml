# Rafailov et al. 2023, "Direct Preference Optimization". IPO is of Azar et al. 2023, and SimPO of Meng et al. 2024.
name: dpo
needs: {rows: pairs, trained: [actor], frozen: [reference]}
_target_: trainers.algorithms.dpo.DPO
