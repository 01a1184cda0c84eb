"""The lowest cache tier: pages of KV in a folder, or in a Mooncake Store that the cluster shares."""
