"""The slow, obvious twin of typed and timed sampling. It reads the user's HeteroData, and not the stored arrays."""

import math

from tests.sampling.slow_sampler import WORD, derive, draw, key_of


def draw_key(node):
    """The hash of the node's id, which for HeteroData is its number."""
    return sum(byte * 0x9E3779B97F4A7C15 ** (place + 1) for place, byte in enumerate(str(node).encode())) % WORD


def time_of(store, row):
    return int(store.time[row]) if "time" in store else -math.inf


def visible_edges(data, relation, node, until):
    """The rows of the node's edges that exist at `until`, as do their sources. The earliest come first."""
    sources, targets = data[relation].edge_index.tolist()
    since = {
        row: max(time_of(data[relation], row), time_of(data[relation[0]], sources[row]))
        for row in range(len(targets))
        if targets[row] == node
    }
    return sorted((row for row in since if since[row] <= until), key=lambda row: (since[row], row))


def sample(data, relations, seeds, times, fanouts, *, replace=False, latest=False, frozen_at=math.inf, unit=None):
    """The first training step of seed 0. `times` is None, one time for all seeds, or a list with one for each.

    Returns each type's (group, node) pairs and, input layer first, each relation's (source, destination, row) triples.
    `unit` is the number of ticks in one unit of time.
    """
    apart, blocks = isinstance(times, list), []
    nodes = {name: [] for name in data.node_types}
    nodes["paper"] = [(place * apart, seed) for place, seed in enumerate(seeds)]
    for hop in range(len(fanouts[relations[0]])):
        drawn = {relation: [] for relation in relations}
        for number, relation in enumerate(relations):
            fanout, hop_key = fanouts[relation][hop], key_of(0, 1, 0, 0, number * 2**32 + hop)
            for destination, (group, node) in enumerate(nodes[relation[2]]):
                until = math.inf if times is None else min(times[group] if apart else times, frozen_at)
                rows = visible_edges(data, relation, node, until)
                if latest and fanout >= 0 and ("time" in data[relation] or "time" in data[relation[0]]):
                    rows = rows[max(0, len(rows) - fanout) :]
                key = derive(hop_key, node) if times is None else derive(derive(hop_key, until * unit), draw_key(node))
                for row in (rows[offset] for offset in draw(key, len(rows), fanout, replace)):
                    drawn[relation].append(((group, int(data[relation].edge_index[0, row])), destination, row))
        for name, known in nodes.items():
            found = [edge[0] for relation in relations if relation[0] == name for edge in drawn[relation]]
            new = [pair for pair in dict.fromkeys(found) if pair not in known]
            known += sorted(new, key=lambda pair: pair[0] if apart else pair)
        place = {relation: nodes[relation[0]].index for relation in relations}
        blocks.insert(0, {key: [(place[key](source), *rest) for source, *rest in drawn[key]] for key in relations})
    return nodes, blocks
