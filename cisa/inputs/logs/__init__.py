"""Text log parsing: the format declarations of each firewall, and the scanner that interprets them."""
