"""The kinds of model. Each folder says how its kind is fed, scored, drawn and exported."""
