"""Makes text fit to be shown or stored: secrets are hidden, and what is not UTF-8 is escaped.

A secret is the value of an environment variable whose name suggests one, or a credential in a URL. Each process hides
those that it knows wherever text leaves it: in a worker's replies, on a cluster's nodes, on the console and in every
record that is stored.
"""

import functools
import html
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO, TypeVar, cast
from urllib.parse import quote, unquote

from msgspec import Struct, structs

T = TypeVar("T")

_MASK = "***"
_SECRET_NAME = re.compile(
    r"TOKEN(?!IZ)|SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIAL|WEBHOOK|CONNECTION_STRING|AUTHORIZATION"
    r"|KEYS?(_|\d|$)|(^|_)(PASS|PAT|AUTH|CREDS?|COOKIES?|DSN|JWT|SAS|BEARER)(_|\d|$)|_PWD$",
    re.IGNORECASE,
)
# Such names also hold settings, as MAX_TOKENS and USE_AUTH do.
_SETTING = re.compile(r"[\d.]{1,7}|(en|dis)abled?|default|required|optional", re.IGNORECASE)
# Anything shorter is found in ordinary text.
_SHORTEST_SECRET = 6
# So long a start or end of a secret is hidden wherever it stands. A shorter one is hidden where text has been cut.
_LONG_PART = 12
_CUT_AFTER = ("\n", "...", "…")
_CUT_BEFORE = (*_CUT_AFTER, ": ")
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/\s]+)@")
# Fields that programs match on. They come from the project, git or kernelgate, so a secret is there only by chance.
_IDENTIFIERS = frozenset(
    {"id", "op", "kind", "params", "mode", "verdict", "metric", "hardware", "device", "command", "commit", "answer"}
    | {"cause", "cases", "values", "speeds", "path"}
)

# Every spelling of each secret that this process has seen. It is replaced and never changed, as threads read it.
_secrets: frozenset[str] = frozenset()


def clean(value: T) -> T:
    """Hide the secrets in a string or in all the strings of a record, and escape lone surrogates."""
    _learn_environment()
    return cast(T, _map_strings(value, lambda text: escape(_masked(text)), escape))


def hide_secrets(value: T) -> T:
    """Hide the secrets in a record that is still in use, and whose file names must therefore stay as they are."""
    _learn_environment()
    return cast(T, _map_strings(value, _masked, str))


def escape(text: str) -> str:
    """Spell out lone surrogates, which stand for bytes that are not UTF-8 and can be neither stored nor sent."""
    return text.encode(errors="backslashreplace").decode()


def may_hold_secret(data: bytes) -> bool:
    """Whether the records in this JSON need `clean`, which is slow for a store of many runs."""
    _learn_environment()
    text = data.decode(errors="replace")
    return bool(_URL_PASSWORD.search(text) or _ends_of(_secrets).search(text))


def is_secret(name: str, value: str) -> bool:
    """Whether an environment variable holds a secret, and not a setting or the path of a file that has one."""
    if not _SECRET_NAME.search(name) or len(value.strip()) < _SHORTEST_SECRET or _SETTING.fullmatch(value):
        return False
    return not (value.startswith("/") and os.path.exists(value))


def learn_credentials(url: str) -> None:
    """Hide from now on the user, password and query of a store's URL or a cluster's address.

    It is not parsed as a URL, since a password that was not quoted may hold any of "/?#@".
    """
    for link in re.split(r"::(?=\w+://)", url):  # fsspec chains them
        login, _, location = link.split("://", 1)[-1].rpartition("@")
        if login:
            _remember(f"{login}@")
        if ":" in login:
            # Libraries name the parts into which they have cut it.
            _remember_if_long(login.partition(":")[2], *re.split("[:/?#@]", login))
        elif len(login) >= _LONG_PART and "/" not in login:  # a token in the user's place
            _remember(login)
        _, *queries = re.split("[?#;]", location, maxsplit=1)
        for query in queries:
            _remember_if_long(query, *(field.partition("=")[2] for field in query.split("&")))


