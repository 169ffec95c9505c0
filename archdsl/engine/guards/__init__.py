"""Shows that a `forward` makes the same torch calls every time, and notices when it would not.

`inspection` reads each line of Python before it runs, and admits only what the lists in `allowed`
name and what a `Watch` can compare later. `key` holds the rest of what a call depends on: the
shapes of its arguments, and torch's modes.
"""
