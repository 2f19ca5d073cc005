"""Readers, writers and rules for the text and files that people give Slacktide."""
