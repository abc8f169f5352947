"""Export of a model as a Zeek script, a Suricata Lua script or text."""
