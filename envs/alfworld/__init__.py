"""ALFWorld: household tasks as text games."""

from skillforge_envs.alfworld.environment import ALFWorld

__all__ = ["ALFWorld"]
