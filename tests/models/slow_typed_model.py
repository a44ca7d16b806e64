"""The typed models, one node and one edge at a time, straight from a HeteroData. It has no batches and no sampler."""

import functools
import math

import torch
import torch.nn.functional as F

from fast_trainer.models._typed_gnns import TypedGat


def slow_output(model, data, inputs, seed_type, seed, now=None):
    """The output for one seed with all neighbours that are visible at `now`. `inputs` has each type's feature rows."""

    def recency(store, row):
        if now is None or "time" not in store:
            return []
        return [model.recency.scales / (model.recency.scales + max(0, now - int(store.time[row])))]

    def edges_into(key, node):
        store, sources = data[key], data[key[0]]
        for edge, (source, target) in enumerate(store.edge_index.T.tolist()):
            times = [each.time[row] for each, row in ((store, edge), (sources, source)) if "time" in each]
            if target == node and (now is None or all(time <= now for time in times)):
                yield edge, source

    @functools.cache
    def row(depth, name, node):
        if depth == 0:
            encoder = model.encoders[model._input_types.index(name)]
            if encoder.lin is None:
                return inputs[name][node]
            learned = 0 if encoder.embedding is None else encoder.embedding.weight[node]
            return (encoder.lin(torch.cat([inputs[name][node], *recency(data[name], node)])) + learned).relu()
        (conv,) = (conv for conv in model.convs[depth - 1] if conv.target == name)
        own, by_relation = row(depth - 1, name, node), []
        for number, key in enumerate(conv.relations):
            messages = []
            for edge, source in edges_into(key, node):
                messages.append([row(depth - 1, key.source, source)])
                if str(number) in conv.edge_encoders:
                    encoder, store = conv.edge_encoders[str(number)], data[key]
                    columns = [store.edge_attr[edge]] if "edge_attr" in store else []
                    of_edge = encoder.lin_edge(torch.cat([*columns, *recency(store, edge)]))
                    messages[-1].append((of_edge + encoder.lin_source(messages[-1][0])).relu())
            widths = [len(row(depth - 1, key.source, 0))]
            widths += [conv.edge_encoders[str(number)].out_channels] if str(number) in conv.edge_encoders else []
            by_relation.append((messages, sum(widths)))
        degrees = torch.tensor([math.log1p(len(messages)) / 4 for messages, _ in by_relation])
        return (_gat if isinstance(model, TypedGat) else _sage)(conv, own, degrees, by_relation).relu()

    return F.linear(row(len(model.convs), seed_type, seed), model.output.weight, model.output.bias)


def _sage(conv, own, degrees, by_relation):
    means = [
        sum((torch.cat(message) / len(messages) for message in messages), torch.zeros(width))
        for messages, width in by_relation
    ]
    return conv.lin(torch.cat([own, degrees, *means]))


def _gat(conv, own, degrees, by_relation):
    result = conv.lin_own(torch.cat([own, degrees]))
    if not by_relation:
        return result
    sums = []
    for (messages, width), scorers in zip(by_relation, conv.scores, strict=True):
        if not messages:
            sums.append(torch.zeros(conv.heads, width))
            continue
        scores = [sum(score(part) for score, part in zip(scorers, [own, *each], strict=True)) for each in messages]
        shares = F.leaky_relu(torch.stack(scores), 0.2).softmax(0)
        sums.append(shares.T @ torch.stack([torch.cat(message) for message in messages]))
    heads = zip(conv.lin.weight.chunk(conv.heads), torch.cat(sums, 1), strict=True)
    return result + torch.cat([weight @ inputs for weight, inputs in heads])
