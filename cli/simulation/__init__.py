"""What `evenhand simulate` prints."""
