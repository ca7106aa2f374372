"""The `dma` dialect: asynchronous copies that pad as they bring a tile to fast memory (L1)."""

from padc.dialects.base import CheckedOp as DmaOp
from padc.dialects.base import verify
from padc.dialects.dma.base import (
    Space,
    buffer_type,
    new_context,
    ring_type,
    space_of,
    token_type,
)
from padc.dialects.dma.padding import DYNAMIC, Index, Mode, Padding, Slice, merge
from padc.dialects.dma.pads import PadOp, StartTensorCopyOp, UnpadOp, WaitForTensorCopyOp, WindowOp
from padc.dialects.dma.transfers import (
    AcquireOp,
    EndOp,
    PublishOp,
    ReleaseOp,
    RingOp,
    SidesOp,
    StartTransferOp,
    WaitForSlotOp,
    WaitForTransferOp,
)

__all__ = [
    "DYNAMIC",
    "AcquireOp",
    "DmaOp",
    "EndOp",
    "Index",
    "Mode",
    "PadOp",
    "Padding",
    "PublishOp",
    "ReleaseOp",
    "RingOp",
    "SidesOp",
    "Space",
    "StartTensorCopyOp",
    "StartTransferOp",
    "UnpadOp",
    "WaitForSlotOp",
    "WaitForTensorCopyOp",
    "WaitForTransferOp",
    "Slice",
    "WindowOp",
    "buffer_type",
    "merge",
    "new_context",
    "ring_type",
    "space_of",
    "token_type",
    "verify",
]
