"""What TRL, verl and launch scripts call our keys. docs/migrating.md shows the same, and a test compares the two."""

from collections.abc import Iterable

from trainers.config.errors import ConfigError
from trainers.config.schema import KEYS

# Each answer completes "Here, KEY is ...".
_TRL = {
    "train_dataset": "data.train",
    "eval_dataset": "data.eval",
    "model_name_or_path": "model.path",
    "loss_type": "algo=, algo.loss_aggregation, or in DPO algo.preference_loss",
    "beta": "algo.kl_coef, or in DPO and KTO algo.beta",
    "ref_model": "algo.reference_path",
    "center_rewards_coefficient": "algo.center_coef",
    "teacher_model": "algo.teacher",
    "generation_batch_size": "train.batch_size, which counts prompts",
    "per_device_train_batch_size": "train.micro_tokens for memory, and train.mini_batch_size for the update",
    "gradient_accumulation_steps": "implied by train.batch_size and train.mini_batch_size, which are global",
    "max_steps": "train.steps",
    "num_train_epochs": "train.epochs",
    "num_iterations": "algo.epochs_per_rollout",
    "epsilon": "algo.clip_low",
    "epsilon_high": "algo.clip_high",
    "entropy_coef": "algo.entropy_coef",
    "mask_truncated_completions": "algo.mask_truncated",
    "num_generations": "rollout.samples",
    "max_completion_length": "rollout.max_new_tokens",
    "generation_kwargs": "rollout.stop for stop strings, and otherwise the other keys of rollout",
    "use_vllm": "rollout=vllm",
    "vllm_tensor_parallel_size": "rollout.tp",
    "vllm_gpu_memory_utilization": "rollout.memory_share",
    "tools": "rollout.tools",
    "environment_factory": "rollout.environment",
    "max_tool_calling_iterations": "rollout.max_turns, which is one more",
    "reward_funcs": "reward.function, or for several reward.parts",
    "reward_weights": "reward.parts.NAME.weight",
    "learning_rate": "optim.lr",
    "warmup_steps": "optim.warmup",
    "optimizers": "optim=adamw_8bit, optim=muon or optim._target_",
    "peft_config": "model.lora.rank",
    "lora_dropout": "model.lora.dropout",
    "eval_steps": "eval.every",
    "save_steps": "checkpoint.every",
    "save_total_limit": "checkpoint.keep",
    "load_best_model_at_end": "checkpoint.best",
    "metric_for_best_model": "checkpoint.best",
    "push_to_hub": "`export RUN to=FOLDER hub=NAME`",
    "hub_model_id": "`export RUN to=FOLDER hub=NAME`",
}
# verl keeps those of `actor`, `rollout` and `model` under _VERL_PREFIX.
_VERL = {
    "model.path": "model.path",
    "data.train_files": "data.train",
    "data.val_files": "data.eval",
    "algorithm.adv_estimator": "algo=grpo, or another option of algo",
    "data.train_batch_size": "train.batch_size",
    "actor.ppo_mini_batch_size": "train.mini_batch_size",
    "actor.ppo_max_token_len_per_gpu": "train.micro_tokens",
    "trainer.total_training_steps": "train.steps",
    "trainer.total_epochs": "train.epochs",
    "actor.ppo_epochs": "algo.epochs_per_rollout",
    "actor.clip_ratio_low": "algo.clip_low",
    "actor.clip_ratio_high": "algo.clip_high",
    "actor.kl_loss_coef": "algo.kl_coef",
    "algorithm.kl_ctrl.kl_coef": "algo.kl_coef",
    "actor.entropy_coeff": "algo.entropy_coef",
    "actor.loss_agg_mode": "algo.loss_aggregation",
    "algorithm.filter_groups.enable": "algo.dynamic_sampling",
    "rollout.n": "rollout.samples",
    "data.max_response_length": "rollout.max_new_tokens",
    "data.filter_overlong_prompts": "data.drop_overlong",
    "data.max_prompt_length": "data.max_length",
    "rollout.name": "rollout=vllm",
    "rollout.tensor_model_parallel_size": "rollout.tp",
    "rollout.gpu_memory_utilization": "rollout.memory_share",
    "rollout.multi_turn.tool_config_path": "rollout.tools",
    "rollout.multi_turn.max_assistant_turns": "rollout.max_turns",
    "custom_reward_function.path": "reward.function, as FILE.py:NAME",
    "custom_reward_function.name": "reward.function, as FILE.py:NAME",
    "actor.optim.lr": "optim.lr",
    "actor.optim.lr_warmup_steps": "optim.warmup",
    "model.lora_rank": "model.lora.rank",
    "trainer.test_freq": "eval.every",
    "trainer.save_freq": "checkpoint.every",
    "trainer.max_actor_ckpt_to_keep": "checkpoint.keep",
}
_SCRIPTS = {
    "nproc_per_node": "hw.devices, or a profile such as hw=cuda8",
    "hostfile": "launcher.hostfile, with launcher=ssh",
    "deepspeed": "engine.deepspeed_json, with engine=zero3",
    "tensor_model_parallel_size": "engine.tp, with engine=mesh",
    "pipeline_model_parallel_size": "engine.pp, with engine=mesh",
    "sequence_parallel": "engine.sp, with engine=mesh",
    "data_path": "data.train, with data=megatron",
    "split": "data.split",
    "reset_attention_mask": "data.mask_documents",
    "reset_position_ids": "data.mask_documents",
    "eod_mask_loss": "data.mask_documents",
    "lr_decay_style": "optim.schedule",
    "lr_wsd_decay_iters": "optim.decay",
    "resume_from_checkpoint": "`resume RUN`",
}
ANSWERS = _TRL | _VERL | _SCRIPTS

_VERL_PREFIX = "actor_rollout_ref."


def answer_to(key: str) -> str | None:
    """Return what stands for another trainer's key here, or None if it is ours or unknown."""
    if key in KEYS:
        return None
    return ANSWERS.get(key.removeprefix(_VERL_PREFIX).replace("-", "_"))


def refuse_their_keys(argv: Iterable[str]) -> None:
    """Raise ConfigError if the words have keys of other trainers. It answers all, since people paste whole scripts."""
    settings = [word for word in argv if "=" in word or word.startswith("--")]
    keys = dict.fromkeys(word.partition("=")[0].lstrip("+-") for word in settings)
    answers = [f"{key} is {answer_to(key)}" for key in keys if answer_to(key)]
    if answers:
        raise ConfigError(f"The command has another trainer's keys. Here, {'; '.join(answers)}.")
