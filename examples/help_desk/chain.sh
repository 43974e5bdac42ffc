#!/bin/sh
# SFT, a reward model, and PPO against it. Run it from the repository's root, with the environment active.
set -e
out=outputs/desk
python examples/help_desk/desk.py $out/data

python -m trainers algo=sft data=file data.train=$out/data/logs-train.jsonl data.eval=$out/data/logs-test.jsonl \
    train.steps=16 train.batch_size=16 optim.lr=2e-4 optim.schedule=linear output_dir=$out/sft

python -m trainers algo=reward_model model.path=$out/sft/final \
    data=file data.train=$out/data/pairs-train.jsonl data.eval=$out/data/pairs-test.jsonl \
    train.steps=40 train.batch_size=8 optim.lr=3e-4 optim.schedule=linear algo.center_coef=0.01 output_dir=$out/reward

# The part `accuracy` has no weight. It shows whether a higher score is a better reply.
python -m trainers algo=ppo model.path=$out/sft/final algo.critic_path=$out/reward/final \
    data=file data.train=$out/data/prompts-train.jsonl data.eval=$out/data/prompts-test.jsonl \
    reward=mix reward.parts.model.path=$out/reward/final \
    reward.parts.accuracy.function=examples/help_desk/desk.py:fits reward.parts.accuracy.weight=0 \
    rollout.samples=1 rollout.max_new_tokens=16 eval.temperature=1 \
    train.steps=20 train.batch_size=16 optim.lr=2e-5 algo.critic_lr=2e-5 output_dir=$out/ppo
