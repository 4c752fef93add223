"""`teach`: the command, and the model that a session starts from."""
