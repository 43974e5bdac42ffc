# What the released manual shows, and so what keeps working. Nothing else is promised.
# The tests beside this file hold the product to it. CONTRIBUTING.md has the rule.

commands: [train, preview, evaluate, prepare, doctor, tokenize]

groups:
  algo: [dapo, grpo, dr_grpo, rloo, gspo, ppo, sft, pretrain, custom]
  hw: [auto, cpu, cpu2, cuda1, cuda8, rocm8, dtk8, ascend8, ascend16]
  launcher: [local, ssh, slurm, external]
  engine: [auto, ddp, zero1, zero2, zero3, mesh]
  data: [arithmetic, gsm8k, file, megatron, custom]
  reward: [math, python, http, model, mix]
  rollout: [builtin, vllm]
  model: [smollm2_135m, qwen3_8b, qwen25_7b, qwen25_32b, llama_tiny, llama_7b, llama_13b, llama_70b, custom]
  optim: [adamw, adamw_8bit]
  logger: ["[tensorboard]", "[wandb]", "[tensorboard,wandb]", "[]"]
  experiment: [dapo_lora_qwen3_8b, sft_zero3_multinode, grpo_qwen25_7b_ascend, ppo_qwen25_32b_ascend, dapo_qwen25_32b,
    pretrain_llama7b_dtk]

# By their blocks.
keys:
  "": [command, preview_rows, dry_run, seed, output_dir]
  algo: [name, kind, _target_, options, default_lr, clip_low, clip_high, clip_dual, ratio, kl_coef, kl_estimator,
    loss_aggregation, baseline, scale_advantages, dynamic_sampling, max_sampling_rounds, max_empty_steps,
    overlong_buffer, mask_truncated, epochs_per_rollout, gamma, lam, clip_value, kl_target, kl_horizon, critic_path,
    critic_lr, critic_warmup]
  hw: [vendor, device, backend, devices, micro_tokens, setup_scripts, env, network_env, interface, timeout_minutes,
    masks, ports, preload, open_files, typical_gib, memory_gib, peak_tflops, gres]
  launcher: [name, _target_, python, port, max_restarts, grace_seconds, hosts, hostfile, ssh_port, identity, ssh_config,
    options, nodes, detach]
  engine: [name, _target_, offload, deepspeed_json, tp, pp, sp]
  model: [path, shape, tokenizer, config, trust_remote_code, gradient_checkpointing, lora.rank, lora.alpha,
    lora.targets, lora.init, lora.merge, quantize, module, weights, blocks]
  data: [source, repo, subset, train, eval, split, shuffle, max_length, workers, prompt_key, answer_key, system_prompt,
    chat_template, chat_template_kwargs, dataset, eval_dataset, collator]
  reward: [name, function, url, path, label, timeout_seconds, parts, weight]
  rollout: [name, _target_, samples, max_new_tokens, temperature, top_p, top_k, environment, max_turns,
    max_reply_tokens, dump, offload, max_sequences, kv_tokens, importance_cap, tp, memory_share, options]
  optim: [name, lr, betas, eps, weight_decay, max_grad_norm, schedule, warmup, min_lr]
  train: [steps, epochs, batch_size, mini_batch_size, micro_tokens, micro_rows, precision, tf32, max_skipped]
  eval: [every, samples, temperature, max_rows, checkpoint]
  checkpoint: [every, every_minutes, keep]
  logger: [tensorboard.dir, wandb]
  slurm: [partition, account, qos, time, job_name, gres, cpus_per_task, mem, mem_per_cpu, requeue, directives]
  wandb: [project, entity, name, group, tags, mode, samples_every]
  sweep: [metric, goal, max_jobs]

# Of the keys that take one of a few words, and that no group sets.
choices:
  algo.ratio: [token, sequence]
  algo.kl_estimator: [k2, k3]
  algo.loss_aggregation: [token-mean, seq-mean-token-mean, seq-mean-token-sum, seq-mean-token-sum-norm]
  algo.baseline: [mean, leave-one-out]
  model.quantize: [nf4]
  optim.schedule: [constant, linear, cosine]
  train.precision: [auto, fp32, bf16, fp16]
  wandb.mode: [online, offline]
  sweep.goal: [maximize, minimize]

variables:
  for keys:
    NPROC: hw.devices
    PYTHON: launcher.python
    OUTPUT_DIR: output_dir
    MASTER_PORT: launcher.port
    NCCL_TIMEOUT_MIN: hw.timeout_minutes
    TENSORBOARD_LOG_PATH: logger.tensorboard.dir
  site file: TRAINERS_SITE
  cache: TRAINERS_CACHE

