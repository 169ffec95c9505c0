"""The results of analyses as tables, for a terminal, JSON, CSV, Markdown and LaTeX."""
