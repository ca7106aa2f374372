"""Passes that split a kernel into tiles, and copy the tiles to L1."""
