"""The generator of the operator table. `__main__.py` says how to run it."""
