"""Tuning logs: their format, their files, and which record wins."""

from autosched.logs.files import DEFAULT_LOG, Log, LogPath, LogWriter, read_log
from autosched.logs.ranking import best_first, records_for
from autosched.logs.records import Device, Record, Trial
from autosched.logs.workload import Workload

__all__ = [
    "DEFAULT_LOG",
    "Device",
    "Log",
    "LogPath",
    "LogWriter",
    "Record",
    "Trial",
    "Workload",
    "best_first",
    "read_log",
    "records_for",
]
