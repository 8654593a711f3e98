# Trains a tool-calling agent on BFCL's vehicle API, from ten procedures. It needs no GPU, no key and no teacher:
#   pip install --no-deps bfcl-eval
#   skillforge train benchmarks/bfcl_train.yaml
model:
  name: ibm-granite/granite-4.0-350m
  lora_layers: 16
env:
  name: bfcl.py:Bfcl
  api: vehicle
skills:
  path: bfcl_vehicle.yaml
  retrieval: text
  top_k: 1
rollout:
  skill_text: principle
  max_prompt_tokens: 7168  # The tools alone take about 2,500.
pre_retirement:
  tasks: 0
cold_start:
  epochs: 0
grpo:
  steps: 16
  tasks: 8
  group_size: 2
  temperature: 0.3  # At 0.7 it seldom follows a procedure to its end.
  learning_rate: 3e-5  # After two steps at 1e-4, it calls tool after tool.
  schedule: linear
  distil: 8
  kl: 0
eval:
  temperature: 0
forge:
  every: 2
  mutation: false
  failure_categories: []
