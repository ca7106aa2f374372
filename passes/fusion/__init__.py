"""Fusion: host ops become kernels. Each pass finds roots of one kind, and `group` does the rest."""
