"""What deleting a model takes with it. Other tools share the cache, so their files stay."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub as hf

from expertd.engine.models import gguf_names
from expertd.engine.models.files import STARTER, STARTER_QUANT, STARTER_REVISION, starter_path
from expertd.engine.models.selection import Selection
from expertd.engine.models.snapshots import files_by_name, scan
from expertd.engine.protocol.errors import UserError


@dataclass(frozen=True)
class Removal:
    paths: tuple[Path, ...]
    freed: int  # bytes; less than their sizes where a file that stays has the same content
    _strategy: hf.DeleteCacheStrategy

    def execute(self) -> None:
        try:
            self._strategy.execute()
        except OSError as error:
            raise UserError(
                f"cannot delete {error.filename} ({error.strerror}): check its permissions"
            ) from None
        # huggingface_hub only logs some failures.
        if left := next(filter(os.path.lexists, (*self.paths, *self._strategy.blobs)), None):
            raise UserError(f"cannot delete {left}: check its permissions")


def plan_removal(spec: str) -> Removal:
    """`owner/name:quant` is that model, and `owner/name` every GGUF of the repo. It deletes nothing.

    With `@revision`, the other revisions stay.
    """
    (source, colon, tag), cache = spec.partition(":"), scan()
    repo_id, at, ref = source.partition("@")
    repos = [repo for repo in cache.repos if repo.cache_id.lower() == f"model/{repo_id}".lower()]
    repo = min(repos, key=lambda repo: repo.repo_id != repo_id, default=None)
    revisions = repo.revisions if repo else frozenset()
    chosen = [each for each in revisions if not at or ref in (*each.refs, each.commit_hash)]
    named = [each for revision in chosen for each in files_by_name(revision).items()]
    folder = f"models--{(repo.repo_id if repo else repo_id).replace('/', '--')}"
    unfinished = [
        each.file_path for each in cache.incomplete_files if each.file_path.parents[1].name == folder
    ]
    if repo_id.lower() == STARTER and tag.upper() in ("", STARTER_QUANT):
        files = [file for _, file in named if STARTER_REVISION in file.file_path.parts]
        loose = [*unfinished, *_conversions()]
    else:
        names = _chosen(sorted({name for name, _ in named}), tag if colon else None)
        files, loose = [file for name, file in named if name in names], [] if colon or at else unfinished
    if not files and not loose:
        raise UserError(f"there is no model {spec} in the cache: see `expertd list`")

    strategy = cache.delete_files(*files)
    if repo and len(files) == sum(len(each.files) for each in revisions) and set(unfinished) <= set(loose):
        # Two repos can have one commit, so this one is asked alone.
        commits = [revision.commit_hash for revision in repo.revisions]
        strategy = replace(cache, repos=frozenset({repo})).delete_revisions(*commits)
    freed = strategy.expected_freed_size + sum(path.stat().st_size for path in loose)
    paths = sorted([*(file.file_path for file in files), *loose])
    return Removal(tuple(paths), freed, replace(strategy, files=strategy.files | set(loose)))


def _chosen(names: list[str], tag: str | None) -> set[str]:
    """A repo's projectors and heads go with its last model. A model that lacks a split counts too."""
    ggufs = {each for name in names if name.lower().endswith(".gguf") for each in gguf_names.splits(name)}
    if tag is None:
        return ggufs
    if not tag or not (first := Selection(tag).pick(sorted(ggufs))):
        return set()
    return ggufs if gguf_names.models(ggufs) == [first] else set(gguf_names.splits(first))


def _conversions() -> list[Path]:
    """Those of earlier converters too, and one that was cut short."""
    found = starter_path().parent.glob(f"{STARTER.partition('/')[2]}-{STARTER_QUANT}-v*")
    return [path for path in found if path.suffix in (".gguf", ".partial") and path.is_file()]
