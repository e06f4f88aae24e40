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


def is_url(path: object) -> bool:
    return isinstance(path, str) and path[:8].lower().startswith(("http://", "https://"))


class Urls:
    """Those of one scheme."""

    def __init__(self, scheme: str) -> None:
        self._scheme = scheme
        self._full: dict[str, str] = {}  # Where the name does not say it all.

    def __getitem__(self, name: str) -> str:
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
