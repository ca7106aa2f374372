"""The few ops to which padc lowers every torch and ONNX op, as linalg on tensors.

They read as NumPy does. A `Tensor` has a NumPy type and a shape whose sizes are numbers or scalars,
and what depends only on constants is folded. Call them at an insertion point inside a function.

| Module                                   | Holds                                              |
|------------------------------------------|----------------------------------------------------|
| `scalar`, `tensor`                       | the two kinds of value; `map_elements`, `tabulate` |
| `arithmetic`, `functions`, `trigonometry`| elementwise ops, on tensors, scalars and sizes     |
| `views`                                  | reshapes, transposes, slices, joins and pads       |
| `reductions`                             | sums, extrema, softmax and scans                   |
| `products`, `convolutions`, `fourier`    | contractions and poolings                          |
| `indexing`, `sorting`                    | gathers, scatters and sorts                        |
| `loops`                                  | loops inside a kernel                              |

An op that cannot take its operands raises `dtypes.Unsupported`. `function.define` opens a module.
"""
