"""The passes that give a quantised model integer kernels."""
