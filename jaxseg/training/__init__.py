"""The step, the pool of resident scans, the loop, and the run folder."""
