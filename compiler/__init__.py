"""padc folds padding into tile copies and lowers convolutions to implicit GEMMs."""

from padc.errors import Error

__all__ = ["Error"]
