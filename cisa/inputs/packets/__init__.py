"""Packet decoding for capture files and live interfaces."""
