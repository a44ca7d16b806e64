"""The sampler's slow, obvious twin. It shares no code with the real one."""

WORD = 2**64


def derive(key, coordinate):
    z = (key + (coordinate + 1) * 0x9E3779B97F4A7C15) % WORD
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % WORD
    z = (z ^ z >> 27) * 0x94D049BB133111EB % WORD
    return z ^ z >> 31


def key_of(*coordinates):
    key = 0
    for coordinate in coordinates:
        key = derive(key, coordinate)
    return key


def draw(key, degree, fanout, replace):
    """Offsets into one node's edges."""
    if degree == 0 or fanout < 0 or (fanout >= degree and not replace):
        return list(range(degree))
    if replace:
        return [derive(key, i) * degree // WORD for i in range(fanout)]
    chosen, draws_per_word = [], 5 if degree <= 256 else 1
    for i, last in enumerate(range(degree - fanout, degree)):
        if i % draws_per_word == 0:
            word = derive(key, i // draws_per_word - 1) if i else key
        candidate, word = divmod(word * (last + 1), WORD)
        chosen.append(last if candidate in chosen else candidate)
    return chosen


def draw_shared(hop_key, sources, fanout):
    """LABOR-0: the edges whose sources have the lowest numbers."""
    offsets = list(range(len(sources)))
    return (
        sorted(offsets, key=lambda at: derive(hop_key, sources[at]))[:fanout] if 0 <= fanout < len(sources) else offsets
    )


def sample(indptr, indices, seeds, fanouts, replace, seed, epoch, step, labor=False):
    """Returns n_id and, input layer first, each block's (source, destination, stored position) triples."""
    training = 1
    nodes, blocks = list(seeds), []
    for hop, fanout in enumerate(fanouts):
        drawn = []
        for destination, node in enumerate(nodes):
            key = key_of(seed, training, epoch, step, hop, node)
            offsets = draw(key, indptr[node + 1] - indptr[node], fanout, replace)
            if labor:
                sources = indices[indptr[node] : indptr[node + 1]]
                offsets = draw_shared(key_of(seed, training, epoch, step, hop), sources, fanout)
            drawn += [(destination, indptr[node] + offset) for offset in offsets]
        nodes = nodes + sorted({indices[edge] for _, edge in drawn} - set(nodes))
        blocks.insert(0, [(nodes.index(indices[edge]), destination, edge) for destination, edge in drawn])
    return nodes, blocks
