"""Passes that choose which ops run in one kernel, and outline them."""
