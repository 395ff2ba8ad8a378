"""Tables and figures from a sweep's folder, or from one run's."""
