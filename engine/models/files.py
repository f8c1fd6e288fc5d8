"""From what the user typed to a model's checked files on disk."""

import hashlib
import json
import logging
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from expertd.engine.models import gguf_names
from expertd.engine.models.gguf_header import Header, read_header
from expertd.engine.models.heads import has_head, head_beside, own_head
from expertd.engine.models.projectors import projector_beside, sees
from expertd.engine.models.selection import PROJECTOR, Selection, folder_model, sizes_in, snapshot_of
from expertd.engine.protocol.errors import UserError
from expertd.engine.system.paths import cache_dir

log = logging.getLogger(__name__)

STARTER = "ibm-granite/granite-3.1-1b-a400m-instruct"
STARTER_REVISION = "0da7a48b0276d500ce5922fd2b33944091fc6c09"
STARTER_QUANT = "Q4_K_M"
CONVERTER_VERSION = 1  # raise it when the converter's output changes, so that cached files are made again

_PART = r"\w[\w.-]*"
_REPO = re.compile(
    rf"(?P<repo>{_PART}/{_PART})(@(?P<revision>{_PART}(/{_PART})*))?(:(?P<quant>.+))?", re.ASCII
)
_FILE_SUFFIX = re.compile(r"\.(g[gu]\w*|bin|safetensors)$", re.IGNORECASE)
_SAMPLE_BYTES = 256


@dataclass(frozen=True)
class ModelFiles:
    name: str  # as /v1/models shows it
    paths: tuple[Path, ...]  # every split, in order
    fingerprint: str  # only `sample_of`, until the server's state folder has identified the files
    weights: str = ""  # `weights_of`, from then on


def resolve(
    spec: str,
    *,
    file: str | None = None,
    offline: bool = False,
    head: str | None = None,
    update: bool = False,
) -> ModelFiles:
    """Find the model at a GGUF path or Hugging Face `repo[@revision][:quant]`, downloading it if need be.

    `file` is a path within the repo, and overrides the quantization. `offline` uses only the cache.
    `head` takes that kind of head instead, such as mtp or eagle3, if the repo has it as a file of its own.
    Only `update` replaces what has been downloaded.
    Blocks until it is there, with progress on stderr. Raises UserError for anything that cannot be served.
    """
    if not spec.strip():
        raise UserError("no model was named: give a .gguf file or a Hugging Face repo as owner/name[:quant]")
    if repo := _as_repo(spec, file):
        name, path = spec, _from_hub(repo, Selection(repo["quant"], file, head), offline, update)
    elif file:
        raise UserError(f"--hf-file names a file in a repo, but {spec} is not one: give it as owner/name")
    else:
        path = _local_path(spec)
        name = gguf_names.stem(path.name)
    headers = _read_splits(path)
    _check_is_language_model(headers)
    return ModelFiles(name, tuple(header.path for header in headers), sample_of(headers))


def resolve_head(
    spec: str, model: tuple[Path, ...], kind: str, *, file: str | None, offline: bool, update: bool
) -> tuple[Path, ...]:
    """The head that the repo or folder keeps apart from the model. Empty if the model has one, or none is."""
    if not (repo := _as_repo(spec, file)):
        return head_beside(model) if kind == "mtp" else ()
    if kind == "mtp" and has_head([read_header(path) for path in model]):
        return ()
    head = resolve(
        spec, file=Selection(repo["quant"], file).file_name, offline=offline, head=kind, update=update
    )
    return () if head.fingerprint == sample_of([read_header(path) for path in model]) else head.paths


def resolve_default_head(
    spec: str, model: tuple[Path, ...], *, file: str | None, offline: bool, update: bool
) -> tuple[Path, ...]:
    """An MTP head that nobody asked for. It is from the model's commit, and only `update` insists on it."""
    if not (repo := _as_repo(spec, file)):
        return head_beside(model)
    if model[0] == starter_path():
        return ()
    root = snapshot_of(model[0])
    found = own_head(model, root, root.rglob("*"))
    if found or offline or has_head([read_header(path) for path in model]):
        return found
    try:
        _run_fetcher(repo["repo"], offline=False, head_of=str(model[0]), update=update)
    except UserError as error:
        if update:
            raise UserError(f"{error}, or do without the MTP head with --spec-type ngram-simple") from None
        log.warning("The model starts without its MTP head: %s", error)
    return own_head(model, root, root.rglob("*"))


def resolve_projector(
    spec: str, *, file: str | None = None, offline: bool = False, update: bool = False
) -> Path | None:
    """The projector for images that is beside the model, in its repo or its folder, if there is one."""
    try:
        if not (repo := _as_repo(spec, file)):
            return projector_beside(_local_path(spec))
        path = _from_hub(repo, Selection(repo["quant"], file, head=PROJECTOR), offline, update)
        return path if sees(read_header(path)) else None
    except UserError as error:
        raise UserError(f"{error}, or do without the projector with --no-mmproj") from None


def check_projector(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"there is no file {path}: give --mmproj a projector's .gguf file")
    if not sees(read_header(path)):
        raise UserError(f"{path} is not a projector for images: give --mmproj the model's mmproj file")


def starter_path() -> Path:
    """Where the converted starter model is cached."""
    return cache_dir() / "models" / f"{STARTER.partition('/')[2]}-{STARTER_QUANT}-v{CONVERTER_VERSION}.gguf"


