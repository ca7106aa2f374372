"""Rewrites that keep an imported program's sizes, indices and arithmetic well defined."""
