"""Remakes the built-in models. `make builtin` runs it, and docs/built-in.md gives the method."""
