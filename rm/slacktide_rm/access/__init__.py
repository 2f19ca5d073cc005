"""This package decides who may connect, and what they may do: certificates, tokens and roles."""
