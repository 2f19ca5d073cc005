"""This package reads, writes and checks the text and files that people give Slacktide."""
