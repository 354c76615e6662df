"""The folders that consumers load."""
