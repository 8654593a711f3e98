"""The client for OpenAI-compatible servers, and typed replies."""
