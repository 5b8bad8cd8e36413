"""The files behind the addresses that Label Studio and cloud stores give to images."""

import re
from urllib.parse import unquote

_SERVED = re.compile(r"(?:https?://[^?]*)?/[^?]*\?(?:d|filepath)=([^&]+)")
_WEB = re.compile(r"https?://[^/]*/([^?#]+)")
_STORE = re.compile(r"(?!https?:)[a-z][a-z0-9+-]+://[^/]*/(.+)")  # s3, gs, azure-blob, file
_UPLOAD = re.compile(r"(?:^|/)upload/(?:\d+/)?([0-9a-f]{8}-([^/]+))$")


def path_in_url(url: str) -> str | None:
    """The file's path on its server or in its bucket, still percent-encoded; None if no URL."""
    url = url.strip()
    match = _SERVED.match(url) or _WEB.match(url) or _STORE.match(url)
    return match[1] if match else None


def uploaded_names(path: str) -> tuple[str, ...]:
    """The name of Label Studio's copy of an upload, and that name without its random prefix."""
    match = _UPLOAD.search(unquote(path))
    return match.groups() if match else ()


def as_uploaded(name: str) -> str:
    """The name that a file gets on upload: spaces become underscores, and punctuation is lost."""
    return re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_"))