def _as_repo(spec: str, file: str | None) -> re.Match[str] | None:
    """Whatever could be a mistyped path stays on this machine. A `:quant` or `file` means a repo."""
    match = _REPO.fullmatch(spec)
    if file:
        return match
    if not match or os.path.lexists(spec):
        return None
    owner = spec.partition("/")[0]
    could_be_path = _FILE_SUFFIX.search(spec) or os.path.lexists(owner)
    return match if match["quant"] or spec == STARTER or not could_be_path else None


def _local_path(spec: str) -> Path:
    return Path(os.path.expanduser(spec)).absolute()  # noqa: PTH111  (Path's raises on an unknown user)


def _from_hub(spec: re.Match[str], selection: Selection, offline: bool, update: bool) -> Path:
    repo, revision = spec["repo"], spec["revision"]
    if "@" in (selection.quant or "") and not selection.file_name:
        raise UserError(f"in {spec[0]}, the revision goes before the colon: write owner/name@revision:quant")
    if repo.lower() != STARTER:
        return _run_fetcher(repo, offline, revision=revision, update=update, **vars(selection))
    if revision not in (None, STARTER_REVISION):
        raise UserError(f"{STARTER} is converted from one commit only: leave out @{revision}")
    if selection.file:
        raise UserError(f"{STARTER} holds no GGUF, and is converted here: leave out --hf-file")
    if selection.quant and selection.quant.upper() != STARTER_QUANT:
        raise UserError(f"{STARTER} is converted to {STARTER_QUANT} only: leave out :{selection.quant}")
    if os.path.exists(starter_path()):  # noqa: PTH110
        return starter_path()
    return _run_fetcher(STARTER, offline)


def _run_fetcher(repo: str, offline: bool, **wanted: object) -> Path:
    """A child does the work, so that none of its libraries or buffers stay in this process."""
    request = json.dumps({"repo": repo, **wanted})
    command = [sys.executable, "-P", "-m", "expertd.engine.models.download", request]
    env = os.environ | {"HF_HUB_OFFLINE": "1"} if offline else None
    # Leaving this block, or dying, closes the child's stdin, which ends it.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as child:
        assert child.stdout
        line = child.stdout.readline()
    if not line:
        raise UserError(
            f"fetching {repo} was cut short (exit status {child.returncode}): run again to resume"
        )
    reply = json.loads(line)
    if "error" in reply:
        raise UserError(reply["error"])
    return Path(reply["path"])


def _read_splits(path: Path) -> list[Header]:
    _check_is_file(path)
    header = read_header(path)
    count = int(header.metadata.get("split.count", 0))
    if count <= 1:
        return [header]
    names = gguf_names.splits(path.name)
    if len(names) != count and path.is_symlink():
        return _read_splits(path.parent / path.readlink())
    if len(names) != count:
        raise UserError(f"{path} is one of {count} splits: name them NAME-00001-of-{count:05}.gguf and so on")

    # A split's name in its own letter case wins over the same name in another.
    siblings = {file.name.lower(): file for file in path.parent.glob("*-[oO][fF]-*")}
    headers = []
    for number, name in enumerate(names):
        split = path.with_name(name)
        if not split.exists() and not (split := siblings.get(name.lower(), split)).exists():
            raise UserError(f"{split} is missing: put all {count} splits of the model in one folder")
        headers.append(read_header(split))
        expected = {"split.no": number, "split.tensors.count": header.metadata.get("split.tensors.count")}
        if any(headers[-1].metadata.get(key) != value for key, value in expected.items()):
            raise UserError(f"{split} is not split {number + 1} of this model: download it again")
    return headers


def _check_is_file(path: Path) -> None:
    try:
        if path.is_file():
            return
        if path.is_dir():
            found = folder_model(path.name, gguf_names.models(sizes := sizes_in(path)), sizes)
            example = f", such as {path / found}" if found else ""
            raise UserError(f"{path} is a folder: name a .gguf file{example}")
    except OSError as error:
        raise UserError(
            f"cannot read {path} ({error.strerror}): check the path and its permissions"
        ) from None
    raise UserError(
        f"there is no file {path}: check the path, or name a Hugging Face repo as owner/name:quant"
    )


def _check_is_language_model(headers: list[Header]) -> None:
    path, metadata = headers[0].path, headers[0].metadata
    kind = "mmproj" if headers[0].architecture == "clip" else metadata.get("general.type")
    if kind in ("mmproj", "adapter", "imatrix"):
        raise UserError(f"{path} is an {kind} file, not a model: name the model that it goes with")
    if not any(header.tensors for header in headers):
        raise UserError(f"{path} holds no weights: name the full model's GGUF")


def sample_of(headers: list[Header]) -> str:
    """Hashes every tensor's description and first bytes, which is quick. Two models may have the same."""
    samples = []
    for header in headers:
        with header.path.open("rb", buffering=0) as file:
            for tensor in header.tensors:
                file.seek(tensor.offset)
                description = f"{tensor.name} {tensor.dims} {tensor.type}".encode()
                samples.append(description + file.read(min(tensor.nbytes, _SAMPLE_BYTES)))
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()[:16]
