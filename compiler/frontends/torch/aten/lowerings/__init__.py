"""One module for each family of ATen ops. Importing this package fills the table."""

# ruff: noqa: F401 (each module is imported for what it adds to the table)
from padc.frontends.torch.aten.lowerings import (
    contractions,
    indexing,
    pointwise,
    pooling,
    quantised,
    recurrences,
    reductions,
    resampling,
    sorting,
    views,
)
