"""Shortens a merge of many like branches to the first, the last and a count of the rest."""

from collections import Counter
from collections.abc import Hashable
from itertools import groupby

from archdsl.backends.figure.flow import Flow, Link
from archdsl.backends.figure.repeats import likeness
from archdsl.ir.op import Op
from archdsl.ir.options import Count

_MOST_SHOWN = 6


class Omitted(Op):
    """Stands for branches that the figure leaves out."""

    hidden = True
    name = "omitted"
    category = "shape"

    count: Count

    def caption(self) -> str:
        return f"… {self.count} more …"


def fold_branches(flow: Flow) -> Flow:
    """Only straight branches that nothing else reads are left out."""
    if all(len(step.inputs) <= _MOST_SHOWN for step in flow):
        return flow
    readers = Counter(link.step for step in flow for link in step.inputs)

    def traced(link: Link) -> tuple[Hashable, list[int]]:
        """Where a branch starts and what it is like, and its steps."""
        steps = []
        while readers[link.step] == 1 and len(flow[link.step].inputs) == 1:
            steps.append(link.step)
            link = flow[link.step].inputs[0]
        return (link, *[likeness(flow[i]) for i in steps]), steps

    flow, dropped = list(flow), set[int]()
    for i, step in enumerate(flow):
        kept: list[Link] = []
        branches = [(link, *traced(link)) for link in step.inputs] if step.is_merge else []
        for _, alike in groupby(branches, key=lambda branch: branch[1]):
            links, _, chains = zip(*alike, strict=True)
            if len(links) <= _MOST_SHOWN or not chains[0]:
                kept += links
                continue
            hidden = [number for chain in chains[1:-1] for number in chain]
            stand_in = flow[hidden[0]]._replace(
                target=Omitted(count=len(links) - 2),
                inputs=flow[chains[1][-1]].inputs,
                params=sum(flow[number].params for number in hidden),
                macs=sum(flow[number].macs for number in hidden),
            )
            flow[hidden[0]] = stand_in
            dropped.update(hidden[1:])
            kept += [links[0], links[1], links[-1]]
        flow[i] = step._replace(inputs=tuple(kept)) if branches else step
    moved = {old: new for new, old in enumerate(sorted(set(range(len(flow))) - dropped))}
    return [flow[old].renumbered(moved) for old in moved]
