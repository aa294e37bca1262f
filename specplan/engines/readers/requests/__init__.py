"""Request logs: what their columns mean, and the traffic in them."""
