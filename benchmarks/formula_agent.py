"""The agent of `benchmarks.audit_formulas`. It loads the skills that a question names, and asks once."""

import json
import os
import re
import sys
from pathlib import Path
from urllib.request import Request, urlopen


def skills_for(question: str) -> list[str]:
    found = []
    for path in sorted(Path(".agents/skills").glob("*/SKILL.md")):
        _, front, body = path.read_text(encoding="utf-8").split("---\n", 2)
        names = re.split(r"[()]", json.loads(front.partition("description:")[2]))
        if any(re.search(rf"\b{re.escape(name.strip())}\b", question, re.I) for name in names if name):
            found.append(f"Skill: {body.strip()}\n")
    return found


if __name__ == "__main__":
    opening, model, question = sys.argv[1:]
    messages = json.loads(Path(opening).read_text(encoding="utf-8"))
    messages.append({"role": "user", "content": f"{''.join(skills_for(question))}Task: {question}"})
    body = json.dumps({"model": model, "messages": messages, "max_tokens": 64}).encode()
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"}
    with urlopen(Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body, headers)) as reply:
        print(json.load(reply)["choices"][0]["message"]["content"])
