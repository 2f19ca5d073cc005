"""Who holds which resources, and what is set aside for whom."""
