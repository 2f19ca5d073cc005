"""The jobs of a cluster: admitting, finding and limiting them."""
