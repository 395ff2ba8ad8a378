"""Methods with a server."""
