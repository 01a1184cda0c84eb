"""A cluster on virtual time: the real dispatcher, step loops, roles, schedulers and pools, on modelled hardware."""
