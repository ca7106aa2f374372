"""All that knows IREE's tools and the host code that they generate."""
