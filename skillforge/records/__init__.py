"""The run folder and every view that is derived from its logs."""
