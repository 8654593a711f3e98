"""Every part that needs a model, against an OpenAI-compatible server, on a sample of questions.

python benchmarks/memory_model.py RUN BASE_URL MODEL [--data FILE] [--turns N] [key=value ...]

It extracts relations, starts from seeds that use `llm_process`, has the model analyse, design and
generate, scores by F1, and then answers and judges the held-out questions.
"""

import argparse
import json
from pathlib import Path

from skillforge.core.config import load_config
from skillforge.memory import EXAMPLE, History, MemoryConfig, evaluate, evolve, read_histories
from skillforge.memory.program import parse_step
from skillforge.memory.skill import RetrievalSkill, write_skills

SEEDS = {
    "surface-fact": ("For a specific fact, in words that were said.", "lexical_search"),
    "reworded": (
        "For questions in other words than the conversation's.",
        "llm_process task=rewrite > dense_search > relation_expand prefer=[reason,reply]",
    ),
}


def shortened(history: History, turns: int | None) -> History:
    atoms = history.atoms[:turns]
    kept = {key for atom in atoms for key in (atom.id, atom.session)}
    questions = tuple(question for question in history.questions if kept.issuperset(question.evidence))
    return History(history.id, atoms, questions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("base_url")
    parser.add_argument("model")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--data", type=Path, default=EXAMPLE)
    parser.add_argument("--turns", type=int, help="keep each history's first turns, and their questions")
    args = parser.parse_intermixed_args()
    seeds = args.run.with_name(f"{args.run.name}-seeds")
    for name, (description, program) in SEEDS.items():
        steps = tuple(parse_step(step, name) for step in program.split(">"))
        write_skills([RetrievalSkill(name=name, description=description, program=steps)], seeds)
    settings = [
        *(f"model.base_url={args.base_url}", f"model.model={args.model}", "model.temperature=0"),
        *("relations=true", "proposer=model", "score=f1", f"seed_skills={seeds}", "wandb.mode=disabled"),
        *args.settings,
    ]
    histories = [shortened(history, args.turns) for history in read_histories(args.data)]
    summary = evolve(histories, args.run, load_config(MemoryConfig, None, settings))
    print(json.dumps({"evolve": summary, "eval": evaluate(histories, args.run, settings)}, indent=2))


if __name__ == "__main__":
    main()
