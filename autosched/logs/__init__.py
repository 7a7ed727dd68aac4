"""Tuning logs: their format, their files, and which record wins."""

from autosched.logs.files import DEFAULT_LOG, LogPath, LogWriter
from autosched.logs.ranking import best_first, nearest_device, records_for
from autosched.logs.reading import Log, best_dispatch, best_record, read_log, tuned_workloads
from autosched.logs.records import Device, Dispatch, Record, Trial
from autosched.logs.workload import Workload

__all__ = [
    "DEFAULT_LOG",
    "Device",
    "Dispatch",
    "Log",
    "LogPath",
    "LogWriter",
    "Record",
    "Trial",
    "Workload",
    "best_dispatch",
    "best_first",
    "best_record",
    "nearest_device",
    "read_log",
    "records_for",
    "tuned_workloads",
]
