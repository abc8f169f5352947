"""Readiness and watchdog messages, as sd_notify(3) describes them."""

import os
import socket
from contextlib import suppress


def send_notification(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        if address.startswith("@"):  # the abstract namespace
            address = "\0" + address[1:]
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
            notify_socket.sendto(message.encode(), socket.MSG_DONTWAIT, address)


def get_watchdog_interval() -> float | None:
    """Return a third of systemd's watchdog timeout in seconds, or None if there is no watchdog."""
    microseconds = os.environ.get("WATCHDOG_USEC")
    return int(microseconds) / 3e6 if microseconds else None
