"""Hooks of the training loop. `HOOKS` imports each file here."""
