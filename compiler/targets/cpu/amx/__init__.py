"""Tile products on Intel's AMX, for 8-bit integers and bf16."""
