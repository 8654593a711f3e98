# One of BFCL's multi-turn APIs: vehicle, trading or travel.
#   pip install --no-deps bfcl-eval
#   skillforge forge benchmarks/bfcl.yaml env.api=trading
model:
  name: ibm-granite/granite-4.0-350m
env:
  name: bfcl.py:Bfcl
  api: vehicle
skills:
  retrieval: text
  top_k: 2
rollout:
  skill_text: principle
  max_prompt_tokens: 7168  # The tools alone take about 2,500.
pre_retirement:
  tasks: 0
cold_start:
  epochs: 0
eval:
  temperature: 0
forge:
  budget: 400
  every: 2
  failures_shown: 2
  failure_chars: 2100  # A third of it holds the longest feedback.
  max_mutations: 6
  failure_categories: []
teacher:
  model: HuggingFaceTB/SmolLM3-3B
  temperature: 0
