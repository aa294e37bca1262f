"""What `profile-gpu` measured, curves and spread included."""

from specplan.core.records import Record


class Measurements(Record):
    """The evidence behind a measured profile."""
