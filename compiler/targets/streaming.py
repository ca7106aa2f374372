"""Which of the ops between contractions each target takes from IREE."""

# The options of `form-kernels`. A core of the cpu reads its share of a tensor as a lone thread.
OPTIONS: dict[str, dict[str, object]] = {
    "cpu": {"stream_cells": 1 << 16, "threads": 1},
    "cuda": {"stream_cells": 1 << 16, "threads": 1 << 16},
}
