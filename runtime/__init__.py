"""Loading and calling an artifact."""

from padc.runtime.model import Model, load
from padc.runtime.signature import Kernel

__all__ = ["Kernel", "Model", "load"]
