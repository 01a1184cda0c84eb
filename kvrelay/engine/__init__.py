"""The inference engine of one rank: it runs a `StepPlan` on a device.

A step goes from `executor` (threads and streams) through `model_runner` (what a step computes) to `model_forward` (one
model's forward pass), which takes its inputs from `batch`, and replays `cuda_graphs` where it can.
"""
