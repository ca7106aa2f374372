"""What the lowerings of all targets share: the walk over a kernel, views of memory, and blocks."""
