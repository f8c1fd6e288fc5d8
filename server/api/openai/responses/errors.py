"""OpenAI's error envelope, with the names of the Responses API's fields."""

from expertd.engine.protocol.text import Json
from expertd.server.api.core.exceptions import fault_of
from expertd.server.api.openai.errors import openai_envelope
from expertd.server.api.openai.responses.session import NotStored

# The internal request has chat's names.
_RESPONSES_NAMES = {
    "messages": "input",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}


def responses_error(error: Exception, request_id: str | None) -> Json:
    envelope = openai_envelope(fault_of(error).renamed(_RESPONSES_NAMES))
    if isinstance(error, NotStored) and error.param == "previous_response_id":
        envelope["error"]["code"] = "previous_response_not_found"  # clients then send the whole conversation
    return envelope
