"""Runs the built-in connection observers on another core, while the sources are classified."""

from collections.abc import Callable
from functools import partial

from cisa.actors.algorithm_actor import AlgorithmActor
from cisa.actors.algorithm_set import AlgorithmSet
from cisa.actors.pipeline import Pipeline
from cisa.algorithms.registry import DEFAULT_ALGORITHMS
from cisa.bus.messages import ConnectionEnds, Connections, Message
from cisa.compiled.threads import run_calls


class ObserverQueue:
    """One mailbox for the default algorithms that classify no sources.

    They handle their messages in order, and their replies are published when the sources are idle. The result
    is therefore the same whether or not a second thread takes part.
    """

    def __init__(self, algorithms: AlgorithmSet) -> None:
        self.mailboxes: dict[str, Callable[[Message], None]] = {
            actor.name: partial(self._enqueue_message, actor)
            for actor in algorithms.actors
            if actor.name in DEFAULT_ALGORITHMS and not actor.algorithm.classes
        }
        # Another algorithm may draw on the same memory pool, whose grants would then depend on timing.
        self._is_independent = all(actor.name in DEFAULT_ALGORITHMS for actor in algorithms.actors)
        self._jobs: list[tuple[AlgorithmActor, Message]] = []
        self._replies: list[Message] = []

    def run_until_idle(self, pipeline: Pipeline) -> None:
        """Run `pipeline` and the observers until neither has work."""
        pipeline.bus.deliver_messages()
        messages = (message for _, message in self._jobs if isinstance(message, Connections | ConnectionEnds))
        row_count = sum(len(message.records) for message in messages) if self._is_independent else 0
        run_calls([pipeline.run_until_idle, self._handle_jobs], row_count)
        for reply in self._replies:
            pipeline.bus.publish(reply)
        self._replies.clear()
        pipeline.bus.deliver_messages()

    def _enqueue_message(self, actor: AlgorithmActor, message: Message) -> None:
        self._jobs.append((actor, message))

    def _handle_jobs(self) -> None:
        for actor, message in self._jobs:
            self._replies += actor.handle_message(message)
        self._jobs.clear()
