"""Errors, dtypes, settings, file reading, and the records that layers exchange."""
