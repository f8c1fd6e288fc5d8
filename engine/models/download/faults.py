"""What to do when the hub says no: wait, or tell the user why."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import TypeVar

from httpx2 import HTTPError, Response
from huggingface_hub import constants, errors
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from expertd.engine.protocol.errors import UserError

T = TypeVar("T")

FAULTS = (HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError)
_LIMIT_WAITS_S = (1, 2, 4, 8, 16, 32, 64, 128, 256)  # where the hub names none. It counts by five minutes.
_LONGEST_WAIT_S = 900


def status(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def wait_out_limits(ask: Callable[[], T], patient: bool) -> T:
    """Asks again after each 429, if `patient`."""
    for fallback in _LIMIT_WAITS_S if patient else ():
        try:
            return ask()
        except errors.HfHubHTTPError as error:
            seconds = _wait_asked(error.response, fallback)
            if status(error) != HTTPStatus.TOO_MANY_REQUESTS or seconds > _LONGEST_WAIT_S:
                raise
        print(f"The hub limits how often it is asked: waiting {seconds} s", file=sys.stderr, flush=True)
        time.sleep(seconds)
    return ask()


def _wait_asked(response: Response, fallback: int) -> int:
    if (limit := parse_ratelimit_headers(response.headers)) and not limit.remaining:
        return limit.reset_in_seconds + 1  # it rounds down
    return int(after) if (after := response.headers.get("Retry-After", "")).isdecimal() else fallback


def refused_token(error: Exception) -> str | None:
    """A 401 means a bad token if one was sent, even for a public repo. A good one gets a 403 or a 404."""
    if not isinstance(error, errors.HfHubHTTPError) or status(error) != HTTPStatus.UNAUTHORIZED:
        return None
    if "Authorization" not in error.response.request.headers:
        return None
    if variable := next(filter(os.getenv, ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")), None):
        return f"the token in {variable} has expired or is not valid: set a new one, or unset it"
    return (
        f"the token in {constants.HF_TOKEN_PATH} has expired or is not valid: "
        "run `hf auth login --force`, or `hf auth logout`"
    )


@contextmanager
def explained(repo: str) -> Iterator[None]:
    try:
        yield
    except (*FAULTS, errors.HFValidationError) as error:
        raise UserError(_explanation(repo, error)) from None


def _explanation(repo: str, error: Exception) -> str:
    if token := refused_token(error):
        return f"cannot download {repo}, as {token}"
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repo} is gated: accept its terms at https://huggingface.co/{repo}, "
            "then run `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{repo} is neither a file nor a Hugging Face repo that you can read: check the spelling, "
            "and for a private repo run `hf auth login` or set HF_TOKEN"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no such revision: after the @, put a branch, a tag or a commit"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return (
            f"that model of {repo} is not cached: "
            "to download it, leave out --offline and unset HF_HUB_OFFLINE"
        )
    if status(error) == HTTPStatus.TOO_MANY_REQUESTS:
        return (
            f"cannot download {repo}, as the hub limits how often it is asked (HTTP 429): "
            "run again later to resume, or raise the limit with `hf auth login`"
        )
    reason = f"HTTP {status(error)}" if status(error) else str(error).partition("\n")[0]
    return (
        f"cannot download {repo} ({reason or type(error).__name__}): "
        "check the name and the network, then run again to resume"
    )
