"""What Mooncake's transfer engine and its store both read from the environment."""

# Prefixes of the variables that would override the transport that kvrelay chooses for Mooncake's engine or store.
TRANSPORT_CHOICES = (
    "MC_FORCE_",
    "MC_INTRANODE_NVLINK",
    "MC_MS_AUTO_DISC",
    "MC_TCP_ENABLE_CONNECTION_POOL",  # without it, each write has a socket that we cannot set options on
    "MC_TCP_PROTO",  # 1 reports success before the bytes arrive
    "MC_USE_IPV6",
    "MC_USE_TENT",
    "MC_USE_TEV1",
)
