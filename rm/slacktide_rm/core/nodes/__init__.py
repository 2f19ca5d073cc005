"""The nodes of a cluster: their membership, and their quarantine."""
