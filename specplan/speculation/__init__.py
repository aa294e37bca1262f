"""Drafting methods, acceptance and the round. Pure: no I/O."""
