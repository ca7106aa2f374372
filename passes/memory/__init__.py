"""Passes that give a tiled kernel its buffers, and order the accesses to them."""
