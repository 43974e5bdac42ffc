# Cobbe et al. 2021, "Training Verifiers to Solve Math Word Problems".
source: hub
repo: openai/gsm8k
subset: main
train: train
eval: test
