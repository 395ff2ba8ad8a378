"""Running a traced program fast on a CPU."""
