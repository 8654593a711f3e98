"""Skills learned from chats, and served to any OpenAI client (AutoSkill, Yang et al., 2026)."""

from skillforge.assistant.config import AssistantConfig
from skillforge.assistant.sdk import Answer, Assistant

__all__ = ["Answer", "Assistant", "AssistantConfig"]
