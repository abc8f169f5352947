"""The flow table, which determines the initiator and the outcome of each connection."""
