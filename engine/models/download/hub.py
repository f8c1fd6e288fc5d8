"""Finds and downloads files on the Hugging Face Hub, into the cache that other tools share."""

import hashlib
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO

import huggingface_hub as hf
from httpx2 import HTTPError
from huggingface_hub import constants, model_info
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from expertd.engine.models import gguf_names
from expertd.engine.models.download.faults import FAULTS, explained, refused_token, status, wait_out_limits
from expertd.engine.models.download.storage import progress_bar, require_space, wait_for_lock
from expertd.engine.models.hub_cache import repo_folder
from expertd.engine.models.selection import Selection, default_head, snapshot_of
from expertd.engine.models.snapshots import MAIN, Snapshots
from expertd.engine.protocol.errors import UserError
from expertd.engine.system.files import publish

_LISTING_TIMEOUT_S = 10
_RANGE_BYTES = 1 << 30  # the hub will not send a file of over 50 GB in one response
_RETRY_DELAYS_S = (0, 1, 4)  # between attempts that bring no new bytes


def fetch_gguf(repo: str, selection: Selection, revision: str, update: bool) -> Path:
    """Download what the selection picks from the repo. Returns its first file.

    What is cached stays at its commit unless `update` is set, and what goes with it comes from that commit.
    """
    snapshots = Snapshots(repo, revision)
    cached = None if update and not constants.HF_HUB_OFFLINE else snapshots.find(selection)
    pinned = snapshot_of(cached).name if cached else None if update or revision == MAIN else snapshots.commit
    with explained(repo):
        try:
            listing = partial(model_info, repo, revision=pinned or revision, timeout=_LISTING_TIMEOUT_S)
            info = wait_out_limits(listing, patient=not cached)
            files = [sibling.rfilename for sibling in info.siblings or ()]
            if not (name := selection.pick(files)):
                raise selection.refusal(repo, files)
            commit = pinned or info.sha
            path, *_ = _download_all(repo, commit or revision, gguf_names.splits(name))
        except FAULTS as error:
            if not cached:
                raise
            if not constants.HF_HUB_OFFLINE:
                why = refused_token(error) or f"the hub is not serving {repo}"
                print(f"Using the cached {cached.name}, as {why}", file=sys.stderr)
            path, commit = cached, pinned
    if commit and not (pinned and snapshots.commit):
        snapshots.move_to(commit)
    snapshots.release_replaced()
    return path


def fetch_head(repo: str, model: Path, patient: bool) -> Path:
    """Download the MTP head of the cached model's commit, if there is one. Returns that commit's folder."""
    root = snapshot_of(model)
    if constants.HF_HUB_OFFLINE:
        return root
    listing = partial(model_info, repo, revision=root.name, timeout=_LISTING_TIMEOUT_S)
    with explained(repo):
        info = wait_out_limits(partial(listing, files_metadata=True), patient)
        sizes = {sibling.rfilename: sibling.size or 0 for sibling in info.siblings or ()}
        if name := default_head(str(model.relative_to(root)), sizes):
            _download_all(repo, root.name, gguf_names.splits(name), patient)
    return root


def fetch_files(repo: str, revision: str, names: tuple[str, ...]) -> Path:
    """Download top-level files of one commit, with no request if they are cached. Returns their folder."""
    with explained(repo):
        return _download_all(repo, revision, names)[0].parent


def _download_all(repo: str, revision: str, names: Iterable[str], patient: bool = True) -> list[Path]:
    return [wait_out_limits(partial(download, repo, revision, name), patient) for name in names]


def download(repo: str, revision: str, name: str) -> Path:
    if isinstance(cached := hf.try_to_load_from_cache(repo, name, revision=revision), str):
        return Path(cached)
    # huggingface_hub discards an interrupted download, so the bytes are fetched here and it only links them.
    url = hf.hf_hub_url(repo, name, revision=revision)
    remote = hf.get_hf_file_metadata(url)
    if remote.size and remote.etag and re.fullmatch("[0-9a-f]{64}", remote.etag):  # a large file's SHA-256
        _download_blob(url, repo_folder(repo) / "blobs" / remote.etag, remote.size, name)
    return Path(hf.hf_hub_download(repo, name, revision=revision))


def _download_blob(url: str, blob: Path, size: int, name: str) -> None:
    unfinished = blob.with_suffix(".incomplete")
    locks = Path(constants.HF_HUB_CACHE) / ".locks" / blob.parents[1].name
    with wait_for_lock(locks / f"{blob.name}.lock", f"downloading {name}"):
        if blob.exists():
            return
        blob.parent.mkdir(parents=True, exist_ok=True)
        with unfinished.open("ab") as file:
            require_space(blob.parent, size - file.tell(), "HF_HOME")
            with progress_bar(name, size, "B", initial=file.tell()) as progress:
                _append_rest(url, file, size, lambda: progress.update(file.tell() - progress.n))
        print(f"Checking {name}", file=sys.stderr)
        with unfinished.open("rb") as written:
            digest = hashlib.file_digest(written, "sha256").hexdigest()
        if digest != blob.name:
            unfinished.unlink()
            raise UserError(f"{name} was damaged on the way (wrong SHA-256): run again to download it afresh")
        publish(unfinished, blob)


def _append_rest(url: str, file: BinaryIO, size: int, on_progress: Callable[[], object]) -> None:
    furthest, delays = file.tell(), iter(_RETRY_DELAYS_S)
    while file.tell() < size:
        try:
            for chunk in _next_range(url, file, size):
                file.write(chunk)
                on_progress()
            if file.tell() <= furthest:
                raise HTTPError("the download does not advance")
        except HTTPError as error:
            if status(error) in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.UNAUTHORIZED):
                raise
            if file.tell() <= furthest:
                if (delay := next(delays, None)) is None:
                    raise
                time.sleep(delay)
        if file.tell() > furthest:
            furthest, delays = file.tell(), iter(_RETRY_DELAYS_S)


def _next_range(url: str, file: BinaryIO, size: int) -> Iterator[bytes]:
    last = min(file.tell() + _RANGE_BYTES, size) - 1
    headers = build_hf_headers() | {"Range": f"bytes={file.tell()}-{last}", "Accept-Encoding": "identity"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with hf.get_session().stream(
        "GET", url, headers=headers, timeout=timeout, follow_redirects=True
    ) as response:
        hf.hf_raise_for_status(response)
        if response.status_code != 206:  # a mirror that knows no ranges starts from the top
            file.seek(0)
            file.truncate()
        yield from response.iter_bytes()
