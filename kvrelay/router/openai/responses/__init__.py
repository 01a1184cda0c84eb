"""OpenAI's Responses API, over the chat service."""
