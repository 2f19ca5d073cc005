"""This room says when jobs are likely to start and end. It decides nothing."""
