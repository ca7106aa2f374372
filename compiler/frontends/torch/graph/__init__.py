"""Rewrites of an exported FX graph, before it is imported."""
