"""Runs a `StepPlan` on a device."""
