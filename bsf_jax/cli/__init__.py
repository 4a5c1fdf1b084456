"""The `bsf` command: a file for each subcommand, which imports JAX only once its arguments are in order."""
