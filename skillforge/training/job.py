"""A run in progress: its parts, and the checkpoint in which they move together."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from skillforge.core.errors import RunStopped
from skillforge.core.files import read_json, write_text
from skillforge.core.types import Event, Stage, Task
from skillforge.forge import Forge
from skillforge.forge.forge import STATE_FILE
from skillforge.model.policy import gather_state
from skillforge.records.log import RunLog
from skillforge.records.terminal import Terminal
from skillforge.training.checkpoints import Checkpoints
from skillforge.training.config import RunConfig
from skillforge.training.evaluation import as_metrics, plan_evaluation, summarise
from skillforge.training.health import Health, warn_of_dropped
from skillforge.training.learner import Learner
from skillforge.training.player import Player, Results
from skillforge.training.progress import PROGRESS, Progress
from skillforge.training.stopwatch import peak_memory_gb

OPTIMISER, REFERENCE = "optimiser.safetensors", "reference.safetensors"
_EVALUATIONS = ("base", "sft", "final", "validation")


@dataclass
class Job:
    config: RunConfig
    path: Path
    player: Player
    forge: Forge
    progress: Progress
    train_tasks: Sequence[Task]
    terminal: Terminal
    log: RunLog | None
    """The main process alone has one."""
    learner: Learner | None
    """A frozen policy has none."""
    health: Health = field(default_factory=Health)
    clock: float = field(default_factory=time.monotonic)

    def play(self, tasks: Sequence[Task], size: int, stage: Stage, step: int, temperature: float) -> Results:
        """Play one group for each training task."""
        results = self.player.play(self.player.plan_groups(self.forge, tasks, size, stage, step), temperature)
        self.health.check_play(len(results.episodes), results.dropped)
        if self.log:
            self.log.episodes(results.episodes)
        return results

    def evaluate(self, label: str, tasks: Sequence[Task], step: int) -> dict[str, Any]:
        """Nothing of these episodes reaches the forge."""
        plans = plan_evaluation(self.player, tasks, self.forge.select, step, _EVALUATIONS.index(label))
        with self.terminal.stage(f"Evaluation ({label})", len(plans)):
            results = self.player.play(
                plans, self.config.eval.temperature, lambda n: self.terminal.advance(count=n)
            )
        summary = summarise(results)
        warn_of_dropped(len(results.episodes), results.dropped)
        self.terminal.say(f"  success {summary['success']:.3f}, score {summary['score']:.3f}")
        if self.log:
            self.log.episodes(results.episodes)
        self.metrics("eval", step, as_metrics("test" if label in ("sft", "final") else label, summary))
        return summary

    def metrics(self, stage: Stage, step: int, values: dict[str, float]) -> None:
        if self.log:
            self.log.metrics(stage, step, values)

    def decide(self, stage: Stage, step: int, decisions: Callable[[], list[Event]]) -> None:
        """The forge decides once, on the main process, and the others take over its library."""
        cluster = self.player.cluster
        events, state = cluster.on_main(
            lambda: (decisions(), self.forge.state_dict() if cluster.size > 1 else None)
        )
        if state and not cluster.is_main:
            self.forge.load_state_dict(state)
        self.terminal.events(events)
        if self.log:
            self.log.events(events)
            self.log.snapshot(stage, step, self.forge.snapshot())
        self.health.check_library(self.forge.library)

    def update_usage(self) -> None:
        now = time.monotonic()
        self.progress.seconds, self.clock = self.progress.seconds + now - self.clock, now
        self.progress.peak_memory_gb = max(self.progress.peak_memory_gb, peak_memory_gb())

    def checkpoint(self) -> None:
        cluster, progress, checkpoints = self.player.cluster, self.progress, Checkpoints(self.path)
        name = progress.checkpoint_name
        progress.checkpoints += 1
        self.update_usage()
        try:
            cluster.on_main(checkpoints.begin)
            if progress.phase in ("cold_start", "rl"):
                self._save_weights(checkpoints.partial)
            if self.log:
                progress.logs = self.log.position()
                write_text(checkpoints.partial / PROGRESS, progress.model_dump_json())
                self.forge.save(checkpoints.partial)
                checkpoints.commit(name)
                checkpoints.prune(
                    self.config.checkpoint.keep, (progress.best_checkpoint, progress.sft_checkpoint)
                )
                self.forge.save(self.path)
        except (OSError, SafetensorError) as error:
            checkpoints.discard()
            raise RunStopped(f"A checkpoint could not be written: {error}.") from error

    def _save_weights(self, folder: Path) -> None:
        if not self.learner:
            return
        policy, is_main = self.learner.policy, self.player.cluster.is_main
        policy.save(folder / "policy" if is_main else None, self.player.chat.tokenizer)
        for name, tensors in (
            (OPTIMISER, self.learner.optimiser_state),
            (REFERENCE, lambda: gather_state(policy.reference, is_main)),
        ):
            if gathered := tensors():
                save_file(gathered, folder / name)

    def restore(self, folder: Path) -> None:
        """The policy's own weights were loaded from the checkpoint when the model was."""
        self.forge.load_state_dict(read_json(folder / STATE_FILE))
        if self.learner and (folder / OPTIMISER).exists():
            self.learner.load_optimiser_state(load_file(folder / OPTIMISER))
        if self.learner and (folder / REFERENCE).exists():
            self.learner.policy.freeze_reference(load_file(folder / REFERENCE))
