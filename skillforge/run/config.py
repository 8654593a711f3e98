"""A run's whole config, and the sections that training owns."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from skillforge.core.config import Section, validate
from skillforge.core.environment import Environment, Harness
from skillforge.core.seeding import keyed_seed
from skillforge.core.types import Episode, Task
from skillforge.forge import Forge
from skillforge.forge.config import ForgeConfig
from skillforge.llm.config import ChatConfig
from skillforge.model.config import ModelConfig, VllmConfig
from skillforge.records.wandb_sink import WandbConfig
from skillforge.rollout.config import RolloutConfig
from skillforge.rollout.environments import EnvConfig
from skillforge.rollout.episode import EpisodeSpec

if TYPE_CHECKING:
    from skillforge.llm.client import OpenAIChat


class GrpoConfig(Section):
    steps: NonNegativeInt = 200
    """Steps of reinforcement learning. Each plays `tasks` groups and updates the policy."""
    tasks: PositiveInt = 16
    """Tasks in a step. With several processes, make it a multiple of their number."""
    group_size: int = Field(default=8, ge=2)
    """Episodes played on each task. Advantages compare the episodes of one group."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature. Sampling is never cut by top-p or top-k."""
    learning_rate: PositiveFloat = 1e-4
    """AdamW's learning rate. The default suits LoRA."""
    schedule: Literal["constant", "linear"] = "constant"
    """`linear` lowers the learning rate towards 0 over the steps."""
    clip: float = Field(default=0.2, gt=0, lt=1)
    """How far the probability ratio may move from 1 before it is clipped."""
    kl: NonNegativeFloat = 0.001
    """The weight of the KL penalty, which holds the policy near the cold start's."""
    tie_share: float = Field(default=0.25, gt=0, le=1)
    """The share of ties that are paid for, and weighted to stand for the rest. In the rest, a group ends once
    its first half agrees, and turns with no advantage are not scored. 1 plays and scores everything."""
    distil: NonNegativeFloat = 1.0
    """The weight of distillation, which teaches the policy to win without its skills. 0 turns it off."""
    distil_wins: Literal["helped", "all"] = "helped"
    """`helped` weighs a win with skills by the chance that they help, which only the paired rule measures.
    `all` learns every win alike."""
    updates: PositiveInt = 1
    """Optimiser steps in one step. The step's groups are divided among them."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient is clipped to this norm."""
    reward: Literal["score", "success"] = "score"
    """What the policy is rewarded for. A skill's fitness always counts success."""
    reward_scale: PositiveFloat = 1.0
    """The factor by which the reward is multiplied."""
    invalid_penalty: NonNegativeFloat = 0.0
    """The penalty for malformed turns. Over episodes it is multiplied by their share of the episode's turns,
    and over turns it is taken from each."""
    normalise_over: Literal["episodes", "turns"] = "episodes"
    """Whether a group's mean and deviation are taken over its episodes, or over all of their turns, which
    weighs long episodes more."""
    advantage: str = "grpo"
    """The estimator: `grpo`, `dr_grpo`, `rloo`, `gigpo`, or your own as `file.py:function`."""
    loss: str = "dapo"
    """The policy loss: `dapo`, `gspo`, `cispo`, or your own as `file.py:function`."""
    clip_high: PositiveFloat | None = None
    """How far above 1 the ratio may go. Unset, as far as `clip` lets it go below."""
    gamma: float = Field(default=0.95, gt=0, le=1)
    """The discount of GiGPO's returns."""
    step_weight: NonNegativeFloat = 1.0
    """The weight of GiGPO's step-level advantage."""
    staleness: int = Field(default=0, ge=0, le=1)
    """With 1, the next step is sampled during this step's update."""

    @field_validator("advantage", "loss")
    @classmethod
    def _in_any_case(cls, name: str) -> str:
        return name.strip() if ":" in name else name.strip().lower()

    @property
    def ratio_range(self) -> tuple[float, float]:
        return 1 - self.clip, 1 + (self.clip_high or self.clip)


FUNCTION = "<FunctionAgent object>"
"""The `env.name` of a run whose agent is a plain function."""
_POLICY_SAMPLING = ("temperature", "max_tokens")


