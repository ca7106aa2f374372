"""Recurrent cells on Hopper: kernels with a step loop, with gates or with several products.

A step is a chain of latencies, and no copy can run ahead of the step before it. So these kernels
have their own tile products, which keep weights in registers, and a copy that waits for its source.
"""
