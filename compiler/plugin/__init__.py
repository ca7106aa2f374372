"""padc inside the stock `iree-compile`: `iree-compile $(padc-compile --iree-flags) model.mlir`.

`flags` makes `iree-compile` run `hook` on the whole module, by way of the transform scripts in
`scripts`. The hook gives the module to `lower`, which is padc's usual front end and pipeline.
"""
