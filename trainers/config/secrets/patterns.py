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
_QUERY_START = r"(?P<start>\bhttps?://[^\s?]{1,2000}\?|\?(?=[\w.%\[\]-]+=))"
_QUERY = re.compile(_QUERY_START + r"(?P<query>\S+)")
_QUERY_TO_THE_END = re.compile(_QUERY_START + r"(?P<query>.+)", re.DOTALL)
_SLURM_SIGNAL = r"[BR]+:[A-Z\d]+@\d+(?![\w.@:/-])"  # `B:USR1@150` has the form of a login.
_PUNCTUATION = "'\"`).,:"
_FORMS = [
    re.compile(pattern)
    for pattern in (
        # user:password@host
        rf"(?:^|=|://)(?!{_SLURM_SIGNAL})[^\s/:@=]*:(?P<secret>(?!\$\{{)[^\s/@]+)@(?!sha256:)[\w\[]",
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
    """Return whether an environment variable of this name may hold a secret."""
    return bool(_VARIABLE.search(name))


def is_headers(name: str) -> bool:
    return name.lower().endswith("headers")


def is_plain_header(name: str) -> bool:
    """Return whether an HTTP header of this name is known to hold no secret."""
    return name.lower().replace("_", "-") in ("accept", "content-type", "user-agent")


def is_flag(item: Any) -> bool:
    """Return whether this item of a list names the next one, as `--api-key` does."""
    return isinstance(item, str) and bool(re.fullmatch(r"--[\w-]+", item))


def is_placeholder(text: str) -> bool:
    """Return whether the text is empty, a reference to a variable, or a token such as `<eos>`."""
    return bool(re.fullmatch(rf"|{_REFERENCE}|<[a-z_|/]+>", text))


def is_column(name: str, value: str) -> bool:
    """Return whether a setting of a data set or a model is like `key=text` or `d_key=4096`, and unlike `api_key`."""
    is_weak_name = re.search(r"(^|_)keys?$", name) and not _ANYWHERE.search(name)
    return bool(is_weak_name and re.fullmatch(r"[a-z]{1,12}(_[a-z]{1,12})?|\d{1,5}", value))


def may_be_secret(text: str) -> bool:
    """Return whether a value under a secret's name is more than a switch or a small number."""
    return len(text) >= 4 and not re.fullmatch(r"(?i)true|false|none|null|auto|\d{1,7}", text)


def is_word(text: str) -> bool:
    """Return whether the text may be an ordinary word, such as `postgres` or `EMPTY`."""
    return bool(re.fullmatch(r"[A-Z]?[a-z]{1,9}|[A-Z]{1,9}", text))


def is_distinctive(secret: str) -> bool:
    """Return whether other text can contain this secret only as a copy, and not by chance."""
    return len(secret) >= 8 and not is_word(secret)


def is_key(text: str) -> bool:
    """Return whether the text looks drawn at random, unlike an example such as `hunter2` or `YOUR_API_KEY`."""
    return len(text) >= 12 and bool(re.search(r"\d|[a-z][A-Z]", text))


def mask_urls(text: str, mark: str, is_value: bool = False) -> str:
    """Put `mark` in place of each URL's user info, and of every value in its query.

    In a message a URL ends at a space, less any punctuation. A key's value that begins as a URL is one to its end.
    """

    def mask(part: str) -> str:
        return part if re.fullmatch(rf"|([\w.-]*:)?{_REFERENCE}", part) else mark

    def mask_query(match: re.Match[str]) -> str:
        query = match["query"] if is_value else match["query"].rstrip(_PUNCTUATION)
        items = []
        for item in query.split("&"):
            name, equals, value = item.partition("=")
            is_pair = equals and value.strip("=")  # Base64 ends in the same sign.
            items.append(f"{name}={mask(value)}" if is_pair else mask(item))
        return match["start"] + "&".join(items) + match["query"].removeprefix(query)

    text = _USER_INFO.sub(lambda match: mask(match[0]), text)
    is_whole_url = is_value and re.match(r"\w+://\S*\?", text)
    query_pattern = _QUERY_TO_THE_END if is_whole_url else _QUERY
    return query_pattern.sub(mask_query, text)


def found_in(text: str) -> Iterator[str]:
    """Yield each part of the text that has a secret's form, or follows a secret's name."""
    is_template = "{%" in text  # The names in Jinja's code are those of its own variables.
    for form in _FORMS:
        for match in form.finditer(text):
            name = match.groupdict().get("name")
            secret = match["secret"]
            if name and (is_template or not is_secret_name(name) or _is_code(name, secret)):
                continue
            if not secret.startswith(("<", "${")):
                yield secret


def _is_code(name: str, value: str) -> bool:
    """Return whether it is an argument in a traceback, such as `key=len`, `token=None` or `token=self.token`."""
    last_word = value.rstrip(")").rpartition(".")[2]
    return name.lower() == "key" or last_word in (name, "None", "True", "False")


def opaque_parts(value: str) -> list[str]:
    """Return the value, or those in its query, that are one long word as a key is."""
    parts = re.findall(r"[?&](?:[^=&]*=)?([^&]*)", value) or [value]
    return [part for part in parts if re.fullmatch(r"[\w+=%.~-]{10,}", part)]
