# Finance questions that each need one formula. The policy writes the arithmetic, and the teacher is told only the
# right number. It needs no GPU and no key:
#   skillforge forge formulas env.path=ROWS
#   skillforge train formulas env.path=ROWS [skills.path=SKILLS]
# Each row has a question and its answer.
model:
  name: ibm-granite/granite-4.0-350m
  lora_layers: 16
env:
  name: dataset
  reward: arithmetic
  instructions: Reply with one arithmetic expression, with numbers only, that computes the answer.
  workers: 0
skills:
  retrieval: text
  top_k: 1  # A model this small follows one skill, and is confused by three.
rollout:
  think: false
  skill_text: principle
  max_reply_tokens: 64
  # Without these turns, it answers in prose.
  examples:
    - - "Task: A shop sold 1,200 cups at $4 each and paid $900 for them. What is its profit?"
      - 1200 * 4 - 900
    - - "Skill: Price after tax = Price × (1 + Tax rate)\nTask: The tax is 8%. What does a $2.5 million house cost after tax?"
      - 2500000 * (1 + 0.08)
pre_retirement:
  tasks: 0
cold_start:
  epochs: 0
grpo:
  steps: 32
  tasks: 16
  group_size: 2  # One episode with the skill, and one without.
  temperature: 0.7
  learning_rate: 3e-4
  schedule: linear
  distil: 8  # A step has only a few wins to learn from.
  kl: 0
forge:
  budget: 1000
  failures_shown: 1  # A teacher this small mixes the numbers of several.
  max_child_chars: 300
  max_mutations: 32
  failure_categories: []
teacher:
  model: HuggingFaceTB/SmolLM3-3B
  temperature: 0
  concurrency: 32
