"""Takes passwords and signatures out of text. Every error, warning and summary passes through here.

Messages quote what the user passed, and that is often a URL with a typo in it. So the patterns go
by what a secret looks like, and do not need a valid URL around it.
"""

import re

_HIDDEN = "***"

# A path library turns "https://host" into "https:/host", and people leave out the colon.
_SCHEME = r"(?:\w:/{1,2}|[a-z]//)"
_USER = r"[^\s/:@'\"\[]*"
_PORT = r"\d{1,5}(?![^\s/?#'\"),.:])"
_AT_HOST = r"@[\w-]+(?:\.[\w-]+)*(?::\d+)?/"
# A secret runs to a space or a quote, but the punctuation of the sentence is no part of it.
_TO_THE_END = r"[^\s'\"]*[^\s'\".,:;)\]]"
_SECRET_NAME = r"x-(?:amz|goog)-[\w-]+|[\w-]*(?:sig|signature|token|key|secret|password|credential)"


def _password(before: str, password: str, after: str = "@") -> str:
    return rf"{before}(?:(?P<secret>{password})(?={after})|{password})"


def _query(url: str, start: str = "") -> str:
    return rf"{url}[^\s?'\"]*(?:\?{start}(?P<secret>{_TO_THE_END}))?"


# A match ends with its secret, if it has one. Passwords and queries also match the text that they
# have searched in vain. Searching a long word again from each colon would take quadratic time.
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # A password may hold any character, even "/" or "@". After a bucket, none is a port.
        _password(r"\b(?:s3a?|gc?s):/{1,2}", rf"{_USER}:\S*"),
        _password(_SCHEME, rf"{_USER}:(?!/|{_PORT})\S*"),
        # A token in the place of a user's name. Azure puts the container there.
        r"(?:http|ftp)s?:/{1,2}(?P<secret>[^\s/@'\"]+)(?=@)",
        # A password whose "@" was cut off, and one without a scheme.
        rf"\w://(?P<secret>{_USER}:(?![/:]|{_PORT}){_TO_THE_END})",
        _password(r"(?<![\w.%-])", r"[\w.%-]+:(?![/\d])\S+", after=_AT_HOST),
        # The whole query of a URL. Elsewhere "?" is a wildcard, or a part of a file's name.
        _query(r"\bhttps?://"),
        rf"\burl: [^\s?'\"]*\?(?P<secret>{_TO_THE_END})",
        _query(_SCHEME, start=r"(?=[\w.-]+=)"),
        rf"[?&](?:{_SECRET_NAME})=(?P<secret>{_TO_THE_END})",
        # A token of the Hugging Face Hub.
        r"\bhf_(?P<secret>[a-z0-9]{30,})\b",
    )
]


def redact(text: str) -> str:
    for pattern in _SECRETS:
        text = pattern.sub(_without_secret, text)
    return text


def _without_secret(match: re.Match[str]) -> str:
    if match["secret"] is None:
        return match[0]
    return match[0].removesuffix(match["secret"]) + _HIDDEN


def redact_causes(error: BaseException | None) -> None:
    """Edits another library's exception and those behind it, which a traceback will print."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if redact(str(error)) != str(error):
            error.args = tuple(map(_redacted, error.args))
            if isinstance(error, OSError) and error.filename:
                error.filename = _redacted(error.filename)
        error = error.__cause__ or error.__context__


def _redacted(value: object) -> object:
    """Keeps a value as it is, unless its text holds a secret."""
    text = str(value)
    if redact(text) == text:
        return value
    return redact(text)
