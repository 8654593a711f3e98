"""Taking secrets and contact details out of text, and leaving dates, prices and versions in."""

import re
from collections.abc import Callable

_TOKEN_PREFIXES = (
    r"[sprk]k[-_](?=[\w-]{0,200}\d|[\w-]{20})|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|hf_(?=[A-Za-z0-9]{20})|"
    r"gsk_|xai-|npm_(?=[A-Za-z0-9]{20})|pypi-AgE|whsec_|AIza|ya29\.|SG\.|A[KS]IA(?=[A-Z0-9]{12})"
)
_SECRET_NAME = (
    r"pass(?:word|wd|phrase|code)|secret|token|(?:api|access|private|secret)[ _-]?key|密码|密钥|"
    r"(?<![a-z])pin|pwd(?!\W{1,3}(?:[/~$]|[\w.]{1,40}\())"  # PWD is also the shell's folder.
)


def _named_secret(match: re.Match[str]) -> str:
    """`token: 4096` is a setting and `the password is required` is prose. `password: hunter2` is neither."""
    name, link, value = match["name"].lower(), match["link"], match["value"].rstrip(".")
    if value.startswith("[") or not value:
        return match[0]
    assigned, quoted = bool(set(link) & set(":=：")), value[0] in "\"'`"
    plain_word = re.fullmatch(r"[^\W\d_]?[a-z-]+", value) and not quoted
    if name.startswith(("pass", "pwd", "pin", "密")):
        secret = not plain_word or (assigned and name != "pin")
    else:
        secret = len(value) >= 8 and (not plain_word or len(value) >= 16) and not value.isdecimal()
    return match[0].replace(link + value, link + "[secret]", 1) if secret else match[0]


def _random_looking(match: re.Match[str]) -> str:
    """Long identifiers are made of words. A key keeps switching between digits and letters."""
    switches = len(re.findall(r"\d[A-Za-z]|[A-Za-z]\d", match[0]))
    longest = max(map(len, re.split(r"[-_/]", match[0])))
    return "[secret]" if switches >= 4 and longest >= 20 else match[0]


def _card(match: re.Match[str]) -> str:
    digits = [int(digit) for digit in re.findall(r"\d", match[0])][::-1]
    luhn = sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])
    return "[card]" if luhn % 10 == 0 else match[0]


_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"(?s)-----BEGIN [A-Z ]{0,30}PRIVATE KEY.*?(?:-----END [A-Z ]{0,40}-----|\Z)", "[secret]"),
    (r"(?<=://)[^\s/:@]{0,200}:[^\s/]{1,200}@", "[secret]@"),
    (r"(?a)(?<![\w.+%-])[\w.+%-]{1,64}@(?:[A-Za-z0-9-]{1,63}\.){1,8}[A-Za-z]{2,24}\b", "[email]"),
    (r"(?a)(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*", "[secret]"),
    (rf"(?a)(?<![\w-])(?:{_TOKEN_PREFIXES})[\w-]{{8,}}(?:\.[\w-]{{8,}})*", "[secret]"),
    (r"\b(Bearer|Basic) (?=[\w.~+/=-]{0,200}[\d=])[\w.~+/=-]{12,}", r"\1 [secret]"),
    (
        rf"(?i)(?P<name>{_SECRET_NAME})"
        r"""(?P<link>["'*]{0,2}[ \t]{0,3}[:=：是]\*{0,2}[ \t]{0,3}| is:? )"""
        r"""(?P<value>"[^"\n]{1,200}"|'[^'\n]{1,200}'|[^\s,;，。]{1,500})""",
        _named_secret,
    ),
    (r"(?a)[\w+/-]{24,}={0,2}", _random_looking),
    (
        r"(?<![\d-])(?<!\d\.)(?:[2-6]\d{3}([ -]?)\d{4}\1\d{4}\1\d{4}|3[47]\d\d[ -]?\d{6}[ -]?\d{5})(?![\d-])",
        _card,
    ),
    (r"(?<![\d-])\d{3}-\d\d-\d{4}(?![\d-])", "[id number]"),
    (r"(?<![\w+)])\+\d{1,3}[ -]?\(?\d{1,4}\)?(?:[ -]?\d){7,10}(?![\d])|\(\d{3}\) ?\d{3}-\d{4}\b", "[phone]"),
    (r"(?<![\d-])(?<!\d\.)(?:\+?1\.)?[2-9]\d\d([.-])\d{3}\1\d{4}(?![\d-]|\.\d)", "[phone]"),
]


def redact(text: str) -> str:
    for pattern, replacement in _RULES:
        text = re.sub(pattern, replacement, text)
    return text
