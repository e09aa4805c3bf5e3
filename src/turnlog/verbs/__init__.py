"""The verbs that need no model, a family to a file. `Sessions` has them all."""
