"""Time and memory of tiles, ops and forward passes. Pure: no I/O."""
