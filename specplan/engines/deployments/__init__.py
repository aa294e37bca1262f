"""The sources of a `deployment`: reading what starts a server, and handing it back changed."""
