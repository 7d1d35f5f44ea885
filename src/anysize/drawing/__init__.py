"""Images as 8-bit pictures, and labels and predictions drawn over them."""
