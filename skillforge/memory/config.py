"""The settings of a memory run."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from skillforge.core.config import Section
from skillforge.llm.config import ChatConfig
from skillforge.memory.rollouts import Score
from skillforge.model.embedder import DEFAULT_EMBEDDER
from skillforge.records.wandb_sink import WandbConfig


class SplitConfig(Section):
    """Ids of conversations. Without them, of every five the first two train and the third validates."""

    train: tuple[str, ...] = ()
    validation: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _both_and_apart(self) -> Self:
        if bool(self.train) != bool(self.validation):
            raise ValueError("give both train and validation, or neither")
        if shared := set(self.train) & set(self.validation):
            raise ValueError(f"{min(shared)} is in both train and validation")
        return self


class AblationConfig(Section):
    no_evolution: bool = False
    model_router: bool = False
    one_frontier: bool = False
    no_trie: bool = False


class MemoryConfig(Section):
    seed: int = 0
    budget: int = Field(10, ge=1, le=1000)
    """How many atoms a skill may return."""
    embedder: str = Field(DEFAULT_EMBEDDER, min_length=1)
    score: Score = "recall"
    proposer: Literal["search", "model"] = "search"
    seed_skills: Path | None = None
    split: SplitConfig = SplitConfig()
    sample: int | None = Field(None, ge=1)
    """Use only this many questions of each split, drawn by the seed."""
    batch_size: int = Field(20, ge=1)
    window: int = Field(256, ge=1)
    """How many recent training questions the router learns from, and the search screens on."""
    search_paths: int = Field(40, ge=1, le=1000)
    """How many untried paths the search screens in a step."""
    gain: float = Field(0, ge=0, le=1)
    """γ of the deploy gate."""
    slack: float = Field(0.15, ge=0, le=1)
    """ξ of the deploy gate."""
    relations: bool = False
    """Have the model extract typed relations when a memory is built."""
    model: ChatConfig | None = None
    """Answers, extracts relations and runs `llm_process`."""
    teacher: ChatConfig | None = None
    """Analyses, designs, generates and judges. Without it, `model` does."""
    ablation: AblationConfig = AblationConfig()
    wandb: WandbConfig = WandbConfig()

    @model_validator(mode="after")
    def _has_the_model_it_needs(self) -> Self:
        needs = {
            f"score={self.score}": self.score != "recall",
            "proposer=model": self.proposer == "model",
            "relations=true": self.relations,
            "ablation.model_router=true": self.ablation.model_router,
        }
        if self.model is None and (wanting := [setting for setting, needed in needs.items() if needed]):
            raise ValueError(f"{wanting[0]} needs a model. Set model.model, and model.base_url for a server")
        return self
