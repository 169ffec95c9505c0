"""The operations that the passes put in the place of torch's calls."""
