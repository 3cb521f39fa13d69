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
# Variables with such names also hold settings, as MAX_TOKENS and USE_AUTH do. These values are not secrets.
_SETTING = re.compile(r"[\d.]{1,7}|(en|dis)abled?|default|required|optional", re.IGNORECASE)
# A shorter value would also be found in ordinary text.
_SHORTEST_SECRET = 6
# A secret's start or end of this length is hidden wherever it stands. A shorter one is hidden where text was cut.
_LONG_PART = 12
# What follows, and what precedes, a place where text may have been cut.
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


def redact_and_escape(value: T) -> T:
    """Return a copy of a string or a record with its secrets masked and its lone surrogates escaped."""
    _learn_environment()
    return cast(T, _map_strings(value, lambda text: escape_surrogates(_mask_secrets(text)), escape_surrogates))


def hide_secrets(value: T) -> T:
    """Return a copy of a string or a record with its secrets masked, but nothing escaped.

    This is for a record that is still in use, whose file names must stay as they are.
    """
    _learn_environment()
    return cast(T, _map_strings(value, _mask_secrets, str))


def escape_surrogates(text: str) -> str:
    """Replace lone surrogates by backslash escapes. They stand for non-UTF-8 bytes, and cannot be stored or sent."""
    return text.encode(errors="backslashreplace").decode()


def may_hold_secret(data: bytes) -> bool:
    """Return whether encoded JSON may contain a secret.

    This quick test spares a large store the slow full redaction.
    """
    _learn_environment()
    text = data.decode(errors="replace")
    return bool(_URL_PASSWORD.search(text) or _secret_ends_pattern(_secrets).search(text))


def is_secret(name: str, value: str) -> bool:
    """Return whether an environment variable holds a secret, and not a setting or the path of a file that has one."""
    if not _SECRET_NAME.search(name) or len(value.strip()) < _SHORTEST_SECRET or _SETTING.fullmatch(value):
        return False
    return not (value.startswith("/") and os.path.exists(value))


def learn_credentials(url: str) -> None:
    """Register the user, password and query of a store's URL or a cluster's address as secrets to mask.

    The text is not parsed as a URL, since a password that was not quoted may hold any of "/?#@".
    """
    for link in re.split(r"::(?=\w+://)", url):  # fsspec chains URLs with "::"
        login, _, location = link.split("://", 1)[-1].rpartition("@")
        if login:
            _remember(f"{login}@")
        if ":" in login:
            # Libraries' error messages quote the parts into which they have split the login.
            _remember_if_long(login.partition(":")[2], *re.split("[:/?#@]", login))
        elif len(login) >= _LONG_PART and "/" not in login:  # a token in the user's place
            _remember(login)
        _, *queries = re.split("[?#;]", location, maxsplit=1)
        for query in queries:
            _remember_if_long(query, *(field.partition("=")[2] for field in query.split("&")))


@functools.cache
def watch_environment() -> None:
    """Wrap `os.putenv` to register secrets that are set for only a while, as a test or a `.env` file sets them."""
    putenv = os.putenv

    def learn_and_put(name: Any, value: Any, /) -> None:
        """Set an environment variable, as `os.putenv` does, and register any secret in it."""
        putenv(name, value)
        _learn_variable(os.fsdecode(name), os.fsdecode(value))

    os.putenv = learn_and_put


class RedactingStream:
    """A wrapper of a text stream that masks secrets and escapes lone surrogates in all that is written."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        """Write the redacted text to the wrapped stream, and return the length of the original text."""
        self._stream.write(redact_and_escape(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        """Forward every other attribute to the wrapped stream."""
        return getattr(self._stream, name)


def _learn_environment() -> None:
    """Register the secrets in the current environment variables, so that they are masked from now on."""
    for name, value in os.environ.copy().items():
        _learn_variable(name, value)


@functools.lru_cache(maxsize=4096)
def _learn_variable(name: str, value: str) -> None:
    """Register the secrets in one environment variable: its whole value, or the credentials of a URL in it."""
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
    """Register as secrets those strings that are too long to occur in ordinary text by chance."""
    for candidate in candidates:
        if len(candidate) >= _SHORTEST_SECRET:
            _remember(candidate)


def _remember(secret: str) -> None:
    """Register a secret to mask, in its plain spelling and as Python, JSON, HTML, a URL or a shell would quote it."""
    global _secrets
    spellings = {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], html.escape(secret), unquote(secret)}
    spellings.add(quote(os.fsencode(secret), safe=""))
    spellings.add(secret.replace("'", "'\\''"))  # as a shell traces it
    _secrets |= spellings


@functools.lru_cache(maxsize=1)
def _secret_ends_pattern(secrets: frozenset[str]) -> re.Pattern[str]:
    """Compile a pattern for the first or last characters of any secret. A text that does not match has no secret."""
    ends = {end for secret in secrets for end in (secret[:_SHORTEST_SECRET], secret[-_SHORTEST_SECRET:])}
    ends |= {json.dumps(end, ensure_ascii=False)[1:-1] for end in ends}  # for `may_hold_secret`
    never_matches = "(?!)"
    return re.compile("|".join(map(re.escape, ends)) or never_matches)


def _map_strings(value: Any, on_text: Callable[[str], str], on_identifier: Callable[[str], str]) -> Any:
    """Return a copy of a nested value with a function applied to each string in it.

    `on_identifier` is applied to dict keys and to the fields that programs match on, and `on_text` to the rest.
    """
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
            on_field = on_identifier if name in _IDENTIFIERS else on_text
            fields[name] = _map_strings(field, on_field, on_identifier)
        return structs.replace(value, **fields)
    return value


def _mask_secrets(text: str) -> str:
    """Replace each known secret, and each password of a URL, in a text by "***"."""
    spans = [match.span(1) for match in _URL_PASSWORD.finditer(text)]
    if _secret_ends_pattern(_secrets).search(text):
        spans += [span for secret in _secrets for span in _find_secret(secret, text)]
    pieces: list[str] = []
    shown_from = 0
    for start, end in sorted(spans):
        if start >= shown_from:
            pieces += [text[shown_from:start], _MASK]
        shown_from = max(shown_from, end)
    return "".join([*pieces, text[shown_from:]])


def _find_secret(secret: str, text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each occurrence of a secret in a text, whole or with one end cut off."""
    for start, end in _find_prefixes(secret, text):
        is_cut = end == len(text) or text.startswith(_CUT_AFTER, end)
        if is_cut or end - start >= min(len(secret), _LONG_PART):
            yield start, end
    # The secret's suffixes are its prefixes when both strings are reversed.
    for start, end in _find_prefixes(secret[::-1], text[::-1]):
        start, end = len(text) - end, len(text) - start
        is_cut = start == 0 or text.endswith(_CUT_BEFORE, 0, start)
        if is_cut or end - start >= _LONG_PART:
            yield start, end


def _find_prefixes(secret: str, text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each place where a text has at least the first few characters of a secret."""
    for match in re.finditer(f"(?={re.escape(secret[:_SHORTEST_SECRET])})", text):
        start = match.start()
        prefix = os.path.commonprefix([secret, text[start : start + len(secret)]])  # noqa: RUF071 (they are not paths)
        yield start, start + len(prefix)
