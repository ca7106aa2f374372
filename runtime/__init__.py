"""Loading and calling an artifact."""
