"""The API and the pages of the connection history."""
