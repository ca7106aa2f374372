"""The workloads that padc is measured on, and the measuring."""
