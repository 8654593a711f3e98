"""The skill lifecycle, for any loop that plays episodes. It imports no torch."""

from skillforge.forge.config import PAPER_SETTINGS, ForgeConfig
from skillforge.forge.forge import Forge
from skillforge.forge.ranking import Assignment

__all__ = ["PAPER_SETTINGS", "Assignment", "Forge", "ForgeConfig"]
