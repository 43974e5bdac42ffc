"""What a secret looks like: the names that it goes by, and the forms that it takes within text."""

import functools
import re
from collections.abc import Iterator
from typing import Any

# Names are compared in snake case. Some words mark a secret wherever they are, and others only at the end.
_ANYWHERE = re.compile(
    r"pass(word|wd|phrase|code)|(^|_)(secrets?|credentials?|creds|authorization|cookies?|webhook)(_|$)"
    r"|(api|access|auth|private)_?(key|token)(?!izer)"
)
_AT_THE_END = re.compile(r"(^|_)(keys?|pass|pwd|pw|auth|bearer|jwt|pat|sig|signature|sas|dsn)$|token$")
# These name where a secret is kept, a column of a row, a token of a vocabulary, or a count.
_HARMLESS = re.compile(
    r"_(file|path|dir|env|var|name|id|ids|type|mode|length)$"
    r"|(^|_)(prompt|question|answer|response|completion|solution|text|content|messages?|role|label|input|output|target"
    r"|chosen|rejected|image|video|audio|obs|observation|action|state|reward|score|column|data|meta|metadata|id|index"
    r"|sort|group|split|cache|primary|mask|ignore|inference|num|n)_keys?$"
    r"|(^|_)(bos|eos|eot|eod|pad|unk|sep|cls|mask|stop|start|end|think|special|image|video|audio|first|last|next|per"
    r"|max|min|num|n)_token$"
    r"|(^|_)(forward|backward|first|second|single|one|two)_pass$"
)
# A variable that is hidden in vain costs little, so a part of a word is enough there.
_VARIABLE = re.compile(r"TOKEN(?!IZER)|KEY|SECRET|PASS|CREDENTIAL|AUTH|PWD", re.IGNORECASE)
_REFERENCE = r"\$\{oc\.env:\w+\}"

# A password may hold characters that it should have had escaped. A port's number is no password.
_USER_INFO = re.compile(r"(?<=://)(?:[^\s/:@?\[]*:(?!\d+[/?#])[^\s@]*(?:@[^\s/?@]*)*|[^\s/?#]+)(?=@)")
_QUERY = r"(?P<start>\bhttps?://[^\s?]{1,2000}\?|\?(?=[\w.%\[\]-]+=))(?P<query>\S+)"
_FORMS = [
    re.compile(pattern)
    for pattern in (
        r"(?:^|=|://)[^\s/:@=]*:(?P<secret>(?!\$\{)[^\s/@]+)@(?!sha256:)[\w\[]",  # user:password@host
        r"(?i)^bearer (?P<secret>\S+)",
        r"(?i)\bbearer (?P<secret>(?=[\w.~+/=-]*\d)[\w.~+/=-]{8,})",
        r"(?<![\w/-])(?P<secret>(hf_|sk-|gh[opsu]_|github_pat_|glpat-|xox[abps]-|wandb_v1_)[\w-]{20,})",
        r"\b(?P<secret>eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)",  # a JSON web token
        r"(?P<secret>-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]+)",
        r"\$\{oc\.env:(?P<name>\w+), *(?P<secret>[^}]+)",  # a reference's default
        r"(?<![\w-])(?P<name>[\w-]+)=(?=['\"]?(?P<secret>[^\s'\"&;,]{4,256}))",  # as in a connection string
        r"(?<![\w-])(?P<name>--[\w-]+) (?=(?P<secret>[^\s-]\S{3,}))",
        r"['\"](?P<name>[\w-]+)['\"]: ?['\"](?P<secret>[^'\"]{4,})",  # as in JSON
        r"(?i)(?<![\w-])(?P<name>authorization|cookie|\w+-[\w-]+): ?(\w+ (?=\S))?(?P<secret>[^\s'\"]{4,})",  # a header
    )
]


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Return whether a key, a header or a variable of this name holds a secret, however its words are joined."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    snake = "_".join(words).lower()
    if _HARMLESS.search(snake):
        return False
    return bool(_ANYWHERE.search(snake) or _AT_THE_END.search(snake))


def is_secret_variable(name: str) -> bool:
    return bool(_VARIABLE.search(name))


def is_headers(name: str) -> bool:
    return name.lower().endswith("headers")


def is_plain_header(name: str) -> bool:
    return name.lower().replace("_", "-") in ("accept", "content-type", "user-agent")


def is_flag(item: Any) -> bool:
    """Return whether this item of a list names the next one, as `--api-key` does."""
    return isinstance(item, str) and bool(re.fullmatch(r"--[\w-]+", item))


def is_reference(text: str) -> bool:
    return bool(re.fullmatch(_REFERENCE, text))


def may_be_secret(text: str) -> bool:
    """Return whether a value under a secret's name is more than a switch or a small number."""
    return len(text) >= 4 and not re.fullmatch(r"(?i)true|false|none|null|auto|\d{1,7}", text)


def mask_urls(text: str, mark: str, is_value: bool = False) -> str:
    """Put `mark` in place of each URL's user info, and of every value in its query.

    In a message a URL ends at a space. A key's value that begins as a URL is one to its end.
    """

    def mask(part: str) -> str:
        return part if re.fullmatch(rf"|([\w.-]*:)?{_REFERENCE}", part) else mark

    def mask_query(match: re.Match[str]) -> str:
        items = []
        for item in match["query"].split("&"):
            name, equals, value = item.partition("=")
            is_pair = equals and value.strip("=")  # Base64 ends in the same sign.
            items.append(f"{name}={mask(value)}" if is_pair else mask(item))
        return match["start"] + "&".join(items)

    text = _USER_INFO.sub(lambda match: mask(match[0]), text)
    is_url = is_value and re.match(r"\w+://\S*\?", text)
    return re.sub(_QUERY.replace(r"\S+", "(?s:.+)") if is_url else _QUERY, mask_query, text)


def found_in(text: str) -> Iterator[str]:
    """Yield each part of the text that has a secret's form, or follows a secret's name."""
    is_template = "{%" in text  # The names in Jinja's code are those of its own variables.
    for form in _FORMS:
        for match in form.finditer(text):
            name = match.groupdict().get("name")
            if name and (is_template or name.lower() == "key" or not is_secret_name(name)):  # as in sorted(key=len)
                continue
            if not match["secret"].startswith(("<", "${")):
                yield match["secret"]


def opaque_parts(value: str) -> list[str]:
    """Return the value, or those in its query, that are one long word as a key is."""
    parts = re.findall(r"[?&](?:[^=&]*=)?([^&]*)", value) or [value]
    return [part for part in parts if re.fullmatch(r"[\w+=%.~-]{10,}", part)]
