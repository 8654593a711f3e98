"""The method, from top to bottom. `train`, `forge` and `optimize` all run it."""

import math
from statistics import fmean

from skillforge.core.errors import EpisodesKeepFailing
from skillforge.evaluation.scores import faulty_turns, named_rewards
from skillforge.model.cluster import Stopwatch
from skillforge.records.terminal import dropped_note
from skillforge.run.config import GrpoConfig
from skillforge.training import cold_start
from skillforge.training.advantages import reward
from skillforge.training.cycles import start_cycle
from skillforge.training.lessons import lessons
from skillforge.training.samplers import Batch, GroupSampler, PairSampler, Sampler
from skillforge.training.ties import Weights
from skillforge.training.trainer import Trainer
from skillforge.training.verdict import reach_verdict, warn_if_unchanged


def run(trainer: Trainer) -> None:
    """Each phase goes on from `progress`, so a new run and a resumed one take the same path."""
    progress, learner = trainer.progress, trainer.learner
    if progress.phase == "start":
        trainer.decide("pre_retirement", 0, trainer.forge.seeded)
        trainer.test("base", 0)
        trainer.enter("rl" if trainer.has_verdict else "pre_retirement")
    if progress.phase == "pre_retirement":
        cold_start.pre_retire(trainer)
        trainer.enter("collect")
    if progress.phase == "collect":
        if learner and trainer.config.cold_start.epochs:
            cold_start.collect(trainer)
        trainer.enter("cold_start")
    if progress.phase == "cold_start":
        if learner:
            cold_start.fine_tune(trainer, learner)
            # With neither stage played, the agent is still the one that was just tested.
            if trainer.config.pre_retirement.tasks or trainer.config.cold_start.epochs:
                trainer.test("sft", 0)
            else:
                trainer.repeat_test("base", "sft")
        progress.successes = []
        trainer.enter("rl", after_cold_start=True)

    sampler = PairSampler(trainer) if trainer.has_verdict else GroupSampler(trainer)
    coevolve(trainer, sampler)

    trainer.collector.use_environment(trainer.config.env_at(progress.step))
    if trainer.has_verdict:
        progress.verdict = reach_verdict(trainer, sampler.why_stopped())
    trainer.test("final", progress.step)
    if not (learner or trainer.has_verdict) and trainer.cluster.is_main:
        warn_if_unchanged(trainer)


def coevolve(trainer: Trainer, sampler: Sampler) -> None:
    """Steps until the sampler stops, with their validations and checkpoints."""
    config, progress, forge = trainer.config, trainer.progress, trainer.forge
    if progress.validation_owed:
        trainer.validate()
        trainer.checkpoint()
    saved = progress.step
    with trainer.terminal.stage("Training" if trainer.learner else "Forging", sampler.steps, progress.step):
        while not sampler.why_stopped():
            step = progress.step + 1
            try:
                note, forged = _step(trainer, sampler, step)
                progress.step, progress.validation_owed = step, sampler.validates(step)
                best = progress.validation_owed and trainer.validate()
            except EpisodesKeepFailing:
                if progress.step > saved:
                    trainer.checkpoint()
                raise
            if best or forged or step % config.checkpoint.every == 0 or sampler.why_stopped():
                trainer.checkpoint()
                saved = step
            trainer.terminal.advance(f"{note}, {len(forge.library.living())} skills")
            if forged:
                forge.check_teacher()


def _step(trainer: Trainer, sampler: Sampler, step: int) -> tuple[str, bool]:
    """Play with skills, count the results, update the policy, and forge when a cycle is due.

    Gives the step's success as text, and whether a cycle ran.
    """
    config, clock, metrics = trainer.config.grpo, Stopwatch(), dict[str, float]()
    learner = trainer.learner
    with clock.phase("step"):
        with clock.phase("rollout"):
            batch = sampler.sample(step)
        if batch:
            with clock.phase("bookkeeping"):
                evidence = trainer.record(batch.rollouts, batch.episodes, batch.earlier, batch.counts)
            metrics = _describe(batch, config) if batch.episodes else {}
            sampler.recorded(step, evidence)
        # Weighed before the cycle, which may change the forge during the update.
        own, tied = (batch.rollouts.own.trajectories, batch.tied) if batch else ([], frozenset[int]())
        kept, weights = trainer.progress.successes, Weights(config, step, tied)
        taught = lessons(own, kept, trainer.forge, weights, trainer.cluster) if learner else []
        writes = sampler.cycle_after(step)
        cycle = None if writes is None else start_cycle(trainer, step, writes)
        if batch and learner:
            metrics |= learner.update(own, batch.episodes, step, clock, taught, tied)
            trainer.health.check_update(math.isfinite(metrics["grad_norm"]))
            learns = metrics["unequal_groups"] > 0 or metrics["distil/turns"] > 0
            trainer.health.check_learning(batch.episodes, learns, metrics["invalid_actions"])
        if cycle:
            with clock.phase("forge"):
                cycle()
    if not (batch and metrics):
        return "all dropped" if batch else "nothing new to play", bool(cycle)
    if trainer.config.rollout.exact:
        trainer.health.check_waiting(batch.rollouts.own.waiting_seconds, clock.seconds["step"])
    trainer.metrics("rl", step, metrics | clock.metrics() | trainer.usage_metrics())
    note = dropped_note(metrics["success"], len(batch.episodes), len(batch.rollouts.dropped))
    return f"success {metrics['success']:.2f}{note}", bool(cycle)


def _describe(batch: Batch, config: GrpoConfig) -> dict[str, float]:
    rollouts, episodes = batch.rollouts, list(filter(batch.counts, batch.episodes)) or batch.episodes
    metrics = {
        "score": fmean(episode.score for episode in episodes),
        "success": fmean(episode.success for episode in episodes),
        "turns": fmean(len(episode.turns) for episode in episodes),
        **faulty_turns(episodes),
        "faults": rollouts.faults,
        "dropped": len(rollouts.dropped),
        "reply_faults": sum(bool(episode.fault) for episode in batch.episodes),
        **{f"rewards/{name}": mean for name, mean in named_rewards(episodes).items()},
        "time/environment": rollouts.own.environment_seconds,
        "time/waiting": rollouts.own.waiting_seconds,
    }
    if batch.has_advantages:
        unequal = {e.group for e in batch.episodes if any(abs(t.advantage or 0) > 1e-6 for t in e.turns)}
        metrics["reward"] = fmean(reward(episode, config) for episode in episodes)
        metrics["unequal_groups"] = len(unequal) / len({episode.group for episode in batch.episodes})
    return metrics
