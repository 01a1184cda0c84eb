"""KV cache management: the page pool, the prefix cache and the host cache. No tensors here: a page is a number."""
