"""Schedules as data: a list of steps that means the same in every release."""

from autosched.steps.replay import Step, apply_steps, block_handles, fingerprint

__all__ = ["Step", "apply_steps", "block_handles", "fingerprint"]
