#!/bin/sh
# Run cisa with NET_RAW if the container has it. Otherwise, the kernel refuses to execute python3-capture.
if python3-capture -c '' 2>/dev/null; then
    exec python3-capture -P -m cisa "$@"
fi
exec cisa "$@"
