"""What `evenhand up` and `evenhand serve` are made of."""
