# ALFWorld's two shortest task types for `skillforge bench coevolution`, with SmolLM2-135M-Instruct and no teacher.
# It has no cold start, so that every method can be given the same one as `model.name`.
model:
  lora_layers: 15
env:
  name: alfworld
  task_types: [pick_and_place_simple, look_at_obj_in_light]
  max_games: 100
  max_turns: 8
skills:
  retrieval: text
  top_k: 1
rollout:
  actions: constrained
  list_actions: false
  skill_text: principle
  history: 8  # Then each turn's prompt begins with the last one's.
  max_observation_chars: 240
  max_prompt_tokens: 1024
  max_reply_tokens: 16
  batch_size: 64
pre_retirement:
  tasks: 0
cold_start:
  epochs: 0
  batch_episodes: 4
  learning_rate: 6e-4
grpo:
  steps: 16
  tasks: 8
  group_size: 4
  learning_rate: 1e-4  # At 3e-4 it ends below its cold start.
  schedule: linear
  distil: 8
  kl: 0
eval:
  temperature: 0
forge:
  every: 2
  mutation: false
  failure_categories: []
