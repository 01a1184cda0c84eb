"""Chat templates, tool calling, and the tool-call and reasoning parsers."""
