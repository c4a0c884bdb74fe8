"""The commands: parse, call, print. `--help` imports no JAX, so each imports what it needs once it has parsed."""
