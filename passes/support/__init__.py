"""What the passes share: editing IR, index arithmetic, views, and the form of a kernel."""
