name: sft
needs: {rows: demonstrations, trained: [actor]}
_target_: trainers.algorithms.supervised.Supervised
default_lr: 1.0e-5
loss_aggregation: token-mean
