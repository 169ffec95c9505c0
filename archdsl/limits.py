"""The stated limits on a spec. Each is far above real use, and keeps a hostile file cheap."""

FILE_BYTES = 256 * 1024
FILES = 64
NESTING = 100
"""Brackets and operators around any one point of the text."""
CALL_DEPTH = 100
"""Blocks, labels, stages and functions inside one another."""
LAYERS = 250_000
"""Layers and blocks in a network, each repeat counted."""
STEPS = 150_000
"""Statements, calls and list items worked through. Equal blocks are worked out once."""
STAGE_STEPS = 100
STAGE_BLOCKS = 8_000
"""Each of this many blocks in stages earns STAGE_STEPS more, as depth is honest work."""
LIST_ITEMS = 20_000
NUMBER_BITS = 1024
SIZE = 2**31 - 1
"""Any one option or side of a tensor."""
PARAMETERS = 4_000_000_000
"""In a module that is built. Counting, drawing and writing source have no such limit."""
ERRORS = 20
"""Errors, or warnings, reported in one run."""
