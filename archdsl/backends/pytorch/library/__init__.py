"""Layers that torch lacks. A generated file defines those that it uses."""
