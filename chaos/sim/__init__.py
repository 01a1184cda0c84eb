"""The real dispatcher, step loop, roles, scheduler and cache on virtual time. Devices and networks are models."""
