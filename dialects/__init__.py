"""Op definitions and their verifiers."""
