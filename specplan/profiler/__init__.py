"""Microbenchmarks that measure a device and give its profile. Needs torch."""
