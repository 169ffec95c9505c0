"""Where pickles of release 0.1.0 look for the class of an optimised copy."""
