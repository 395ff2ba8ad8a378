"""Methods that train by kernel evolution."""
