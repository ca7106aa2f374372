"""Which of the ops between contractions each target takes from IREE."""

# The options of `form-kernels`.
OPTIONS: dict[str, dict[str, object]] = {}
