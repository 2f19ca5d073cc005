"""This package is `slacktide demo`: a real job on a small cluster whose cores change."""
