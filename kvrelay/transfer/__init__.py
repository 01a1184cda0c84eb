"""KV transfer between nodes. Memory is seen only as regions of equal pages."""
