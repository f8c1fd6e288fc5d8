"""The admin routes: the cache's settings, tuning jobs, and loading models. They need the admin key."""

import asyncio
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, field_validator
from starlette.datastructures import MutableHeaders
from starlette.types import Message, Receive, Scope, Send

from expertd.engine.protocol.cache.target import Origin
from expertd.engine.protocol.config import GIB, POLICIES
from expertd.engine.protocol.counters import ratio
from expertd.engine.protocol.errors import EngineUnavailable, UserError
from expertd.engine.protocol.text import Json
from expertd.server.router.routes import Models
from expertd.server.served_model import ServedModel
from expertd.tuning.jobs.job import Job
from expertd.tuning.jobs.offer import CannotApply
from expertd.tuning.jobs.tuner import QueueFull, Tuner

MAX_BODY_BYTES = 64 << 10

Mebibytes = Annotated[int, Field(ge=0, lt=1 << 40)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class CacheChange(_Strict):
    """What is left out stays as it is. Size 0 is no cache."""

    size_mib: Mebibytes | None = None
    cpu_share: float | None = Field(None, ge=0, le=1)
    policy: str | None = None

    @field_validator("policy")
    @classmethod
    def _known(cls, policy: str | None) -> str | None:
        if policy is not None and policy not in POLICIES:
            raise ValueError(f"Input should be one of {', '.join(POLICIES)}")
        return policy


class TuneRequest(_Strict):
    apply: bool = Field(
        False,
        description="Try the recommendation, and keep it if it is faster or the size limit calls for it.",
    )
    max_size_mib: Mebibytes | None = Field(None, description="By default, the largest cache that fits.")


class ApplyRequest(_Strict):
    max_size_mib: Mebibytes | None = Field(None, description="Refuse a recommendation that is larger.")


class ModelChoice(BaseModel):
    model: str


class CacheState(BaseModel):
    """The settings in force. Counts and speeds are since the server started."""

    size_mib: int
    cpu_share: float
    policy: str
    largest_size_mib: int
    on_trial: bool = Field(description="A job is trying these settings, and may put the old ones back.")
    held: list[str] = Field(description="Set by a flag or a PATCH, so autotune leaves them alone.")
    origins: dict[str, Origin] = Field(description="Where each setting came from.")
    wanted_size_mib: int | None = Field(description="It may be more than fits. Null is automatic.")
    slots: int
    slots_filled: int
    hits: int
    misses: int
    cpu_misses: int
    hit_rate: float | None
    uploaded_bytes: int = Field(description="By cache lookups.")
    upload_gibs: float | None
    cpu_gibs: float | None

    @classmethod
    def of(cls, model: ServedModel) -> "CacheState":
        engine, tuner = model.engine, model.tuner
        stats, totals = engine.counters.stats(), engine.counters.totals()
        return cls(
            size_mib=engine.cache.size_mib,
            cpu_share=engine.cache.cpu_share,
            policy=engine.cache.policy,
            largest_size_mib=engine.largest_cache_mib,
            on_trial=tuner.controller.in_trial,
            held=sorted(tuner.controller.held),
            origins=engine.cache_owner.target.origins,
            wanted_size_mib=engine.cache_owner.target.overrides.size_mib,
            slots=totals.slots,
            slots_filled=totals.slots_filled,
            hits=stats.hits,
            misses=stats.misses,
            cpu_misses=stats.cpu_misses,
            hit_rate=stats.hit_rate,
            uploaded_bytes=stats.decode_upload_bytes,
            upload_gibs=ratio(stats.timed_bytes / GIB, stats.timed_ns / 1e9),
            cpu_gibs=ratio(stats.cpu_bytes / GIB, stats.cpu_ns / 1e9),
        )


class JsonRoute(APIRoute):
    """`curl -d` calls its JSON a form, and FastAPI would read a body of any size."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        received = 0

        async def bounded() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > MAX_BODY_BYTES:
                raise HTTPException(413, "The body is too large: an admin route takes a few fields.")
            return message

        await super().handle(scope, bounded, send)


async def _model(
    models: Models, model: Annotated[str | None, Query(description="Which of several.")] = None
) -> ServedModel:
    """An admin route loads none of several models, since that may unload another."""
    served = await models.hold(model, autoload=False)
    if not served.tuner.started:
        raise EngineUnavailable("The model is still loading.")
    return served


CurrentModel = Annotated[ServedModel, Depends(_model)]


async def _tuner(served: CurrentModel) -> Tuner:
    return served.tuner


CurrentTuner = Annotated[Tuner, Depends(_tuner)]


async def _job(id: str, tuner: CurrentTuner) -> Job:
    if id not in tuner.history.jobs:
        raise HTTPException(
            404, "The loaded model file has no tuning job with this id: GET /admin/tune lists its jobs."
        )
    return tuner.history.jobs[id]


NamedJob = Annotated[Job, Depends(_job)]

router = APIRouter(prefix="/admin", tags=["admin"], route_class=JsonRoute)
loading_router = APIRouter(tags=["models"], route_class=JsonRoute)  # for a server of several


@router.get("/cache")
async def show_cache(served: CurrentModel) -> CacheState:
    return CacheState.of(served)


@router.patch("/cache")
async def change_cache(change: CacheChange, served: CurrentModel) -> CacheState:
    """Applies between two steps. Running requests go on."""
    if changes := change.model_dump(exclude_none=True):
        await served.tuner.change(changes)
    return CacheState.of(served)


@router.post("/tune", status_code=202)
async def start_job(
    tuner: CurrentTuner, response: Response, asked: TuneRequest | None = None, model: str | None = None
) -> Job:
    job = Job(**(asked or TuneRequest()).model_dump())
    try:
        await tuner.submit(job)
    except QueueFull as error:
        raise HTTPException(429, str(error)) from None
    response.headers["Location"] = _location(job, model)
    return job


@router.post("/tune/{id}/apply", status_code=202)
async def apply_job(
    source: NamedJob,
    tuner: CurrentTuner,
    response: Response,
    asked: ApplyRequest | None = None,
    model: str | None = None,
) -> Job:
    """Starts a job that tries exactly this one's recommendation. Until it ends, a repeat gets that job."""
    try:
        job = await tuner.apply(source, asked.max_size_mib if asked else None)
    except CannotApply as error:
        raise HTTPException(409, str(error)) from None
    except QueueFull as error:
        raise HTTPException(429, str(error)) from None
    response.headers["Location"] = _location(job, model)
    return job


def _location(job: Job, model: str | None) -> str:
    return f"{router.prefix}/tune/{job.id}" + (f"?{urlencode({'model': model})}" if model else "")


@router.get("/tune", response_model_exclude={"__all__": {"report"}})
async def list_jobs(tuner: CurrentTuner) -> list[Job]:
    """Newest first, without their reports."""
    return list(reversed(tuner.history.jobs.values()))


@router.get("/tune/{id}")
async def show_job(job: NamedJob) -> Job:
    return job


@router.delete("/tune/{id}")
async def cancel_job(job: NamedJob, tuner: CurrentTuner) -> Job:
    """Answers once the old settings are back. A job that has ended stays as it is."""
    await tuner.cancel(job)
    return job


@loading_router.post("/models/load")
async def load_model(choice: ModelChoice, models: Models, wait: bool = False) -> Json:
    """Answers at once, or with `wait` once the model has loaded or failed to."""
    loading = models.load(entry := models.find(choice.model))
    if wait:
        await asyncio.wait([loading])
        if entry.failure:
            raise UserError(f"{entry.name} did not load: {entry.failure.cause}")
    return {"success": True}


@loading_router.post("/models/unload")
async def unload_model(choice: ModelChoice, models: Models, wait: bool = False) -> Json:
    """Running requests finish first. Answers at once, or with `wait` once the model has gone."""
    unloading = models.unload(models.find(choice.model))
    if wait:
        await asyncio.wait([unloading])
    return {"success": True}
