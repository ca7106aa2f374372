"""One module for each family of ATen ops. Importing this package fills the table."""

from padc.frontends.aten.lowerings import (  # noqa: F401
    contractions,
    indexing,
    pointwise,
    pooling,
    recurrences,
    reductions,
    resampling,
    sorting,
    views,
)
