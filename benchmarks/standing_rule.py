"""How often a rule stated in one chat is obeyed in new chats, with its skill and without.

From the repository's root: python -m benchmarks.standing_rule CHATS STORE --user ID [key=value ...]
CHATS is MT-Eval's classification set in OpenAI form: the first turn says to answer with one category
and nothing else, and each later turn is a document. STORE is what `skillforge learn` made of it.
"""

import argparse
from pathlib import Path

from skillforge.assistant import Assistant, AssistantConfig
from skillforge.assistant.messages import inject
from skillforge.core.config import load_config
from skillforge.core.files import read_jsonl
from skillforge.core.protocols import ChatRequest
from skillforge.skills.skill import Skill


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path)
    parser.add_argument("store", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--user", default="default")
    parser.add_argument("--chars", type=int, default=300, help="how much of each document is sent")
    args = parser.parse_intermixed_args()
    chats = [[turn["content"] for turn in row["messages"]] for _, row in read_jsonl(args.chats)]
    rule = chats[0][0]
    categories = {line.strip() for line in rule.splitlines() if len(line.split()) == 1}
    cases = {
        text[: args.chars]: label
        for chat in chats
        for text, label in zip(chat[2::2], chat[3::2], strict=True)
    }
    asked = [[{"role": "user", "content": f"Classify this document: {text}"}] for text in cases]
    with Assistant(args.store, load_config(AssistantConfig, None, args.settings)) as assistant:
        learned = assistant.retriever.search(args.user, rule, 1)[0].skill
        print(f"Nearest to the rule: {learned.name!r}, when {learned.when_to_apply!r}: {learned.principle!r}")
        retrieved = [[match.skill for match in assistant.retrieve(messages, args.user)] for messages in asked]
        print(
            f"It is retrieved for {sum(learned in skills for skills in retrieved)} of {len(asked)} documents."
        )
        conditions = {
            "no skill": [[]] * len(asked),
            "what is retrieved": retrieved,
            "the user's own words as a skill": [[Skill("rule", "Classifying", rule)]] * len(asked),
        }
        for name, shown in conditions.items():
            requests = [ChatRequest(inject(*pair), max_tokens=6) for pair in zip(asked, shown, strict=True)]
            answers = []
            for reply in assistant.models["chat"].chat(requests):
                if isinstance(reply, Exception):
                    raise reply
                answers.append(reply.text.strip(" .\n").lower())
            obeyed = sum(answer in categories for answer in answers)
            right = sum(answer == label for answer, label in zip(answers, cases.values(), strict=True))
            print(f"{name}: obeyed {obeyed} of {len(asked)}, right {right}; for example {answers[:3]}")


if __name__ == "__main__":
    main()
