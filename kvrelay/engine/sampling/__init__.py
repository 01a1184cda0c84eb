"""Sampling: from logits to tokens and logprobs.

Temperature, top-k, top-p and min-p are applied within the step, by `reference` on a CPU and by a kernel on a GPU. A
sequence that needs more is sampled between steps, in `deferred`.
"""
