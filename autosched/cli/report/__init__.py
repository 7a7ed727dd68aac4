"""`autosched report`: a log as one HTML page that loads nothing and runs no script."""

from autosched.cli.report.page import render

__all__ = ["render"]
