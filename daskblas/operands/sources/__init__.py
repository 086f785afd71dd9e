"""The kinds of source, one to a file. `operands.source` says what each must offer."""
