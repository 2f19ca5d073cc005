"""This package is `slacktide doctor`, which says what an agent could do on this host."""
