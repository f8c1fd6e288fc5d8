"""From the settings to what an engine loads, with the files of its draft model and its projector."""

from pathlib import Path

from expertd.engine.models.files import (
    check_projector,
    resolve,
    resolve_default_head,
    resolve_head,
    resolve_projector,
)
from expertd.engine.models.gguf_header import read_header
from expertd.engine.models.heads import is_mtp_head
from expertd.engine.models.pooling import with_pooling
from expertd.engine.protocol.config import LAYER_READERS, DraftConfig, EngineConfig, Rope, Vision
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.hot_set import HotSetFile
from expertd.server.settings.schema import Settings

DEFAULT_DRAFTS = {"draft-mtp", "ngram-simple"}


def engine_config(
    settings: Settings,
    paths: tuple[Path, ...],
    hot_set: HotSetFile | None = None,
    update: bool = False,
) -> EngineConfig:
    """Downloads the draft model and the projector if need be. `update` replaces what is cached."""
    scale = 1 / settings.rope_scale if settings.rope_scale else settings.rope_freq_scale
    config = settings.pick(
        EngineConfig,
        paths=paths,
        drafts=_drafts(settings, paths, update),
        vision=_vision(settings, update),
        batch_reports=True,
        shares_memory=False,
        promised_ctx=None,
        pooling=None,
        rope=settings.pick(Rope, rope_freq_scale=scale),
        tensor_split=() if settings.split_mode == "none" else settings.tensor_split,
        hot_set=hot_set,
        speeds_file=settings.state_dir / "speeds.json" if hot_set else None,  # only a server keeps state
    )
    return with_pooling(config, settings.embeddings, "rank" if settings.reranking else settings.pooling)


def _drafts(settings: Settings, model: tuple[Path, ...], update: bool) -> DraftConfig | None:
    """Downloads the draft model if need be."""
    types = set[str](settings.spec_type) - {"auto"}
    if settings.spec_default:
        types.add("ngram-mod")
    kinds = sorted(name.removeprefix("draft-") for name in types if name.startswith("draft-"))
    if len(kinds) > 1:
        raise UserError(f"--spec-type takes draft-{kinds[0]} or draft-{kinds[1]}, not both: keep one.")
    paths = _draft_paths(settings, model, kinds[0] if kinds else "simple", update)
    if kinds and kinds != ["mtp"] and not paths:
        raise UserError(f"--spec-type draft-{kinds[0]} needs a draft model: name one with -md.")
    if paths and not kinds:
        types.add(_type_of(paths))
    if not types and settings.model and model:
        paths = resolve_default_head(
            settings.model, model, file=settings.hf_file, offline=settings.offline, update=update
        )
    if types == {"none"}:
        return None
    return DraftConfig(
        types=tuple(sorted(types - {"none"} or DEFAULT_DRAFTS)),
        optional=not types,
        paths=paths,
        n_max=settings.spec_draft_n_max,
        n_min=settings.spec_draft_n_min,
        p_min=settings.spec_draft_p_min,
        n_gpu_layers=settings.spec_draft_ngl,
        ngram_size=settings.spec_ngram_size_n,
        fixed=settings.spec_fixed,
    )


def _type_of(draft: tuple[Path, ...]) -> str:
    headers = [read_header(path) for path in draft]
    own_type = f"draft-{headers[0].architecture}"
    return own_type if own_type in LAYER_READERS else "draft-mtp" if is_mtp_head(headers) else "draft-simple"


def _vision(settings: Settings, update: bool) -> Vision | None:
    if settings.no_mmproj:
        return None
    if path := settings.mmproj:
        check_projector(path)
    elif settings.model:
        path = resolve_projector(
            settings.model, file=settings.hf_file, offline=settings.offline, update=update
        )
    if not path:
        return None
    return Vision(
        path.absolute(),
        offload=not settings.no_mmproj_offload,
        min_tokens=settings.image_min_tokens,
        max_tokens=settings.image_max_tokens,
        batch_tokens=min(filter(None, (settings.ubatch_size, settings.batch_size)), default=None),
        max_pixels=settings.max_image_pixels,
    )


def _draft_paths(settings: Settings, model: tuple[Path, ...], kind: str, update: bool) -> tuple[Path, ...]:
    head = None if kind == "simple" else kind
    if settings.spec_draft_model:
        return resolve(settings.spec_draft_model, offline=settings.offline, head=head, update=update).paths
    if head and settings.model and model:
        return resolve_head(
            settings.model, model, head, file=settings.hf_file, offline=settings.offline, update=update
        )
    return ()
