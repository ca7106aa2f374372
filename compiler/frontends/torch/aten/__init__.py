"""Lowers a functional graph of ATen ops to the primitives.

Each module of `lowerings` adds a family of ops to the table in `table`. Export decomposes every
other op that torch has a decomposition for, and `importer` walks the graph.
"""
