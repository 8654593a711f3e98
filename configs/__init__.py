"""The recipes and seed banks, installed so that they can be run by name."""
