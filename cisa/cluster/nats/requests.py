"""Request and reply over core NATS. The server stores neither."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Raw, Struct
from nats.aio.client import Client
from nats.aio.msg import Msg

from cisa.cluster.nats.connection import UnavailableError
from cisa.cluster.nats.schema import (
    MAX_MESSAGE_BYTES,
    MessageRejectedError,
    Rejections,
    decode_body,
    decode_message,
    encode_message,
)

MAX_PENDING_BYTES = 32 << 20  # per subscription
MAX_PENDING_MESSAGES = 4096
MAX_FAILURE_LENGTH = 300


class _Reply(Struct):
    value: Raw = Raw()
    failure: str | None = None


async def serve_requests(
    client: Client,
    subject: str,
    message_type: Any,
    handler: Callable[[Any], Awaitable[object]],
    rejected: Rejections,
) -> None:
    """Pass each message on `subject` to `handler`, and reply with its result if the sender expects one."""

    async def handle_message(message: Msg) -> None:
        try:
            reply = {"value": await handler(decode_message(message.data, message_type))}
        except MessageRejectedError as error:
            rejected.record_rejection(message.subject, error)
            reply = {"failure": str(error)}
        except TimeoutError as error:
            reply = {"failure": str(error) or "the algorithm is not answering"}
        if message.reply:
            data = encode_message(reply)
            if len(data) > MAX_MESSAGE_BYTES:
                failure = f"the reply has {len(data)} bytes, more than the limit of {MAX_MESSAGE_BYTES}"
                data = encode_message({"failure": failure})
            await client.publish(message.reply, data)

    await client.subscribe(
        subject,
        cb=handle_message,
        pending_msgs_limit=MAX_PENDING_MESSAGES,
        pending_bytes_limit=MAX_PENDING_BYTES,
    )


async def send_request[T](
    client: Client,
    subject: str,
    query: object,
    message_type: type[T] | Any,
    rejected: Rejections,
    timeout: float,
) -> T:
    """Send `query`, and decode the reply as `message_type`. Raise `UnavailableError` for a failure reply."""
    reply_message = await client.request(subject, encode_message(query), timeout)
    try:
        reply: _Reply = decode_message(reply_message.data, _Reply)
        if reply.failure is not None:
            raise UnavailableError(reply.failure[:MAX_FAILURE_LENGTH])
        value: T = decode_body(reply.value, message_type)
    except MessageRejectedError as error:
        rejected.record_rejection(subject, error)
        raise UnavailableError(f"its reply was rejected: {error}") from None
    return value
