"""Downloads that resume after an interruption."""

import http.client
import re
import time
import urllib.error
import urllib.request
from pathlib import Path

from fast_trainer.core._errors import InputError, first_line
from fast_trainer.core._progress import progress_bar

_TIMEOUT_SECONDS = 30
_PAUSE_SECONDS = 0.5
_TRIES_WITHOUT_PROGRESS = 3
_BLOCK_BYTES = 1 << 20


def download(url: str, target: Path) -> None:
    """Downloads `url` to `target`. What has arrived is kept in `target`.part, for retries and for a later call."""
    if not url.startswith(("http://", "https://")):
        raise InputError(f"{url} is not an http or https address.")
    partial, validator = Path(f"{target}.part"), Path(f"{target}.part.validator")
    most_received, failures = _size(partial), 0
    while True:
        try:
            _fetch_rest(url, partial, validator)
            break
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            failures = 0 if _size(partial) > most_received else failures + 1
            most_received = max(most_received, _size(partial))
            refused = isinstance(error, urllib.error.HTTPError) and error.code < 500
            if refused or failures == _TRIES_WITHOUT_PROGRESS:
                raise InputError(
                    f"Downloading {url} failed: {first_line(error)}. Run the command again to resume, "
                    f"pass --mirror, or put the file at {target}."
                ) from error
            time.sleep(_PAUSE_SECONDS * failures)
    partial.replace(target)
    validator.unlink(missing_ok=True)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _fetch_rest(url: str, partial: Path, validator: Path) -> None:
    offset = _size(partial)
    headers = {"Range": f"bytes={offset}-"} if offset else {}
    # With If-Range, a server whose file has changed sends all of the new one.
    if offset and _size(validator):
        headers["If-Range"] = validator.read_text()
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code != http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE or offset == 0:
            raise
        if error.headers.get("Content-Range") == f"bytes */{offset}":
            return
        partial.unlink()
        return _fetch_rest(url, partial, validator)
    with response:
        if response.status != http.HTTPStatus.PARTIAL_CONTENT:
            offset = 0
        elif not re.match(rf"bytes {offset}-", response.headers.get("Content-Range", "")):
            partial.unlink(missing_ok=True)
            raise http.client.HTTPException("the server sent another range than was asked for")
        total = None if response.length is None else offset + response.length
        with (
            partial.open("ab" if offset else "wb") as file,
            progress_bar(f"downloading {partial.stem}", total, "B", initial=offset) as bar,
        ):
            validator.write_text(response.headers.get("ETag") or response.headers.get("Last-Modified") or "")
            while block := response.read1(_BLOCK_BYTES):
                bar.update(file.write(block))
    if total is not None and _size(partial) < total:
        raise http.client.HTTPException(f"the connection closed after {_size(partial)} of {total} bytes")
