"""Recall of BM25, dense and hybrid retrieval on real SKILL.md files.

From the repository's root: python -m benchmarks.skill_recall SKILLS [--embedder NAME ...]
SKILLS is a folder of the 40 skills that docs/assistant.md credits. The queries in skill_queries.json were
written by a language model from each skill's name and description. Their skills are model-labelled.
"""

import argparse
import tempfile
from pathlib import Path

from skillforge.assistant import Assistant
from skillforge.assistant.store import DEFAULT_USER
from skillforge.core.files import read_json
from skillforge.model.embedder import DEFAULT_EMBEDDER
from skillforge.skills.sources import load_library


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("skills", type=Path)
    parser.add_argument("--embedder", nargs="+", default=[DEFAULT_EMBEDDER])
    parser.add_argument("--threshold", nargs="+", type=float, default=[0.3, 0.4])
    args = parser.parse_args()
    written = read_json(Path(__file__).with_name("skill_queries.json"))
    library = load_library(args.skills)
    if missing := written["queries"].keys() - {skill.name for skill in library}:
        parser.error(f"{args.skills} lacks the skill {missing.pop()}")
    # A skill and its translation share a name, and either is a hit.
    cases = [(name, query) for name, queries in written["queries"].items() for query in queries]
    english = [query.isascii() for _, query in cases]
    print(f"{len(library)} skills; {sum(english)} English queries and {english.count(False)} Chinese")
    for embedder in args.embedder:
        with (
            tempfile.TemporaryDirectory() as store,
            Assistant(store, {"embed": {"model": embedder}}) as assistant,
        ):
            assistant.store.import_skills(DEFAULT_USER, library)
            print(f"{embedder}\n{'':8}{'at 1':>8}{'at 5':>8}{'English':>9}{'Chinese':>9}")
            for method, weight in (("BM25", 0.0), ("dense", 1.0), ("hybrid", None)):
                found = [assistant.retriever.search(DEFAULT_USER, query, 5, weight) for _, query in cases]
                hits = [
                    [match.skill.name == name and match.score > 0 for match in matches]
                    for (name, _), matches in zip(cases, found, strict=True)
                ]
                first = [each[0] for each in hits]
                by_language = [
                    [hit for hit, is_en in zip(first, english, strict=True) if is_en == wanted]
                    for wanted in (True, False)
                ]
                shares = [sum(each) / len(each) for each in (first, list(map(any, hits)), *by_language)]
                print("{:8}{:8.2f}{:8.2f}{:9.2f}{:9.2f}".format(method, *shares))
            strays = [assistant.retriever.search(DEFAULT_USER, query, 1)[0] for query in written["unrelated"]]
            for threshold in args.threshold:
                shown = [
                    hit for hit, matches in zip(first, found, strict=True) if matches[0].score >= threshold
                ]
                stray = sum(match.score >= threshold for match in strays)
                print(
                    f"Hybrid, from {threshold}: {sum(shown)} right, {shown.count(False)} wrong, "
                    f"{len(cases) - len(shown)} none; a skill for {stray} "
                    f"of {len(strays)} unrelated queries"
                )


if __name__ == "__main__":
    main()
