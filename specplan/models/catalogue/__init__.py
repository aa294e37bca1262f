"""The catalogue of published drafters and of their targets. docs/dev/catalogue.md has its sources."""
