"""Wrappers of a log line: the JSON of the journal and of Docker, and syslog's `message repeated`."""

from cisa.inputs.logs.format import LineFormat, map_fields

LINE_FORMATS = [
    LineFormat(['"MESSAGE"'], keys=map_fields(message="MESSAGE", time="__REALTIME_TIMESTAMP"), separator=":"),
    LineFormat(['{"log":'], keys=map_fields(message="log", time="time"), separator=":"),
    LineFormat(["message repeated "], ["message repeated {count} times: [{message}"]),
]
