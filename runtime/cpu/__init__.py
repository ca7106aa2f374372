"""Calls on the host's processor."""
