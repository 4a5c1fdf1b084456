"""Runs as jobs: who holds a folder, what state it is in, and how jobs and sweeps are started."""
