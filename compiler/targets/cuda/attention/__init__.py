"""Attention on Hopper: both products on `wgmma`, and the softmax in registers between them."""
