"""The job type of each route that generates text."""

from typing import Any

from forerun.protocols.anthropic import MessagesJob
from forerun.protocols.chat_completions import ChatCompletionJob
from forerun.protocols.completions import CompletionJob
from forerun.protocols.job import Job
from forerun.protocols.responses import ResponsesJob

JOB_TYPES_BY_URL: dict[str, type[Job[Any]]] = {
    "/v1/chat/completions": ChatCompletionJob,
    "/v1/completions": CompletionJob,
    "/v1/responses": ResponsesJob,
    "/v1/messages": MessagesJob,
}
