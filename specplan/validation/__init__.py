"""Plan, run and compare, against our runner or a serving engine."""
