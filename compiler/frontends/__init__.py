"""Importers from torch, ONNX and MLIR files to linalg on tensors."""
