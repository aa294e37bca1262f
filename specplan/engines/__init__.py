"""Serving engines: their kernels and overheads, settings out and metrics in."""
