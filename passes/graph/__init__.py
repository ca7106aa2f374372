"""Passes that rewrite the whole program's tensor ops, before there are kernels."""
