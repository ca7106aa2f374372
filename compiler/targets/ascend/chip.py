"""The sizes of the Ascend 910B, as the vendor's compiler states them."""

NAME = "Ascend910B1"
LIBRARY = "meta_op.aiv.c220.bc"  # the vendor's routines for the vector cores of this chip
VECTOR_CORES = 48
UB_BYTES = 192 * 1024  # the unified buffer of one vector core
BLOCK_BYTES = 32  # Copies and vector ops address the unified buffer in blocks of this size.
