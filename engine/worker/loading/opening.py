"""Opens models and contexts, for a trial or to serve, and says why one fails. For child processes alone."""

import ctypes
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from expertd.engine.llama import bridge
from expertd.engine.llama.library import llama, quiet, recent_errors
from expertd.engine.protocol.config import EngineConfig
from expertd.engine.protocol.errors import UserError
from expertd.engine.protocol.placement import (
    Machine,
    Plan,
)
from expertd.engine.worker.batching.sequences import is_recurrent
from expertd.engine.worker.loading import draft_model
from expertd.engine.worker.loading.draft_model import Draft
from expertd.engine.worker.loading.failures import explain
from expertd.engine.worker.loading.params import (
    allow_drafts,
    holds_head,
)


def load_model(config: EngineConfig, params: Any) -> Any:
    recent_errors.clear()
    head = head_paths(config)
    names: Sequence[Path | str] = (
        [*config.paths, "", *head] if head else config.paths
    )  # as native/head/file.h says
    paths = (ctypes.c_char_p * len(names))(*map(os.fsencode, names))
    return llama.llama_model_load_from_splits(paths, len(paths), params) or _fail(config)


def new_context(config: EngineConfig, model: Any, params: Any) -> Any:
    recent_errors.clear()
    if config.drafts:
        allow_drafts(params, config.drafts, model)
    context = llama.llama_init_from_model(model, params) or _fail(config)
    if config.drafts and is_recurrent(model) and not llama.llama_n_rs_seq(context):
        raise UserError(
            f"llama.cpp cannot roll back the recurrent state of {config.paths[0].name} after a draft: "
            "leave out --spec-type and -md."
        )
    return context


def load_draft(
    config: EngineConfig, machine: Machine, plan: Plan, model: Any, target: Any, *, no_alloc: bool = False
) -> Draft | None:
    """None where there are no drafts, or only n-grams. `target` is the model's context."""
    drafts = config.drafts
    if not drafts or not (drafts.paths or drafts.uses_head):
        return None
    source, params = model, None
    if drafts.paths and not holds_head(config):
        config = replace(config, paths=drafts.paths, override_tensor=())
        params = draft_model.model_params_for(drafts, config, machine, plan, no_alloc)
        source = load_model(replace(config, drafts=None), params)
    try:
        draft_model.check(drafts, (drafts.paths or config.paths)[0].name, source, model)
        if drafts.uses_head or drafts.reads_layers:
            config = replace(config, drafts=None)  # a head has no recurrent state to roll back
        with quiet(logging.WARNING):  # Gemma 4's head has one for each layer whose cells it shares
            context = new_context(
                config, source, draft_model.context_params_for(drafts, config, plan, target)
            )
    except UserError:
        if source != model:
            llama.llama_model_free(source)  # the load may be tried again
        raise
    return Draft(source, context, draft_model.has_cells(drafts), params)


def join_head(config: EngineConfig, draft: Draft, context: Any) -> None:
    if config.drafts and config.drafts.uses_head:
        bridge.call("head_join", draft.context, context)


def head_paths(config: EngineConfig) -> tuple[Path, ...]:
    return config.drafts.paths if config.drafts and holds_head(config) else ()


def cacheable_layers(model: Any) -> list[dict[str, Any]]:
    layers = bridge.call("describe_model", model)["experts"]
    return [layer for layer in layers if layer["on_host"] and layer["device"] is not None]


def _fail(config: EngineConfig) -> Any:
    cause = " ".join(next(iter(recent_errors), "llama.cpp gave no reason").split())
    cause = re.sub(r"^(\w+: )?(error loading model[a-z ]*: )*", "", cause)
    if head := head_paths(config):  # without it, the model has been seen to load
        raise explain(
            f"{head[0].name} cannot draft for this model", cause, "give -md one from the same family"
        )
    fix = "check that the file is a complete GGUF of a text model, or download it again"
    raise explain(f"{config.paths[0].name} does not load", cause, fix)
