"""This package judges what nodes are likely to do by what they have done."""
