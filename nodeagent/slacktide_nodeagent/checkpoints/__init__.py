"""This package saves attempts in the store, and fetches what restores them."""
