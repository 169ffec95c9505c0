"""The language server. It answers from the text in the editor, whether or not that parses."""
