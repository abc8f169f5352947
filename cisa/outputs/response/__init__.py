"""Automatic response: an expiring blocklist of sources whose expected damage exceeds the challenge cost."""
