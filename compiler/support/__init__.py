"""Small utilities of the compiler that depend on no other part of it."""
