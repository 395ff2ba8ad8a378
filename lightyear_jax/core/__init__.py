"""The method protocol, the federation, and the array machinery under both."""
