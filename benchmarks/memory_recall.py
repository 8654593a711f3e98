"""Held-out evidence recall over several seeds, beside the baselines and the ablations.

python benchmarks/memory_recall.py DATA RUNS [--seeds 5] [--variants full no_evolution ...]
"""

import argparse
import sys
import time
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean

from skillforge.memory import History, MemoryConfig, evaluate, evolve, read_histories
from skillforge.memory.embeddings import CachedEmbedder
from skillforge.memory.program import parse_step
from skillforge.memory.scores import mean
from skillforge.memory.skill import RetrievalSkill
from skillforge.memory.workspace import Workspace

VARIANTS = ("full", "no_evolution", "one_frontier", "no_trie")
# Chosen on LoCoMo's conversations 26, 30 and 41, before any run was evaluated.
REFERENCE = (
    "lexical_search keywords=true",
    "dense_search weight=0.7 length=0.5",
    "relation_expand weight=0.3 prefer=[reply] hops=2",
    "temporal_focus_expand weight=2 around=evidence days=0",
    "entity_search weight=3 role=speaker",
    "temporal_focus_expand weight=3 around=query days=7",
)


def reference_recall(histories: list[History], embedder: CachedEmbedder) -> float | None:
    steps = tuple(parse_step(step, "the reference") for step in REFERENCE)
    skill = RetrievalSkill(name="reference", description="A fixed pipeline.", program=steps)
    rollouts = Workspace(MemoryConfig(), histories, embedder=embedder).rollouts("recall")
    questions = [question for history in histories for question in history.questions]
    return mean(rollout.score for rollout in rollouts.run(skill, questions))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, help="a folder for the runs; finished ones are reused")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    args = parser.parse_args()
    histories, embedder = read_histories(args.data), CachedEmbedder()

    rows: dict[str, list[float]] = defaultdict(list)
    for variant in args.variants:
        for seed in range(args.seeds):
            ablation = {} if variant == "full" else {variant: True}
            config = MemoryConfig(seed=seed, ablation=ablation, wandb={"mode": "disabled"})
            run, started = args.runs / f"{variant}-{seed}", time.process_time()
            with redirect_stdout(sys.stderr):
                evolve(histories, run, config, embedder)
                print(f"{run}: {time.process_time() - started:.0f} s of CPU")
                result = evaluate(histories, run, embedder=embedder)
            rows[f"routed, {variant}"].append(result["recall"])
            if variant == "full":
                rows["best fixed skill of the run"].append(result["fixed"]["recall"])
                rows["routed minus that skill"].append(result["fixed"]["routing_gain"]["mean"])
                rows["oracle over the deployed skills"].append(result["oracle"])
                for name, recall in result["seeds"].items():
                    rows[f"seed {name}"].append(recall)
    held_out = [history for history in histories if history.id in result["conversations"]]
    rows["reference pipeline"].append(reference_recall(held_out, embedder))

    print(f"{result['questions_with_evidence']} held-out questions with evidence, budget {result['budget']}")
    for name, values in rows.items():
        print(f"{name:<34}{100 * fmean(values):6.1f}   " + " ".join(f"{100 * value:.1f}" for value in values))


if __name__ == "__main__":
    main()
