"""The three stages of a run, the GRPO update and checkpoints."""
