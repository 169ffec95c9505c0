"""Graph to PyTorch source, JSON, figures and tables. Nothing here sees syntax or torch."""