@functools.cache
def watch_environment() -> None:
    """Also learn the secrets that are set for only a while, as a test or a `.env` file does."""
    putenv = os.putenv

    def learn_and_put(name: Any, value: Any, /) -> None:
        putenv(name, value)
        _learn_variable(os.fsdecode(name), os.fsdecode(value))

    os.putenv = learn_and_put


class CleanStream:
    """A text stream that cleans all that is written to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(clean(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _learn_environment() -> None:
    for name, value in os.environ.copy().items():
        _learn_variable(name, value)


@functools.lru_cache(maxsize=4096)
def _learn_variable(name: str, value: str) -> None:
    if is_secret(name, value):
        _remember(value.strip())
        _remember_if_long(*_URL_PASSWORD.findall(value))
        for part in value.split():  # the lines of a key, or the token after "Bearer"
            if len(part) >= _LONG_PART:
                _remember(part)
    elif name == "RAY_ADDRESS" or (name == "KERNELGATE_STORE" and "://" in value):
        learn_credentials(value)
    else:
        _remember_if_long(*_URL_PASSWORD.findall(value))


def _remember_if_long(*candidates: str) -> None:
    for candidate in candidates:
        if len(candidate) >= _SHORTEST_SECRET:
            _remember(candidate)


def _remember(secret: str) -> None:
    global _secrets
    spellings = {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], html.escape(secret), unquote(secret)}
    spellings.add(quote(os.fsencode(secret), safe=""))
    spellings.add(secret.replace("'", "'\\''"))  # as a shell traces it
    _secrets |= spellings


@functools.lru_cache(maxsize=1)
def _ends_of(secrets: frozenset[str]) -> re.Pattern[str]:
    """Make a pattern for the start or end of any secret, without which a text has none."""
    ends = {end for secret in secrets for end in (secret[:_SHORTEST_SECRET], secret[-_SHORTEST_SECRET:])}
    ends |= {json.dumps(end, ensure_ascii=False)[1:-1] for end in ends}  # for `may_hold_secret`
    return re.compile("|".join(map(re.escape, ends)) or "(?!)")


def _map_strings(value: Any, on_text: Callable[[str], str], on_identifier: Callable[[str], str]) -> Any:
    if type(value) is str:
        return on_text(value)
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(_map_strings(item, on_text, on_identifier) for item in value)
    if isinstance(value, dict):
        keys = _map_strings(list(value), on_identifier, on_identifier)
        return dict(zip(keys, _map_strings(list(value.values()), on_text, on_identifier), strict=True))
    if isinstance(value, Struct):
        fields = structs.asdict(value)
        for name, field in fields.items():
            fields[name] = _map_strings(field, on_identifier if name in _IDENTIFIERS else on_text, on_identifier)
        return structs.replace(value, **fields)
    return value


def _masked(text: str) -> str:
    spans = [match.span(1) for match in _URL_PASSWORD.finditer(text)]
    if _ends_of(_secrets).search(text):
        spans += [span for secret in _secrets for span in _spans_of(secret, text)]
    pieces, shown_from = [], 0
    for start, end in sorted(spans):
        if start >= shown_from:
            pieces += [text[shown_from:start], _MASK]
        shown_from = max(shown_from, end)
    return "".join([*pieces, text[shown_from:]])


def _spans_of(secret: str, text: str) -> Iterator[tuple[int, int]]:
    """Find a secret in a text, whole or with one end cut off by whoever shortened the text."""
    for start, end in _prefixes_of(secret, text):
        is_cut = end == len(text) or text.startswith(_CUT_AFTER, end)
        if is_cut or end - start >= min(len(secret), _LONG_PART):
            yield start, end
    for start, end in _prefixes_of(secret[::-1], text[::-1]):
        start, end = len(text) - end, len(text) - start
        is_cut = start == 0 or text.endswith(_CUT_BEFORE, 0, start)
        if is_cut or end - start >= _LONG_PART:
            yield start, end


def _prefixes_of(secret: str, text: str) -> Iterator[tuple[int, int]]:
    for match in re.finditer(f"(?={re.escape(secret[:_SHORTEST_SECRET])})", text):
        start = match.start()
        prefix = os.path.commonprefix([secret, text[start : start + len(secret)]])  # noqa: RUF071 (they are not paths)
        yield start, start + len(prefix)
