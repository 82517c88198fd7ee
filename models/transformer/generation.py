"""The entry points that generate text, over one set of weights and one cache.

prefill  takes a chunk of one slot's prompt into the cache.
decode   takes a token for every slot, and gives the best candidates for the next.
page     gives a part of the last logits of one slot.
clear    empties a slot.

PopART streams every output of a program in every step, so logits as an output would always be sent. They stay in a
variable instead, which the host reads by pages when the candidates are not enough.
"""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import numpy as np

from ipu import builder as bF
from ipu.models.transformer.cache import Step
from ipu.models.transformer.config import Config
from ipu.models.transformer.decoder import Decoder

ENTRIES = ("decode", "prefill", "page", "clear")
CANDIDATES, PAGES = 64, 16


class Layout(NamedTuple):
    """What fixes the shapes of a generator's program."""

    max_length: int
    batch: int = 1
    chunk: int = 64
    tensor_parallel: int = 1
    precision: str = "float32"


def feeds_of(entry: str, **shapes: tuple[int, ...]) -> dict[str, bF.Tensor]:
    return {name: bF.placeholder("int32", shape, f"{entry}/{name}") for name, shape in shapes.items()}


def generation_graph(config: Config, weights: Mapping[str, Any] | None, layout: Layout) -> bF.Graph:
    longest, batch, chunk = layout[:3]
    with bF.Graph() as graph:
        decoder = Decoder(config, weights, layout.precision, layout.tensor_parallel)
        caches = decoder.caches(batch, longest, chunk)
        kept = bF.variable(np.zeros((batch * PAGES, -(-config.vocabulary // PAGES)), np.float32), "logits")

        feeds = feeds_of("decode", ids=(batch,), positions=(batch,))
        feeds["sharpness"] = bF.placeholder("float32", (batch,), "decode/sharpness")  # 1 / temperature
        step = Step(feeds["positions"], 1)
        logits = decoder.logits(decoder.advance(feeds["ids"], step, caches, feeds["positions"] + 1, longest))
        with bF.name_scope("candidates"):
            values, ids = bF.topk(logits, min(CANDIDATES, config.vocabulary))
            total = bF.sum(bF.exp((logits - values[:, :1]) * feeds["sharpness"][:, None]), 1)
            pages = bF.pad(logits, [(0, 0), (0, -config.vocabulary % PAGES)]).reshape(kept.shape)
            writes = bF.group(*step.writes, bF.assign(kept, pages))
        graph.add_subgraph("decode", {"logits": values, "ids": ids, "total": total, "writes": writes}, feeds)

        feeds = feeds_of("prefill", ids=(chunk,), slot=(), start=(), length=())
        step = Step(feeds["start"][None], chunk, feeds["slot"])
        decoder.advance(feeds["ids"], step, caches, feeds["length"][None], longest)
        graph.add_subgraph("prefill", bF.group(*step.writes), feeds)

        feeds = feeds_of("page", number=())
        graph.add_subgraph("page", bF.embedding(kept, feeds["number"]), feeds)

        feeds = feeds_of("clear", slot=())
        graph.add_subgraph("clear", bF.group(*(x for cache in caches for x in cache.clear(feeds["slot"]))), feeds)
    graph.layers = list(dict.fromkeys(graph.layers))  # each entry point has gone through them
    return graph
