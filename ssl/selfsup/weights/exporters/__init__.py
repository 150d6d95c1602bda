"""A backbone in the forms that other frameworks load."""
