"""A lazy result that is only an expression, so that the routines which use it evaluate it in their tasks."""

from __future__ import annotations

from daskblas.engine.recipes import Copy
from daskblas.operands.expression import Operand


class Inlined(Copy):
    def as_operand(self) -> Operand:
        return self.operand
