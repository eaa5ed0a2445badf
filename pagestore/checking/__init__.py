"""Answers "will my model resume exactly?" by trying it."""

from pagestore.checking.verdict import CheckReport, check

__all__ = ["CheckReport", "check"]
