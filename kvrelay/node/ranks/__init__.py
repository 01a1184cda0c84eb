"""How the processes of one node meet, take orders from the first, and agree."""
