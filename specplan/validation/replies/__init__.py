"""Acceptance from a server's logged replies, with no target."""
