"""Subprocess lifetime, timeouts and crash isolation."""