class SkillsConfig(Section):
    path: Path | None = None
    """The seed skills: a skill file, a folder of SKILL.md folders, or a run. Unset, the library starts
    empty."""
    top_k: NonNegativeInt | None = None
    """How many skills each prompt holds (the paper's K). Unset, as many as fit `prompt_tokens`, or 6 under
    the paper's rule."""
    prompt_tokens: PositiveInt | None = None
    """The room for skills in a prompt. A library that fits is shown whole. Unset, it is 2,000, or half of
    `rollout.max_prompt_tokens` if that is less."""
    retrieval: Literal["type", "text"] | None = None
    """How a task's candidate skills are found: by the task's `type`, or by its `text`, with BM25 and
    embeddings. Unset, it is `type` if every task has one, and otherwise `text`."""
    embedder: str | None = "sentence-transformers/all-MiniLM-L6-v2"
    """The embedding model of `text` retrieval. With null, BM25 is used alone."""


class PreRetirementConfig(Section):
    tasks: NonNegativeInt = 64
    """Training tasks that the base model plays. The paper's M is this times `group_size`."""
    group_size: PositiveInt = 4
    """Episodes played on each of those tasks."""
    batch_tasks: PositiveInt = 16
    """Tasks played between two checkpoints."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature of those episodes."""


class ColdStartConfig(Section):
    epochs: NonNegativeInt = 2
    """Passes over the successful episodes. 0 turns the stage off."""
    min_episodes: NonNegativeInt = 16
    """With fewer successes than this, more tasks are played, up to `extra_tasks`."""
    extra_tasks: NonNegativeInt = 64
    """The most tasks that may be played to find more successes."""
    demonstrations: Path | None = None
    """A JSON or JSON lines file of episodes to learn from as well."""
    solutions: NonNegativeInt = 0
    """How many of the environment's reference solutions to learn from as well."""
    batch_episodes: PositiveInt = 8
    """Episodes in one optimiser step."""
    learning_rate: PositiveFloat = 1e-4
    """The learning rate at the first step. It falls linearly over the stage."""


class EvalConfig(Section):
    every: NonNegativeInt = 0
    """Steps between two validations. The best one's checkpoint is kept. 0 means no validation."""
    validation_tasks: PositiveInt | None = None
    """Validate on a fixed sample of this many tasks. Unset, on all of them."""
    split: str = "test"
    """The held-out split of the summary and of `skillforge eval`."""
    tasks: PositiveInt | None = None
    """During training, play only a fixed sample of that split, the same for every seed."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature of evaluations. Unset, it is 0, which is greedy, and an agent's request to an
    API model keeps its own."""


class CheckpointConfig(Section):
    every: PositiveInt = 1
    """RL steps between two checkpoints. One is also written at each forge cycle."""
    keep: int = Field(default=2, ge=2)
    """How many of the latest checkpoints to keep, besides the cold start's and the best on validation."""


class ShiftConfig(Section):
    """For experiments on obsolescence: after `step`, these keys replace those of `env`."""

    step: PositiveInt
    """The last step that is played in the unchanged environment."""
    env: dict[str, Any]
    """The keys that replace those of `env`. Of the tasks, only answers and choices may change."""


