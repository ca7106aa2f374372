"""Which of the ops between contractions each target takes from IREE."""

# The options of `form-kernels`.
OPTIONS: dict[str, dict[str, object]] = {"cuda": {"stream_cells": 1 << 16, "threads": 1 << 16}}
