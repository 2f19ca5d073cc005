"""What nodes are likely to do, judged by what they have done."""
