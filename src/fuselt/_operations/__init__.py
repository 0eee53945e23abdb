"""What each call means: the checks on its operands, its plan on a GPU and its value on the host."""