# `*` stands for a name or a number.
metrics:
  # These keep the values that the release gives.
  computed: [step, loss, grad_norm, updates, skipped_updates, tokens, epoch, perplexity,
    reward/mean, reward/min, reward/max, reward/failures, reward/parts/*,
    sampling/score, sampling/rounds, sampling/kept_fraction,
    actor/pg_loss, actor/kl_loss, actor/entropy, actor/pg_clipfrac, actor/ppo_kl, actor/reward_kl, actor/kl_coef,
    critic/vf_loss, critic/vf_clipfrac, critic/grad_norm, critic/explained_variance,
    data/target_tokens, data/cut_rows, data/rows_without_target,
    prompt_length/mean, prompt_length/min, prompt_length/max,
    response_length/mean, response_length/min, response_length/max,
    rollout/truncated_fraction, rollout/logprob_gap,
    eval/loss, eval/perplexity, eval/accuracy, eval/reward, eval/avg@*, eval/pass@*]
  # These depend on the machine.
  measured: [timing/all, timing/rollout, timing/reward, timing/old_log_p, timing/reference_model, timing/values,
    timing/data, timing/update, timing/idle, timing/resharding_to_infer, timing/resharding_to_train,
    e2e_tps, update_tps, rollout_tps, vllm_tps, mfu, memory/peak_gib]

files:
  run: [config.yaml, metrics.jsonl, summary.json, report.html, rollouts/step-*.jsonl, checkpoints/step-*/state.json,
    checkpoints/step-*/actor/weight-*.safetensors, final/model.safetensors, final/config.json, final/tokenizer.json,
    logs/commands.log, logs/rank-0.log, tb]
  lora: [final/adapter_config.json, final/adapter_model.safetensors, final/tokenizer.json,
    final/merged/model.safetensors]
  evaluate: [evaluate/metrics.jsonl, evaluate/config.yaml]
  slurm: [job.sbatch, logs/job.json, logs/slurm.id]
  sweep: [ranking.csv, report.html]

fields:
  summary.json: [status, steps, metrics, start, versions]
  rollouts: [group, prompt, response, prompt_ids, response_ids, score, reward, advantage, loss_mask]

exit statuses: {finished: 0, failure: 1, mistake: 2, interrupted: 130}

examples:
  - examples/calculator/calculator.py:answer
  - examples/calculator/calculator.py:score
  - examples/flow_matching/conf/experiment/flow_matching.yaml
  - examples/flow_matching/conf/data/dataset/endless.yaml
  - examples/flow_matching/conf/model/module/network/large.yaml

python:
  # For each class, the parameters of its constructor, and those of the methods that a subclass must write.
  bases:
    trainers.algorithms.base.Algorithm:
      __init__: [context]
      roles: []
      plan: []
      batches: [engine, step]
      evaluate: [engine]
      state: []
      load_state: [state]
    trainers.engines.base.Engine:
      __init__: [config, device, peers, roles]
      update: [update, lr]
      infer: [role, samples]
      whole_model: [role]
      state: [role]
      load_state: [role, read]
    trainers.rollout.base.Sampler:
      serve: [model, on_progress]
    launchers.base.Launcher:
      __init__: [job]
      preview: []
      run: []
    # Its `loss` is the example of docs/extending.md, which the tests run as the release shows it.
    trainers.algorithms.policy_gradient.PolicyGradient:
      __init__: [context]
      loss: [scores, pack]

  # What those methods build, with its fields in order.
  built:
    trainers.engines.base.Role: {required: [build, trainable], optional: [lr_scale]}
    trainers.engines.base.Update: {required: [samples, loss], optional: [role, divisor]}
    trainers.rollout.base.Response: {required: [ids, log_probs, truncated], optional: [is_own]}
    trainers.data.sample.Sample: {required: [prompt_ids, response_ids, loss_mask], optional: [values]}

  # What a sampler only receives. Its types may be renamed or moved.
  received:
    model: [folder, longest, weights, busy]  # if the sampler has `keeps_own_weights`
    request: [prompt_ids, key, reply]
    sampling: [samples, max_new_tokens, stop_ids, temperature, top_p, top_k]
    claims: [share, take]

  # The parts that conf/ names. Stored configs name them too.
  targets:
    - trainers.algorithms.policy_gradient.PolicyGradient
    - trainers.algorithms.ppo.PPO
    - trainers.algorithms.supervised.Supervised
    - trainers.algorithms.pretrain.Pretrain
    - trainers.algorithms.custom.Custom
    - trainers.engines.ddp.DDPEngine
    - trainers.engines.zero.ZeroEngine
    - trainers.engines.mesh.MeshEngine
    - trainers.rollout.builtin.BuiltinSampler
    - trainers.rollout.vllm.VllmSampler
    - launchers.local.Local
    - launchers.ssh.Ssh
    - launchers.slurm.Slurm
    - launchers.external.External
