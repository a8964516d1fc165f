"""What `evenhand top` is made of."""
