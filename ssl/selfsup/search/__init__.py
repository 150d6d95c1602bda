"""The work of `selfsup auto`: what to try, for how long, and which result to keep."""
