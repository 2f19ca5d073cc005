"""This room has the nodes of a cluster: their membership, and their quarantine."""
