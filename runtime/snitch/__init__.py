"""A simulator of the Snitch cluster, and the IREE module through which a model reaches it."""
