"""Config files of every layout, read into one Architecture."""
