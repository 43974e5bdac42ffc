"""The text of --help. It imports nothing heavy, since Hydra alone takes half a second to compose a config."""

import textwrap
from collections.abc import Sequence

from trainers.config.groups import groups
from trainers.config.keys import Key
from trainers.config.schema import KEYS

_TEXT = """\
Train a language model: python -m trainers [COMMAND] [GROUP=OPTION ...] [KEY=VALUE ...]

Commands, which all take the same settings:
  train       the default
  preview     show the first rows as the model will see them, and try the reward on them
  evaluate    score a model or eval.checkpoint on data.eval, and train nothing
  prepare     fetch the model and data and tokenize, for nodes with no internet
  doctor      check each node's versions, devices and libraries, and time an all-reduce;
              with --acceptance, also test this machine's kernels, training and speed, with no download
  tokenize    write the text of data.train as Megatron's .bin and .idx, into output_dir

Commands that start from a run's folder, and take overrides of its config:
  resume RUN              go on; with step=N output_dir=NEW, fork that step and leave RUN as it is
  evaluate RUN [step=N]   score a kept step, by default the newest, into RUN/evaluate
  export RUN to=FOLDER [step=N] [dtype=bf16] [merge=true] [hub=OWNER/NAME]
                          write a model that transformers loads, and upload it
  preview RUN             show its first rows
  report RUN... [to=FILE] draw runs side by side, on one page

Groups, with the default first:
{groups}

Examples:
  python -m trainers                            # DAPO on the embedded task, on whatever is here
  python -m trainers algo=dapo hw=cuda8         # the same run on eight GPUs
  python -m trainers algo=grpo data=gsm8k model.path=HuggingFaceTB/SmolLM2-360M-Instruct
  python -m trainers data=file data.train=rows.jsonl reward=python reward.function=my.py:score
  python -m trainers algo=sft data=file data.train=chats.jsonl model.lora.rank=16 optim.lr=2e-4
  python -m trainers algo=sft hw=cuda8 model=qwen3_8b engine=zero3 dry_run=true   # shows the memory it needs
  python -m trainers algo=pretrain model=llama_7b data=megatron data.train=corpus engine=mesh engine.tp=2
  python -m trainers algo=ppo reward=model reward.path=MY_REWARD_MODEL
  python -m trainers output_dir=outputs/mine    # run it again to resume
  python -m trainers resume outputs/mine train.steps=32 hw=cuda8
  python -m trainers algo=grpo hw=ascend16 launcher=ssh 'launcher.hosts=[node1,node2]'
  python -m trainers hw=cuda8 launcher=slurm launcher.nodes=4 slurm.partition=gpu dry_run=true
  python -m trainers -m algo=grpo,dapo optim.lr=1e-6,1e-5

Common keys:
{common_keys}

--help KEY explains a key, or a whole block such as `optim`. --cfg job --resolve prints every key with its value.
--hydra-help lists Hydra's own flags."""


def usage(argv: Sequence[str]) -> str:
    """Return the help on the keys and blocks that follow --help, or else the general help."""
    flag = next(index for index, word in enumerate(argv) if word in ("-h", "--help"))
    topics = tuple(f"{word}." for word in argv[flag + 1 :] if word in KEYS)
    if not topics:
        return _overview()
    keys = [declared for name, declared in KEYS.items() if f"{name}.".startswith(topics)]
    return "\n".join(_explanation(declared) for declared in keys if not declared.is_block)


def _overview() -> str:
    group_lines = []
    for group, options in groups().items():
        listed = ", ".join(options).replace("null", "(none)")
        group_lines.append(f"  {group:<12}{listed}")
    common_keys = "  ".join(name for name, declared in KEYS.items() if declared.is_common)
    return _TEXT.format(groups="\n".join(group_lines), common_keys=_indented(common_keys))


def _explanation(declared: Key) -> str:
    sentences = [declared.description]
    if declared.describe_range():
        sentences.append(f"It must be {declared.describe_range()}.")
    if declared.describe_needs():
        sentences.append(f"It needs {declared.describe_needs()}.")
    return f"{declared.name}\n{_indented(' '.join(sentences))}"


def _indented(text: str) -> str:
    return textwrap.fill(text, width=110, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
