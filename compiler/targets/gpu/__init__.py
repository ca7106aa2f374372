"""What GPUs of every vendor share. Whatever differs between them comes in as a `Gpu` record."""
