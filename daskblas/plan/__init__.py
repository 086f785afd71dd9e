"""Planning: integers in, frozen dataclasses out."""
