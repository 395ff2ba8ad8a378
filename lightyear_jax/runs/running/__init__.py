"""The loop over rounds, and over a sweep's runs."""
