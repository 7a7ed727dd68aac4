"""Lowering a scan to the code of each thread."""

from autosched.lowering.scans.kernel import lower_scan

__all__ = ["lower_scan"]
