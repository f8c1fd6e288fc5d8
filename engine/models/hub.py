"""Finds and downloads files on the Hugging Face Hub, into the cache that other tools share."""

import hashlib
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import huggingface_hub as hf
from httpx2 import HTTPError
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from expertd.engine.errors import UserError
from expertd.engine.models import gguf_names
from expertd.engine.models.storage import lock, progress_bar, require_space, sync_and_rename

_LISTING_TIMEOUT_S = 10
_RANGE_BYTES = 1 << 30  # the hub will not send a file of over 50 GB in one response
_RETRY_DELAYS_S = (0, 1, 4)  # between attempts that bring no new bytes
_FAULTS = (HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError)


def fetch_gguf(repo: str, quant: str | None) -> Path:
    """Download the repo's model in that quantization, or the preferred one. Returns its first file."""
    with _explained(repo):
        try:
            info = hf.model_info(repo, timeout=_LISTING_TIMEOUT_S)
            name = _choose(repo, [file.rfilename for file in info.siblings or ()], quant)
            paths = [download(repo, info.sha or "main", split) for split in gguf_names.splits(name)]
        except _FAULTS:
            if not (cached := _cached_gguf(repo, quant)):
                raise
            print(f"The hub is not serving {repo}: using the cached {cached.name}", file=sys.stderr)
            return cached
    return paths[0]


def fetch_files(repo: str, revision: str, names: tuple[str, ...]) -> Path:
    """Download top-level files of one commit, with no request if they are cached. Returns their folder."""
    with _explained(repo):
        paths = [download(repo, revision, name) for name in names]
    return paths[0].parent


def download(repo: str, revision: str, name: str) -> Path:
    if isinstance(cached := hf.try_to_load_from_cache(repo, name, revision=revision), str):
        return Path(cached)
    # huggingface_hub discards an interrupted download, so the bytes are fetched here and it only links them.
    url = hf.hf_hub_url(repo, name, revision=revision)
    remote = hf.get_hf_file_metadata(url)
    if remote.size and remote.etag and re.fullmatch("[0-9a-f]{64}", remote.etag):  # a large file's SHA-256
        _download_blob(url, _repo_folder(repo) / "blobs" / remote.etag, remote.size, name)
    return Path(hf.hf_hub_download(repo, name, revision=revision))


def _choose(repo: str, files: list[str], quant: str | None) -> str:
    names = gguf_names.models(files)
    if not names:
        raise UserError(
            f"{repo} holds no GGUF model: pick a repo from "
            f"https://huggingface.co/models?library=gguf&other=base_model:quantized:{repo} "
            "or make one with llama.cpp's convert_hf_to_gguf.py"
        )
    if name := gguf_names.choose(names, quant):
        return name
    offered = ", ".join(sorted({gguf_names.quant(name) for name in names}))
    raise UserError(f"{repo} has no quantization {quant}: after the colon, put one of {offered}")


def _repo_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _cached_gguf(repo: str, quant: str | None) -> Path | None:
    found: dict[str, Path] = {}
    for snapshot in sorted(_repo_folder(repo).glob("snapshots/*"), key=lambda path: path.stat().st_mtime):
        files = (str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file())
        found |= {name: snapshot / name for name in gguf_names.models(files)}
    name = gguf_names.choose(sorted(found), quant)
    return found[name] if name else None


def _download_blob(url: str, blob: Path, size: int, name: str) -> None:
    partial = blob.with_suffix(".incomplete")
    locks = Path(constants.HF_HUB_CACHE) / ".locks" / blob.parents[1].name
    with lock(locks / f"{blob.name}.lock", f"downloading {name}"):
        if blob.exists():
            return
        blob.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("ab") as file:
            require_space(blob.parent, size - file.tell(), "HF_HOME")
            with progress_bar(name, size, "B", initial=file.tell()) as progress:
                _append_rest(url, file, size, lambda: progress.update(file.tell() - progress.n))
        print(f"Checking {name}", file=sys.stderr)
        with partial.open("rb") as written:
            digest = hashlib.file_digest(written, "sha256").hexdigest()
        if digest != blob.name:
            partial.unlink()
            raise UserError(f"{name} was damaged on the way (wrong SHA-256): run again to download it afresh")
        sync_and_rename(partial, blob)


def _append_rest(url: str, file: BinaryIO, size: int, on_progress: Callable[[], object]) -> None:
    furthest, delays = file.tell(), iter(_RETRY_DELAYS_S)
    while file.tell() < size:
        try:
            for chunk in _next_range(url, file, size):
                file.write(chunk)
                on_progress()
            if file.tell() <= furthest:
                raise HTTPError("the download does not advance")
        except HTTPError:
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


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise UserError(
            f"{repo} is gated: accept its terms at https://huggingface.co/{repo}, "
            "then run `hf auth login` or set HF_TOKEN"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{repo} is neither a file nor a Hugging Face repo that you can read: check the spelling, "
            "and for a private repo run `hf auth login` or set HF_TOKEN"
        ) from None
    except errors.OfflineModeIsEnabled:
        raise UserError(f"that model of {repo} is not cached: unset HF_HUB_OFFLINE to download it") from None
    except _FAULTS as error:
        reason = str(error).partition("\n")[0]
        if isinstance(error, errors.HfHubHTTPError):
            reason = f"HTTP {error.response.status_code}"
        raise UserError(
            f"cannot download {repo} ({reason or type(error).__name__}): "
            "check the name and the network, then run again to resume"
        ) from None
