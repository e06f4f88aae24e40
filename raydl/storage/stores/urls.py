"""Names for URLs. A query or password may be secret, so it is no part of a file's name."""

import posixpath
import re

import xxhash

_URL = re.compile(r"(?is)https?://(?:[^/?#]*@)?(?P<place>[^?#]*)(?:\?(?P<query>[^#]*))?.*")
# What S3, GCS, CloudFront and Azure add to sign a URL. It says nothing about the file.
_SIGNATURE = re.compile(
    r"(?i)(x-amz-.*|x-goog-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|sig|s[etpvr]|spr|sk(oid|tid|[tesv]))="
)
# A name like these may also choose the file, as in "download?token=1", so a file's address has it.
_MAYBE_SIGNATURE = re.compile(
    r"(?i)([^=]*(token|sig|sign|signature|hmac|expires?|expiry|accesskeyid|api_?key|auth_?key)_*"
    r"|exp|x-oss-(date|credential|signature-version)|q-(ak|sign-.*|key-time)|hdnts)="
)


def unsigned(text: str) -> str:
    """Returns a URL without what changes when it is signed again. Other text stays as it is."""
    match = _URL.fullmatch(text) if is_url(text) else None
    if match is None:
        return text
    given = match["query"].split("&") if match["query"] else []
    kept = [each for each in given if not (_SIGNATURE.match(each) or _MAYBE_SIGNATURE.match(each))]
    if kept == given and not text[: match.start("place")].endswith("@"):
        return text
    return f"{text.partition('://')[0]}://{match['place']}?{'&'.join(kept)}".removesuffix("?")


def is_url(path: object) -> bool:
    return isinstance(path, str) and path[:8].lower().startswith(("http://", "https://"))


class NameWithUrl(str):
    """The name of a sample's file. It carries its URL, since there may be billions of those.

    It reads as the host and path, but equals only a name of the same address.
    """

    url: str
    address: str

    @classmethod
    def of(cls, url: str) -> "NameWithUrl":
        place, address = _parts(url)
        name = cls(posixpath.normpath(place))
        name.url = url
        name.address = address
        return name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NameWithUrl) and self.address == other.address

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.address)

    def __reduce__(self) -> tuple[object, ...]:
        return NameWithUrl.of, (self.url,)


class Urls:
    """Those of one scheme. It keeps the URLs of a listing, whose names are plain text."""

    def __init__(self, scheme: str) -> None:
        self._scheme = scheme
        self._full: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        if isinstance(name, NameWithUrl):
            return name.url
        return self._full.get(name) or self._scheme + name

    def add(self, url: str) -> str:
        """Gives the name: the host and path, and a digest if only the query tells files apart."""
        place, address = _parts(url)
        name = posixpath.normpath(place)
        if _parts(self._full.setdefault(name, url))[1] != address:
            folder, _, base = name.rpartition("/")
            name = posixpath.join(folder, f"{xxhash.xxh3_64_hexdigest(address.encode())}-{base}")
        self._full[name] = url
        return name

    def address(self, name: str) -> str:
        return self._scheme + _parts(self[name])[1]


def _parts(url: str) -> tuple[str, str]:
    """The host and path, and the same with whatever in the query may choose the file."""
    match = _URL.fullmatch(url)
    assert match
    choices = [each for each in (match["query"] or "").split("&") if not _SIGNATURE.match(each)]
    return match["place"], f"{match['place']}?{'&'.join(choices)}"
