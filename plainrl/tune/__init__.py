"""`plainrl tune`: a search for good settings."""