class RunConfig(Section):
    seed: NonNegativeInt = 0
    """Keys every random draw, together with the draw's place in the run."""
    output_dir: Path | None = None
    """The run's folder. Unset, it is `runs/NAME` after the config's name, then `runs/NAME-2` and so on."""
    model: ModelConfig = ModelConfig()
    """The local model that is the policy."""
    api: ChatConfig | None = None
    """A model behind a server, which plays in place of `model`. It cannot be trained, and it always replies
    freely."""
    env: EnvConfig = EnvConfig()
    """The environment. Any further key is an argument of the environment's constructor."""
    skills: SkillsConfig = SkillsConfig()
    """The seed skills, and how they are chosen for a task."""
    rollout: RolloutConfig = RolloutConfig()
    """How prompts are built and episodes are played."""
    pre_retirement: PreRetirementConfig = PreRetirementConfig()
    """The first stage, in which the base model tries the seed skills."""
    cold_start: ColdStartConfig = ColdStartConfig()
    """The second stage: supervised fine-tuning on successful episodes."""
    grpo: GrpoConfig = GrpoConfig()
    """The third stage: reinforcement learning."""
    forge: ForgeConfig = ForgeConfig()
    """The rules that promote, retire and rewrite skills."""
    teacher: ChatConfig = ChatConfig()
    """The chat model that writes skills. If it names no model or server, and `api` is set, it is `api`'s."""
    eval: EvalConfig = EvalConfig()
    """Validation during training, and the held-out evaluation."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    """When checkpoints are written, and how many are kept."""
    wandb: WandbConfig = WandbConfig()
    """Logging to Weights & Biases."""
    vllm: VllmConfig = VllmConfig()
    """Sampling with vLLM in place of the built-in engine."""
    shift: ShiftConfig | None = None
    """A change of the environment part of the way through a run, to see skills become obsolete."""

    @model_validator(mode="before")
    @classmethod
    def _the_api_model_teaches(cls, data: Any) -> Any:
        if not (isinstance(data, dict) and isinstance(data.get("api"), dict | ChatConfig)):
            return data
        teacher = data.get("teacher") or {}
        if not isinstance(teacher, dict) or teacher.keys() & {"model", "base_url"}:
            return data
        shared = {key: value for key, value in dict(data["api"]).items() if key not in _POLICY_SAMPLING}
        return data | {"teacher": shared | teacher}

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.vllm.mode != "off" and self.rollout.actions == "constrained":
            raise ValueError("vLLM samples freely. Set vllm.mode=off, or rollout.actions=free.")
        if self.vllm.mode == "colocate" and self.vllm.sleep and self.grpo.staleness:
            raise ValueError(
                "vllm.sleep frees vLLM's memory for the update, but grpo.staleness samples during it. "
                "Set vllm.sleep=false, or grpo.staleness=0."
            )
        if self.grpo.updates > self.grpo.tasks:
            raise ValueError("grpo.updates cannot exceed grpo.tasks, since a group is never split.")
        if self.api and not self.api.base_url:
            raise ValueError("api needs api.base_url. A local model is named by model.name.")
        if self.eval.split == "train":
            raise ValueError("eval.split must be held out from training.")
        return self

    def for_tasks(self, tasks: Iterable[Task]) -> Self:
        """With the retrieval that suits these tasks, unless one is set."""
        retrieval = self.skills.retrieval or ("type" if all(task.type for task in tasks) else "text")
        return self.model_copy(update={"skills": self.skills.model_copy(update={"retrieval": retrieval})})

    def env_at(self, step: int) -> EnvConfig:
        if self.shift and step > self.shift.step:
            return validate(EnvConfig, self.env.model_dump() | self.shift.env, "shift.env")
        return self.env


log = logging.getLogger(__name__)

_LONGEST_ACTION = 256
"""A listed action is never cut off, so it may take more than `rollout.max_reply_tokens`."""


def held_out_spec(
    forge: Forge, task: Task, seed: int, step: int = 0, group: int = 0, index: int = 0
) -> EpisodeSpec:
    """Its skills and its draws depend on the task alone, and not on its place."""
    skills = forge.select(task)
    shown = tuple(skill.id for skill in skills)
    episode = Episode(task, False, shown, stage="eval", step=step, group=group, index=index)
    return EpisodeSpec(episode, skills, keyed_seed(seed, "eval", task.id))


def longest_sequence(rollout: RolloutConfig) -> int:
    return rollout.max_prompt_tokens + max(rollout.reply_limit, _LONGEST_ACTION)


def playable_rollout(config: RunConfig) -> RolloutConfig:
    """A server cannot be held to the admissible actions, so they are listed for it."""
    if config.api and config.rollout.actions == "constrained":
        # A limit that is meant for a bare, constrained action would cut off every free reply.
        free = {"actions": "free", "think": False, "list_actions": True, "max_reply_tokens": None}
        return config.rollout.model_copy(update=free)
    return config.rollout


def with_tools_that_arrive(config: RunConfig, api: "OpenAIChat", environment: Environment) -> RunConfig:
    may_call = environment.tools or isinstance(environment, Harness)
    if not (may_call and config.rollout.tool_format != "plain" and api.drops_tools()):
        return config
    log.warning("%s has no tools in its chat template, so rollout.tool_format=plain is used.", api.name)
    return config.model_copy(update={"rollout": config.rollout.model_copy(update={"tool_format": "plain"})})


def api_reply_limit(config: RunConfig) -> int | None:
    """For the prompts that we write. None leaves it to `api.max_tokens`."""
    rollout = config.rollout
    if rollout.actions == "constrained":
        return None
    # The limit that the user chose comes before a default.
    return rollout.max_reply_tokens if config.api and config.api.max_tokens else rollout.reply_limit
