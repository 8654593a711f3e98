"""The OpenAI routes. A request is changed only by the skills added to its system message."""

import json
import logging
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from skillforge.assistant.access import Access, Refused
from skillforge.assistant.feedback import record_reply
from skillforge.assistant.messages import inject
from skillforge.assistant.retrieval import Match
from skillforge.assistant.sdk import Assistant, BackgroundLearner
from skillforge.assistant.upstream import LocalUpstream, ServerUpstream
from skillforge.core.errors import InputError
from skillforge.core.files import MEGABYTE, parse_json

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 64 * MEGABYTE


async def read_body(request: Request) -> bytes:
    too_large = Refused(413, f"The request is larger than the limit of {MAX_BODY_BYTES // MEGABYTE} MB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


def json_object(body: bytes) -> dict[str, Any]:
    try:
        value = parse_json(body.decode("utf-8-sig"), "The request")
    except UnicodeDecodeError:
        raise InputError("The request is not UTF-8 text.") from None
    if not isinstance(value, dict):
        raise InputError("The request must be a JSON object.")
    return value


def proxy_routes(
    assistant: Assistant, access: Access, upstream: ServerUpstream | LocalUpstream, learner: BackgroundLearner
) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    def select(user: str, messages: list[Any]) -> list[Match]:
        try:
            return assistant.retrieve(messages, user)
        except Exception as error:
            log.warning("Answering without skills: %s", error)
            return []

    def remember(user: str, messages: list[Any], shown: list[Match]) -> dict[str, str]:
        headers = {"X-SkillForge-Skills": ",".join(quote(match.skill.id[:200], safe="") for match in shown)}
        try:
            headers["X-SkillForge-Reply"] = record_reply(assistant.store, user, shown)
            if assistant.config.learning.enabled:
                learner.submit(user, messages)
        except Exception as error:
            log.warning("This chat will not be learned from: %s", error)
        return headers

    @routes.post("/chat/completions")
    async def chat(request: Request) -> Response:
        access.user(request.headers)
        body = await read_body(request)
        asked = json_object(body)
        user, messages = access.user(request.headers, asked.get("user")), asked.get("messages")
        if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
            return await upstream.send(
                request, "chat/completions", body
            )  # For it to refuse in its own words.
        shown = await run_in_threadpool(select, user, messages)
        if shown or "model" not in asked:
            extended = {"messages": inject(messages, [match.skill for match in shown])}
            body = json.dumps({"model": assistant.config.upstream.model} | asked | extended).encode()
        response = await upstream.send(request, "chat/completions", body)
        # Before the first byte, so that whatever a client has seen is safe from a kill.
        if 200 <= response.status_code < 300:
            response.headers.update(await run_in_threadpool(remember, user, messages, shown))
        return response

    @routes.post("/embeddings")
    async def embeddings(request: Request) -> Response:
        access.user(request.headers)
        body = await read_body(request)
        json_object(body)
        return await upstream.send(request, "embeddings", body)

    @routes.get("/models")
    async def models(request: Request) -> Response:
        access.user(request.headers)
        return await upstream.send(request, "models", b"")

    return routes
