"""The status page: its files, and the figures that it polls. Nothing here waits for or wakes the engine."""

from dataclasses import asdict
from functools import lru_cache
from itertools import islice
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import FileResponse, JSONResponse

from expertd.engine.client.state import State
from expertd.engine.protocol.cache.snapshot import read_use
from expertd.engine.protocol.config import POLICIES
from expertd.engine.protocol.routing import Layout
from expertd.engine.protocol.text import Json
from expertd.server.admin import CacheState
from expertd.server.api.core.exceptions import UnknownModel
from expertd.server.router.entry import Entry
from expertd.server.router.routes import Models, listed_state
from expertd.server.served_model import ServedModel

SHOWN_JOBS = 20

_STATIC = Path(__file__).with_name("static")
_FILES = {path.relative_to(_STATIC).as_posix(): path for path in _STATIC.rglob("*.*")}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # or an upgrade could mix old modules with new
}

# Not in the API's schema: the page and its figures change together, and promise nothing to other clients.
router = APIRouter(include_in_schema=False)


@router.get("/")
async def page() -> FileResponse:
    return await static("index.html")


@router.get("/static/{name:path}")
async def static(name: str) -> FileResponse:
    if name not in _FILES:
        raise HTTPException(404, "The status page has no such file.")
    return FileResponse(_FILES[name], headers=_HEADERS)


@router.get("/status")
async def status(request: Request, models: Models, model: str | None = None) -> JSONResponse:
    """With no name, of a loaded model with a cache, or else of the one that was used last."""
    entries = models.entries.values()
    try:
        entry = (
            models.find(model) if model else max(entries, key=_interest, default=None) or models.find(None)
        )
        figures = _figures(entry.model) if entry.model else _not_loaded(entry)
    except UnknownModel as error:  # no refusal, since the page goes on to offer the others
        figures = {"state": "no such model", "reason": error.detail}
    figures["keys"] = models.usage_by_key(request.app.state.keyring.names)
    if not models.sole:
        figures["models"] = [{"name": each.name, "state": listed_state(each)} for each in entries]
    return JSONResponse(figures, headers={"Cache-Control": "no-store"})


@router.get("/admin/status/failure")
async def failure(models: Models, model: str | None = None) -> Json:
    """Why a model did not load. That may name files, so it is behind the admin key."""
    return {"cause": _cause(models.find(model))}


def _cause(entry: Entry) -> str | None:
    if entry.loading:
        return None
    return entry.failure.cause if entry.failure else entry.listing.mistake


def _not_loaded(entry: Entry) -> Json:
    return {
        "model": entry.name,
        "state": listed_state(entry),
        "reason": entry.health.reason,
        "failed_to_load": bool(_cause(entry)),
    }


def _interest(entry: Entry) -> tuple[bool, bool, float]:
    return bool(entry.is_open and entry.model and entry.model.engine.layout), entry.is_open, entry.used_at


def _figures(model: ServedModel) -> Json:
    figures: Json = {"model": model.inference.model_name, "state": State.LOADING}
    if progress := model.engine.process.progress.current:
        figures["progress"] = {"text": str(progress), "fraction": progress.fraction}
    if model.tuner.started:
        figures |= _serving(model) | model.tuner.counts.read() | _cache(model) | _tuning(model)
    return figures


def _serving(model: ServedModel) -> Json:
    engine, placement, health = model.engine, model.engine.placement, model.health
    totals = engine.counters.totals()
    return {
        "state": health.state,
        "reason": health.reason,
        "restarts": engine.restarts,
        "cpu": {"core_wait": engine.core_wait, "contended": engine.contended},
        "load": engine.load._asdict(),
        "placement": {
            "emulated": any(device.startswith("Emulated") for device in placement.devices),
            "upload_gibs": placement.speeds and placement.speeds.upload_gibs,
            "reasons": [*placement.reasons, *model.tuner.explain_cache()],
        },
        "disk": placement.disk and {"experts": placement.disk.experts, "room": totals.ram_room_bytes},
        "vram": {use: getattr(engine.vram, use) for use in ("weights", "kv", "buffers", "cache")},
    }


def _cache(model: ServedModel) -> Json:
    engine, layout = model.engine, model.engine.layout
    return {
        "policies": POLICIES,
        "cache": CacheState.of(model).model_dump() if layout else None,
        # With none given, classlru's share follows the CPU.
        "share_given": engine.cache_owner.overrides.cpu_share is not None,
        "settled": asdict(model.tuner.controller.settled) if layout else None,
        "experts": _experts(engine.peek(), layout) if layout else [],
    }


@lru_cache(1)
def _experts(snapshot: bytes, layout: Layout) -> list[Json]:
    """Use is in thousandths, which keeps a large model's map short."""
    return [
        {"layer": layer, "use": [round(1000 * each) for each in use], "cached": cached}
        for layer, use, cached in read_use(snapshot, layout)
    ]


def _tuning(model: ServedModel) -> Json:
    jobs = model.tuner.history.jobs.values()
    tuned = next((job for job in reversed(jobs) if job.status == "succeeded" and job.report), None)
    unshown: Json = {"warning": True, "tuned_for": True, "report": {"warnings"}}  # they name files or hosts
    return {
        "jobs": [job.model_dump(exclude=set(unshown)) for job in islice(reversed(jobs), SHOWN_JOBS)],
        "tuned": tuned and tuned.model_dump(exclude=unshown),
    }
