"""What a model writes beside its answer: tool calls and reasoning."""
