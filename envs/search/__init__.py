"""Search QA, as in Search-R1 (Jin et al., 2025): answer a question with the help of a search engine."""

from skillforge_envs.search.environment import SearchQA

__all__ = ["SearchQA"]
