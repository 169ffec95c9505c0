"""Runs the examples on a page of the manual."""

import re
from pathlib import Path

import archdsl
from archdsl import files
from archdsl.elaborate.program import link

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_examples(text, page):
    """Returns the number of programs run.

    A spec is checked, and saved under the last `name.arch` that the text before it mentions.
    """
    namespace, programs = {}, 0
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if language == "arch":
            if names := re.findall(r"`(\w+\.arch)`", text[: block.start()]):
                Path(names[-1]).write_text(code, encoding="utf-8")
            if link(files.text_source(code, page)).network:
                assert archdsl.parse(code).warnings == ()
        elif language == "python":
            exec(compile(code, f"{page} example", "exec"), namespace)
            programs += 1
    return programs
