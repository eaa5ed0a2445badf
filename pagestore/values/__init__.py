"""Python values to drafts of pages, and back."""
