"""The few ops to which padc lowers every torch and ONNX op, as linalg on tensors.

They read as NumPy does. A `Tensor` has a NumPy type and a shape whose sizes are numbers or scalars,
and what depends only on constants is folded. Call them at an insertion point inside a function.

- `scalar`, `tensor`: the two kinds of value, with `map_elements` and `tabulate`.
- `arithmetic`, `functions`, `trigonometry`, `special`: elementwise ops, on scalars and sizes too.
- `views`, `padding`: reshapes, transposes, slices, joins and pads.
- `reductions`: sums, extrema, softmax and scans.
- `products`, `convolutions`, `fourier`, `determinants`: contractions and poolings.
- `indexing`, `sorting`, `sampling`: gathers, scatters and sorts.
- `loops`, `control`, `data_sizes`: loops in a kernel, and what the host computes.

An op that cannot take its operands raises `dtypes.Unsupported`. `function.define` opens a module.
"""
