"""What trains: a backbone with its heads, and the ways of training only a part of it."""
