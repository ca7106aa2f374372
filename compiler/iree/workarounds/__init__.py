"""Rewrites of IREE's own IR, each of which avoids one fault of IREE's."""
