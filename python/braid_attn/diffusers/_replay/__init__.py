"""Records the torch calls of a module's ``forward`` once, and replays them without its Python.

A recording holds while the module's attributes, the code that it reaches and the signature of the call are
the same. It refers to no weight or input, and frees each tensor after its last use.
"""
