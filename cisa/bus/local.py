"""The in-process transport: messages are passed by reference, in the order published."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from cisa.bus.messages import Message

type Topic = tuple[type[Message], str]  # a message type and a recipient, which is "" for a broadcast


class Bus:
    """A FIFO message queue with subscriptions. Any thread may publish; one thread delivers.

    The queue needs no size limit: new input is read only when it is empty, and a source has at most one
    request of each type in flight.
    """

    def __init__(self) -> None:
        self._handlers: defaultdict[Topic, list[Callable[[Any], None]]] = defaultdict(list)
        self._queue: deque[tuple[Topic, Message]] = deque()

    def __len__(self) -> int:
        return len(self._queue)

    def subscribe[M: Message](
        self, message_type: type[M], handler: Callable[[M], None], to: str = ""
    ) -> None:
        """Call `handler` for each message of exactly `message_type` that is addressed to `to`."""
        self._handlers[message_type, to].append(handler)

    def unsubscribe_handler(self, handler: Callable[[Any], None]) -> None:
        """Remove `handler` from every topic."""
        for topic, handlers in list(self._handlers.items()):
            self._handlers[topic] = [other for other in handlers if other is not handler]

    def has_subscribers(self, message_type: type[Message]) -> bool:
        return bool(self._handlers[message_type, ""])

    def publish(self, message: Message, to: str = "") -> None:
        self._queue.append(((type(message), to), message))

    def deliver_messages(self) -> None:
        """Drain the queue, including the messages that handlers publish meanwhile."""
        while self._queue:
            topic, message = self._queue.popleft()
            for handler in self._handlers[topic]:
                handler(message)
