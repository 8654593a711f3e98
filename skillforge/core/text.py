"""Handling text that came from a user, a model or an environment."""

import re

_CONTROL_CODES = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Control codes are spelt out, so that they cannot steer the terminal."""
    return _CONTROL_CODES.sub(lambda found: ascii(found[0])[1:-1], str(text).replace("\r\n", "\n"))


def well_formed(text: str) -> str:
    """Half of a surrogate pair becomes a question mark. Tokenizers and JSON writers refuse it."""
    return text.encode(errors="replace").decode()
