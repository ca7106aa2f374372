"""Calls on a CUDA device."""
