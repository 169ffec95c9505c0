"""The pipeline, for training and inference alike. Each pass takes a graph and gives a graph."""

from archdsl.engine.graph import Graph, Target
from archdsl.engine.passes.align import align_channels
from archdsl.engine.passes.batch import batch_small_work
from archdsl.engine.passes.dense import share_dense_buffers
from archdsl.engine.passes.forms import choose_forms, split_batches
from archdsl.engine.passes.freeze import freeze_weights
from archdsl.engine.passes.fuse import fuse_layers
from archdsl.engine.passes.layout import insert_borders
from archdsl.engine.passes.pool_first import pool_first
from archdsl.engine.passes.rebuild import rebuild_sums
from archdsl.engine.passes.regions import find_regions
from archdsl.engine.passes.units import fuse_units

PASSES = (
    find_regions,
    pool_first,
    fuse_units,
    align_channels,
    share_dense_buffers,
    fuse_layers,
    choose_forms,
    rebuild_sums,
    freeze_weights,
    split_batches,
    batch_small_work,
    insert_borders,
)


def rewrite(graph: Graph, target: Target) -> Graph:
    for each in PASSES:
        graph = each(graph, target)
    return graph
