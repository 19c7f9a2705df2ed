"""Where a fitted regression fails its data, judged by each row's leave-one-out residual."""

from mmlppl.inference.critique.result import Critique, critique, is_quick

__all__ = ["Critique", "critique", "is_quick"]
