"""Pattern mining on audit records, and feature construction from the mined patterns."""
