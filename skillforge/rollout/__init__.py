"""Prompts, action parsing, and playing batches of episodes."""
