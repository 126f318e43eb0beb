"""`plainrl check`: tests for a copy of a script, from outside it."""

from plainrl.check.command import main

__all__ = ["main"]
