"""Making a new model from parts of an old one."""
