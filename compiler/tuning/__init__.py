"""The tuner: it times tilings of a kernel on the device, and later compiles use the winner.

`tuner` gives each kernel of a module its kept result, or has `search` find one. A search compiles
the kernel alone, as a `trial`, and runs it on one of the `benches`.
"""
