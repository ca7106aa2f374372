"""padc folds padding into tile copies and lowers convolutions to implicit GEMMs."""

from padc.api import compile
from padc.errors import Error
from padc.runtime import Kernel, Model, load

__all__ = ["Error", "Kernel", "Model", "compile", "load"]
