"""Who owns which KV page. No tensors here: a page is a number."""
