"""How an operand reaches its tasks: read again in each, computed once, or streamed."""
