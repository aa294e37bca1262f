"""Confirm a plan on a serving engine, through its OpenAI-compatible API."""
