"""Fetching one large file over HTTP, going on from where an earlier attempt stopped."""

import hashlib
import time
from pathlib import Path
from typing import NamedTuple

import requests
from tqdm import tqdm
from urllib3.exceptions import HTTPError

from ovd_manifests.errors import UserError
from ovd_manifests.store import HTTP_SILENCE

PAUSES = (1, 2, 4, 8, 16)  # seconds before each further attempt, while none of them brings a byte
_BLOCK = 1 << 16
_TRY_LATER = (408, 429, 500, 502, 503, 504)


class RemoteFile(NamedTuple):
    url: str
    size: int | None  # None: the server does not say
    version: str  # its strong ETag or its date; blank if it has neither

    @property
    def digest(self) -> str:
        """Differs for each version, so that a part of one is never continued with another."""
        return hashlib.sha256(f"{self.size} {self.version}".encode()).hexdigest()[:16]


def ask_about(url: str) -> RemoteFile:
    """By the headers of a GET, since a signed address is not good for a HEAD."""
    try:
        with _get(url, {}) as response:
            if response.headers.get("Content-Type", "").startswith("text/html"):
                raise UserError(f"{url} gives a web page, and not the file: it may have moved")
            length = response.headers.get("Content-Length", "")
            return RemoteFile(url, int(length) if length.isdecimal() else None, _version(response))
    except requests.RequestException as error:
        raise UserError(f"cannot fetch {url}: {_cause(error)}") from None


def fetch_file(remote: RemoteFile, part: Path, title: str) -> None:
    """Make `part` the whole file. It may hold the beginning already."""
    part.touch()
    pauses = iter(PAUSES)
    furthest = part.stat().st_size
    while part.stat().st_size != remote.size:
        try:
            _append(remote, part, title)
            return
        except (requests.RequestException, HTTPError) as error:
            if part.stat().st_size > furthest:
                furthest = part.stat().st_size
                pauses = iter(PAUSES)
            if (pause := next(pauses, None)) is None:
                raise UserError(f"cannot fetch {remote.url}: {_cause(error)}. Rerun to resume") from None
            time.sleep(pause)


def _append(remote: RemoteFile, part: Path, title: str) -> None:
    start = part.stat().st_size if remote.version and remote.size else 0
    headers = {"Range": f"bytes={start}-", "If-Range": remote.version} if start else {}
    with _get(remote.url, headers) as response:
        if _version(response) not in ("", remote.version):
            raise UserError(f"{remote.url} changed while it was fetched: rerun to fetch it afresh")
        if response.status_code != 206:  # the server sends all of it
            start = 0
        elif not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            raise UserError(f"{remote.url} sent another part of the file than was asked for")
        bar = tqdm(desc=title, total=remote.size, initial=start, unit="B", unit_scale=True)
        with bar, part.open("ab" if start else "wb") as file:
            for block in response.raw.stream(_BLOCK, decode_content=False):
                bar.update(file.write(block))
    if remote.size not in (None, part.stat().st_size):
        raise requests.ConnectionError(f"{part.stat().st_size:,} of its {remote.size:,} bytes came")


def _get(url: str, headers: dict[str, str]) -> requests.Response:
    """Raises one of requests' errors where trying again may help."""
    headers = {"Accept-Encoding": "identity", **headers}
    response = requests.get(url, headers=headers, stream=True, timeout=HTTP_SILENCE)
    if response.ok:
        return response
    response.close()
    answer = f"the server says {response.status_code} {response.reason}"
    if response.status_code in _TRY_LATER:
        raise requests.HTTPError(answer)
    raise UserError(f"cannot fetch {url}: {answer}")


def _version(response: requests.Response) -> str:
    tag = response.headers.get("ETag", "")
    return tag if tag.startswith('"') else response.headers.get("Last-Modified", "")


def _cause(error: BaseException) -> str:
    """The system's own words. The errors around them repeat the address, with any signature in it."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error)
