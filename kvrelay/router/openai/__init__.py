"""The OpenAI API: chat, completions, embeddings and models."""
