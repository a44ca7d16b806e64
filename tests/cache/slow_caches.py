"""The obvious twins of the access probability and of the caches."""

import math


def slow_vip(edges, num_nodes, seeds, share, fanouts):
    degree = [sum(target == node for _, target in edges) for node in range(num_nodes)]
    p = [share * (node in seeds) for node in range(num_nodes)]
    for fanout in fanouts:
        chance = [1 if fanout < 0 else min(1, fanout / max(1, d)) for d in degree]
        q = [1 - math.prod(1 - chance[v] * p[v] for source, v in edges if source == u) for u in range(num_nodes)]
        p = [1 - (1 - before) * (1 - drawn) for before, drawn in zip(p, q, strict=True)]
    return p


def slow_misses(epochs, own, ranking, capacity, window):
    """Each batch's fetched nodes under Belady's rule; with no window, for a fixed cache."""
    held, place, misses = set(ranking[:capacity]), {node: i for i, node in enumerate(ranking)}, []
    for batches in epochs:
        batches = [{node for node in batch if not own.start <= node < own.stop} for batch in batches]
        for step, batch in enumerate(batches):
            misses.append(batch - held)
            if window:
                coming = batches[step + 1 : step + 1 + window]
                keys = [
                    (next((t for t, later in enumerate(coming) if node in later), math.inf), place[node], node)
                    for node in held | (batch & place.keys())
                ]
                held = {node for _, _, node in sorted(keys)[:capacity]}
    return misses


def slow_typed_vip(edges, counts, seeds, share, fanouts):
    """`edges` and `fanouts` are by (source, name, target), and a node is (type, number)."""
    p = {(name, node): share * ((name, node) in seeds) for name, count in counts.items() for node in range(count)}
    for hop in zip(*(fanouts[key] for key in edges), strict=True):
        absent = {node: 1 - chance for node, chance in p.items()}
        for ((source, _, target), pairs), fanout in zip(edges.items(), hop, strict=True):
            for u, v in pairs:
                degree = sum(other == v for _, other in pairs)
                absent[source, u] *= 1 - p[target, v] * (1 if fanout < 0 else min(1, fanout / degree))
        p = {node: 1 - chance for node, chance in absent.items()}
    return {name: [p[name, node] for node in range(count)] for name, count in counts.items()}
